"""A run's item-item signal: fitting it or carrying it over from another run, and choosing its weight."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.graph.shards import GraphStore
from mccr_dist.monitoring.events import Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.evaluate import Variant, tally_variants
from mccr_dist.pipeline.inference import load_scorer
from mccr_dist.pipeline.models import ModelInfo, ModelStore, Which, matches, signal_carried_over
from mccr_dist.pipeline.opening import stored_job
from mccr_dist.ranking.item_item import fit_item_item

BLEND_WEIGHTS = (0, 0.1, 0.3, 0.75, 2)
USUAL_BLEND_WEIGHT = 0.75
DRIFT = "item_item_drift"
"""The key, among a model's training notes, of how far the ratings have moved since its signal was fitted."""


def with_signals(
    context: Context, models: ModelStore, info: ModelInfo, warm_from: ModelStore | None, kept: Sequence[Which]
) -> ModelInfo:
    """Store a signal beside each model. A warm start keeps the published ones until they have drifted too far."""
    try:
        if warm_from and (drift := _drift(warm_from, context.graph, context.job)) < context.job.item_item.max_drift:
            carried = _carried(warm_from, context, models, info, kept, drift)
            context.emit(Notice(f"item-item signal kept: the likes have changed by {drift:.1%} since it was fitted"))
            return carried
    except (DamagedFile, InputError) as error:
        context.warn(f"fitting the item-item signal anew, since the published one cannot be used: {error}")
    for entry in context.engine.map(_fit, kept, models, context.job):
        info = replace(info, files=info.files | entry)
    return replace(info, item_item_weight=_blend_weight(context, models, info))


def with_signals_of(
    source: ModelStore, context: Context, models: ModelStore, info: ModelInfo, kept: Sequence[Which]
) -> ModelInfo:
    """Store the signals that another run has, by this run's item indices, and take over their weight."""
    return _carried(source, context, models, info, kept, _drift(source, context.graph, context.job))


def _carried(
    source: ModelStore, context: Context, models: ModelStore, info: ModelInfo, kept: Sequence[Which], drift: float
) -> ModelInfo:
    old, settings, files = source.info(), context.job.item_item, dict(info.files)
    for which in kept:
        if signal := source.signal(which, old):
            moved = signal_carried_over(signal, source.graph, context.graph, settings.max_items)
            files |= models.write(f"item-item-{which}", asdict(moved))
    weight = old.item_item_weight if settings.weight is None else settings.weight
    return replace(info, files=files, item_item_weight=weight, training=info.training | {DRIFT: drift})


def _fit(which: Which, models: ModelStore, job: Job) -> dict[str, str]:
    graph = models.graph
    likes = (graph.shard(index).liked(which == "final", graph.info.items) for index in range(graph.info.shards))
    return models.write(f"item-item-{which}", vars(fit_item_item(likes, graph.info.items, job.item_item)))


def _drift(source: ModelStore, graph: GraphStore, job: Job) -> float:
    """How far this graph is from the one that the source's signal was fitted on, from 0 to 1.

    Each run adds the change in the items' counts of likes, as a share of the likes. Other settings count as 1.
    """
    info, old = source.info(), source.graph
    fitted, wanted = (one.item_item.model_dump(exclude={"max_drift"}) for one in (stored_job(source.run), job))
    if fitted != wanted or "item-item-final" not in info.files:
        return 1
    before, after = (one.item_degrees(True)[:, 0].astype(np.int64) for one in (old, graph))
    places = matches(old.items[columns.ITEM], graph.items[columns.ITEM])
    shared = np.minimum(before[places >= 0], after[places[places >= 0]]).sum()
    change = (before.sum() + after.sum() - 2 * shared) / before.sum()
    # An earlier release did not note the drift, so its refreshed signal is of unknown age.
    return min(info.training.get(DRIFT, float("refreshed_from" in info.training)) + float(change), 1)


def _blend_weight(context: Context, models: ModelStore, info: ModelInfo) -> float:
    if context.job.item_item.weight is not None:
        return context.job.item_item.weight
    scorer = load_scorer(context.engine, models, "selected", info, context.service)
    variants: dict[float, Variant] = {weight: {"signal_weight": weight} for weight in BLEND_WEIGHTS}
    tallies = tally_variants(context, scorer, variants, context.job.train.validation_users)
    # Recall and NDCG at both cutoffs vote together, which is steadier than any one of them.
    merit = {weight: tally.accuracy[:, 2:].prod() ** 0.25 for weight, tally in tallies.items()}
    # Accuracy is flat near the best weight, so another must beat the usual one by more than the noise of so few users.
    noise = 0.5 / max(tallies[0].users, 1) ** 0.5
    best = max(merit, key=merit.__getitem__)
    weight = best if merit[best] > merit[USUAL_BLEND_WEIGHT] * (1 + noise) else USUAL_BLEND_WEIGHT
    context.emit(Notice(f"item-item weight {weight:g}, chosen on validation"))
    return weight
