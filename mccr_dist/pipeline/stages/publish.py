"""The last stage: metrics.json, the checks, the report, and then latest.json."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, HeldBack, InputError, MccrError
from mccr_dist.evaluation.checks import Metrics, run_checks
from mccr_dist.monitoring.events import Checked, Emit, Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.run_state import gather_metrics, stored_job
from mccr_dist.pipeline.stage import RUN_FILES
from mccr_dist.pipeline.stages.report import write_report
from mccr_dist.store import publishing
from mccr_dist.store.formats import read_table, write_manifest
from mccr_dist.store.lists import part_name
from mccr_dist.store.runs import RunFolder

_COMPARED_SHARDS = 2


def publish(context: Context) -> None:
    job, run, emit = context.job, context.run, context.emit
    metrics = gather_metrics(job, run)
    try:
        pointer = publishing.read_pointer(run.output)
    except DamagedFile as error:
        pointer = None
        emit(Notice(f"no run to compare with, and latest.json will be replaced: {error}", warning=True))
    current = RunFolder(run.output, pointer["run"]) if pointer else None
    if pointer and current == run and "checks" in (run.metrics() or {}):
        since = f"run {run.id} has been published since {pointer['published'][:19]}Z"
        emit(Notice(f"{since}, so nothing new was made; new lists need a new run id", warning=True))
        return _tidy(job, run, emit)
    previous, change = _compared(current, run, emit) if current and current != run else (None, None)
    checks = run_checks(metrics, previous, job.checks)
    failed = [f"{name}: {check.detail}" for name, check in checks.items() if check.passed is False]
    metrics["lists"]["change"] = change
    metrics |= {"checks": {name: asdict(check) for name, check in checks.items()}, "forced": bool(failed) and job.force}
    write_manifest(run / "metrics.json", metrics)
    write_report(run, metrics, emit)
    emit(Checked({name: check.passed is not False for name, check in checks.items()}))
    publishing.require_not_older(run, (run.record() or {})["started"], pointer)
    if failed and not job.force:
        raise HeldBack(
            f"Run {run.id} was held back, and latest.json is unchanged. {'; '.join(failed)}. "
            f"See {run / 'report.html'}. To publish all the same, repeat with --run-id {run.id} --force."
        )
    for failure in failed:
        emit(Notice(f"publishing by force, in spite of {failure}", warning=True))
    publishing.publish(run)
    _tidy(job, run, emit)


def _compared(current: RunFolder, run: RunFolder, emit: Emit) -> tuple[Metrics | None, dict[str, Any] | None]:
    """The published run's figures, and the change since its lists. Damage to one part turns off no check."""
    previous = change = None
    with suppress(DamagedFile):
        previous = current.metrics()
    try:
        if not _is_whole(previous):
            previous = gather_metrics(stored_job(current), current)
        change = _change(current, run)
    except (DamagedFile, InputError) as error:
        emit(Notice(f"the published run {current.id} cannot be compared with in full: {error}", warning=True))
    return previous if _is_whole(previous) else None, change


def _is_whole(metrics: Metrics | None) -> bool:
    return metrics is not None and {"input", "validation"} <= metrics.keys()


def _tidy(job: Job, run: RunFolder, emit: Emit) -> None:
    """The lists are out, so a failure here is only a warning."""
    try:
        if job.retention.keep_runs and (
            removed := publishing.remove_old_runs(run.output, job.retention.keep_runs, RUN_FILES)
        ):
            emit(Notice(f"removed old runs: {', '.join(removed)}"))
    except (MccrError, OSError) as error:
        emit(Notice(f"old runs were not removed: {error}", warning=True))


def _change(before: RunFolder, after: RunFolder) -> dict[str, Any] | None:
    """The share of listed items that are new, for the users of the first shards who have a list in both runs."""

    def pairs(run: RunFolder) -> pa.Table:
        shards = range(min(GraphStore(run / "graph").info.shards, _COMPARED_SHARDS))
        names = [columns.USER, columns.ITEM]
        table = pa.concat_tables(read_table(run / f"topn/{part_name(index)}", names) for index in shards)
        return table.cast(pa.schema([(name, pa.string()) for name in names]))

    old = pairs(before)
    new = pairs(after).join(old.group_by(columns.USER).aggregate([]), columns.USER, join_type="left semi")
    if not len(new):
        return None
    fresh = new.join(old, [columns.USER, columns.ITEM], join_type="left anti")
    return {"against": before.id, "users": len(new[columns.USER].unique()), "new_share": len(fresh) / len(new)}
