"""What must hold before a run is published."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from mccr_dist.config.checks import CheckSettings
from mccr_dist.evaluation.accuracy import contains

Metrics = dict[str, Any]
FIGURE = "ndcg@20"


@dataclass(frozen=True)
class Check:
    """`passed` is None where the check does not apply."""

    passed: bool | None
    detail: str


def list_faults(
    scores: np.ndarray, items: np.ndarray, rated: scipy.sparse.csr_matrix, candidates: np.ndarray, n: int
) -> Counter[str]:
    """How many users' lists [users, places] break each promise, worked out apart from the code that ranked them."""
    listed = items >= 0
    allowed = np.zeros(rated.shape[1], np.int32)
    allowed[candidates] = 1
    ordered = np.sort(items, axis=1)
    broken = {
        "short lists": listed.sum(1) != np.minimum(len(candidates) - rated @ allowed, n),
        "gaps": (listed[:, 1:] & ~listed[:, :-1]).any(1),
        "rated items": contains(rated, items).any(1),
        "repeated items": ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1),
        "filtered items": (listed & (allowed[items] == 0)).any(1),
        "scores not finite": (listed & ~np.isfinite(scores)).any(1),
        "scores out of order": (listed[:, 1:] & (scores[:, 1:] > scores[:, :-1])).any(1),
    }
    return +Counter({name: int(users.sum()) for name, users in broken.items()})


def run_checks(metrics: Metrics, previous: Metrics | None, settings: CheckSettings) -> dict[str, Check]:
    """`previous` are the published run's metrics."""
    return {
        "valid_lists": _valid_lists(metrics, settings),
        "beats_popularity": _beats_popularity(metrics, settings),
        "accuracy_held": _accuracy_held(metrics, previous, settings),
        "input_size": _input_size(metrics, previous, settings),
    }


_OFF = Check(None, "turned off")
_FIRST = Check(None, "no published run to compare with")


def _valid_lists(metrics: Metrics, settings: CheckSettings) -> Check:
    if not settings.valid_lists:
        return _OFF
    faults = ", ".join(f"{count:,} with {name}" for name, count in metrics["lists"]["faults"].items())
    return Check(not faults, f"{metrics['lists']['users']:,} users' lists, {faults or 'all valid'}")


def _too_few(metrics: Metrics, settings: CheckSettings) -> Check | None:
    users = metrics["validation"]["users"]
    return Check(None, f"only {users:,} validation users") if users < settings.min_users else None


def _figure(metrics: Metrics, system: str = "model") -> float:
    return metrics["validation"]["systems"][system][FIGURE]


def _beats_popularity(metrics: Metrics, settings: CheckSettings) -> Check:
    if settings.min_popularity_ratio is None:
        return _OFF
    if skipped := _too_few(metrics, settings):
        return skipped
    model, popularity = _figure(metrics), _figure(metrics, "popularity")
    return Check(
        model >= settings.min_popularity_ratio * popularity,
        f"NDCG@20 is {model:.4f} against popularity's {popularity:.4f} "
        f"(checks.min_popularity_ratio is {settings.min_popularity_ratio:g})",
    )


def _accuracy_held(metrics: Metrics, previous: Metrics | None, settings: CheckSettings) -> Check:
    if settings.max_accuracy_drop is None:
        return _OFF
    if previous is None:
        return _FIRST
    if (previous["preset"], previous["split"]) != (metrics["preset"], metrics["split"]):
        return Check(None, "the published run has another preset or kind of split")
    if skipped := _too_few(metrics, settings) or _too_few(previous, settings):
        return skipped
    return Check(
        _figure(metrics) >= (1 - settings.max_accuracy_drop) * _figure(previous),
        f"NDCG@20 is {_figure(metrics):.4f} against {_figure(previous):.4f} in the published run "
        f"(checks.max_accuracy_drop is {settings.max_accuracy_drop:g})",
    )


def _input_size(metrics: Metrics, previous: Metrics | None, settings: CheckSettings) -> Check:
    if settings.max_input_shrink is None:
        return _OFF
    if previous is None:
        return _FIRST
    ratings, before = metrics["input"]["ratings"], previous["input"]["ratings"]
    return Check(
        (before - ratings) / before <= settings.max_input_shrink,
        f"the input has {ratings:,} ratings against {before:,} in the published run "
        f"(checks.max_input_shrink is {settings.max_input_shrink:g})",
    )
