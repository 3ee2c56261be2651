"""What a check is given, and what it answers."""

from dataclasses import dataclass
from typing import Any

from mccr_dist.config.checks import CheckSettings
from mccr_dist.config.effects import under

Metrics = dict[str, Any]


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

    def asked_for(self, *keys: str) -> Check | None:
        """The answer where the job itself has changed one of these keys or sections since the published run."""
        changed = [key for key in self.comparison.get("settings", ()) if under(key, keys)]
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
