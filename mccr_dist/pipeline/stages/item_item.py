"""A run's item-item model: fitting it or carrying it over from another run, and choosing its weight."""

from dataclasses import asdict, replace

import numpy as np

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.models.base import Which
from mccr_dist.models.item_item import fit_item_item
from mccr_dist.monitoring.events import Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.model_store import ModelInfo, ModelStore
from mccr_dist.pipeline.run_state import stored_job
from mccr_dist.pipeline.scoring import load_ranker, measure

BLEND_WEIGHTS = (0, 0.1, 0.3, 0.75, 2)
USUAL_BLEND_WEIGHT = 0.75
DRIFT = "item_item_drift"
"""The key, among a model's training notes, of how far the ratings have moved since its item-item model was fitted."""


def with_item_item(context: Context, info: ModelInfo, source: ModelStore | None) -> ModelInfo:
    """Store an item-item model beside each model.

    A refresh keeps those of the `source`, and so does a warm start until they have drifted too far.
    """
    models, job = ModelStore(context.run), context.job
    try:
        drift = _drift(source, context.graph, job) if source else None
        if source and drift is not None and (context.refreshes or drift < job.item_item.max_drift):
            carried = _carried(source, context, info, drift)
            context.emit(Notice(f"item-item signal kept: the likes have changed by {drift:.1%} since it was fitted"))
            return carried
    except (DamagedFile, InputError) as error:
        context.warn(f"fitting the item-item signal anew, since the published one cannot be used: {error}")
    for entry in context.engine.map(_fit, context.kept, models, job):
        info = replace(info, files=info.files | entry)
    weight = job.item_item.weight
    return replace(info, item_item_weight=_blend_weight(context, models, info) if weight is None else weight)


def _carried(source: ModelStore, context: Context, info: ModelInfo, drift: float) -> ModelInfo:
    old, settings, files = source.info(), context.job.item_item, dict(info.files)
    for which in context.kept:
        if stored := source.item_item(which, old):
            moved = stored.carried_over(source.graph, context.graph, settings.max_items)
            files |= ModelStore(context.run).write(f"item-item-{which}", asdict(moved))
    weight = old.item_item_weight if settings.weight is None else settings.weight
    return replace(info, files=files, item_item_weight=weight, training=info.training | {DRIFT: drift})


def _fit(which: Which, models: ModelStore, job: Job) -> dict[str, str]:
    graph = models.graph
    fitted = fit_item_item(graph.likes(which == "final"), graph.info.items, job.item_item)
    return models.write(f"item-item-{which}", asdict(fitted))


def _drift(source: ModelStore, graph: GraphStore, job: Job) -> float | None:
    """How far this graph is from the one that the source was fitted on, from 0 to 1; None under other settings.

    Each run adds the change in the items' counts of likes, as a share of the likes.
    """
    info, old = source.info(), source.graph
    unfitted = {"max_drift"} if job.item_item.weight is None else {"max_drift", "weight"}
    fitted, wanted = (one.item_item.model_dump(exclude=unfitted) for one in (stored_job(source.run), job))
    if fitted != wanted or "item-item-final" not in info.files:
        return None
    before, after = (one.item_degrees(True)[:, 0].astype(np.int64) for one in (old, graph))
    places = old.item_places(graph)
    shared = np.minimum(before[places >= 0], after[places[places >= 0]]).sum()
    change = (before.sum() + after.sum() - 2 * shared) / before.sum()
    # An earlier release did not note the drift, so its refreshed signal is of unknown age.
    return min(info.training.get(DRIFT, float("refreshed_from" in info.training)) + float(change), 1)


def _blend_weight(context: Context, models: ModelStore, info: ModelInfo) -> float:
    data = context.dataset("selected")
    ranker = load_ranker(models, info, data, service=context.service)
    rankers = {weight: replace(ranker, item_item_weight=weight) for weight in BLEND_WEIGHTS}
    tallies = measure(rankers, data, context.job.train.validation_users)
    # Recall and NDCG at both cutoffs vote together, which is steadier than any one of them.
    merit = {weight: tally.accuracy[:, 2:].prod() ** 0.25 for weight, tally in tallies.items()}
    # Accuracy is flat near the best weight, so another must beat the usual one by more than the noise of so few users.
    noise = 0.5 / max(tallies[0].users, 1) ** 0.5
    best = max(merit, key=merit.__getitem__)
    weight = best if merit[best] > merit[USUAL_BLEND_WEIGHT] * (1 + noise) else USUAL_BLEND_WEIGHT
    context.emit(Notice(f"item-item weight {weight:g}, chosen on validation"))
    return weight
