"""Predicted ratings and lists by satisfaction and by each criterion, on a data set's test ratings."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import DEFAULT_DATA, print_table
from mccr_dist import Recommender, refresh, run

SATISFACTION = 2.5
TOP, POOR = 4.5, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DEFAULT_DATA / "beeradvocate")
    parser.add_argument("--output", type=Path, help="an output that has a default run on that data, to refresh")
    arguments = parser.parse_args()
    data, test = arguments.data, pd.read_parquet(arguments.data / "test.parquet")
    views = [name for name in test if not name.endswith("_id")]
    named = {view: {"rank_by": view} for view in views[1:]} | {views[0]: {"satisfaction": SATISFACTION}}

    def ndcg(lists: Path, view: str) -> str:
        command = [sys.executable, data.parents[1] / "score_topn.py", lists, data, "--column", view, "--at-least", TOP]
        return f"{json.loads(subprocess.check_output(list(map(str, command))))['ndcg']:.4f}"

    def poor(lists: Path, view: str) -> str:
        hits = pd.read_parquet(lists, filters=[("rank", "<=", 20)]).merge(test, on=["user_id", "item_id"])
        return f"{(hits[view] <= POOR).mean():.1%}"

    with tempfile.TemporaryDirectory() as scratch:
        settings = {"input": data / "train.parquet", "output": arguments.output or scratch, "named_lists": named}
        result = (refresh if arguments.output else run)(settings, engine="local")
        predicted = Recommender.load(result.output).predict(test.user_id, test.item_id).to_pandas()
        rows = []
        for view in views:
            both = Path(result.topn), Path(result.topn).parent / "lists" / view
            error = ((predicted[f"predicted_{view}"] - test[view]) ** 2).mean() ** 0.5
            rows.append((view, f"{error:.4f}", *(figure(lists, view) for figure in (ndcg, poor) for lists in both)))
    print_table(("Column", "RMSE", "Top NDCG@20, default", "Its own list", "Poor hits, default", "Its own list"), rows)


if __name__ == "__main__":
    main()
