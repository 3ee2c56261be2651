"""The training loop of one rank: restore, step, validate, save."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from mccr_dist.errors import Stopped, TrainingError
from mccr_dist.evaluation.validation import Judges
from mccr_dist.models.ops.device import denormals_flushed, torch_threads
from mccr_dist.monitoring.events import Emit, Notice, StepDone, Validated
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.service import unless_damaged
from mccr_dist.store.formats import from_stored
from mccr_dist.training.feed import Feed
from mccr_dist.training.learner import TERMS, Learner
from mccr_dist.training.memory import reuse_freed_memory
from mccr_dist.training.progress import Progress
from mccr_dist.training.task import TrainingTask, refit_share

# Reading the loss makes the host wait for the GPU, so there the ranks confer only now and then.
GPU_STEPS_BETWEEN_REPORTS = 10
CHECKPOINT_SHARE = 0.03
"""The most that checkpoints on the way may cost, as a share of the training between them. The last one comes on top."""
CHECKPOINT_BYTES_A_SECOND = 250e6
"""Stands in for their cost until one has been timed."""
SMALL_CHECKPOINT = 4e6
"""A rank's part of up to this many bytes is never worth skipping."""


class Trainer:
    """`feed` makes each phase's batches. It is `Feed`, or a class that is built and used as that is."""

    def __init__(
        self, task: TrainingTask, ranks: Ranks, emit: Emit, stop_requested: Callable[[], bool], feed: type = Feed
    ) -> None:
        self._task, self._settings, self._ranks, self._feed = task, task.job.train, ranks, feed
        self._emit, self._stop_requested = emit, stop_requested
        self._announce: Emit = emit if ranks.rank == 0 else lambda event: None
        self._begin()
        self._refit_share = refit_share(task.job, task.graph.info, getattr(self.learner.model, "timed", False))
        self._pusher = task.service and task.service.pusher(ranks.rank, ranks.size, emit)
        self._losses: dict[str, float] = {}
        self._clock = time.perf_counter()
        self._saved_at = self._stall = 0.0

    def _begin(self) -> None:
        model, self.progress = self._task.begin(False)
        self.learner = Learner(model, self._task.job, self._ranks)

    def run(self) -> None:
        reuse_freed_memory()
        threads = torch.get_num_threads()
        with torch_threads(max(threads - 1, 1)), denormals_flushed():  # of several threads, one samples
            self._restore()
            while not self.progress.finished:
                self._run_phase(ahead=threads > 1 or self._ranks.device.type == "cuda")
        self._tick()

    def _run_phase(self, ahead: bool) -> None:
        """Select, or refit. Every decision rests on figures that all ranks share, so all take the same steps."""
        progress, ranks = self.progress, self._ranks
        on_gpu, refitting = ranks.device.type == "cuda", progress.refitting
        feed = self._feed(self._task.job, self._task.graph, self.learner.model, ranks, refitting, ahead)
        try:
            while progress.refitting == refitting and not progress.finished:
                started = time.perf_counter()
                batches, sampling = feed.batches(progress.earlier_steps + progress.step)
                terms = self.learner.step(batches, feed.per_step, self._steps_averaged())
                progress.step += 1
                due, stopping = progress.sync_is_due(self._settings), False
                if due or not on_gpu or progress.step % GPU_STEPS_BETWEEN_REPORTS == 0:
                    stopping = self._confer(terms)
                    examples, seconds = sum(batch.examples for batch in batches), time.perf_counter() - started
                    self._emit(
                        StepDone(
                            ranks.rank, progress.step, progress.phase_end, self._losses, examples, seconds, sampling
                        )
                    )
                if (due and not refitting) or progress.finished:
                    self.learner.complete()
                if due and not refitting:
                    self._validate(feed)
                if stopping or progress.finished or (due and self._checkpoint_pays()):
                    self._save(wait=stopping or progress.finished or not self._task.room_to_copy)
                if stopping:
                    raise Stopped(f"Stopped at step {progress.step}, which is checkpointed.")
        finally:
            feed.close()

    def _steps_averaged(self) -> int:
        """A phase that begins from trained weights has an average that is worth keeping."""
        progress = self.progress
        return progress.step - progress.phase_start if progress.starts_afresh(self._refit_share) else 10**9

    def _confer(self, terms: torch.Tensor) -> bool:
        """Add up the ranks' losses, and say whether any was asked to stop."""
        *losses, stop = self._ranks.all_reduce(torch.cat([terms, terms.new_tensor([self._stop_requested()])])).tolist()
        self._require_finite(sum(losses), "loss")
        self._losses = {name: loss for name, loss in zip(TERMS, losses, strict=True) if loss or name == TERMS[0]}
        return stop > 0

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise TrainingError(
                f"The {what} is not finite at step {self.progress.step}, so training stopped and nothing is "
                "published. Lower train.learning_rate."
            )

    def _validate(self, feed: Feed) -> None:
        progress = self.progress
        figures = self._accuracy(feed)
        point: dict[str, Any] = {"step": progress.step, "seconds": self._tick(), "losses": self._losses}
        if figures is not None:
            self._require_finite(sum(figures), "model's score")
            point |= {"recall@20": figures[0], "ndcg@20": figures[1]}
            self._announce(Validated(progress.step, ndcg=figures[1], recall=figures[0]))
        progress.curve.append(point)
        if progress.record(point.get("ndcg@20"), self._settings):
            self.learner.keep_as_best()
        if progress.step >= progress.phase_end:
            progress.start_refit(self._refit_share)
            afresh = progress.starts_afresh(self._refit_share) or (progress.warm_from and self._refit_share)
            begun = self._task.begin(True) if afresh else None
            if begun and begun[1].warm_from == progress.warm_from:  # a warm start's source may be gone by now
                self.learner.start_again(begun[0])
            else:
                self.learner.return_to_best()
            steps = progress.phase_end - progress.step
            self._announce(Notice(f"{progress.verdict}; refitting for {steps} steps"))

    def _accuracy(self, feed: Feed) -> tuple[float, float] | None:
        """Recall@20 and NDCG@20, the same on every rank; None where nobody likes a validation item."""
        (ranker, shards), sums = feed.judged(self.learner.validated()), np.zeros(4)
        for users in shards:
            try:
                sums += Judges.of(users, math.ceil(self._settings.validation_users / feed.validated)).accuracy(ranker)
            except ValueError:  # the scores are not finite
                sums += math.nan
        count, _, recall, ndcg = self._ranks.all_reduce(torch.from_numpy(sums)).tolist()
        return (recall / count, ndcg / count) if count else None

    def _checkpoint_pays(self) -> bool:
        """Whether all ranks have trained long enough since the last one. Its time in the background counts too."""
        if not self._pusher or self._settings.validate_every:
            return True
        size, seconds = self.learner.checkpoint_bytes(), self._pusher.seconds()
        cost = size / CHECKPOINT_BYTES_A_SECOND if seconds is None else seconds + self._stall
        pays = size <= SMALL_CHECKPOINT or cost <= CHECKPOINT_SHARE * (self._tick() - self._saved_at)
        return all(self._ranks.all_gather(pays))

    def _save(self, wait: bool) -> None:
        """Unless training is to `wait` until the checkpoint is stored, it stalls only for a copy."""
        if not self._pusher:
            return
        before = self._tick()
        checksums = self._ranks.all_gather(self.learner.checksum())
        if len(set(checksums)) > 1:
            raise TrainingError(
                f"The workers' weights differ at step {self.progress.step} (checksums {checksums}). "
                "Check that all nodes run the same image on the same kind of hardware."
            )
        notes = {"progress": asdict(self.progress), "checksum": checksums[0]}
        self._pusher.wait()  # so that there is never a second copy
        parts = self.learner.parts(self.progress.step, notes, last=self.progress.finished, copy=not wait)
        self._pusher.send(parts, keep=self.progress.best_step)
        self._stall = self._tick() - before
        if wait:
            self._pusher.wait()
        self._saved_at = self._tick()
        self.progress.checkpoint_seconds += self._saved_at - before

    def _restore(self) -> None:
        """Take up the newest of the versions that rank 0 finds which every rank can read."""
        service, ranks, tried = self._task.service, self._ranks, False
        if service is None:
            return
        versions = service.versions() if ranks.rank == 0 else []
        while version := ranks.all_gather(versions.pop() if versions else 0)[0]:
            found, tried = unless_damaged(partial(self.learner.load, service), version, self._emit), True
            if all(ranks.all_gather(found is not None)) and found is not None:
                self.learner.loaded()
                self.progress = from_stored(Progress, found.notes["progress"])
                self._announce(Notice(f"resuming from the checkpoint of step {version}, from {found.source}"))
                break
        else:
            if tried:  # a part of a damaged version may have been taken up
                self._begin()
        self._clock, self._saved_at = time.perf_counter(), self.progress.seconds

    def _tick(self) -> float:
        """The seconds of training so far, over all attempts."""
        now = time.perf_counter()
        self.progress.seconds += now - self._clock
        self._clock = now
        return self.progress.seconds
