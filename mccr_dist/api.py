"""Running jobs from Python. The commands are thin layers over these."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from mccr_dist.config import Job, build_job
from mccr_dist.config.loading import merge, read_job_file
from mccr_dist.errors import InputError
from mccr_dist.monitoring.console import console_progress
from mccr_dist.monitoring.events import Emit, Stage, ignore
from mccr_dist.pipeline import opening
from mccr_dist.pipeline.driver import STAGES, RunResult, execute
from mccr_dist.store import Location
from mccr_dist.store.publishing import require_published
from mccr_dist.store.runs import RunFolder, all_runs

if TYPE_CHECKING:
    from mccr_dist.pipeline.compare import Comparison
    from mccr_dist.pipeline.tune import Search

JobSource = Job | Mapping[str, Any] | str | os.PathLike[str] | None


def run(job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """Run the whole job and publish its lists.

    `job` is a job file, or its content; keywords are job keys that override it, such as `input="ratings.csv"` or
    `train={"max_steps": 100}`. `progress` is whether to report on stderr, or a function that is given every event.
    Raises InputError, HeldBack or another `MccrError`.
    """
    return _execute(build_job(_content(job), settings), progress, STAGES)


def run_stage(stage: Stage, job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """One stage of the run that `run_id` names, by default the newest; settings default to that run's.

    `prepare` with an input and no `run_id` starts a new run. `recommend` also evaluates if need be, and publishes.
    """
    asked = merge(_content(job), settings)
    stages: Sequence[Stage] = STAGES[2:] if stage == "recommend" else (stage,)
    output, run_id = _output(asked), asked.get("run_id")
    if stage == "prepare" and not run_id and "uri" in (asked.get("input") or {}):
        return _execute(build_job(asked), progress, stages)
    found = RunFolder(output, str(run_id)) if run_id else next(reversed(all_runs(output)), None)
    if found is not None and found.record():
        return _execute(build_job(_inherited(found, asked), asked, {"run_id": found.id}), progress, stages)
    if stage != "prepare":
        raise InputError(f"{output} has no run {run_id or 'yet'}. Start one with `mccr prepare` or `mccr run`.")
    return _execute(build_job(asked), progress, stages)


def refresh(job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """A new run from new ratings and the published model, with no training. Settings default to the published run's."""
    asked = merge(_content(job), settings)
    source = require_published(_output(asked))
    return _execute(build_job(_inherited(source, asked), asked), progress, STAGES, source.id)


def compare(
    job: JobSource = None,
    *,
    variants: Sequence[str] = (),
    seeds: int = 3,
    ease: bool = True,
    progress: bool | Emit = True,
    **settings: Any,
) -> "Comparison":
    """Popularity, EASE and the variants, by default the job itself, on the validation rows of one split."""
    from mccr_dist.pipeline import compare

    names = [variants] if isinstance(variants, str) else variants
    with _watching(progress) as emit:
        return compare.compare(merge(_content(job), settings), names, seeds, ease, emit)


def tune(
    job: JobSource = None,
    *,
    trials: int = 30,
    parallel: int | None = None,
    keep: Sequence[str] = (),
    write: str | os.PathLike[str] | None = None,
    progress: bool | Emit = True,
    **settings: Any,
) -> "Search":
    """Search all but the keys or sections in `keep` for the best validation NDCG@20; `write` names a new job file."""
    from mccr_dist.pipeline import tune

    kept, file = [keep] if isinstance(keep, str) else keep, os.fspath(write) if write else None
    with _watching(progress) as emit:
        return tune.tune(merge(_content(job), settings), trials, parallel, kept, file, emit)


def _content(job: JobSource) -> Mapping[str, Any]:
    if isinstance(job, Job):
        return job.model_dump(mode="json")
    return job if isinstance(job, Mapping) else read_job_file(job)


def _output(asked: Mapping[str, Any]) -> Location:
    job = build_job({key: asked[key] for key in ("output", "storage") if key in asked})
    return opening.output_of(job)


def _inherited(source: RunFolder, asked: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's settings, less those that held for that attempt only and those that a new preset decides."""
    settings = opening.stored_settings(source)
    dropped = ["run_id", "force", "address"]
    if not source.output.is_local:  # the run may have been copied here from another server
        settings = merge(settings, {"storage.endpoint_url": source.output.settings.endpoint_url})
    if asked.get("engine") == "local":
        dropped.append("workers")
    elif asked.get("workers", 1) != 1 or asked.get("address"):
        dropped.append("engine")
    if asked.get("preset", settings["preset"]) != settings["preset"]:
        dropped += ["split", "graph", "model", "loss", "train", "item_item"]
    return {key: value for key, value in settings.items() if key not in dropped}


def _watching(progress: bool | Emit) -> AbstractContextManager[Emit]:
    return console_progress() if progress is True else nullcontext(progress or ignore)


def _execute(job: Job, progress: bool | Emit, stages: Sequence[Stage], refreshes: str | None = None) -> RunResult:
    with _watching(progress) as emit:
        return execute(job, emit, stages, refreshes)
