"""Running a job's stages in order, skipping those that are done."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.engines import trace
from mccr_dist.engines.local import LocalEngine
from mccr_dist.engines.start import open_engine
from mccr_dist.errors import DamagedFile, HeldBack, InputError, MccrError, RunTaken, Stopped
from mccr_dist.monitoring import events
from mccr_dist.monitoring.events import Emit, Outcome
from mccr_dist.monitoring.prometheus import exporter
from mccr_dist.operations.erasing import erase_forgotten
from mccr_dist.pipeline import run_state
from mccr_dist.pipeline.context import Context, StopRequest
from mccr_dist.pipeline.filters import Filters, dropped_requirements, filters_of, require_rankable, require_rule_columns
from mccr_dist.pipeline.reading import plan_reading, without_forgotten
from mccr_dist.pipeline.run_state import gather_metrics
from mccr_dist.pipeline.stage import EVALUATE, PREPARE, PUBLISH, RECOMMEND, STAGES, TRAIN, Stage
from mccr_dist.store import publishing
from mccr_dist.store.forgotten import Forgotten
from mccr_dist.store.formats import write_manifest
from mccr_dist.store.jobs import store_job
from mccr_dist.store.lease import leased
from mccr_dist.store.runs import RunFolder, new_run_id

_OUTCOMES: dict[type, Outcome] = {HeldBack: "held_back", InputError: "bad_input", Stopped: "stopped"}


@dataclass(frozen=True)
class RunResult:
    """What a run made.

    Attributes:
        run_id: The run's id, which resumes it.
        output: The output folder.
        topn: The folder of the lists.
        metrics: The content of metrics.json.
    """

    run_id: str
    output: str
    topn: str
    metrics: dict[str, Any]


def execute(job: Job, emit: Emit, stages: Sequence[Stage] = STAGES, refreshes: str | None = None) -> RunResult:
    """Run some stages. `refreshes` names the run whose model takes the place of training."""
    job = run_state.resolved(job, job.run_id or new_run_id())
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
                error.args = (f"{error} To resume, repeat the command with --run-id {job.run_id}.",)
            if isinstance(error, MccrError):
                with suppress(InputError):
                    error.run = RunFolder(run_state.output_of(job), str(job.run_id))
            raise
        if PUBLISH in stages:
            both(events.RunFinished("published", publishing.published_time(run_state.output_of(job))))
        return result


def _execute(job: Job, emit: Emit, stages: Sequence[Stage], refreshes: str | None, stop: StopRequest) -> RunResult:
    run = RunFolder(run_state.output_of(job), str(job.run_id))
    if not run.owns(run.root):
        raise InputError(f"{run.root} is a link, and a run stays inside its output. Use another --run-id.")
    record = run.record()
    todo = [stage for stage in stages if not stage.is_done(run)]
    for stage in STAGES[: STAGES.index(stages[0])]:
        if not stage.is_done(run):
            raise InputError(f"Run {run.id} has not been through {stage.name}. Run `mccr {stage.name}` first.")

    # Whatever can be refused early is, before a file is written or an engine starts.
    publishing.require_publishable(run.output)
    inputs = run_state.Inputs.pinned(run, record) if record else run_state.Inputs.listed(job)
    if record:
        job = run_state.as_begun(run, job)
        run_state.require_same_settings(run, job, whole=len(stages) == len(STAGES))
        if PREPARE in stages:
            inputs.require_unchanged(run, must_exist=PREPARE in todo)
        if refreshes and not record["refreshes"]:
            raise InputError(f"Run {run.id} is not a refresh. Resume it with `mccr run`, or use another --run-id.")
        refreshes = record["refreshes"]
    elif refreshes:
        for warning in run_state.review_refresh(job, RunFolder(run.output, refreshes)):
            emit(events.Notice(warning, warning=True))
    graph = GraphStore(run / "graph")
    reading = plan_reading(job, inputs.files) if PREPARE in todo else None
    require_rankable(job, reading.plan.views if reading else graph.info.views)
    if job.items.uri and not reading:
        require_rule_columns(job, graph.catalogue)
    forgotten = Forgotten.read(run.output)
    may_relist = RECOMMEND in stages and (RECOMMEND in todo or run_state.awaits_publishing(run))
    filters = filters_of(job) if may_relist else None

    with leased(run) as lease, ExitStack() as stack:
        if run.record() != record:
            raise RunTaken(f"Another process has just started or removed run {run.id}. Run the command again.")
        if filters and RECOMMEND not in todo and _withdraw_stale_lists(run, filters, emit):
            todo = [stage for stage in stages if stage in (*todo, RECOMMEND)]
        if record is None:
            run_state.create(run, job, inputs, refreshes)
        elif todo != [PUBLISH]:
            store_job(run, job)
        emit(events.Notice(f"{'resuming' if record else 'starting'} run {run.id} in {run.output}"))
        local = LocalEngine(job, emit)
        context = Context(job, run, graph, local, emit, stop, reading=reading, refreshes=refreshes)
        for stage in stages:
            started = time.perf_counter()
            erase_forgotten(run)
            if filters and RECOMMEND in todo and stage == next(later for later in todo if later != PREPARE):
                for warning in dropped_requirements(job):
                    context.warn(warning)
                for name, one in filters.items():
                    for warning in one.without(forgotten).review(graph, job.for_list(name).lists.unknown_users):
                        context.warn(f"list {name}: {warning}" if name else warning)
            if stage in todo:
                if not stage.manifest:
                    stack.close()
                elif context.engine is local:
                    context.engine = stack.enter_context(open_engine(job, emit))
                emit(events.StageStarted(stage.name))
                trace.mark("stage", name=stage.name)
                lease.renew()
                try:
                    stage.run(_context_for(stage, context))
                    if stage == PREPARE:
                        _require_read_whole(inputs, run)
                except InputError:
                    erase_forgotten(run)  # from what was read of an input that is then refused
                    raise
            else:
                emit(events.Notice(f"{stage.name} is already done"))
            _announce(job, run, stage, time.perf_counter() - started, stage in todo, emit)
            if stop.requested.is_set() and stage != stages[-1]:
                raise Stopped(f"Stopped after {stage.name}.")
        if PUBLISH not in stages and todo:
            write_manifest(run / "metrics.json", gather_metrics(job, run))
    return RunResult(run.id, run.output.uri, (run / "topn").uri, run.metrics() or gather_metrics(job, run))


def _context_for(stage: Stage, context: Context) -> Context:
    """Keep forgotten users out of what is read, and a damaged run out of a warm start."""
    if stage == PREPARE and context.reading and (forgotten := Forgotten.read(context.run.output)).hashes:
        context.reading, found = without_forgotten(context.reading, forgotten, context.engine)
        if found:
            context.warn(f"the input still has ratings of {found:,} forgotten users, which are dropped")
    job = context.job
    if stage == TRAIN and job.train.warm_start and not context.refreshes and (damage := _unreadable_ids(context.run)):
        context.warn(f"starting cold, not from the published model: {damage}")
        return replace(
            context, job=job.model_copy(update={"train": job.train.model_copy(update={"warm_start": False})})
        )
    return context


def _unreadable_ids(run: RunFolder) -> DamagedFile | None:
    """A warm start matches the published run's ids to this run's, on workers that could only fail."""
    try:
        if source := publishing.published(run.output):
            graph = GraphStore(source / "graph")
            graph.item_places(graph)
            graph.all_user_ids()
    except DamagedFile as error:
        return error
    return None


def _withdraw_stale_lists(run: RunFolder, filters: dict[str | None, Filters], emit: Emit) -> bool:
    """Lists that wait to be published must follow the filter files as they are now."""
    changed = any((run.lists_manifest(name) or {}).get("filters", {}) != one.digests() for name, one in filters.items())
    stale = changed and publishing.withdraw(run)
    if stale:
        emit(events.Notice("a filter file has changed since the lists were written, so they are written again"))
    return stale


def _require_read_whole(inputs: run_state.Inputs, run: RunFolder) -> None:
    """A file that was rewritten while it was read leaves a graph of neither version."""
    try:
        inputs.require_unchanged(run, must_exist=False)
    except InputError:
        run.remove(PREPARE.files, "graph/")
        raise


def _announce(job: Job, run: RunFolder, stage: Stage, seconds: float, ran: bool, emit: Emit) -> None:
    """Say what a stage found, whether it ran now or in an earlier attempt."""
    metrics = gather_metrics(job, run)
    if stage == PREPARE and not ran:
        emit(events.RowsRead(*(metrics["input"][name] for name in ("rows", "rejected", "duplicates"))))
    elif stage == EVALUATE:
        emit(events.Evaluated(metrics["validation"]["systems"], metrics["validation"].get("rmse", {})))
        if found := metrics.get("outcomes"):
            emit(events.OutcomesMeasured.of(found))
    elif stage == RECOMMEND and not ran:
        emit(events.UsersScored(*(metrics["lists"][name] for name in ("users", "fallback", "users"))))
    emit(events.StageFinished(stage.name, metrics["seconds"].get(stage.name, seconds)))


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
