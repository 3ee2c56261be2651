"""A run's ranker, and measuring rankers on the validation rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mccr_dist.config.serving import ListSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.models.base import Dataset, Which
from mccr_dist.models.popularity import Popularity
from mccr_dist.params.service import ParameterService
from mccr_dist.pipeline.model_store import ModelInfo, ModelStore
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import Scorer, UserBatch

K = TypeVar("K")


def plain_ranker(scorer: Scorer, data: Dataset) -> Ranker:
    """Ranks all items by one scorer."""
    return Ranker(scorer, Popularity(None).scorer({}, data), np.arange(data.graph.info.items))


def load_ranker(
    models: ModelStore,
    info: ModelInfo,
    data: Dataset,
    lists: ListSettings | None = None,
    service: ParameterService | None = None,
) -> Ranker:
    """The stored model that goes with `data`, ordering all items as `lists` asks."""
    which: Which = "final" if data.with_validation else "selected"
    lists = lists or ListSettings()
    view = data.graph.info.views.index(lists.rank_by)
    return replace(
        plain_ranker(info.model.scorer(models.weights(which, info, service), data), data),
        view=view,
        fuse_weight=0 if view else lists.fuse_weight,
        item_item=models.item_item(which, info),
        item_item_weight=info.item_item_weight,
    )


def measure(rankers: Mapping[K, Ranker], data: Dataset, most_users: int) -> dict[K, ListTally]:
    """Each ranker's lists against the liked validation items, for the same users."""
    shards = data.graph.info.shards
    totals: dict[K, ListTally] = {}
    for part in data.map(_measure_shard, range(shards), data.graph, rankers, math.ceil(most_users / shards)):
        totals = {name: totals[name] + tally if totals else tally for name, tally in part.items()}
    return totals


def _measure_shard(index: int, graph: GraphStore, rankers: Mapping[K, Ranker], most_users: int) -> dict[K, ListTally]:
    users = UserBatch.of(graph, index, with_validation=False)
    truth = users.shard.truth(graph.info.items)
    chosen = np.flatnonzero(truth.getnnz(axis=1))[:most_users]
    users, classes = users[chosen], criterion_classes(graph.item_degrees(False))
    return {
        name: ListTally.of(ranker.lists(users, max(CUTOFFS)).items, users.liked, classes, truth[chosen])
        for name, ranker in rankers.items()
    }
