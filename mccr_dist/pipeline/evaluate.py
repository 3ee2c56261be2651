"""The evaluate stage: the selected model and the baselines, on the validation rows."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.inference import Scorer, load_scorer
from mccr_dist.pipeline.models import ModelStore
from mccr_dist.store.formats import write_manifest

K = TypeVar("K")
Variant = dict[str, Any] | None
"""Changes to the scorer's ranker, or None for the popularity baseline."""


def tally_variants(context: Context, scorer: Scorer, variants: dict[K, Variant], most_users: int) -> dict[K, ListTally]:
    """Each variant's lists against the liked validation items, for the same users."""
    per_shard = math.ceil(most_users / len(context.shards))
    return add_up(context.engine.map(_tally_shard, context.shards, scorer, variants, per_shard))


def add_up(parts: Iterable[dict[K, ListTally]]) -> dict[K, ListTally]:
    totals: dict[K, ListTally] = {}
    for part in parts:
        totals = {name: totals[name] + tally if totals else tally for name, tally in part.items()}
    return totals


def _tally_shard(index: int, scorer: Scorer, variants: dict[K, Variant], most_users: int) -> dict[K, ListTally]:
    edges, audience = scorer.audience(index)
    truth = edges.shard.truth(scorer.graph.info.items)
    chosen = np.flatnonzero(truth.getnnz(axis=1))[:most_users]
    audience, truth, n = audience[chosen], truth[chosen], max(CUTOFFS)
    classes = criterion_classes(scorer.graph.item_degrees(False))

    def lists(changes: Variant) -> np.ndarray:
        if changes is None:
            return scorer.ranker.popular(audience.rated, n)[1]
        return replace(scorer.ranker, **changes).lists(audience, n).items

    return {name: ListTally.of(lists(changes), audience.liked, classes, truth) for name, changes in variants.items()}


def evaluate(context: Context) -> None:
    started = time.perf_counter()
    models, graph = ModelStore(context.run), context.graph
    scorer = load_scorer(context.engine, models, "selected", models.info(), context.service).ranking(context.job.lists)
    variants: dict[str, Variant] = {"model": {}, "popularity": None}
    if scorer.ranker.signal_weight and not scorer.ranker.view:
        variants["without_item_item"] = {"signal_weight": 0}
    tallies = tally_variants(context, scorer, variants, context.job.evaluation.max_users)
    users, counts = tallies["model"].users, graph.item_degrees(False)[:, -1]
    if not users:
        context.warn("no user likes a validation item, so there are no accuracy figures")
        tallies = {}
    evaluation = {
        "users": users,
        "systems": {name: tally.figures(counts) for name, tally in tallies.items()},
        "bias": {name: tally.leanings(counts, graph.info.criteria) for name, tally in tallies.items()},
        "seconds": time.perf_counter() - started,
    }
    write_manifest(context.run / "evaluation.json", evaluation)
