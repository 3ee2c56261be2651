"""Fitting a run's predicted ratings on the engine."""

from collections.abc import Sequence

from mccr_dist.data.shards import GraphStore
from mccr_dist.engines.local import LocalEngine
from mccr_dist.models.base import Which
from mccr_dist.models.rating_prediction import RatingModel, fit_ratings
from mccr_dist.pipeline.context import Context

# A round of tasks takes longer to start than a sweep over this many shards takes to run.
_FEW_SHARDS = 8


def fit_rating_models(context: Context, kept: Sequence[Which], baseline: bool = False) -> list[RatingModel]:
    """A task for each shard and sweep; or for a small graph, a task for each model."""
    if len(context.shards) <= _FEW_SHARDS:
        return list(context.engine.map(_fit_alone, kept, context.graph, baseline))
    return [fit_ratings(context.graph, which == "final", context.engine.map, baseline) for which in kept]


def _fit_alone(which: Which, graph: GraphStore, baseline: bool) -> RatingModel:
    return fit_ratings(graph, which == "final", LocalEngine.map, baseline)
