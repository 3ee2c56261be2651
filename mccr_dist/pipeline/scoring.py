"""A run's ranker, and measuring rankers on the validation rows."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mccr_dist.config.serving import ListSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.satisfaction import Verdicts
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.models.base import Dataset, Which
from mccr_dist.models.rating_prediction import RatingModel
from mccr_dist.models.store import ModelInfo, ModelStore
from mccr_dist.models.trending import recent_likes
from mccr_dist.params.service import ParameterService
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import OffsetScorer, Scorer, UserBatch

K = TypeVar("K")
CRITERIA_SATISFACTION = 2.5
"""The weight of the predicted rating in a list by criteria, unless `lists.satisfaction` gives one."""


def plain_ranker(scorer: Scorer, data: Dataset, fallback: Scorer | None = None) -> Ranker:
    """Ranks all items by one scorer. The fallback is by default the most liked items."""
    fallback = fallback or OffsetScorer(data.graph.item_degrees(data.with_validation)[:, 0])
    return Ranker(scorer, fallback, np.arange(data.graph.info.rated_items))


def load_ranker(
    models: ModelStore,
    info: ModelInfo,
    data: Dataset,
    lists: ListSettings | None = None,
    service: ParameterService | None = None,
) -> Ranker:
    """The stored model that goes with `data`, ordering all items as `lists` asks."""
    which: Which = "final" if data.with_validation else "selected"
    ranker = replace(
        plain_ranker(data.aside(_stored_scorer, models, info, which, data, service), data),
        item_item=models.item_item(which, info),
        item_item_weight=info.item_item_weight,
        model_weight=info.model_weight,
        ratings=models.ratings(which, info),
    )
    return with_dials(ranker, info, data, lists or ListSettings())


def _stored_scorer(
    models: ModelStore, info: ModelInfo, which: Which, data: Dataset, service: ParameterService | None
) -> Scorer:
    return info.model.scorer(models.weights(which, info, service), data)


def with_dials(ranker: Ranker, info: ModelInfo, data: Dataset, lists: ListSettings) -> Ranker:
    """The same models, weighted as `lists` asks, and with a fallback that serves the same purpose."""
    views = data.graph.info.views
    view = views.index(lists.rank_by) if lists.criterion_score == "backdoor" else 0
    mix = np.array(lists.mix(views))
    weights = mix * (lists.satisfaction or CRITERIA_SATISFACTION * (mix[0] < 1 and not view))
    likes = recent_likes(data, info.trending_half_life, 0 if view else int(mix.argmax()))
    if isinstance(ranker.ratings, RatingModel) and weights.any():
        likes = likes * np.exp(np.clip(ranker.ratings.effects @ weights, -40, 40))
    return replace(
        ranker,
        fallback=OffsetScorer(likes),
        view=view,
        fuse_weight=lists.fuse_weight if lists.rank_by == views[0] else 0,
        popularity=lists.popularity,
        satisfaction=tuple(weights.tolist()),
        purpose=tuple(mix.tolist()),
    )


def measure(
    rankers: Mapping[K, Ranker], data: Dataset, most_users: int, fewer: Mapping[K, int] | None = None
) -> dict[K, ListTally]:
    """Each ranker's lists against the validation ratings on what they are for. Some may be given `fewer` users."""
    shards, totals = data.graph.info.shards, dict[K, ListTally]()
    limits = {name: math.ceil(min(most_users, (fewer or {}).get(name, most_users)) / shards) for name in rankers}
    for part in data.map(_measure_shard, range(shards), data.graph, rankers, limits):
        totals = {name: totals[name] + tally if totals else tally for name, tally in part.items()}
    return totals


def _measure_shard(
    index: int, graph: GraphStore, rankers: Mapping[K, Ranker], limits: Mapping[K, int]
) -> dict[K, ListTally]:
    everyone, classes = UserBatch.of(graph, index, False), criterion_classes(graph.item_degrees(False))

    @functools.cache
    def judges(most_users: int, purpose: tuple[float, ...]) -> tuple[UserBatch, Any, Verdicts | None]:
        truth = everyone.shard.truth(graph.info.items, int(np.argmax(purpose or [1])))
        chosen = np.flatnonzero(truth.getnnz(axis=1))[:most_users]
        verdicts = Verdicts.of(everyone.shard, graph.info, np.array(purpose), chosen) if purpose else None
        return everyone[chosen], truth[chosen], verdicts

    def tally(ranker: Ranker, most_users: int) -> ListTally:
        users, truth, verdicts = judges(most_users, ranker.purpose)
        return ListTally.of(ranker.lists(users, max(CUTOFFS)).items, users.liked, classes, truth, verdicts)

    return {name: tally(ranker, limits[name]) for name, ranker in rankers.items()}
