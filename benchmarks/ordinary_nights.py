"""Do the checks let ordinary nights through? Replays dated ratings day by day, with warm starts, into one output.

Exits 1 if a night is held back. Such a night is then forced, as an operator would, so that the next has its own test.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import DEFAULT_DATA, hardware, print_table
from mccr_dist import HeldBack, run
from mccr_dist.config import parse_overrides


def replay(ratings: pd.DataFrame, time: str, nights: int, folder: Path, settings: dict) -> list[dict]:
    """The metrics of a first night, and of the `nights` after it. The last one ends at the last midnight."""
    times = pd.to_datetime(ratings[time], unit="s" if pd.api.types.is_numeric_dtype(ratings[time]) else None)
    found = []
    for midnight in pd.date_range(end=times.max().floor("D"), periods=nights + 1):
        ratings[times < midnight].to_parquet(folder / "export.parquet", index=False)
        job = {"input": folder / "export.parquet", "output": folder / "out", "run_id": f"{midnight:%Y-%m-%d}"}
        job |= {"engine": "local", "train.warm_start": True, **settings}
        try:
            metrics = run(job, progress=False).metrics
        except HeldBack as error:
            print(error, flush=True)
            metrics = run(job, force=True, progress=False).metrics
        figures = {name: round(one["value"], 4) for name, one in metrics["checks"].items() if one["value"]}
        print(metrics["run"], metrics["split"], json.dumps(figures), flush=True)
        found.append(metrics)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, nargs="?", default=DEFAULT_DATA / "movietweetings/ratings.parquet")
    parser.add_argument("--time", default="timestamp", help="the column of the times")
    parser.add_argument("--nights", type=int, default=20)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any job key")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ratings, settings = pd.read_parquet(arguments.ratings), parse_overrides(arguments.set)
        nights = replay(ratings, arguments.time, arguments.nights, Path(folder), settings)
    rows = []
    for name in nights[-1]["checks"]:
        ran = [night["checks"][name] for night in nights[1:] if night["checks"][name]["passed"] is not None]
        measured = [check for check in ran if check["value"] is not None]
        closest = min(measured, key=lambda check: abs(check["value"] - check["limit"]), default=None)
        figures = [f"{closest[key]:.4g}" if closest else "" for key in ("value", "limit")]
        rows.append((name, len(ran), sum(not check["passed"] for check in ran), *figures))
    print(hardware())
    print_table(("Check", "Nights run", "Failed", "Closest figure", "Its limit"), rows)
    raise SystemExit(any(night["forced"] for night in nights))


if __name__ == "__main__":
    main()
