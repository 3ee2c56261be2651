"""The predicted ratings as a component, and their errors on the validation ratings."""

from dataclasses import asdict

import numpy as np

from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.splits import VALIDATION
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model
from mccr_dist.models.predicted_ratings.arrays import Ratings
from mccr_dist.models.predicted_ratings.fitting import fit_ratings
from mccr_dist.models.predicted_ratings.model import RatingModel
from mccr_dist.store.formats import Arrays, from_stored


class PredictedRatings(Model):
    def fit(self, fitting: Fitting) -> Fitted:
        data = fitting.datasets["selected"]
        if not data.graph.info.valued:
            return Fitted({})
        models = fit_ratings(data, [one.snapshot for one in fitting.datasets.values()])
        return Fitted({which: asdict(model) for which, model in zip(fitting.datasets, models, strict=True)})

    def scorer(self, weights: Arrays, data: Dataset) -> RatingModel:
        return from_stored(RatingModel, weights)


def validation_errors(model: RatingModel, data: Dataset) -> dict[str, dict[str, float]]:
    """By column, the root mean squared error of the model and of the bias baseline."""
    if not model.scale[1].any():
        return {}
    snapshot, info = Snapshot(data.graph, with_validation=False), data.graph.info
    both = model, *fit_ratings(data, [snapshot], baseline=True)
    sums = sum(data.map(_squared_errors, range(info.shards), snapshot, both))
    return {
        view: {"model": (own / count) ** 0.5, "baseline": (baseline / count) ** 0.5, "ratings": int(count)}
        for view, (own, baseline, count) in zip(info.views, np.transpose(sums).tolist(), strict=True)
        if count
    }


def _squared_errors(index: int, snapshot: Snapshot, models: tuple[RatingModel, ...]) -> np.ndarray:
    """[models + 1, views]: the sums over a shard's validation ratings, and their number."""
    shard = snapshot.graph.shard(index)
    assert shard.values is not None
    held = np.flatnonzero(shard.role == VALIDATION)
    users, places = np.unique(shard.user[held], return_inverse=True)
    ratings, truth, sums = Ratings.of(snapshot, shard, users), shard.values[held].T, []
    for model in models:
        effects, factors = model.fit_users(ratings)
        sums.append(np.nansum((model.predicted(effects[places], factors[places], shard.item[held]) - truth) ** 2, 1))
    return np.array([*sums, np.count_nonzero(~np.isnan(truth), axis=1)], float)
