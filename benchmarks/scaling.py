"""The default job on dated ratings, on Ray: two cores and two workers against one of each, a thread a worker.

The share of the work that is not spread is Amdahl's, 2 x (time on two) / (time on one) - 1. It is the cores' idle time
and the work that a second worker adds. The times on more workers are worked out from the two runs' traces.
"""

import argparse
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import ROOT, hardware, print_table
from benchmarks.jobs import compile_kernels, mccr, published_metrics, stage_seconds, synthesized
from benchmarks.scaling_model import START, Phase, Step, phases, worked_out
from mccr_dist.data.shards import GraphStore
from mccr_dist.params.ranks import Ranks
from mccr_dist.store import Location
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.publishing import require_published
from mccr_dist.training.feed import Feed
from mccr_dist.training.initial import Initializer
from mccr_dist.training.learner import Learner
from mccr_dist.training.memory import reuse_freed_memory

MB = 1e6
WORKERS, TIMED_STEPS = (1, 2, 8, 64), 8


@dataclass(frozen=True)
class Run:
    """A checkout that keeps no trace has no `phases`."""

    output: Path
    seconds: float
    metrics: dict[str, Any]
    phases: dict[str, Phase]


def run(ratings: Path, output: Path, checkout: Path, workers: int) -> Run:
    trace, started = output.with_suffix(".jsonl"), time.time()
    command = ("run", "--input", ratings, "--output", output, "--engine", "ray", "--workers", workers)
    job = mccr(*command, checkout=checkout, cores=workers, threads=1, trace=trace, train__threads=1)
    traced = phases(trace, started, started + job.seconds) if trace.exists() else {}
    return Run(output, job.seconds, published_metrics(output), traced)


def _products(_: int) -> int:
    torch.set_num_threads(1)
    matrix, count, end = torch.randn(512, 512), 0, time.perf_counter() + 3
    while time.perf_counter() < end:
        torch.mm(matrix, matrix)
        count += 1
    return count


def ceiling() -> float:
    """What two processes that share nothing get done, against one. Two virtual cores may share a real one."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.map(_products, range(2), 1)) / pool.apply(_products, [0])


def steps_on_workers(output: Path) -> list[Step]:
    """Time, in this process, the first worker's part of a step of a finished run."""
    torch.set_num_threads(1)
    reuse_freed_memory()
    folder, cpu = require_published(Location.of(output)), torch.device("cpu")
    job, graph = stored_job(folder), GraphStore(folder / "graph")
    learner = Learner(Initializer(job, graph)()[0], job, Ranks(cpu))
    feeds = [Feed(job, graph, learner.model, Ranks(cpu, 0, workers), False, False) for workers in WORKERS]
    seconds, first = [0.0] * len(feeds), -(-graph.info.shards // feeds[0].per_step)  # the first steps read the shards
    for step in range(first + TIMED_STEPS):
        for index, feed in enumerate(feeds):
            started = time.process_time()
            for batch in feed.batches(step)[0]:
                with learner.tables.lent(learner.model, batch):
                    sum(batch.losses(learner.model, job.loss).values()).backward()
            seconds[index] += (time.process_time() - started) * (step >= first)
    tables = sum(learner.model.tables[name].nbytes for name in learner.tables.names)
    return [Step(workers, own / seconds[0], tables) for workers, own in zip(WORKERS, seconds, strict=True)]


def print_speed_ups(runs: Iterable[tuple[Path, Run, Run]]) -> None:
    rows = []
    for checkout, one, two in runs:
        stages = [sum(found.metrics["seconds"].values()) for found in (one, two)]
        shares = (f"{2 * on_two / on_one - 1:.1%}" for on_one, on_two in ((one.seconds, two.seconds), stages))
        times = one.seconds, two.seconds, one.seconds / two.seconds
        rows.append((checkout.name, *times, *shares, stage_seconds(one.metrics), stage_seconds(two.metrics)))
    header = "Checkout", "Seconds on one", "On two", "Sooner", "Not spread", "Of the stages alone"
    print_table((*header, "Stages on one", "On two"), rows)


def print_not_spread(one: Run, two: Run) -> None:
    work, rows = one.seconds - one.phases[START].seconds, []
    for name, first in one.phases.items():
        second = two.phases[name]
        lost = 2 * second.seconds - first.seconds
        share = "" if name == START else f"{lost / work:.1%}"
        added = second.tasks - first.tasks, second.grew("cpu") - first.grew("cpu")
        rows.append((name, first.seconds, second.seconds, lost, share, second.idle, second.driver, *added))
    header = "Phase", "Seconds on one", "On two", "Not spread", "Of all the work", "Idle on two", "Driver's CPU"
    print_table((*header, "CPU added to tasks", "To the loop"), rows)


def print_maps(one: Run, two: Run) -> None:
    """A worker's share of a map that is not its tasks goes to waiting: for Ray, the driver, or the slowest task."""
    rows = []
    for stage, phase in two.phases.items():
        for name in dict.fromkeys(found.name for found in phase.maps):
            before, maps = ([found for found in run.phases[stage].maps if found.name == name] for run in (one, two))
            tasks, seconds = [task for found in maps for task in found.tasks], sum(found.seconds for found in maps)
            busy = sum(task["end"] - task["start"] for task in tasks)
            cpu = (float(sum(found.cpu for found in these)) for these in (before, maps))
            sizes = (sum(getattr(found, size) for found in maps) / MB for size in ("shared", "returned"))
            rows.append((stage, name, len(maps), len(tasks), *cpu, seconds, seconds - busy / 2, *sizes))
    header = "Stage", "Task", "Maps", "Tasks", "CPU on one", "On two", "Seconds on two", "A worker waits"
    print_table((*header, "MB shared", "MB returned"), rows)


def print_ranks(*runs: Run) -> None:
    """A rank that is neither running nor queued waits for another rank, or for a checkpoint."""
    rows = []
    for ranks in (found.phases["train"].ranks for found in runs):
        for marks in sorted(ranks, key=lambda marks: marks[0]["rank"]):
            totals = "end", "cpu", "running", "queued", "sent"
            seconds, cpu, running, queued, sent = (marks[-1][total] - marks[0][total] for total in totals)
            steps, sampling = len(marks) - 2, float(sum(mark.get("sampling", 0) for mark in marks))
            times = seconds, cpu, sampling, queued, seconds - running - queued
            rows.append((f"{marks[0]['rank']} of {len(ranks)}", steps, marks[0]["pieces"], *times, sent / steps / MB))
    header = "Rank", "Steps", "Micro-batches", "Seconds", "CPU", "Sampling", "Queued for a core", "Waiting"
    print_table((*header, "The machine's MB a step"), rows)


def print_worked_out(one: Run, two: Run, gigabits: float) -> None:
    rows = []
    for step, measured in zip(steps_on_workers(one.output), (one, two, None, None), strict=True):
        bandwidth = math.inf if measured else gigabits * 1e9 / 8
        parts, untimed = (
            [worked_out(phase, two.phases[name], step, speed) for name, phase in one.phases.items()]
            for speed in (bandwidth, math.inf)
        )
        total = sum(parts)
        check = (measured.seconds, f"{total / measured.seconds - 1:+.1%}") if measured else ("", "")
        rows.append((step.workers, step.share, total, *check, one.seconds / total, total - sum(untimed), *parts))
    header = "Workers", "Share of a step", "Seconds, worked out", "Measured", "Error", "Sooner"
    print_table((*header, f"Traffic at {gigabits:g} Gbit/s", *one.phases), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, help="ratings to use in place of synthetic ones")
    for name, count in (("users", 40_000), ("items", 40_000), ("ratings", 2_000_000)):
        parser.add_argument(f"--{name}", type=int, default=count)
    parser.add_argument("--folder", type=Path, help="keep the ratings, the runs and their traces here")
    parser.add_argument("--baseline", type=Path, action="append", default=[], help="a checkout of another commit")
    parser.add_argument("--gigabits", type=float, default=10, help="a machine's link, for 8 and 64 workers")
    parser.add_argument("--compiled", action="store_true", help="skip the small jobs that fill Numba's cache")
    arguments, runs, before = parser.parse_args(), [], ceiling()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.folder or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        ratings = arguments.input or synthesized(folder, arguments.users, arguments.items, arguments.ratings)
        for checkout in map(Path.resolve, [ROOT, *arguments.baseline]):
            if not arguments.compiled:
                compile_kernels(checkout)
            outputs = Path(tempfile.mkdtemp(prefix=f"{checkout.name}-", dir=folder))
            one, two = (run(ratings.resolve(), outputs / str(workers), checkout, workers) for workers in (1, 2))
            runs.append((checkout, one, two))
        print(hardware())
        print(
            "Two cores multiply",
            " and ".join(f"{one:.2f}" for one in (before, ceiling())),
            "times as many matrices as one",
        )
        print_speed_ups(runs)
        _, one, two = runs[0]
        print_not_spread(one, two)
        print_maps(one, two)
        print_ranks(one, two)
        print_worked_out(one, two, arguments.gigabits)


if __name__ == "__main__":
    main()
