"""A run's item-item model: fitting it or carrying it over from another run, and choosing its weight."""

import functools
import itertools
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from mccr_dist.config import Job
from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.models.base import Dataset, Which
from mccr_dist.models.item_item import Correction, Likes, fit_rows, task_count
from mccr_dist.models.store import ModelInfo, ModelStore
from mccr_dist.monitoring.events import Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.scoring import load_ranker, measure
from mccr_dist.ranking.item_item import ItemItem
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.store.jobs import stored_job

# The weights of the model and of the item-item model that are tried, the usual pair first.
WEIGHTS = [(1.0, weight) for weight in (0.75, 0, 0.3, 2)]
SHARPENED_WEIGHT = 0.5
TIMED_WEIGHTS = [(own, weight) for own in (0.7, 0.35, 1.0) for weight in (0.5, 0, 1, 2)]
DRIFT = "item_item_drift"
"""The key, among a model's training notes, of how far the ratings have moved since its item-item model was fitted."""


def blended(context: Context, info: ModelInfo, source: ModelStore | None) -> ModelInfo:
    """Store an item-item model beside each model, and weight the two.

    A refresh keeps those of the `source`, and so does a warm start until they have drifted too far.
    """
    models, job = ModelStore(context.run), context.job
    timed = context.graph.info.timed and getattr(job.model, "time", False)
    try:
        drift = _drift(source, context.graph, job) if source else None
        if source and drift is not None and (context.refreshes or drift < job.item_item.max_drift):
            carried = _carried(source, context, info, drift)
            if job.item_item.enabled:
                context.emit(
                    Notice(f"item-item signal kept: the likes have changed by {drift:.1%} since it was fitted")
                )
            return carried
    except (DamagedFile, InputError) as error:
        context.warn(f"fitting the item-item signal anew, since the published one cannot be used: {error}")
    if job.item_item.enabled:
        info = replace(info, files=info.files | _fit(context, timed))
    return _weighted(context, models, info, timed)


def _carried(source: ModelStore, context: Context, info: ModelInfo, drift: float) -> ModelInfo:
    old, settings, files = source.info(), context.job.item_item, dict(info.files)
    for which in context.kept:
        if stored := source.item_item(which, old):
            most = stored.covered if context.graph.info.timed else settings.max_items
            moved = stored.carried_over(source.graph, context.graph, most)
            files |= ModelStore(context.run).write(f"item-item-{which}", moved.arrays())
    weight = old.item_item_weight if settings.weight is None else settings.weight
    notes = info.training | {DRIFT: drift}
    return replace(info, files=files, item_item_weight=weight, model_weight=old.model_weight, training=notes)


def _fit(context: Context, timed: bool) -> dict[str, str]:
    """A task for each model's correction, and then several for its rows. Returns the manifest's entries."""
    given, parts, files = (context.graph, context.job.item_item, timed), task_count(context.graph), dict[str, str]()
    corrections = dict(zip(context.kept, context.engine.map(_correction, context.kept, *given), strict=True))
    rows = context.engine.map(_rows, [*itertools.product(context.kept, range(parts))], *given, corrections, parts)
    for which in context.kept:
        fitted = ItemItem(functools.reduce(operator.add, itertools.islice(rows, parts)))
        files |= ModelStore(context.run).write(f"item-item-{which}", fitted.arrays())
    return files


def _correction(which: Which, graph: GraphStore, settings: ItemItemSettings, timed: bool) -> Correction:
    return Correction.of(Likes.read(graph, which == "final", settings, timed))


def _rows(
    task: tuple[Which, int],
    graph: GraphStore,
    settings: ItemItemSettings,
    timed: bool,
    corrections: dict[Which, Correction],
    parts: int,
) -> scipy.sparse.csr_matrix:
    which, part = task
    return fit_rows(Likes.read(graph, which == "final", settings, timed), corrections[which], settings, part, parts)


def _drift(source: ModelStore, graph: GraphStore, job: Job) -> float | None:
    """How far this graph is from the one that the source was fitted on, from 0 to 1; None under other settings.

    Each run adds the change in the items' counts of likes, as a share of the likes.
    """
    info, old = source.info(), source.graph
    unfitted = {"max_drift"} if job.item_item.weight is None else {"max_drift", "weight"}
    fitted, wanted = (one.item_item.model_dump(exclude=unfitted) for one in (stored_job(source.run), job))
    if fitted != wanted or ("item-item-final" in info.files) != job.item_item.enabled:
        return None
    before, after = (one.item_degrees(True)[:, 0].astype(np.int64) for one in (old, graph))
    places = old.item_places(graph)
    shared = np.minimum(before[places >= 0], after[places[places >= 0]]).sum()
    change = (before.sum() + after.sum() - 2 * shared) / before.sum()
    # An earlier release did not note the drift, so its refreshed signal is of unknown age.
    return min(info.training.get(DRIFT, float("refreshed_from" in info.training)) + float(change), 1)


class _Blend(NamedTuple):
    model_weight: float
    item_item_weight: float
    sharpened: bool = False


def _weighted(context: Context, models: ModelStore, info: ModelInfo, timed: bool) -> ModelInfo:
    settings = context.job.item_item
    blends = [_Blend(*pair) for pair in (TIMED_WEIGHTS if timed else WEIGHTS)]
    if not settings.enabled or settings.weight is not None:
        blends = list(dict.fromkeys(_Blend(one[0], (settings.weight or 0) * settings.enabled) for one in blends))
    elif not timed:
        blends.append(_Blend(1.0, SHARPENED_WEIGHT, sharpened=True))
    chosen = blends[0]
    if len(blends) > 1:
        chosen, item_item = _best(context, models, info, blends)
        weights = f"model weight {chosen.model_weight:g} and item-item weight {chosen.item_item_weight:g}"
        context.emit(Notice(f"{weights}{', sharpened' * chosen.sharpened}, chosen on validation"))
        for which in context.kept if chosen.sharpened else ():
            if which != "selected":
                data = context.dataset(which)
                item_item = _sharpened(load_ranker(models, info, data, service=context.service), data)
            info = replace(info, files=info.files | models.write(f"item-item-{which}", item_item.arrays()))
    return replace(info, model_weight=chosen.model_weight, item_item_weight=chosen.item_item_weight)


def _best(context: Context, models: ModelStore, info: ModelInfo, blends: list[_Blend]) -> tuple[_Blend, Any]:
    """The blend that does best on validation, with its item-item model. The first is the usual one."""
    data, usual = context.dataset("selected"), blends[0]
    ranker = load_ranker(models, info, data, service=context.service)
    rankers = {
        blend: replace(
            ranker,
            model_weight=blend.model_weight,
            item_item_weight=blend.item_item_weight,
            item_item=_sharpened(ranker, data) if blend.sharpened else ranker.item_item,
        )
        for blend in blends
    }
    tallies = measure(rankers, data, context.job.train.validation_users)
    # Recall and NDCG at both cutoffs vote together, which is steadier than any one of them.
    merit = {blend: tally.accuracy[:, 2:].prod() ** 0.25 for blend, tally in tallies.items()}
    # Accuracy is flat near the best blend, so another must beat the usual one by more than the sample's noise.
    noise = 0.5 / max(tallies[usual].users, 1) ** 0.5
    best = max(merit, key=merit.__getitem__)
    chosen = best if merit[best] > merit[usual] * (1 + noise) else usual
    return chosen, rankers[chosen].item_item


def _sharpened(ranker: Ranker, data: Dataset) -> ItemItem:
    """In a task, since the driver may not have the vectors."""
    return next(data.map(_sharpened_here, [None], ranker))


def _sharpened_here(_: None, ranker: Ranker) -> ItemItem:
    assert ranker.item_item is not None and ranker.model.item_vectors is not None
    return ranker.item_item.sharpened(ranker.model.item_vectors.cpu().numpy())
