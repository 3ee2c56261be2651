"""The evaluate stage: the selected model and the baselines, on the validation rows."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mccr_dist.evaluation.validation import measure
from mccr_dist.models.base import Dataset
from mccr_dist.models.most_bought import MostBoughtScorer
from mccr_dist.models.predicted_ratings import RatingModel, validation_errors
from mccr_dist.models.rankers import plain_ranker, spread_out, trending_likes, with_dials
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.stages.outcomes import tonights_outcomes
from mccr_dist.ranking.crowding import crowding
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import OffsetScorer, Scorer
from mccr_dist.store.formats import write_manifest

DIAL_USERS = 1000
SPREADS, SPREAD_USERS = (0.5, 1), 500


def evaluate(context: Context) -> None:
    started = time.perf_counter()
    graph, data, lists = context.graph, context.dataset("selected"), context.job.lists
    unspread = with_dials(context.ranker("selected"), data, lists)
    ranker = spread_out(unspread, data, lists.spread)
    systems = {"model": ranker} | _baselines(ranker, data, lists.repeats)
    if ranker.popularity != 1 or any(ranker.satisfaction) or lists.spread:
        systems["without_dials"] = replace(ranker, popularity=1, satisfaction=(), crowding=None)
    settings = {name: context.job.for_list(name).lists for name in context.job.named_lists}
    named = {name: spread_out(with_dials(ranker, data, own), data, own.spread) for name, own in settings.items()}
    if ranker.weights.get("item_item") and not ranker.view:
        systems["without_item_item"] = ranker.without("item_item")
    positions = _dial_positions(ranker) if "final" in context.kept else {}
    dialled = {
        (dial, position): replace(
            with_dials(ranker, data, lists.model_copy(update={dial: position})), crowding=ranker.crowding
        )
        for dial in positions
        for position in positions[dial]
    }
    if positions:
        positions["spread"] = (0, *SPREADS)
        [found] = data.map(crowding, [SPREADS], unspread, graph, False, SPREAD_USERS)
        for position, penalty in zip(positions["spread"], (None, *found), strict=True):
            dialled["spread", position] = replace(ranker, crowding=penalty)
    rankers: dict[Any, Ranker] = {**systems, **dialled, **{(name,): one for name, one in named.items()}}
    ratings, limits = ranker.ratings, (context.job.evaluation.max_users, dict.fromkeys(dialled, DIAL_USERS))
    work: list[Callable[[], Any]] = [partial(measure, rankers, graph, data.map, *limits), dict]
    if isinstance(ratings, RatingModel) and "final" in context.kept:
        work[1] = partial(validation_errors, ratings, data)
    tallies, errors = context.engine.together(*work)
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
        "rmse": errors,
    }
    evaluation["outcomes"] = tonights_outcomes(context, evaluation)
    write_manifest(context.run / "evaluation.json", evaluation | {"seconds": time.perf_counter() - started})


def _baselines(ranker: Ranker, data: Dataset, repeats: bool) -> dict[str, Ranker]:
    view = int(np.argmax(ranker.purpose))
    scorers: dict[str, Scorer] = {"popularity": OffsetScorer(data.snapshot.degrees[:, view])}
    if data.snapshot.clock.dated:
        scorers["trending"] = OffsetScorer(trending_likes(ranker, view))
    if repeats:
        scorers["most_bought"] = MostBoughtScorer(data.snapshot)
    return {name: replace(plain_ranker(one, data, one), purpose=ranker.purpose) for name, one in scorers.items()}


def _dial_positions(ranker: Ranker) -> dict[str, tuple[float, ...]]:
    """Satisfaction needs ratings that vary, and a list by criteria cannot have it at 0."""
    positions: dict[str, tuple[float, ...]] = {"popularity": (0, 0.25, 0.5, 0.75, 1)}
    if isinstance(ranker.ratings, RatingModel) and ranker.ratings.scale[1] @ ranker.purpose > 0:
        return positions | {"satisfaction": (0 if ranker.purpose[0] == 1 else 0.5, 1, 2, 3)}
    return positions
