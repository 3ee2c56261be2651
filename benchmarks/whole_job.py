"""The whole job against ALS, the cost of checkpoints, and Ray's fixed cost."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import DEFAULT_DATA, hardware, print_table, run_peer
from benchmarks.jobs import mccr, published_metrics

Row = tuple[str, str, str, str]
ENGINES = ("local", "ray")


def against_als(ratings: Path, output: Path) -> list[Row]:
    als = run_peer("implicit_als", ratings, "--threads", 1)["wall_seconds"]
    ours = mccr("run", "--input", ratings, "--output", output, "--engine", "local", threads=1).seconds
    metrics = published_metrics(output)
    training = metrics["training"]
    stages = ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in metrics["seconds"].items())
    stall, loop = training["checkpoint_seconds"], training["seconds"]
    return [
        ("Job / ALS, one thread", f"{ours:.0f} s ({stages}) / {als:.1f} s", f"{ours / als:.1f}x", "<= 8x"),
        ("Checkpoint stall", f"{stall:.2f} s of {loop:.0f} s", f"{stall / loop:.1%}", "<= 3%"),
    ]


def ray_cost(ratings: Path, output: Path) -> list[Row]:
    """The median of three runs of each, in turns."""
    turns = [[mccr("demo", "--output", output / name, "--engine", name).seconds for name in ENGINES] for _ in range(3)]
    local, ray = (statistics.median(seconds) for seconds in zip(*turns, strict=True))
    return [("Demo on Ray - local", f"{ray:.0f} s - {local:.0f} s", f"{ray - local:.0f} s", "<= 45 s")]


def main() -> None:
    parts = {part.__name__: part for part in (against_als, ray_cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--only", choices=parts, action="append")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.only or parts:
        with tempfile.TemporaryDirectory() as output:
            rows += parts[name](arguments.data / "beeradvocate/train.parquet", Path(output))
    print(hardware())
    print_table(("What", "Measured", "Result", "Target"), rows)


if __name__ == "__main__":
    main()
