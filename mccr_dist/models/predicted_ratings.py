"""The predicted ratings as a component. `rating_prediction` has the method."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mccr_dist.data.shards import GraphStore
from mccr_dist.data.splits import VALIDATION
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model, Which, in_turn
from mccr_dist.models.rating_prediction import RatingModel, fit_ratings
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.store.formats import Arrays, from_stored

# A round of tasks takes longer to start than a sweep over this many shards takes to run.
_FEW_SHARDS = 8


class PredictedRatings(Model):
    def fit(self, fitting: Fitting) -> Fitted:
        data, kept = fitting.datasets["selected"], list(fitting.datasets)
        if not data.graph.info.valued:
            return Fitted({})
        return Fitted({which: asdict(model) for which, model in zip(kept, _fitted(data, kept), strict=True)})

    def scorer(self, weights: Arrays, data: Dataset) -> RatingModel:
        return from_stored(RatingModel, weights)


def validation_errors(model: RatingModel, data: Dataset) -> dict[str, dict[str, float]]:
    """By column, the root mean squared error of the model and of the bias baseline."""
    if not model.scale[1].any():
        return {}
    both, info = (model, _fitted(data, ["selected"], baseline=True)[0]), data.graph.info
    sums = sum(data.map(_squared_errors, range(info.shards), data.graph, both))
    return {
        view: {"model": (own / count) ** 0.5, "baseline": (baseline / count) ** 0.5, "ratings": int(count)}
        for view, (own, baseline, count) in zip(info.views, np.transpose(sums).tolist(), strict=True)
        if count
    }


def _fitted(data: Dataset, kept: Sequence[Which], baseline: bool = False) -> list[RatingModel]:
    """A task for each shard and sweep; or for a small graph, one task for all."""
    if data.graph.info.shards <= _FEW_SHARDS:
        return next(data.map(_fit, [kept], data.graph, baseline, in_turn))
    return _fit(kept, data.graph, baseline, data.map)


def _fit(
    kept: Sequence[Which], graph: GraphStore, baseline: bool, run: Callable[..., Iterator[Any]]
) -> list[RatingModel]:
    """The final model goes on from the selected one."""
    fitted: list[RatingModel] = []
    for which in kept:
        fitted.append(fit_ratings(graph, which == "final", run, baseline, start=fitted[-1] if fitted else None))
    return fitted


def _squared_errors(index: int, graph: GraphStore, models: tuple[RatingModel, ...]) -> np.ndarray:
    """[models + 1, views]: the sums over a shard's validation ratings, and their number."""
    users = UserBatch.of(graph, index, with_validation=False)
    shard, held = users.shard, users.shard.role == VALIDATION
    assert shard.values is not None
    truth, sums = shard.values[held].T, []
    for model in models:
        sums.append(np.nansum((model.predict(users, shard.user[held], shard.item[held]) - truth) ** 2, axis=1))
    return np.array([*sums, np.count_nonzero(~np.isnan(truth), axis=1)], float)
