"""Whole jobs on dated synthetic ratings, on Ray with two workers.

The shapes are RB-Extended's, 20 million ratings beside a tenth of each number, and two million items.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, hardware, print_table
from benchmarks.jobs import compile_kernels, mccr, published_metrics, stage_seconds, synthesized
from mccr_dist.data.shards import GraphStore
from mccr_dist.store import Location

USERS, ITEMS, RATINGS = 40_213, 110_419, 2_924_163
SHAPES = {
    "rb_extended": (USERS, ITEMS, RATINGS),
    "many_items": (2 * USERS, 2_000_000, 2 * RATINGS),
    "tenth": (30_000, 20_000, 2_000_000),
    "twenty_million": (300_000, 200_000, 20_000_000),
}
"""Users, items and ratings. The shards of the first two are of one size."""
LISTED_USERS = 10_000


def synthetic(folder: Path, shape: str) -> Path:
    return synthesized(folder, *SHAPES[shape])


def prepared(folder: Path, shape: str) -> Location:
    """The folder of a run that has only its graph."""
    output = folder / f"{shape}-prepared"
    job = ("--input", synthetic(folder, shape), "--output", output, "--run-id", "only", "--engine", "local")
    if not output.exists():
        mccr("prepare", *job)
    return Location.of(output) / "runs/only"


def default_jobs(folder: Path, baselines: list[Path], *shapes: str) -> None:
    rows = []
    for index, checkout in enumerate([ROOT, *baselines]):
        compile_kernels(checkout)
        first = 0.0
        for shape in shapes:
            output = Path(tempfile.mkdtemp(prefix=f"{shape}-{index}-", dir=synthetic(folder, shape).parent))
            command = ("run", "--input", synthetic(folder, shape), "--output", output, "--workers", 2)
            job = mccr(*command, checkout=checkout, memory=True, threads=1, train__threads=1)
            metrics, first = published_metrics(output), first or job.seconds
            training, ndcg = metrics["training"], metrics["validation"]["systems"]["model"]["ndcg@20"]
            times = job.seconds, job.seconds / first, stage_seconds(metrics)
            loop = training["steps"] + training["refit_steps"], training["seconds"], training["checkpoint_seconds"]
            rows.append((checkout.name, shape, *times, *loop, job.gib, metrics["lists"]["users"], f"{ndcg:.4f}"))
    header = "Checkout", "Shape", "Seconds", f"Times {shapes[0]}", "Stages", "Steps", "Loop", "Stall", "Peak GiB"
    print_table((*header, "Lists", "Validation NDCG@20"), rows)


def rb_extended(folder: Path, baselines: list[Path]) -> None:
    default_jobs(folder, baselines, "rb_extended")


def twenty_million(folder: Path, baselines: list[Path]) -> None:
    default_jobs(folder, baselines, "tenth", "twenty_million")


def many_items(folder: Path, _: list[Path]) -> None:
    """A short training that is stopped after its first checkpoint and resumed, and then some users' lists."""
    output, users = folder / "many-items", folder / "users.txt"
    ids = GraphStore(prepared(folder, "many_items") / "graph").all_user_ids().to_pylist()
    users.write_text("\n".join(ids[:: len(ids) // LISTED_USERS][:LISTED_USERS]))
    command = ("run", "--input", synthetic(folder, "many_items"), "--output", output, "--workers", 2, "--run-id", "one")
    short = {"train__max_steps": 8, "train__validate_every": 4, "item_item__weight": 0.5}
    few = {"train__validation_users": 1000, "evaluation__max_users": 200, "lists__users": users}

    def saving() -> bool:
        return any(output.glob("runs/one/checkpoints/*/manifest.json"))

    attempts = [mccr(*command, "--force", memory=True, stop_when=stop, **short, **few) for stop in (saving, None)]
    print_table(("Attempt", "Seconds", "GiB"), [(n, one.seconds, one.gib) for n, one in enumerate(attempts, 1)])
    print_table(("Stage", "Seconds"), published_metrics(output)["seconds"].items())


def main() -> None:
    parts = {part.__name__: part for part in (rb_extended, twenty_million, many_items)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--folder", type=Path, help="keep the ratings and the runs here")
    parser.add_argument("--baseline", type=Path, action="append", default=[], help="a checkout of another commit")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only or parts:
            parts[name]((arguments.folder or Path(scratch)).resolve(), arguments.baseline)


if __name__ == "__main__":
    main()
