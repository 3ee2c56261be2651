"""Time and memory on synthetic ratings of RB-Extended's shape (1x), and with ten times the users and ratings (10x)."""

import argparse
import math
import tempfile
from pathlib import Path

import torch

from benchmarks.common import hardware, print_table, timed
from benchmarks.jobs import mccr, published_metrics
from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.pipeline.stages.prepare import shard_count
from mccr_dist.ranking import top_n
from mccr_dist.store import Location
from mccr_dist.store.publishing import require_published
from mccr_dist.training.task import micro_batches

USERS, ITEMS, RATINGS = 40_213, 110_419, 2_924_163
RANDOM = ("--set", "split.kind=random")


def synthetic(folder: Path, times: int) -> Path:
    path = folder / f"ratings-{times}x.parquet"
    if not path.exists():
        mccr("synth", path, "--users", USERS * times, "--items", ITEMS, "--ratings", RATINGS * times)
    return path


def default_job(folder: Path) -> None:
    output = folder / "default"
    job = mccr("run", "--input", synthetic(folder, 1), "--output", output, "--workers", 2, *RANDOM, memory=True)
    metrics = published_metrics(output)
    training = metrics["training"]
    steps, stall = training["steps"] + training["refit_steps"], training["checkpoint_seconds"]
    print("\nThe default job at 1x on Ray, two workers (target: 8 GiB)")
    print_table(
        (*metrics["seconds"], "whole command", "steps", "loop", "stall", "GiB"),
        [(*metrics["seconds"].values(), job.seconds, steps, training["seconds"], stall, job.gib)],
    )
    stage, alone = metrics["seconds"]["recommend"], top_n_alone(output)
    print_table(
        ("Recommend stage", "Item-item weight", "top_n alone", "Ratio (target 2.5)"),
        [(stage, training["item_item_weight"], alone, stage / alone)],
    )


def top_n_alone(output: Path) -> float:
    """Seconds for the shapes and exclusions of the published run, on all the cores, as the stage had."""
    graph, defaults = GraphStore(require_published(Location.of(output)) / "graph"), Job()
    rated = [graph.shard(index).rated(True, ITEMS) for index in range(graph.info.shards)]
    users, items = (torch.randn(rows, defaults.model.dim + 1) for rows in (max(graph.info.shard_users), ITEMS))
    top_n(users[:1], items, 1)
    return timed(lambda: [top_n(users[: part.shape[0]], items, defaults.top_n, part) for part in rated], 2).wall


def growth(folder: Path) -> None:
    """An epoch is as many steps as make every rating a target once."""
    rows, defaults = [], Job()
    for times in (1, 10):
        shards, output = shard_count(RATINGS * times), folder / f"epoch-{times}x"
        steps = math.ceil(shards / micro_batches(defaults, shards) / defaults.train.target_share)
        short = {"train__max_steps": steps, "train__validate_every": steps, "train__refit_share": 0}
        few = {"train__validation_users": 500, "evaluation__max_users": 500, "item_item__weight": 0.25}
        job = mccr(
            "run",
            "--input",
            synthetic(folder, times),
            "--output",
            output,
            "--workers",
            2,
            "--force",
            *RANDOM,
            memory=True,
            **short,
            **few,
        )
        metrics = published_metrics(output)
        seconds = metrics["seconds"]
        rows.append((f"{times}x", seconds["prepare"], metrics["training"]["seconds"], seconds["recommend"], job.gib))
    rows.append(("10x / 1x", *(large / small for small, large in zip(rows[0][1:], rows[1][1:], strict=True))))
    print("\nOn Ray, two workers (targets: 12 times the time, 18 GiB)")
    print_table(("", "Prepare", "One epoch", "All lists", "GiB"), rows)


def main() -> None:
    parts = {part.__name__: part for part in (default_job, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--folder", type=Path, help="keep the ratings and the runs here")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only or parts:
            parts[name](arguments.folder or Path(scratch))


if __name__ == "__main__":
    main()
