"""What a check is given, and what it answers."""

from dataclasses import dataclass
from typing import Any

from mccr_dist.config.checks import CheckSettings
from mccr_dist.config.effects import under

Metrics = dict[str, Any]
DAY = 86_400
PATIENCE = 3
"""Once so many exports in a row have lacked what a check needs, that no longer holds a run back."""


@dataclass(frozen=True)
class Check:
    """`passed` is None where the check does not apply. `value` is the figure that it held against its `limit`."""

    passed: bool | None
    detail: str
    value: float | None = None
    limit: float | None = None


NOT_COMPARED = Check(None, "the published run's files could not be compared with")


@dataclass(frozen=True)
class Evidence:
    """Tonight's metrics, and the published run's, which are empty where there is none."""

    now: Metrics
    before: Metrics
    settings: CheckSettings

    @property
    def comparison(self) -> Metrics:
        return self.now.get("comparison") or {}

    @property
    def nights(self) -> float:
        """How many have passed since the published run; at least 1."""
        return self.comparison.get("nights", 1)

    @property
    def exports(self) -> int:
        """How many different ones have been tried since the published run, with tonight's."""
        return self.comparison.get("exports", 1)

    def widened(self, limit: float) -> float:
        """A limit of one night's change, and a tenth of it for each further night, since ordinary changes add up."""
        return limit * (1 + (self.nights - 1) / 10)

    def new_filter(self) -> Check | None:
        """The answer where the job has a filter file of a kind that the published run had none of."""
        now, before = (one.get("lists", {}).get("filters", {}).keys() for one in (self.now, self.before))
        return Check(None, "the job has a filter that the published run had not") if now - before else None

    def asked_for(self, *keys: str, but: tuple[str, ...] = ()) -> Check | None:
        """The answer where the job itself has changed one of these keys or sections since the published run."""
        changed = [key for key in self.comparison.get("settings", ()) if under(key, keys) and key not in but]
        return Check(None, f"the job has another {changed[0]} than the published run") if changed else None


def worst(findings: list[tuple[float, str]], limit: float) -> Check:
    """Hold the largest of some figures, each with its words, against an upper limit. The first wins a tie."""
    value, detail = max(findings, key=lambda finding: finding[0])
    return Check(value <= limit, detail, value, limit)


def fall(now: float, before: float) -> float:
    """The share by which a count has fallen; negative where it has risen."""
    return (before - now) / max(before, 1)


def counts(now: int, before: int, what: str) -> str:
    return f"{now:,} {what} against {before:,} in the published run"


def times_of(metrics: Metrics) -> Metrics:
    """What a run recorded of its ratings' times; empty where none had a usable one."""
    times = metrics["input"].get("times") or {}
    return times if times.get("last") is not None else {}
