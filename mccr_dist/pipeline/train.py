"""The train stage: the encoder on the workers, then the item-item signal and its weight."""

import time
from dataclasses import asdict, dataclass, replace

import torch

from mccr_dist.config import Job
from mccr_dist.errors import DamagedFile, InputError, MccrError
from mccr_dist.graph.shards import GraphStore
from mccr_dist.model.build import blank_encoder, new_encoder
from mccr_dist.model.encoder import Encoder
from mccr_dist.monitoring.events import Notice
from mccr_dist.params.checkpoints import Checkpoints, select
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.item_signal import with_signals, with_signals_of
from mccr_dist.pipeline.models import (
    BOTH,
    PREFIXES,
    ModelInfo,
    ModelStore,
    Which,
    carried_over,
    misfit,
    sizes_of,
)
from mccr_dist.pipeline.opening import split_change
from mccr_dist.store.publishing import published
from mccr_dist.store.runs import RunFolder
from mccr_dist.training.memory import GIB, require_memory
from mccr_dist.training.progress import Progress
from mccr_dist.training.task import TrainingTask, micro_batches


@dataclass(frozen=True)
class Beginning:
    """The weights that training starts from: new ones, or those of `source` before its refit."""

    job: Job
    graph: GraphStore
    source: ModelStore | None = None

    def __call__(self) -> tuple[Encoder, Progress]:
        job = self.job
        if self.source is None:
            encoder = new_encoder(job.model, sizes_of(self.graph.info), job.seed)
            encoder.start_from(torch.tensor(self.graph.item_degrees(False), dtype=torch.float32))
            return encoder, Progress(job.train.max_steps)
        progress = Progress.warm(job.train, self.source.run.id, self.source.info().training["cold_steps"])
        return carried_over(self.source, "selected", self.graph, job.model, job.seed), progress


def train(context: Context, kept: tuple[Which, ...] = BOTH) -> None:
    """`kept` are the models to store; validation figures need only the selected one."""
    started = time.perf_counter()
    job, graph, engine, models = context.job, context.graph, context.engine, ModelStore(context.run)
    needed = require_memory(job, graph.info, blank_encoder(job.model, sizes_of(graph.info)), engine.worker_memory())
    context.emit(Notice(f"{graph.info.shards} shards, {engine.device()}, about {needed / GIB:.1f} GiB per worker"))
    if job.workers > (per_step := micro_batches(job, graph.info.shards)):
        context.warn(f"only {per_step} of {job.workers} workers have work; raise train.micro_batches and graph.shards")

    service = context.service = engine.parameter_service(Checkpoints(context.run / "checkpoints"))
    source = _warm_source(context)
    task = TrainingTask(job, graph, service, Beginning(job, graph, source))
    context.stop.defers = True
    try:
        engine.train(task, context.stop.requested)
    finally:
        context.stop.defers = False
    last = service.newest(context.emit)
    if last is None or not (progress := Progress(**last.notes["progress"])).finished:
        raise MccrError("The last checkpoint was lost. Run the same command with the same --run-id to resume.")

    files: dict[str, str] = {}
    for which in kept:
        files |= models.write(which, select(last.arrays, PREFIXES[which]))
    del last
    info = ModelInfo(job.model.model_dump(mode="json"), files, progress.step, 0, asdict(progress), 0)
    if job.item_item.enabled:
        info = with_signals(context, models, info, source, kept)
    models.commit(replace(info, seconds=time.perf_counter() - started))


def carry_model_over(context: Context, source: RunFolder) -> None:
    """A refresh's train stage: the published models on the new users and items, untrained."""
    started = time.perf_counter()
    job, graph, models, old = context.job, context.graph, ModelStore(context.run), ModelStore(source)
    if reason := misfit(old, graph, job.model):
        raise InputError(f"The model of run {source.id} cannot be reused: {reason}. Train a new one with `mccr run`.")
    files: dict[str, str] = {}
    for which in BOTH:
        weights = carried_over(old, which, graph, job.model, job.seed).state_dict()
        files |= models.write(which, {name: tensor.numpy() for name, tensor in weights.items()})
    training = asdict(Progress(0, old.info().training["cold_steps"])) | {"refreshed_from": source.id}
    info = ModelInfo(job.model.model_dump(mode="json"), files, 0, 0, training, 0)
    if job.item_item.enabled:
        info = with_signals_of(old, context, models, info, BOTH)
    models.commit(replace(info, seconds=time.perf_counter() - started))


def _warm_source(context: Context) -> ModelStore | None:
    if not context.job.train.warm_start:
        return None
    reason: str | None = "no run is published yet"
    try:
        if (run := published(context.run.output)) is not None:
            source, changed = ModelStore(run), split_change(context.job, run)
            reason = f"the {changed} has changed" if changed else misfit(source, context.graph, context.job.model)
            if reason is None:
                source.encoder("selected", source.info())
                context.emit(Notice(f"warm start from run {run.id}"))
                return source
    except (DamagedFile, InputError) as error:
        reason = str(error)
    context.warn(f"starting cold, not from the published model: {reason}")
    return None
