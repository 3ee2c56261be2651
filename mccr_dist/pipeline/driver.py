"""Running a job's stages in order, skipping those that are done."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mccr_dist.config import Job
from mccr_dist.errors import HeldBack, InputError, RunTaken, Stopped
from mccr_dist.graph.shards import GraphStore
from mccr_dist.monitoring import events
from mccr_dist.monitoring.events import Emit, Outcome, Stage
from mccr_dist.monitoring.prometheus import exporter
from mccr_dist.pipeline import opening
from mccr_dist.pipeline.context import Context, StopRequest
from mccr_dist.pipeline.engine import open_engine
from mccr_dist.pipeline.filters import Filters, require_rankable
from mccr_dist.pipeline.prepare import Reading, plan_reading, prepare
from mccr_dist.pipeline.publish import gather_metrics, publish
from mccr_dist.store import publishing
from mccr_dist.store.formats import write_manifest
from mccr_dist.store.lease import leased
from mccr_dist.store.runs import RunFolder, new_run_id

STAGES: tuple[Stage, ...] = ("prepare", "train", "evaluate", "recommend", "publish")
_OUTCOMES: dict[type, Outcome] = {HeldBack: "held_back", InputError: "bad_input", Stopped: "stopped"}


@dataclass(frozen=True)
class RunResult:
    """`topn` is the folder of the lists, and `metrics` the content of metrics.json."""

    run_id: str
    output: str
    topn: str
    metrics: dict[str, Any]


def execute(job: Job, emit: Emit, stages: Sequence[Stage] = STAGES, refreshes: str | None = None) -> RunResult:
    """Run some stages. `refreshes` names the run whose model takes the place of training."""
    job = opening.resolved(job, job.run_id or new_run_id())
    with exporter(job.monitoring) as export:

        def both(event: events.Event) -> None:
            emit(event)
            export(event)

        try:
            with stopping_on_sigterm() as stop:
                result = _execute(job, both, stages, refreshes, stop)
        except BaseException as error:
            both(events.RunFinished(_OUTCOMES.get(type(error), "failed")))
            if isinstance(error, Stopped):
                raise Stopped(f"{error} To resume, repeat the command with --run-id {job.run_id}.") from error
            raise
        if "publish" in stages:
            both(events.RunFinished("published", publishing.published_time(opening.output_of(job))))
        return result


def _execute(job: Job, emit: Emit, stages: Sequence[Stage], refreshes: str | None, stop: StopRequest) -> RunResult:
    run = RunFolder(opening.output_of(job), str(job.run_id))
    record = run.record()
    todo = [stage for stage in stages if stage == "publish" or not opening.is_done(run, stage)]
    for stage in STAGES[: STAGES.index(stages[0])]:
        if not opening.is_done(run, stage):
            raise InputError(f"Run {run.id} has not been through {stage}. Run `mccr {stage}` first.")

    # Whatever can be refused early is, before a file is written or an engine starts.
    opening.require_publishable(run.output)
    inputs = opening.Inputs.pinned(run, record) if record else opening.Inputs.listed(job)
    if record:
        opening.require_same_settings(run, job, whole=len(stages) == len(STAGES))
        if "prepare" in stages:
            inputs.require_unchanged(run, must_exist="prepare" in todo)
        if refreshes and not record["refreshes"]:
            raise InputError(f"Run {run.id} is not a refresh. Resume it with `mccr run`, or use another --run-id.")
        refreshes = record["refreshes"]
    elif refreshes and (changed := opening.split_change(job, RunFolder(run.output, refreshes))):
        raise InputError(f"A refresh keeps the published run's {changed}. Leave it unset, or train with `mccr run`.")
    graph = GraphStore(run / "graph")
    reading = plan_reading(job, *inputs.files.values()) if "prepare" in todo else None
    require_rankable(job, reading.plan.views if reading else graph.info.views)
    filters = Filters.read(job) if "recommend" in todo else None

    with leased(run) as lease, ExitStack() as stack:
        if run.record() != record:
            raise RunTaken(f"Another process has just started or removed run {run.id}. Run the command again.")
        if record is None:
            opening.create(run, job, inputs, refreshes)
        elif todo != ["publish"]:
            opening.store_job(run, job)
        emit(events.Notice(f"{'resuming' if record else 'starting'} run {run.id} in {run.output}"))
        context = None
        for stage in stages:
            started = time.perf_counter()
            if filters and stage == next(later for later in todo if later != "prepare"):
                for warning in filters.review(graph, job.lists.unknown_users):
                    emit(events.Notice(warning, warning=True))
            if stage not in todo:
                emit(events.Notice(f"{stage} is already done"))
            elif stage == "publish":
                stack.close()
                emit(events.StageStarted(stage))
                lease.renew()
                publish(job, run, emit)
            else:
                context = context or Context(job, run, graph, stack.enter_context(open_engine(job, emit)), emit, stop)
                emit(events.StageStarted(stage))
                lease.renew()
                _run_stage(context, stage, reading, filters, refreshes)
                if stage == "prepare":
                    _require_read_whole(inputs, run)
            _announce(job, run, stage, time.perf_counter() - started, stage in todo, emit)
            if stop.requested.is_set() and stage != stages[-1]:
                raise Stopped(f"Stopped after {stage}.")
        if "publish" not in stages and todo:
            write_manifest(run / "metrics.json", gather_metrics(job, run))
    return RunResult(run.id, run.output.uri, (run / "topn").uri, run.metrics() or gather_metrics(job, run))


def _run_stage(
    context: Context, stage: Stage, reading: Reading | None, filters: Filters | None, refreshes: str | None
) -> None:
    if stage == "prepare" and reading:
        return prepare(context, reading)
    # These import torch, which takes seconds that a refusal should not wait for.
    from mccr_dist.pipeline import evaluate, recommend, train

    if stage == "train" and refreshes:
        train.carry_model_over(context, RunFolder(context.run.output, refreshes))
    elif stage == "train":
        train.train(context)
    elif stage == "evaluate":
        evaluate.evaluate(context)
    elif filters:
        recommend.recommend(context, filters)


def _require_read_whole(inputs: opening.Inputs, run: RunFolder) -> None:
    """A file that was rewritten while it was read leaves a graph of neither version."""
    try:
        inputs.require_unchanged(run, must_exist=False)
    except InputError:
        run.remove("graph/")
        raise


def _announce(job: Job, run: RunFolder, stage: Stage, seconds: float, ran: bool, emit: Emit) -> None:
    """Say what a stage found, whether it ran now or in an earlier attempt."""
    metrics = gather_metrics(job, run)
    if stage == "prepare" and not ran:
        emit(events.RowsRead(*(metrics["input"][name] for name in ("rows", "rejected", "duplicates"))))
    elif stage == "evaluate":
        emit(events.Evaluated(metrics["validation"]["systems"]))
    elif stage == "recommend" and not ran:
        emit(events.UsersScored(*(metrics["lists"][name] for name in ("users", "fallback", "users"))))
    emit(events.StageFinished(stage, metrics["seconds"].get(stage, seconds)))


@contextmanager
def stopping_on_sigterm() -> Iterator[StopRequest]:
    stop = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(number: int, frame: object) -> None:
        first = not stop.requested.is_set()
        stop.requested.set()
        if first and not stop.defers:
            raise Stopped("Stopped by SIGTERM.")

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield stop
    except Exception as error:
        # A library may have wrapped the exception, or lost the processes that got the signal too.
        if stop.requested.is_set() and not isinstance(error, Stopped):
            raise Stopped("Stopped by SIGTERM.") from error
        raise
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
