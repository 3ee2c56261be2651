"""The evaluate stage: the selected model and the baselines, on the validation rows."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from mccr_dist.data.shards import GraphStore
from mccr_dist.data.splits import VALIDATION
from mccr_dist.models.base import Dataset
from mccr_dist.models.rating_prediction import RatingModel
from mccr_dist.models.store import ModelInfo, ModelStore
from mccr_dist.models.trending import recent_likes
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.scoring import load_ranker, measure, plain_ranker, with_dials
from mccr_dist.pipeline.stages.rating_models import fit_rating_models
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import OffsetScorer, UserBatch
from mccr_dist.store.formats import write_manifest

DIAL_USERS = 1000


def evaluate(context: Context) -> None:
    started = time.perf_counter()
    models, graph, data = ModelStore(context.run), context.graph, context.dataset("selected")
    info, lists = models.info(), context.job.lists
    ranker = load_ranker(models, info, data, lists, context.service)
    systems = {"model": ranker} | _baselines(ranker.purpose, info, data)
    if ranker.popularity != 1 or any(ranker.satisfaction):
        systems["without_dials"] = replace(ranker, popularity=1, satisfaction=())
    named = {name: with_dials(ranker, info, data, context.job.for_list(name).lists) for name in context.job.named_lists}
    if ranker.item_item_weight and not ranker.view:
        systems["without_item_item"] = replace(ranker, item_item_weight=0)
    positions = _dial_positions(ranker) if "final" in context.kept else {}
    dialled = {
        (dial, position): with_dials(ranker, info, data, lists.model_copy(update={dial: position}))
        for dial in positions
        for position in positions[dial]
    }
    rankers: dict[Any, Ranker] = {**systems, **dialled, **{(name,): one for name, one in named.items()}}
    tallies = measure(rankers, data, context.job.evaluation.max_users, dict.fromkeys(dialled, DIAL_USERS))
    users, counts = tallies["model"].users, graph.item_degrees(False)[:, -1]
    if not users:
        context.warn("no user likes a validation item, so there are no accuracy figures")
        systems, positions = {}, {}
    evaluation = {
        "users": users,
        "purpose": {name: share for name, share in zip(graph.info.views, ranker.purpose, strict=True) if share},
        "systems": {name: tallies[name].figures(counts) for name in systems},
        "bias": {name: tallies[name].bias_metrics(counts, graph.info.criteria) for name in systems},
        "named": {
            name: {"users": tally.users, "figures": tally.figures(counts)}
            for name in named
            if (tally := tallies[(name,)]).users
        },
        "dials": {
            dial: [{"position": one, **tallies[dial, one].figures(counts)} for one in found]
            for dial, found in positions.items()
        },
        "rmse": _errors(context, ranker.ratings) if isinstance(ranker.ratings, RatingModel) else {},
    }
    write_manifest(context.run / "evaluation.json", evaluation | {"seconds": time.perf_counter() - started})


def _baselines(purpose: tuple[float, ...], info: ModelInfo, data: Dataset) -> dict[str, Ranker]:
    view = int(np.argmax(purpose))
    scorers = {"popularity": OffsetScorer(data.graph.item_degrees(False)[:, view])}
    if data.graph.info.timed:
        scorers["trending"] = OffsetScorer(recent_likes(data, info.trending_half_life, view))
    return {name: replace(plain_ranker(scorer, data, scorer), purpose=purpose) for name, scorer in scorers.items()}


def _dial_positions(ranker: Ranker) -> dict[str, tuple[float, ...]]:
    """Satisfaction needs ratings that vary, and a list by criteria cannot have it at 0."""
    positions: dict[str, tuple[float, ...]] = {"popularity": (0, 0.25, 0.5, 0.75, 1)}
    if isinstance(ranker.ratings, RatingModel) and ranker.ratings.scale[1] @ ranker.purpose > 0:
        return positions | {"satisfaction": (0 if ranker.purpose[0] == 1 else 0.5, 1, 2, 3)}
    return positions


def _errors(context: Context, model: RatingModel) -> dict[str, dict[str, float]]:
    """By column, the root mean squared error of the model and of the bias baseline."""
    if "final" not in context.kept or not model.scale[1].any():
        return {}
    both = model, fit_rating_models(context, ("selected",), baseline=True)[0]
    sums = sum(context.engine.map(_squared_errors, context.shards, context.graph, both))
    return {
        view: {"model": (own / count) ** 0.5, "baseline": (baseline / count) ** 0.5, "ratings": int(count)}
        for view, (own, baseline, count) in zip(context.graph.info.views, np.transpose(sums).tolist(), strict=True)
        if count
    }


def _squared_errors(index: int, graph: GraphStore, models: tuple[RatingModel, ...]) -> np.ndarray:
    """[models + 1, views]: the sums over a shard's validation ratings, and their number."""
    users = UserBatch.of(graph, index, with_validation=False)
    shard, held = users.shard, users.shard.role == VALIDATION
    assert shard.values is not None
    truth, sums = shard.values[held].T, []
    for model in models:
        sums.append(np.nansum((model.predict(users, shard.user[held], shard.item[held]) - truth) ** 2, axis=1))
    return np.array([*sums, np.count_nonzero(~np.isnan(truth), axis=1)], float)
