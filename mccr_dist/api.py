"""Running jobs from Python. The commands are thin layers over these."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from mccr_dist.config import Job, build_job
from mccr_dist.config.effects import ineffective
from mccr_dist.config.loading import flatten, merge, overridden, read_job_file, short_settings
from mccr_dist.errors import InputError
from mccr_dist.monitoring.console import console_progress
from mccr_dist.monitoring.events import Emit, Notice, StageName, ignore
from mccr_dist.pipeline import run_state
from mccr_dist.pipeline.driver import RunResult, execute
from mccr_dist.pipeline.stage import STAGES, Stage
from mccr_dist.store import Location
from mccr_dist.store.frame_inputs import frames_as_files
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.publishing import require_published
from mccr_dist.store.runs import RunFolder, all_runs

if TYPE_CHECKING:
    from mccr_dist.research.backtest import Backtest
    from mccr_dist.research.compare import Comparison
    from mccr_dist.research.tune import Search

JobSource = Job | Mapping[str, Any] | str | os.PathLike[str] | None


def run(job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """Run the whole job and publish its lists.

    Args:
        job: A job file, or its content.
        progress: Whether to report on stderr, or a function that is given every event.
        **settings: Job keys that override `job`, such as `input="ratings.csv"` or `train={"max_steps": 100}`.
            `input` and `items` may be pandas, Polars or Arrow frames.

    Returns:
        The run's id, the folder of its lists, and its metrics.

    Raises:
        InputError: The input or the settings are bad.
        HeldBack: A quality check kept the lists from being published.
        MccrError: Another failure whose cause is known. The same `run_id` resumes the run.
    """
    with _asking(job, settings, publishes=True) as asked:
        return _execute(asked, build_job(asked), progress, STAGES)


def run_stage(stage: StageName, job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """Run one stage of the run that `run_id` names, by default the newest. Settings default to that run's.

    Args:
        stage: `prepare`, which with an input and no `run_id` starts a new run; `train`; `evaluate`; or `recommend`,
            which also evaluates if need be, and publishes.
        job, progress, **settings: As for `run`.

    Returns:
        As for `run`, with the metrics of the stages done so far.

    Raises:
        InputError: There is no such run, an earlier stage is not done, or a setting of a begun stage has changed.
        MccrError: As for `run`.
    """
    with _asking(job, settings, publishes=True) as asked:
        return _run_stage(stage, asked, progress)


def _run_stage(stage: StageName, asked: dict[str, Any], progress: bool | Emit) -> RunResult:
    stages = STAGES[2:] if stage == "recommend" else [one for one in STAGES if one.name == stage]
    if not stages:
        raise InputError(f"There is no stage {stage}. Give one of {', '.join(one.name for one in STAGES)}.")
    output, run_id = _output(asked), asked.get("run_id")
    if stage != "prepare" or run_id or "uri" not in (asked.get("input") or {}):
        found = RunFolder(output, str(run_id)) if run_id else next(reversed(all_runs(output)), None)
        if found is not None and found.record():
            return _execute(asked, build_job(_inherited(found, asked), asked, {"run_id": found.id}), progress, stages)
        if stage != "prepare":
            raise InputError(f"{output} has no run {run_id or 'yet'}. Start one with `mccr prepare` or `mccr run`.")
    return _execute(asked, build_job(asked), progress, stages)


def refresh(job: JobSource = None, *, progress: bool | Emit = True, **settings: Any) -> RunResult:
    """Publish a new run from new ratings and the published model, with no training.

    Args:
        job, progress, **settings: As for `run`. Settings default to the published run's.

    Returns:
        As for `run`.

    Raises:
        InputError: Nothing is published, or the published weights do not fit the settings or the criteria.
        MccrError: As for `run`.
    """
    with _asking(job, settings, publishes=True) as asked:
        source = require_published(_output(asked))
        refreshed = build_job(_inherited(source, asked), asked)
        with _watching(progress, asked, refreshed) as emit:
            given, own = {"output", *flatten(asked)}, flatten(short_settings(refreshed))
            carried = ", ".join(f"{key}={value}" for key, value in own.items() if key not in given)
            emit(Notice(f"carried over from run {source.id}: {carried or 'nothing'}"))
            return execute(refreshed, emit, STAGES, source.id)


def compare(
    job: JobSource = None,
    *,
    variants: Sequence[str] = (),
    seeds: int = 3,
    ease: bool = True,
    progress: bool | Emit = True,
    **settings: Any,
) -> "Comparison":
    """Measure the baselines and variants of a job on the validation rows of one split.

    Args:
        job, progress, **settings: As for `run`.
        variants: Presets, models, ablations or `key=value` texts, several joined by commas. By default the job itself.
        seeds: How many runs each variant gets.
        ease: Whether to fit EASE as a baseline.

    Returns:
        A row for each system. A run that failed is listed in its row's `errors`.

    Raises:
        InputError: The input or a variant is bad, or no user likes a validation item.
    """
    from mccr_dist.research import compare

    names = [variants] if isinstance(variants, str) else variants
    with _asking(job, settings) as asked, _watching(progress, {} if names else asked) as emit:
        return compare.compare(asked, names, seeds, ease, emit)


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
    """Search for the settings with the best validation NDCG@20.

    Args:
        job, progress, **settings: As for `run`.
        trials: How many settings to try, the job's own first.
        parallel: How many run at once; by default as many as the engine has room for.
        keep: Keys or sections not to search.
        write: A new job file for the best settings.

    Returns:
        Every trial, the best one, and its job file's content.

    Raises:
        InputError: The input or the settings are bad, or `write` exists.
        MccrError: Every trial failed.
    """
    from mccr_dist.research import tune

    kept, file = [keep] if isinstance(keep, str) else keep, os.fspath(write) if write else None
    with _asking(job, settings) as asked, _watching(progress, asked) as emit:
        return tune.tune(asked, trials, parallel, kept, file, emit)


def backtest(
    job: JobSource = None,
    *,
    nights: int = 4,
    days: float = 7,
    cuts: Sequence[Any] = (),
    variants: Sequence[str] = (),
    others: Mapping[str, str] | None = None,
    ease: bool = True,
    report: str | os.PathLike[str] | None = None,
    progress: bool | Emit = True,
    **settings: Any,
) -> "Backtest":
    """Replay past nights, and score the job, trending, EASE and any others on what users liked next.

    Args:
        job, progress, **settings: As for `run`.
        nights: How many nights to replay. They follow one another, and the last ends with the newest rating.
        days: How many days after a night its lists are scored on.
        cuts: The nights, in place of `nights`. Each is a date or a time, and is read as the input's times are.
        variants: As for `compare`.
        others: By name, the URIs of lists that another system made.
        ease: Whether to fit EASE as a baseline.
        report: An HTML file to write.

    Returns:
        The nights, and each system's means with their intervals.

    Raises:
        InputError: The ratings have no times, a night has nobody to score, or some lists cannot be read.
        MccrError: A system failed on some night.
    """
    from mccr_dist.research import backtest
    from mccr_dist.research.backtest_report import render_backtest

    plan = backtest.Plan(nights, days, cuts, [variants] if isinstance(variants, str) else variants, others or {}, ease)
    with _asking(job, settings) as asked, _watching(progress, asked) as emit:
        page = Location.of(report, build_job(asked).storage) if report else None
        found = backtest.backtest(asked, plan, emit)
    if page:
        page.write_bytes(render_backtest(found).encode())
    return found


def outcomes(
    output: str | os.PathLike[str],
    *,
    served: str | os.PathLike[str] | None = None,
    planned: Mapping[str, float] | None = None,
    progress: bool | Emit = True,
    **settings: Any,
) -> dict[str, Any]:
    """Score the published lists on the likes that have come since, or read an A/B test.

    Args:
        output: A job's output folder.
        served: A table of which user got which list and when.
        planned: Each list's planned share of the users. They are equal by default.
        progress, **settings: As for `run`. `input` is by default the run's own, and `run_id` the published run.

    Returns:
        The `outcomes` as metrics.json has them, and with `served` an `ab_test` among them.

    Raises:
        InputError: There is no such run, the ratings have no times, or `served` cannot be used.
    """
    from mccr_dist.research.outcomes import outcomes

    where = merge(settings, {"output": output})
    folder = _output(where)
    source = RunFolder(folder, str(where["run_id"])) if where.get("run_id") else require_published(folder)
    with _asking(None, where) as asked, _watching(progress, {}) as emit:
        return outcomes(source, asked, os.fspath(served) if served else None, planned, emit)


def _asking(
    job: JobSource, settings: Mapping[str, Any], publishes: bool = False
) -> AbstractContextManager[dict[str, Any]]:
    if isinstance(job, Job):
        job = job.model_dump(mode="json")
    return frames_as_files(overridden(job if isinstance(job, Mapping) else read_job_file(job), settings), publishes)


def _output(asked: Mapping[str, Any]) -> Location:
    job = build_job({key: asked[key] for key in ("output", "storage") if key in asked})
    return run_state.output_of(job)


def _inherited(source: RunFolder, asked: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's settings, less those that held for that attempt only and those that a new preset decides."""
    settings = stored_job(source).model_dump(mode="json")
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


@contextmanager
def _watching(progress: bool | Emit, asked: Mapping[str, Any], job: Job | None = None) -> Iterator[Emit]:
    """Where events go. The first are warnings of the `asked` settings that have no effect."""
    warnings = ineffective(asked, job or build_job(asked))
    with console_progress() if progress is True else nullcontext(progress or ignore) as emit:
        for warning in warnings:
            emit(Notice(warning, warning=True))
        yield emit


def _execute(asked: Mapping[str, Any], job: Job, progress: bool | Emit, stages: Sequence[Stage]) -> RunResult:
    with _watching(progress, asked, job) as emit:
        return execute(job, emit, stages)
