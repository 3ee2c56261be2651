"""Reading and cleaning a CSV in the Kaggle BeerAdvocate layout, and a folder of small files, beside pyarrow."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.common import Timing, hardware, print_table, timed
from mccr_dist.config.input import InputSettings
from mccr_dist.ratings import read_ratings, synthesize
from mccr_dist.store import Location, list_inputs

USERS_PER_ROW, ITEMS = 33_388 / 1_586_614, 66_055  # as in BeerAdvocate
STYLES = ("American IPA", "Russian Imperial Stout", "Hefeweizen", "Saison / Farmhouse Ale", "American Pale Ale (APA)")


def write_kaggle_csv(path: Path, rows: int) -> None:
    """Like the real file: by beer, quoted only where needed, 1% repeated pairs, some without a user or an ABV."""
    random = np.random.default_rng(0)
    repeats = rows // 100
    ratings = synthesize(max(round(rows * USERS_PER_ROW), 10), min(ITEMS, rows // 2), rows - repeats)
    beer = pc.utf8_slice_codeunits(ratings["item_id"], 1).cast(pa.int64()).to_numpy()
    picks = np.concatenate([np.arange(rows - repeats), random.integers(rows - repeats, size=repeats)])
    picks = picks[np.argsort(beer[picks], kind="stable")]
    breweries = pa.array(
        f'"Brauerei Müller {n}, Ltd."' if n % 10 == 0 else f"Brewing Company {n}" for n in range(ITEMS)
    )
    names = pa.array(f"Old Example Reserve {n}" for n in range(ITEMS))
    with path.open("wb") as file:
        for start in range(0, rows, 1 << 19):
            chosen = picks[start : start + (1 << 19)]
            part, beers = ratings.take(chosen), beer[chosen]
            columns = {
                "brewery_id": pa.array(beers // 12),
                "brewery_name": breweries.take(beers // 12),
                "review_time": pa.array(random.integers(900_000_000, 1_326_000_000, len(part))),
                "review_overall": part["overall"],
                "review_aroma": part["aroma"],
                "review_appearance": part["appearance"],
                "review_profilename": pc.if_else(
                    random.random(len(part)) < 2e-4, "", pc.binary_join_element_wise("beer", part["user_id"], "")
                ),
                "beer_style": pa.array(STYLES).take(beers % len(STYLES)),
                "review_palate": part["palate"],
                "review_taste": part["taste"],
                "beer_name": names.take(beers),
                "beer_abv": pa.array((40 + beers % 60) / 10, mask=beers % 25 == 0),
                "beer_beerid": pa.array(beers),
            }
            if not start:
                file.write(",".join(columns).encode() + b"\n")
            lines = pc.binary_join_element_wise(*(c.cast(pa.string()).fill_null("") for c in columns.values()), ",")
            file.write("\n".join([*lines.to_pylist(), ""]).encode())


def read_and_clean(path: Path, rows: int) -> None:
    ratings = read_ratings(list_inputs(Location.of(path)), InputSettings())
    if ratings.rows != rows or len(ratings.plan.views) != 5:
        raise SystemExit(f"The file was misread: {ratings.rows:,} rows, with the views {ratings.plan.views}.")


def measure(rows: int, repeats: int, folder: Path | None) -> tuple[int, Timing, Timing]:
    """The file's size, and the times of the bare read and of the reader."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "beer_reviews.csv")
        write_kaggle_csv(path, rows)
        bare = timed(partial(arrow_csv.read_csv, path), repeats)
        return path.stat().st_size, bare, timed(partial(read_and_clean, path, rows), repeats)


def measure_folder(kind: str, files: int, repeats: int, folder: Path | None) -> tuple[Timing, Timing]:
    """The times of pyarrow's dataset reader and of ours, for a folder of files of 40 rows."""
    rows = 40 * files
    ratings, write = synthesize(files, files, rows), {"csv": arrow_csv.write_csv, "parquet": pq.write_table}[kind]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for file in range(files):
            write(ratings.slice(40 * file, 40), f"{scratch}/part-{file:05}.{kind}")
        bare = timed(lambda: ds.dataset(scratch, format=kind).to_table(), repeats)
        return bare, timed(partial(read_and_clean, Path(scratch), rows), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_600_000, help="rows of the smaller file")
    parser.add_argument("--times", type=int, default=10, help="how many times as long the larger file is; 1 skips it")
    parser.add_argument("--files", type=int, default=5000, help="small files in the folder; 0 skips it")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, of which the fastest counts")
    parser.add_argument("--folder", type=Path, help="where to write the files, 1.9 GB at most by default")
    arguments = parser.parse_args()
    sizes = dict.fromkeys([arguments.rows, arguments.rows * arguments.times])
    results = {rows: measure(rows, arguments.repeats, arguments.folder) for rows in sizes}

    print(hardware())
    print(f"pyarrow {pa.__version__} with {pa.cpu_count()} threads; fastest of {arguments.repeats}")
    print_table(
        ("Rows", "MB", "Bare read, s", "CPU s", "Read and cleaned, s", "CPU s"),
        [
            (f"{rows:,}", round(size / 1e6), bare.wall, bare.cpu, ours.wall, ours.cpu)
            for rows, (size, bare, ours) in results.items()
        ],
    )
    _, bare, small = results[arguments.rows]
    ratios = [("read and cleaned / bare read", small.wall / bare.wall, small.cpu / bare.cpu, "<= 4")]
    if arguments.times > 1:
        large = results[arguments.rows * arguments.times][2]
        label, target = f"{arguments.times} times the rows", f"<= {1.2 * arguments.times:g}"
        ratios.append((label, large.wall / small.wall, large.cpu / small.cpu, target))
    for kind in ("csv", "parquet") if arguments.files else ():
        bare, ours = measure_folder(kind, arguments.files, arguments.repeats, arguments.folder)
        ratios.append(
            (f"{arguments.files:,} {kind} files / pyarrow", ours.wall / bare.wall, ours.cpu / bare.cpu, "<= 3")
        )
    print_table(("Ratio", "By the clock", "By CPU time", "Target"), ratios)


if __name__ == "__main__":
    main()
