"""The item-item model as a component: fitting it, and keeping it from night to night."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model, Source
from mccr_dist.models.item_item.fitting import fit_item_item
from mccr_dist.models.item_item.scorer import ItemItem
from mccr_dist.ranking.scorer import Scorer
from mccr_dist.store.formats import Arrays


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
        return replace(
            ItemItem.of(weights, self.by_time and data.snapshot.clock.dated), device=torch.device(data.device)
        )


def _drift(source: Source, graph: GraphStore) -> float:
    """From 0 to 1. Each run adds the change in the items' counts of likes, as a share of the likes."""
    before, after = (one.item_degrees(True)[:, 0].astype(np.int64) for one in (source.graph, graph))
    places = source.graph.item_places(graph)
    shared = np.minimum(before[places >= 0], after[places[places >= 0]]).sum()
    change = (before.sum() + after.sum() - 2 * shared) / before.sum()
    # An earlier release did not note the drift, so its refreshed signal is of unknown age.
    return min(source.notes.get("item_item_drift", float("refreshed_from" in source.notes)) + float(change), 1)
