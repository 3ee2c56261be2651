"""The item-item model as a component: fitting it, keeping it from night to night, and its part of the score."""

import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.jit import cached_fast_jit
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model, Source
from mccr_dist.models.item_item.fitting import fit_item_item
from mccr_dist.models.item_item.scorer import ItemItem
from mccr_dist.ranking.ranker import Ranker, floored_counts
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch
from mccr_dist.store.formats import Arrays

STANDARD_ITEMS = 12_000
"""Its scores and the model's are brought to one scale as if there were at most this many items."""


class ItemItemModel(Model):
    settings: ItemItemSettings

    def __init__(self, settings: ItemItemSettings, by_time: bool) -> None:
        super().__init__(settings)
        self.by_time = by_time

    def fit(self, fitting: Fitting) -> Fitted:
        if not self.settings.enabled:
            return Fitted({})
        snapshots = [replace(data.snapshot, by_time=self.by_time) for data in fitting.datasets.values()]
        models = fit_item_item(snapshots, self.settings, fitting.datasets["selected"])
        return Fitted({which: model.arrays() for which, model in zip(fitting.datasets, models, strict=True)})

    def keeps(self, source: Source, fitting: Fitting) -> dict[str, Any] | None:
        """A refresh keeps it, and so does a warm start until the likes have drifted too far from those it knows."""
        unfitted = {"max_drift"} if self.settings.weight is None else {"max_drift", "weight"}
        if source.job.item_item.model_dump(exclude=unfitted) != self.settings.model_dump(exclude=unfitted):
            return None
        drift = _drift(source, fitting.datasets["selected"].graph)
        if drift >= self.settings.max_drift and not source.refresh:
            return None
        if source.weights("final") is not None:  # which also finds a damaged file before anything is promised
            fitting.say(f"item-item signal kept: the likes have changed by {drift:.1%} since it was fitted")
        return {"drift": drift}

    def carried_over(self, weights: Arrays, source: GraphStore, graph: GraphStore, seed: int) -> Arrays:
        return ItemItem.of(weights).moved(source.item_places(graph)).arrays()

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return ItemItem.of(weights, self.by_time and data.snapshot.clock.dated)


def beside_model(ranker: Ranker, users: UserBatch, taste: Scores) -> Scores:
    """Its weighted part of the score. Each user's scores are standardised, and then either brought to the spread of
    their `taste` or, by time, taken as evidence that multiplies an item's odds."""
    item_item, weight = cast(ItemItem, ranker.others["item_item"]), np.float32(ranker.weights["item_item"])
    found = item_item.score(users).sparse
    assert found is not None
    values, sizes, covered = found.data, np.diff(found.indptr), min(item_item.covered, STANDARD_ITEMS)
    if ranker.model.exposure is None and ranker.popularity != 1:
        values = values * (floored_counts(users) ** (ranker.popularity - 1)).numpy().take(found.indices)
    rms = np.sqrt(_sums_of_squares(found.indptr, values) / covered)
    standard = np.divide(1, rms, out=np.zeros_like(rms), where=rms > 1e-12)
    if item_item.by_time:
        values = np.log1p((values * np.repeat(standard / 2, sizes)).clip(0)) * weight
    else:
        spread = _spread(ranker.model, taste, users, covered).cpu().numpy()
        values = values * np.repeat(standard * spread * weight, sizes)
    blended = copy.copy(found)
    blended.data = values
    return Scores.plain(users, sparse=blended)


def sharpened(ranker: Ranker, data: Dataset) -> Ranker:
    """With the weights sharpened by the model's vectors; in a task, since the driver may not have those."""
    return replace(ranker, others=ranker.others | {"item_item": next(data.map(_sharpened, [None], ranker))})


def _sharpened(_: None, ranker: Ranker) -> ItemItem:
    assert ranker.model.item_vectors is not None
    vectors = ranker.model.item_vectors.cpu().numpy()
    return cast(ItemItem, ranker.others["item_item"]).sharpened(vectors, ranker.weights["sharpening"])


def _drift(source: Source, graph: GraphStore) -> float:
    """From 0 to 1. Each run adds the change in the items' counts of likes, as a share of the likes."""
    before, after = (one.item_degrees(True)[:, 0].astype(np.int64) for one in (source.graph, graph))
    places = source.graph.item_places(graph)
    shared = np.minimum(before[places >= 0], after[places[places >= 0]]).sum()
    change = (before.sum() + after.sum() - 2 * shared) / before.sum()
    # An earlier release did not note the drift, so its refreshed signal is of unknown age.
    return min(source.notes.get("item_item_drift", float("refreshed_from" in source.notes)) + float(change), 1)


def _spread(model: Scorer, scores: Scores, users: UserBatch, head: int) -> Tensor:
    """Each user's standard deviation over the first items, filtered or not, so that a filter reorders nothing."""
    vectors, items = scores.users, scores.items[:head]
    if scores.offset is not None:
        vectors, items = functional.pad(vectors, (0, 1), value=1), torch.cat([items, scores.offset[:head, None]], 1)
    if (key := (model, "covariance")) not in users.memo:
        centred = items - items.mean(0)
        users.memo[key] = centred.T @ centred / len(items)
    return ((vectors @ users.memo[key]) * vectors).sum(1).clamp(min=1e-12).sqrt()


@cached_fast_jit
def _sums_of_squares(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(offsets) - 1, np.float32)
    for row in range(len(sums)):
        total = np.float32(0)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            total += values[entry] * values[entry]
        sums[row] = total
    return sums
