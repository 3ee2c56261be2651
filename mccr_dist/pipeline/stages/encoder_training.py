"""Training a graph encoder on the engine's workers, from new weights or from the published ones."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from mccr_dist.config import Job, build_job
from mccr_dist.config.effects import changed_keys
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError, MccrError
from mccr_dist.models.base import Fitted, Model, Which
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.graph_model import GraphModel
from mccr_dist.models.registry import model_of
from mccr_dist.models.store import PREFIXES, ModelStore
from mccr_dist.monitoring.events import Notice, ignore
from mccr_dist.params.checkpoints import Checkpoints, select
from mccr_dist.params.service import ParameterService
from mccr_dist.pipeline.context import Context
from mccr_dist.store.formats import Arrays, from_stored
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.publishing import published
from mccr_dist.store.runs import RunFolder
from mccr_dist.training.memory import GIB, require_memory
from mccr_dist.training.progress import Progress
from mccr_dist.training.task import TrainingTask, micro_batches, shards_tables, steps_per_pass

COLD_GROWTH = 1.25
# A window's validation is noisy, and an early model that wins by luck would cut the refit short.
TIMED_STEPS = 60
_LOST = "The last checkpoint was lost. Run the same command with the same --run-id to resume."
_NOT_BY_TIME = ("train.target_share", "train.batch_size", "train.hold_out", "model.item_bias", "model.bias_prior")


@dataclass(frozen=True)
class Initializer:
    """The weights that training starts from: new ones, or those of `source`.

    A warm selection goes on from the selected model, which has seen no validation row, and its refit from the final.
    """

    job: Job
    graph: GraphStore
    source: ModelStore | None = None

    @property
    def model(self) -> GraphModel:
        return cast(GraphModel, model_of(self.job.model))

    def __call__(self, refit: bool = False) -> tuple[Encoder, Progress]:
        job, source = self.job, self.source
        if source is None:
            encoder = self.model.new(self.graph.info, job.seed)
            likes = torch.tensor(self.graph.item_degrees(refit), dtype=torch.float32)
            encoder.start_from(likes, torch.tensor(self.graph.categories[1]))
            self.model.prefit(encoder, self.graph, refit)
            least = max(job.train.min_steps, TIMED_STEPS) * encoder.timed
            first = min(max(least, steps_per_pass(job, self.graph.info.shards)), job.train.max_steps)
            return encoder, Progress(
                job.train.max_steps, cold_ratings=sum(self.graph.info.shard_ratings), first_eligible=first
            )
        info = source.info()
        stored = source.weights("final" if refit else "selected", info)
        weights = self.model.carried_over(stored, source.graph, self.graph, job.seed)
        progress = from_stored(Progress, info.training).warm(job.train, source.run.id)
        return self.model.trained(weights, self.graph.info), progress


def train_encoder(context: Context, source: ModelStore | None) -> Fitted:
    job, graph, engine = context.job, context.graph, context.engine
    begin = Initializer(job, graph, source)
    blank = begin.model.blank(graph.info)
    needed = require_memory(job, graph.info, blank, engine.worker_memory(), engine.gpu_memory())
    usual = build_job({"preset": job.preset, "model.encoder": job.model.encoder, "loss.kind": job.loss.kind})
    if unused := [key for key in changed_keys(usual, job) if key in _NOT_BY_TIME and blank.timed]:
        context.warn(f"no effect, since the model is trained by time: {', '.join(unused)}")
    tables = ", sharded tables" * shards_tables(job, blank)
    context.emit(
        Notice(f"{graph.info.shards} shards{tables}, {engine.device()}, about {needed / GIB:.1f} GiB per worker")
    )
    if job.workers > (per_step := micro_batches(job, graph.info.shards)):
        context.warn(f"only {per_step} of {job.workers} workers have work; raise train.micro_batches and graph.shards")
    if job.train.max_steps < (needed := steps_per_pass(job, graph.info.shards)):
        context.warn(f"some users are never trained on, since that takes {needed} steps; raise train.max_steps")

    service = context.service = engine.parameter_service(Checkpoints(context.run / "checkpoints"))
    context.stop.defers = True
    try:
        engine.train(TrainingTask(job, graph, service, begin), context.stop.requested)
    finally:
        context.stop.defers = False
    notes = service.checkpoints.newest_notes()
    if notes is None or not (progress := from_stored(Progress, notes["progress"])).finished:
        raise MccrError(_LOST)
    return Fitted(partial(_trained, service, progress.step, context.kept), asdict(progress))


def _trained(service: ParameterService, version: int, kept: Sequence[Which]) -> dict[Which, Arrays]:
    last = service.newest(ignore, tuple(PREFIXES[which] for which in kept))
    if last is None or last.number != version:
        raise MccrError(_LOST)
    return {which: select(last.arrays, PREFIXES[which]) for which in kept}


def warm_source(context: Context) -> ModelStore | None:
    """The published run, where the job asks for a warm start and that run's model fits."""
    if not context.job.train.warm_start:
        return None
    reason: str | None = "no run is published yet"
    try:
        if (run := _source_run(context)) is not None:
            source, changed = ModelStore(run), context.job.split_change(stored_job(run))
            reason = f"the {changed} has changed" if changed else incompatibility(source, context)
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


def incompatibility(source: ModelStore, context: Context) -> str | None:
    """Why a stored model cannot be carried over to this run's graph and settings; None where it can."""
    old, new = source.graph.info, context.graph.info
    if old.views != new.views:
        return f"its criteria are {old.criteria}, and now they are {new.criteria}"
    kinds = (
        old.summary.get("split", stored_job(source.run).split.kind),
        new.summary.get("split", context.job.split.kind),
    )
    if kinds[0] != kinds[1]:
        return f"its split was of kind {kinds[0]}, and now it is {kinds[1]}"

    def shapes(model: Model, timed: bool) -> tuple[Any, ...]:
        tensors = (
            model.blank(replace(old, timed=timed, categories=0)).state_dict() if isinstance(model, GraphModel) else {}
        )
        return type(model), {name: tensor.shape for name, tensor in tensors.items()}

    same = shapes(source.info().model, old.timed) == shapes(model_of(context.job.model), new.timed)
    return None if same else "its model has another shape"
