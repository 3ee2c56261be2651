"""Fitting a run's predicted ratings on the engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mccr_dist.data.shards import GraphStore
from mccr_dist.engines.local import LocalEngine
from mccr_dist.models.base import Which
from mccr_dist.models.rating_prediction import RatingModel, fit_ratings
from mccr_dist.pipeline.context import Context

# A round of tasks takes longer to start than a sweep over this many shards takes to run.
_FEW_SHARDS = 8


def fit_rating_models(context: Context, kept: Sequence[Which], baseline: bool = False) -> list[RatingModel]:
    """A task for each shard and sweep; or for a small graph, one task for all."""
    if len(context.shards) <= _FEW_SHARDS:
        return next(context.engine.map(_fit, [kept], context.graph, baseline))
    return _fit(kept, context.graph, baseline, context.engine.map)


def _fit(
    kept: Sequence[Which], graph: GraphStore, baseline: bool, run: Callable[..., Iterator[Any]] = LocalEngine.map
) -> list[RatingModel]:
    """The final model goes on from the selected one."""
    fitted: list[RatingModel] = []
    for which in kept:
        fitted.append(fit_ratings(graph, which == "final", run, baseline, start=fitted[-1] if fitted else None))
    return fitted
