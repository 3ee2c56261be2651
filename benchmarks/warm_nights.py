"""Daily warm starts in a row on dated ratings, against a cold start on each of those nights."""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks import dated
from benchmarks.common import hardware, print_table
from mccr_dist import run
from mccr_dist.monitoring.events import Event, StageFinished, StageStarted
from mccr_dist.research.backtest import score


def night(ratings: pd.DataFrame, cut: int, span: int, output: Path, warm: bool) -> tuple[pd.Series, float, list[str]]:
    """Each user's NDCG@20, the CPU seconds of the train stage, and the checks that failed."""
    marks = []

    def watch(event: Event) -> None:
        if isinstance(event, StageStarted | StageFinished) and event.stage == "train":
            marks.append(time.process_time())

    settings = {"engine": "local", "force": True, "top_n": 20, "train": {"warm_start": warm, "threads": 1}}
    result = run(settings, input=ratings[ratings.timestamp < cut], output=output, progress=watch)
    failed = [name for name, check in result.metrics["checks"].items() if check["passed"] is False]
    ndcg = score(pd.read_parquet(result.topn), dated.liked_next(ratings, cut, span))["ndcg@20"]
    return ndcg, marks[1] - marks[0], failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=dated.DATA)
    parser.add_argument("--nights", type=int, default=10)
    arguments = parser.parse_args()
    ratings, cuts, span = dated.read(arguments.data)
    found: dict[str, list[tuple[pd.Series, float, list[str]]]] = {"warm": [], "cold": []}
    with tempfile.TemporaryDirectory() as name:
        night(ratings, cuts[-1] - arguments.nights * dated.DAY, span, Path(name, "warm"), False)
        for before in reversed(range(arguments.nights)):
            for start, nights in found.items():
                nights.append(night(ratings, cuts[-1] - before * dated.DAY, span, Path(name, start), start == "warm"))
                ndcg, seconds, failed = nights[-1]
                print(
                    f"{start}, {before} days before the last: {ndcg.mean():.4f} in {seconds:.1f} s", *failed, flush=True
                )
    print(hardware())
    rows = [
        (start, f"{pd.concat([one[0] for one in nights]).mean():.4f}", sum(one[1] for one in nights) / len(nights))
        for start, nights in found.items()
    ]
    print_table(("Start", "NDCG@20", "Train stage, CPU s"), rows)


if __name__ == "__main__":
    main()
