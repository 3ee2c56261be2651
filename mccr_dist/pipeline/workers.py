"""Training a graph encoder on the engine's workers, from new weights or from the published ones."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from mccr_dist.config import build_job
from mccr_dist.config.effects import changed_keys
from mccr_dist.errors import MccrError
from mccr_dist.models.base import Fitted, Which
from mccr_dist.models.store import PREFIXES, ModelStore
from mccr_dist.monitoring.events import Notice, ignore
from mccr_dist.params.checkpoints import Checkpoints, select
from mccr_dist.params.service import ParameterService
from mccr_dist.pipeline.context import Context
from mccr_dist.store.formats import Arrays, from_stored
from mccr_dist.training.initial import Initializer
from mccr_dist.training.memory import GIB, require_memory, room_to_copy
from mccr_dist.training.portions import divisible
from mccr_dist.training.progress import Progress
from mccr_dist.training.task import TrainingTask, micro_batches, shards_tables, steps_per_pass

_LOST = "The last checkpoint was lost. Run the same command with the same --run-id to resume."
_NOT_BY_TIME = ("train.target_share", "train.batch_size", "train.hold_out", "model.item_bias", "model.bias_prior")


def train_encoder(context: Context, source: ModelStore | None) -> Fitted:
    job, graph, engine = context.job, context.graph, context.engine
    begin = Initializer(job, graph, source)
    blank = begin.model.blank(graph.info)
    memory, gpu = engine.worker_memory(), engine.gpu_memory()
    needed = require_memory(job, graph.info, blank, memory, gpu)
    room = room_to_copy(job, graph.info, blank, memory, on_gpu=gpu is not None)
    usual = build_job({"preset": job.preset, "model.encoder": job.model.encoder, "loss.kind": job.loss.kind})
    if unused := [key for key in changed_keys(usual, job) if key in _NOT_BY_TIME and blank.timed]:
        context.warn(f"no effect, since the model is trained by time: {', '.join(unused)}")
    tables = ", sharded tables" * shards_tables(job, blank)
    context.emit(
        Notice(f"{graph.info.shards} shards{tables}, {engine.device()}, about {needed / GIB:.1f} GiB per worker")
    )
    if job.workers > (per_step := micro_batches(job, graph.info.shards)) and not divisible(job, blank):
        context.warn(f"only {per_step} of {job.workers} workers have work; raise train.micro_batches and graph.shards")
    if job.train.max_steps < (steps := steps_per_pass(job, graph.info.shards)):
        context.warn(f"some users are never trained on, since that takes {steps} steps; raise train.max_steps")

    service = context.service = engine.parameter_service(Checkpoints(context.run / "checkpoints"))
    context.stop.defers = True
    try:
        engine.train(TrainingTask(job, graph, service, begin, room), context.stop.requested, needed)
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
