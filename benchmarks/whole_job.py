"""The whole job against ALS and on dated ratings, and Ray's fixed cost. A `--baseline` is measured in turn."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import DEFAULT_DATA, ROOT, hardware, print_table, run_peer
from benchmarks.jobs import compile_kernels, mccr, published_metrics, score_on_test, stage_seconds, synthesized

DATED_SHAPE = 20_000, 20_000, 1_000_000
"""Users, items and ratings."""


def against_als(data: Path, output: Path, checkouts: list[Path]) -> None:
    als, rows = run_peer("implicit_als", data / "train.parquet", "--threads", 1)["wall_seconds"], []
    for index, checkout in enumerate(checkouts):
        local, folder = {"threads": 1, "checkout": checkout}, output / str(index)
        mccr("demo", "--output", folder / "compiling", "--engine", "local", **local)
        job = mccr("run", "--input", data / "train.parquet", "--output", folder / "out", "--engine", "local", **local)
        metrics, ndcg = published_metrics(folder / "out"), score_on_test(folder / "out", data)["ndcg"]
        stall = metrics["training"]["checkpoint_seconds"] / metrics["training"]["seconds"]
        rows.append((checkout.name, job.cpu, job.cpu / als, f"{ndcg:.4f}", stage_seconds(metrics), f"{stall:.1%}"))
    print_table(("Checkout", "CPU seconds", f"Times ALS's {als:.1f}", "NDCG@20", "Stages", "Checkpoint stall"), rows)


def dated(_: Path, output: Path, checkouts: list[Path]) -> None:
    ratings, rows = synthesized(output, *DATED_SHAPE), []
    for index, checkout in enumerate(checkouts):
        compile_kernels(checkout)
        command = ("run", "--input", ratings, "--output", output / str(index), "--engine", "local")
        job, metrics = mccr(*command, threads=1, checkout=checkout), published_metrics(output / str(index))
        ndcg = metrics["validation"]["systems"]["model"]["ndcg@20"]
        rows.append((checkout.name, job.cpu, f"{ndcg:.4f}", stage_seconds(metrics)))
    print_table(("Checkout", "CPU seconds on a million dated ratings", "Validation NDCG@20", "Stages"), rows)


def ray_cost(data: Path, output: Path, checkouts: list[Path]) -> None:
    rows = []
    for index, checkout in enumerate(checkouts):
        demos = ((output / f"{index}-{turn}", engine) for turn, engine in enumerate(("ray", "local") * 2))
        # The first two compile the kernels.
        *_, ray, local = (mccr("demo", "--output", at, "--engine", on, checkout=checkout).seconds for at, on in demos)
        rows.append((checkout.name, ray, local, ray - local))
    print_table(("Checkout", "Seconds of the demo on Ray", "In one process", "Ray's fixed cost"), rows)


def main() -> None:
    parts = {part.__name__: part for part in (against_als, dated, ray_cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--baseline", type=Path, action="append", default=[], help="a checkout of another commit")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.only or parts:
        with tempfile.TemporaryDirectory() as output:
            parts[name](arguments.data.resolve() / "beeradvocate", Path(output), [ROOT, *arguments.baseline])


if __name__ == "__main__":
    main()
