"""The earlier run that a refresh or a warm start draws on."""

from dataclasses import replace
from typing import Any

from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.models.base import Model
from mccr_dist.models.registry import model_of
from mccr_dist.models.store import PREFIXES, ModelStore
from mccr_dist.monitoring.events import Notice
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.pipeline.context import Context
from mccr_dist.store.formats import from_stored
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.publishing import published
from mccr_dist.store.runs import RunFolder
from mccr_dist.training.progress import Progress

COLD_GROWTH = 1.25


def source_of(context: Context, model: Model) -> ModelStore | None:
    """None for a cold start.

    Raises:
        InputError: The run is a refresh, and the model that it is to reuse does not fit.
    """
    if not context.refreshes:
        return _warm_source(context) if model.warm_starts else None
    source = ModelStore(RunFolder(context.run.output, context.refreshes))
    if reason := _incompatibility(source, context):
        raise InputError(f"The model of run {source.run.id} cannot be reused: {reason}. Train one with `mccr run`.")
    return source


def _warm_source(context: Context) -> ModelStore | None:
    """The published run, where the job asks for a warm start and that run's model fits."""
    if not context.job.train.warm_start:
        return None
    reason: str | None = "no run is published yet"
    try:
        if (run := _source_run(context)) is not None:
            source, changed = ModelStore(run), context.job.split_change(stored_job(run))
            reason = f"the {changed} has changed" if changed else _incompatibility(source, context)
            if reason is None and (due := _cold_start_due(source, context)):
                context.emit(Notice(f"starting cold, as is due {due}"))
                return None
            if reason is None:
                context.aside(_require_whole, source)
                context.emit(Notice(f"warm start from run {run.id}"))
                return source
    except (DamagedFile, InputError) as error:
        reason = str(error)
    context.warn(f"starting cold, not from the published model: {reason}")
    return None


def _require_whole(source: ModelStore) -> None:
    for which in PREFIXES:
        source.weights(which, source.info())


def _source_run(context: Context) -> RunFolder | None:
    """A run that is resumed keeps to the source that it began with, whatever has been published since."""
    if (notes := Checkpoints(context.run / "checkpoints").newest_notes()) is None:
        return published(context.run.output)
    began_with = notes["progress"]["warm_from"]
    return RunFolder(context.run.output, began_with) if began_with else None


def _cold_start_due(source: ModelStore, context: Context) -> str | None:
    last, most = from_stored(Progress, source.info().training), context.job.train.max_warm_runs
    if most and last.warm_runs >= most:
        return f"after {last.warm_runs} warm starts"
    if most and sum(context.graph.info.shard_ratings) > COLD_GROWTH * last.cold_ratings > 0:
        return "now that the ratings have grown by a quarter"
    return None


def _incompatibility(source: ModelStore, context: Context) -> str | None:
    """Why a stored model cannot be carried over to this run's graph and settings; None where it can."""
    old, new = source.graph.info, context.graph.info
    if old.views != new.views:
        return f"its criteria are {old.criteria}, and now they are {new.criteria}"
    if old.kinds != new.kinds:
        return f"its kinds of event are {old.kinds}, and now they are {new.kinds}"
    kinds = (
        old.summary.get("split", stored_job(source.run).split.kind),
        new.summary.get("split", context.job.split.kind),
    )
    if kinds[0] != kinds[1]:
        return f"its split was of kind {kinds[0]}, and now it is {kinds[1]}"

    def shapes(model: Model, timed: bool) -> tuple[type, dict[str, Any]]:
        return type(model), model.shapes(replace(old, timed=timed, categories=0))

    same = shapes(source.info().model, old.timed) == shapes(model_of(context.job.model), new.timed)
    return None if same else "its model has another shape"
