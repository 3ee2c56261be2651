"""Is a night that harms the lists ever published? Damages a real night at random, and scores its lists beside those of
the undamaged night on what users liked next.

Exits 1 if a night that loses over a fifth of its NDCG@20 passes every check.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import mccr_dist
from benchmarks import dated, nights
from benchmarks.common import hardware, print_table
from benchmarks.dated import DAY
from mccr_dist.operations.rollback import rollback
from mccr_dist.research.backtest import score
from mccr_dist.store import Location

HARM = 0.2
SIZES = (0.03, 0.7)
"""The share of the rows, users or items that is damaged is drawn between these, evenly on a log scale."""
BACKFILLED = 0.3
"""The published night lacks this share of the oldest fifth of the ratings, which only a backfill brings."""


@dataclass(frozen=True)
class Export:
    ratings: pd.DataFrame
    items: pd.DataFrame
    allowed: pd.Series
    denied: pd.Series


@dataclass(frozen=True)
class Damage:
    """The kinds of damage to an export that was made at `now`, each of a `size`."""

    export: Export
    now: int
    missing: pd.DataFrame
    size: float
    rng: np.random.Generator

    def some(self, count: int) -> np.ndarray:
        return self.rng.random(count) < self.size

    def rows(self, which: str) -> np.ndarray:
        """The `newest` are that share of the newest tenth, since a few days' ratings weigh as much as all the rest."""
        ratings = self.export.ratings
        if which == "random":
            return self.some(len(ratings))
        if which in ("newest", "oldest"):
            place = ratings.timestamp.rank(method="first", pct=True).to_numpy()
            return place > 1 - self.size / 10 if which == "newest" else place < self.size
        ids = ratings[f"{which[:-1]}_id"]
        return ids.isin((distinct := ids.unique())[self.some(len(distinct))]).to_numpy()

    def changed(self, which: str, **columns: pd.Series | np.ndarray | float) -> Export:
        ratings, rows = self.export.ratings, self.rows(which)
        return self.with_ratings(ratings.assign(**{name: ratings[name].mask(rows, to) for name, to in columns.items()}))

    def with_ratings(self, *parts: pd.DataFrame) -> Export:
        return replace(self.export, ratings=pd.concat(parts, ignore_index=True))

    def today(self, count: int) -> np.ndarray:
        return self.rng.integers(self.now - DAY, self.now, count)

    def dropped(self, which: str) -> Export:
        return self.with_ratings(self.export.ratings[~self.rows(which)])

    def doubled(self, which: str, column: str) -> Export:
        again = self.export.ratings[self.rows(which)]
        return self.with_ratings(self.export.ratings, again.assign(**{column: "x" + again[column]}))

    def backfilled(self, spread: bool) -> Export:
        rows = self.missing[self.rng.random(len(self.missing)) < self.size / SIZES[1]]
        times = self.today(len(rows)) if spread else self.now - 1
        return self.with_ratings(self.export.ratings, rows.assign(timestamp=times))

    def spammed(self) -> Export:
        """New users like the same ten items today, up to a twentieth of the ratings in all."""
        ratings = self.export.ratings
        rows = ratings.nlargest(1, "overall").iloc[[0] * int(self.size / SIZES[1] / 20 * len(ratings))]
        numbers, items = np.arange(len(rows)), self.rng.choice(ratings.item_id.unique(), 10, replace=False)
        spam = {"user_id": [f"spam{one // 10}" for one in numbers], "item_id": items[numbers % 10]}
        return self.with_ratings(ratings, rows.assign(**spam, timestamp=self.today(len(rows))))

    def shuffled(self, column: str) -> np.ndarray:
        return self.rng.permutation(self.export.ratings[column].to_numpy())


def _kinds() -> dict[str, Callable[[Damage], Export]]:
    def ratings(one: Damage) -> pd.DataFrame:
        return one.export.ratings

    def items(one: Damage) -> np.ndarray:
        return one.some(len(one.export.items))

    return {
        "dropped: random rows": lambda one: one.dropped("random"),
        "redated: random rows to today": lambda one: one.changed("random", timestamp=one.today(len(ratings(one)))),
        "relabelled: some items": lambda one: one.changed("items", item_id="x" + ratings(one).item_id),
        "catalogue: rows cut": lambda one: replace(one.export, items=one.export.items[~items(one)]),
        "backfill: over the day": lambda one: one.backfilled(spread=True),
        "doubled: the newest, as other items": lambda one: one.doubled("newest", "item_id"),
        "filter: allow file cut": lambda one: replace(one.export, allowed=one.export.allowed[~items(one)]),
        "dropped: the newest": lambda one: one.dropped("newest"),
        "redated: the newest a year back": lambda one: one.changed(
            "newest", timestamp=ratings(one).timestamp - 365 * DAY
        ),
        "relabelled: the newest, to random items": lambda one: one.changed("newest", item_id=one.shuffled("item_id")),
        "doubled: random rows, as other users": lambda one: one.doubled("random", "user_id"),
        "backfill: at one time": lambda one: one.backfilled(spread=False),
        "dropped: some items": lambda one: one.dropped("items"),
        "relabelled: some users": lambda one: one.changed("users", user_id="x" + ratings(one).user_id),
        "catalogue: out of stock": lambda one: replace(one.export, items=one.export.items.assign(in_stock=~items(one))),
        "filter: deny file flooded": lambda one: replace(one.export, denied=one.export.allowed[items(one)]),
        "spam: ten items pushed": Damage.spammed,
        "redated: the oldest to today": lambda one: one.changed("oldest", timestamp=one.today(len(ratings(one)))),
        "values: the newest at the lowest": lambda one: one.changed("newest", overall=ratings(one).overall.min()),
        "dropped: some users": lambda one: one.dropped("users"),
    }


KINDS = _kinds()


def try_nights(data: Path, folder: Path, job: dict, count: int, seed: int) -> list[tuple[str, float, list[str]]]:
    """Each damaged night's kind, the share of the NDCG that it keeps, and the checks that it fails."""
    ratings, cuts, span = dated.read(data)
    now, output = (cuts[0] - span) // DAY * DAY, folder / f"{data.name}-{seed}"
    old = ratings[ratings.timestamp < ratings.timestamp[ratings.timestamp < now].quantile(0.2)]
    missing = old.sample(frac=BACKFILLED, random_state=seed)
    ratings, items = ratings.drop(missing.index), pd.read_parquet(data / "items.parquet").assign(in_stock=True)
    clean = Export(ratings[ratings.timestamp < now], items, items.item_id, items.item_id[:0])
    truth = dated.liked_next(ratings, now, span)
    files = {key: folder / f"{key}.txt" for key in ("allow_items", "deny_items")}
    job = job | {"lists": files | {"require": {"in_stock": True}}}

    def night(name: str, export: Export, command: Callable = mccr_dist.run) -> tuple[float, dict]:
        for file, ids in zip(files.values(), (export.allowed, export.denied), strict=True):
            file.write_text("\n".join(ids))
        try:
            checks = nights.night(output, name, job, command, input=export.ratings, items=export.items)
        finally:
            rollback(Location.of(output), "yesterday", keep_denied=True)
        lists = pd.read_parquet(output / "runs" / name / "topn", columns=["user_id", "item_id", "rank"])
        return score(lists, truth)["ndcg@20"].mean(), checks

    folder.mkdir(parents=True, exist_ok=True)
    night("yesterday", replace(clean, ratings=ratings[ratings.timestamp < now - DAY]))
    whole, checks = night("undamaged", clean)
    print(f"{data.name}: NDCG@20 is {whole:.4f} undamaged, for {truth.user_id.nunique()} users", *nights.failed(checks))
    found = []
    for index in range(count):
        kind, rng = list(KINDS)[(index + 7 * seed) % len(KINDS)], np.random.default_rng([seed, index])
        size = float(np.exp(rng.uniform(*np.log(SIZES))))
        export = KINDS[kind](Damage(clean, now, missing, size, rng))
        command = mccr_dist.refresh if export.ratings is clean.ratings else mccr_dist.run
        try:
            ndcg, checks = night(f"damaged-{index}", export, command)
        except mccr_dist.InputError as error:
            print(f"{kind}, {size:.0%}: refused. {error}")
            continue
        found.append((kind, ndcg / whole, nights.failed(checks)))
        print(f"{kind}, {size:.0%}: keeps {ndcg / whole:.2f}", found[-1][2], checks["demand_met"].detail, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", default=nights.SETS)
    parser.add_argument("--nights", type=int, default=len(KINDS), help="for each data set; the kinds take turns")
    parser.add_argument("--seed", type=int, default=0, help="that of the first data set; the next has the next")
    nights.add_options(parser)
    arguments = parser.parse_args()
    rows = []
    with nights.workplace(arguments) as (folder, job):
        for seed, data in enumerate(arguments.data, arguments.seed):
            found = try_nights(data, folder, job, arguments.nights, seed)
            harmful = [bool(failed) for _, kept, failed in found if kept < 1 - HARM]
            others = [bool(failed) for _, kept, failed in found if kept >= 1 - HARM]
            least = min((kept for _, kept, failed in found if not failed), default=1.0)
            rows.append((data.name, len(harmful), harmful.count(False), len(others), others.count(False), least))
    print(hardware())
    print_table(
        ("Data", "Harmful nights", "Published", "Others", "Published", "Least NDCG kept by one published"), rows
    )
    raise SystemExit(any(row[2] for row in rows))


if __name__ == "__main__":
    main()
