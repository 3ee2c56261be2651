"""From a run's stored components and a list's settings to its ranker."""

from dataclasses import replace
from typing import cast

import numpy as np

from mccr_dist.config import Job
from mccr_dist.config.serving import ListSettings
from mccr_dist.models.base import Dataset, Model, Which
from mccr_dist.models.predicted_ratings import RatingModel
from mccr_dist.models.recipe import Recipe
from mccr_dist.models.store import MAIN, ModelInfo, ModelStore
from mccr_dist.models.trending import TrendingScorer
from mccr_dist.params.service import ParameterService
from mccr_dist.ranking.crowding import crowding
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.rules import Caps, NewItems
from mccr_dist.ranking.scorer import OffsetScorer, Scorer

CRITERIA_SATISFACTION = 2.5
"""The weight of the predicted rating in a list by criteria, unless `lists.satisfaction` gives one."""


def plain_ranker(scorer: Scorer, data: Dataset, fallback: Scorer | None = None) -> Ranker:
    """Ranks all items by one scorer. The fallback is by default the most liked items."""
    fallback = fallback or OffsetScorer(data.snapshot.degrees[:, 0])
    return Ranker(scorer, fallback, np.arange(data.graph.info.rated_items))


def load_ranker(
    recipe: Recipe, models: ModelStore, info: ModelInfo, data: Dataset, service: ParameterService | None = None
) -> Ranker:
    """The stored components that go with `data`, under their blend and with the dials at their defaults."""
    others = {name: one for name, one in recipe.components().items() if name != MAIN}
    loaded = {name: _stored_scorer(name, one, models, info, data, None) for name, one in others.items()}
    ranker = replace(
        plain_ranker(data.aside(_stored_scorer, MAIN, info.model, models, info, data, service), data),
        others={name: scorer for name, scorer in loaded.items() if scorer is not None},
        formula=recipe.parts,
    )
    return with_dials(recipe.blended(ranker, info.blend, data), data, ListSettings())


def _stored_scorer(
    name: str, component: Model, models: ModelStore, info: ModelInfo, data: Dataset, service: ParameterService | None
) -> Scorer | None:
    which: Which = "final" if data.with_validation else "selected"
    weights = models.weights(which, info, name, service)
    return None if weights is None else component.scorer(weights, data)


def with_dials(ranker: Ranker, data: Dataset, lists: ListSettings) -> Ranker:
    """The same models, weighted as `lists` asks, and with a fallback that serves the same purpose.

    The spread dial depends on the lists that the others give, so `spread_out` applies it afterwards.
    """
    views = data.graph.info.views
    view = views.index(lists.rank_by) if lists.criterion_score == "backdoor" else 0
    mix = np.array(lists.mix(views))
    weights = mix * (lists.satisfaction or CRITERIA_SATISFACTION * (mix[0] < 1 and not view))
    likes = trending_likes(ranker, 0 if view else int(mix.argmax()))
    if isinstance(ranker.ratings, RatingModel) and weights.any():
        likes = likes * np.exp(np.clip(ranker.ratings.effects @ weights, -40, 40))
    return replace(
        ranker,
        fallback=OffsetScorer(likes),
        view=view,
        fuse_weight=lists.fuse_weight if lists.rank_by == views[0] else 0,
        popularity=lists.popularity,
        crowding=None,
        satisfaction=tuple(weights.tolist()),
        purpose=tuple(mix.tolist()),
    )


def spread_out(ranker: Ranker, data: Dataset, spread: float) -> Ranker:
    """With `lists.spread`. The crowding is worked out in a task."""
    if not spread:
        return ranker
    [[found]] = data.map(crowding, [[spread]], ranker, data.graph, data.with_validation)
    return replace(ranker, crowding=found)


def trending_likes(ranker: Ranker, view: int) -> np.ndarray:
    return cast(TrendingScorer, ranker.others["trending"]).likes[:, view]


def list_ranker(
    ranker: Ranker, data: Dataset, job: Job, allowed: np.ndarray, crowding: np.ndarray | None = None
) -> Ranker:
    """`allowed` are the items that the filters leave. Of those, the unrated can only fill places for new items.

    `crowding` is what the run stored for this list, if it has been made before.
    """
    lists, graph = job.lists, data.graph
    new = NewItems.of(graph, allowed, lists.new_item_slots, job.top_n) if lists.new_item_slots else None
    rated = allowed[allowed < graph.info.rated_items]
    caps = Caps.of(graph.catalogue, lists.max_per, allowed if new else rated) if lists.max_per else None
    ranker = replace(with_dials(ranker, data, lists), candidates=rated, caps=caps, new_items=new)
    return spread_out(ranker, data, lists.spread) if crowding is None else replace(ranker, crowding=crowding)
