"""How many rows, users and items each kind of event has, and what is odd about that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, KIND, LATER, RATED, RATING, TIME, USER
from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError

MOST_KINDS = 100
"""Only so many of the commonest kinds are counted."""
LEAST_OVERLAP = 0.05
SIDES = {"users": USER, "items": ITEM}


def kind_of_rows(history: pa.Table) -> pa.ChunkedArray:
    """`rating` for a cleaned row that has one, and null for one that has neither a rating nor a kind."""
    return pc.if_else(history[RATED], RATING, history[KIND])


@dataclass(frozen=True)
class KindCounts:
    """Of some users' cleaned rows.

    Attributes:
        rows: By kind.
        named: The kinds that rows name, those with a rating too.
        users: How many have `ratings`, `events` and `both`.
    """

    rows: Counter[str] = field(default_factory=Counter)
    named: frozenset[str] = frozenset()
    users: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, history: pa.Table) -> "KindCounts":
        if KIND not in history.column_names:
            return cls()
        rows, named = _commonest(kind_of_rows(history)), _commonest(history[KIND])
        return cls(rows, frozenset(named), Counter(overlap(history, USER)))

    def __add__(self, other: "KindCounts") -> "KindCounts":
        return KindCounts(self.rows + other.rows, self.named | other.named, self.users + other.users)

    def commonest(self, count: int = MOST_KINDS) -> dict[str, int]:
        """Empty where no row is an event."""
        ranked = sorted(self.rows.items(), key=lambda one: (-one[1], one[0]))
        return dict(ranked[:count]) if self.users["events"] else {}

    def review(self, settings: InputSettings) -> Iterator[str]:
        """Warnings of kinds that the job names and no row has.

        Raises:
            InputError: No row is a hit.
        """
        known = self.named | self.rows.keys() or {RATING}
        has = f"The input has {', '.join(repr(kind[:60]) for kind in sorted(known)[:20])}."
        if settings.hits and not known & set(settings.hits):
            raise InputError(
                f"input.hits names {settings.hits[0]!r}, but no row is of that kind. {has} "
                "Name one of those, or set input.columns.event."
            )
        for key in ("hits", "keep_out"):
            for kind in sorted(set(getattr(settings, key) or ()) - known):
                yield f"input.{key} names {kind!r}, but no row is of that kind. {has}"


def _commonest(kinds: pa.ChunkedArray) -> Counter[str]:
    counted = pa.Table.from_struct_array(pc.value_counts(kinds.drop_null())).sort_by([("counts", "descending")])
    return Counter({row["values"]: row["counts"] for row in counted[:MOST_KINDS].to_pylist()})


def is_event(history: pa.Table) -> pa.ChunkedArray:
    return pc.and_not(history[KIND].is_valid(), history[RATED])


def overlap(history: pa.Table, column: str) -> dict[str, int]:
    """How many ids of a column have `ratings`, `events` and `both`."""
    rated, other = (pc.unique(history[column].filter(rows)) for rows in (history[RATED], is_event(history)))
    return {"ratings": len(rated), "events": len(other), "both": pc.is_in(rated, other).true_count}


def overlap_warnings(overlaps: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    for side, found in overlaps.items():
        if found["both"] < LEAST_OVERLAP * min(found["ratings"], found["events"]):
            yield (
                f"The {side[:-1]} ids of the ratings and the events hardly overlap: {found['ratings']:,} {side} have "
                f"ratings, {found['events']:,} have events, and {found['both']:,} have both. "
                "Check that both spell their ids alike, and that the right columns are read."
            )


def repeat_share(history: pa.Table) -> float:
    """The share of the rows whose user already had a row of the same kind and item, at another time."""
    if LATER not in history.column_names:
        return 0.0
    rows = history.select([USER, ITEM, TIME])
    rows = rows.append_column(KIND, kind_of_rows(history)) if KIND in history.column_names else rows
    keys = [name for name in rows.column_names if name != TIME]
    times = rows.group_by(keys).aggregate([(TIME, "count_distinct")])[f"{TIME}_count_distinct"].to_numpy()
    return float((times - 1).clip(min=0).sum() / len(history))


def describe_kinds(history: pa.Table) -> dict[str, Any]:
    """For JSON: the `kinds` with their rows, users and items, and the ids' `overlap`; nothing without events."""
    if not (commonest := KindCounts.of(history).commonest()):
        return {}
    table = history.select([USER, ITEM]).append_column(KIND, kind_of_rows(history))
    counted = table.group_by(KIND).aggregate([(column, "count_distinct") for column in SIDES.values()])
    by_kind = {row[KIND]: row for row in counted.filter(pc.field(KIND).isin(commonest)).to_pylist()}
    kinds = {
        kind: {"rows": rows} | {side: by_kind[kind][f"{column}_count_distinct"] for side, column in SIDES.items()}
        for kind, rows in commonest.items()
    }
    return {"kinds": kinds, "overlap": {side: overlap(history, column) for side, column in SIDES.items()}}
