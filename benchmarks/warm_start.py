"""A warm start against a cold one, on a night with 2% of the ratings and some users and items new."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import DEFAULT_DATA, hardware, print_table
from benchmarks.jobs import score_on_test
from mccr_dist import run


def without_the_newest(table: pa.Table, rng: np.random.Generator) -> pa.Table:
    """Leave out 0.5% of the users, 0.5% of the items, and random ratings up to 2% of all."""
    new = np.zeros(len(table), bool)
    for column in ("user_id", "item_id"):
        codes = table[column].combine_chunks().dictionary_encode().indices.to_numpy()
        new |= (rng.random(codes.max() + 1) < 0.005)[codes]
    new[rng.choice(np.flatnonzero(~new), max(round(0.02 * len(table)) - new.sum(), 0), replace=False)] = True
    return table.filter(~new)


def earlier_inputs(today: Path, nights: int, folder: Path) -> list[Path]:
    """The inputs of the nights before today's, oldest first."""
    table, rng = pq.read_table(today), np.random.default_rng(0)
    files = [folder / f"night-{night}.parquet" for night in range(nights)]
    for file in reversed(files):
        table = without_the_newest(table, rng)
        pq.write_table(table, file)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DEFAULT_DATA / "beeradvocate")
    parser.add_argument("--nights", type=int, default=1, help="warm starts in a row; the last is the one compared")
    arguments = parser.parse_args()
    data, rows = arguments.data, []
    with tempfile.TemporaryDirectory() as name:
        folder, today = Path(name), data / "train.parquet"
        for night, file in enumerate(earlier_inputs(today, arguments.nights, folder)):
            run(input=file, output=folder / "warm", engine="local", train={"warm_start": night > 0})
        for start in ("warm", "cold"):
            started = time.process_time()
            result = run(input=today, output=folder / start, engine="local", train={"warm_start": start == "warm"})
            seconds, training = time.process_time() - started, result.metrics["training"]
            ndcg = f"{score_on_test(folder / start, data)['ndcg']:.4f}"
            steps = training["steps"] + training["refit_steps"]
            rows.append((start, ndcg, steps, training["seconds"], result.metrics["seconds"]["train"], seconds))
    print(hardware())
    print_table(("Start", "Test NDCG@20", "Steps", "Training loop, s", "Train stage, s", "Job, CPU s"), rows)


if __name__ == "__main__":
    main()
