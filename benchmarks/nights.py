"""What the benchmarks of the checks share: running a night once, and judging it as often as the checks change."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mccr_dist
from benchmarks.common import DEFAULT_DATA
from mccr_dist.config import parse_overrides
from mccr_dist.evaluation.checks import Check, run_checks
from mccr_dist.pipeline.stages.comparison import compare_runs
from mccr_dist.store import Location
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.runs import RunFolder

SETS = [DEFAULT_DATA / name for name in ("movietweetings", "ratebeer-dated", "beeradvocate-uk")]
JOB = {"engine": "local", "top_n": 20, "train.warm_start": True, "retention.keep_runs": None, "force": True}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it has are only judged again")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any job key")


@contextmanager
def workplace(arguments: argparse.Namespace) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The folder for the outputs, and the job."""
    with tempfile.TemporaryDirectory() as scratch:
        yield arguments.keep or Path(scratch), JOB | parse_overrides(arguments.set)


def first_test_night(ratings: Path) -> int | None:
    """Limits are set on the nights before those that a data set keeps for testing."""
    plan = ratings.with_name("nights.json")
    return json.loads(plan.read_text())["cuts"][0] if plan.exists() else None


def night(
    output: Path, name: str, job: dict[str, Any], command: Callable = mccr_dist.run, **inputs: Any
) -> dict[str, Check]:
    """Every check's verdict on a night. It is published whatever they say, so that its lists can be scored."""
    run = RunFolder(Location.of(output), name)
    if not (run / "published.json").exists():
        metrics = command(job, output=output, run_id=name, progress=False, **inputs).metrics
        return {check: Check(**verdict) for check, verdict in metrics["checks"].items()}
    metrics, previous = run.metrics(), None
    if metrics["comparison"]:
        found = compare_runs(RunFolder(run.output, metrics["comparison"]["against"]), run, stored_job(run), print)
        metrics["comparison"], metrics["lists"]["change"], previous = found.inputs, found.lists, found.previous
    return run_checks(metrics, previous, stored_job(run).checks)


def failed(checks: dict[str, Check]) -> list[str]:
    return [name for name, check in checks.items() if check.passed is False]
