"""Do the checks let ordinary nights through? Replays dated ratings day by day with warm starts, and then as a site
that doubles every night.

Exits 1 if a night is held back. Such a night is forced, as an operator would, so that the next has its own test.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import nights
from benchmarks.common import hardware, print_table
from benchmarks.dated import DAY

Exports = Iterator[tuple[str, pd.DataFrame]]


def daily(ratings: pd.DataFrame, seconds: pd.Series, end: int, count: int) -> Exports:
    """A first night, and `count` after it."""
    for midnight in range(end - count * DAY, end + 1, DAY):
        yield f"{pd.to_datetime(midnight, unit='s'):%Y-%m-%d}", ratings[seconds < midnight]


def doubling(ratings: pd.DataFrame, seconds: pd.Series, time: str, count: int) -> Exports:
    """The oldest 1,000 ratings, and then twice as many each night, with each night's dated within its one day."""
    rows = ratings.loc[seconds.sort_values(kind="stable").index[: 1000 << count]]
    days = np.interp(np.arange(len(rows)), [0, *(1000 << np.arange(count + 1))], np.arange(count + 2))
    rows = rows.assign(**{time: seconds.min() + (days * DAY).astype(int)})
    for index in range(count + 1):
        yield f"night-{index}", rows[: 1000 << index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, nargs="*", default=[one / "ratings.parquet" for one in nights.SETS])
    parser.add_argument("--time", default="timestamp", help="the column of the times")
    parser.add_argument("--nights", type=int, default=20)
    parser.add_argument("--doublings", type=int, default=5, help="for the first file")
    nights.add_options(parser)
    arguments = parser.parse_args()
    sites: dict[str, Exports] = {}
    for file in arguments.ratings:
        ratings = pd.read_parquet(file)
        times = ratings[arguments.time]
        seconds = times if pd.api.types.is_numeric_dtype(times) else pd.to_datetime(times).dt.as_unit("s").astype(int)
        if not sites and arguments.doublings:
            sites["doubling"] = doubling(ratings, seconds, arguments.time, arguments.doublings)
        end = (nights.first_test_night(file) or int(seconds.max())) // DAY * DAY
        sites[f"{file.parent.name}-{file.stem}"] = daily(ratings, seconds, end, arguments.nights)

    judged: dict[str, list[dict]] = {site: [] for site in sites}
    with nights.workplace(arguments) as (folder, job):
        for site, exports in sites.items():
            for name, export in exports:
                judged[site].append(checks := nights.night(folder / site, name, job, input=export))
                figures = (f"{check} {one.value:.3g}/{one.limit:.3g}" for check, one in checks.items() if one.value)
                print(site, name, nights.failed(checks) or "passed", *figures, sep="; ", flush=True)
    print(hardware())
    held = {site: sum(bool(nights.failed(checks)) for checks in found) for site, found in judged.items()}
    print_table(("Site", "Nights", "Held back"), ((site, len(judged[site]), count) for site, count in held.items()))
    everything, rows = [checks for found in judged.values() for checks in found], []
    for name in everything[-1]:
        ran = [checks[name] for checks in everything if checks[name].passed is not None]
        closest = min((one for one in ran if one.limit), key=lambda one: abs(one.value / one.limit - 1), default=None)
        figures = [f"{closest.value:.4g}", f"{closest.limit:.4g}"] if closest else ["", ""]
        rows.append((name, len(ran), sum(not one.passed for one in ran), *figures))
    print_table(("Check", "Nights run", "Failed", "Closest figure", "Its limit"), rows)
    raise SystemExit(any(held.values()))


if __name__ == "__main__":
    main()
