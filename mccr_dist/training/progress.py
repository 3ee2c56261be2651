"""Where training stands, and when it stops. This is all that a checkpoint needs beside the tensors."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from mccr_dist.config.training import TrainSettings

FIRST_SYNC = 20
WARM_UP_SYNC = 20
"""The steps between validations that only show how training goes, since no model may be kept yet."""


@dataclass
class Progress:
    """Training selects a model on the validation rows, and then refits it with them.

    `phase_start` and `phase_end` bound the steps of the current phase. `cold_steps` is the length of the selection
    in the last cold start: 0 while that is this run, and under way. Since that start there have been `warm_runs`,
    and `earlier_steps` before this run's, so that each night goes on to other shards and other targets. The last cold
    start had `cold_ratings`. No model before step `first_eligible` is kept.
    """

    phase_end: int
    cold_steps: int = 0
    warm_from: str | None = None
    warm_runs: int = 0
    earlier_steps: int = 0
    cold_ratings: int = 0
    first_eligible: int = 0
    step: int = 0
    phase_start: int = 0
    refitting: bool = False
    best_step: int = 0
    best_ndcg: float = -1
    gain_ndcg: float = -1
    stale: int = 0
    seconds: float = 0
    checkpoint_seconds: float = 0
    curve: list[dict[str, Any]] = field(default_factory=list)

    def carried_on(self) -> "Progress":
        """What a later run starts from."""
        return Progress(0, self.cold_steps, None, self.warm_runs, self.earlier_steps + self.step, self.cold_ratings)

    def warm(self, settings: TrainSettings, run: str) -> "Progress":
        """The start of a warm run after this one, which was `run`."""
        steps = max(min(math.ceil(settings.warm_share * self.cold_steps), settings.max_steps), 1)
        return replace(self.carried_on(), phase_end=steps, warm_from=run, warm_runs=self.warm_runs + 1)

    @property
    def finished(self) -> bool:
        return self.refitting and self.step >= self.phase_end

    @property
    def verdict(self) -> str:
        """Which model is kept, and why not an earlier one that may have scored higher."""
        warm_up = f" (steps before {self.first_eligible} are a warm-up, and do not count)"
        passed_over = any(point["step"] < self.first_eligible for point in self.curve)
        return f"the model of step {self.best_step} is best{warm_up * passed_over}"

    def sync_is_due(self, settings: TrainSettings) -> bool:
        """Whether to validate and checkpoint now."""
        if self.step >= self.phase_end:
            return True
        if settings.validate_every:
            return self.step % settings.validate_every == 0
        done, due = self.step - self.phase_start, FIRST_SYNC
        if self.step < self.first_eligible:
            return done % WARM_UP_SYNC == 0
        while due < done:
            due += 5 * max(due // 30, 1)
        return due == done

    def record(self, ndcg: float | None, settings: TrainSettings) -> bool:
        """Take in a validation, and say whether it is the best. With no validation users, the latest is."""
        ndcg = ndcg if self.step >= self.first_eligible else None
        improved = ndcg is None or ndcg > self.best_ndcg
        if improved:
            self.best_step, self.best_ndcg = self.step, ndcg or 0
        if ndcg is not None and ndcg > self.gain_ndcg * (1 + settings.min_gain):
            self.gain_ndcg, self.stale = ndcg, 0
        elif ndcg is not None:
            self.stale += 1
        if self.stale >= settings.patience and self.step >= settings.min_steps:
            self.phase_end = self.step
        return improved

    def starts_afresh(self, refit_share: float) -> bool:
        """Whether the current phase begins from untrained weights."""
        return not self.warm_from and (not self.refitting or refit_share >= 1)

    def start_refit(self, refit_share: float) -> None:
        steps = self.step if self.warm_from else self.best_step
        share = min(refit_share, 1) if self.warm_from else refit_share
        self.cold_steps = self.cold_steps or self.step
        self.refitting, self.phase_start = True, self.step
        self.phase_end = self.step + math.ceil(share * steps)
