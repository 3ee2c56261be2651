"""Which ratings train and which validate. No rule looks at row order or at how the input was cut."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config.data import SplitSettings
from mccr_dist.data.ids import hash_ids, pair_draws
from mccr_dist.data.timeline import UNKNOWN_TIME

TRAINING, VALIDATION, UNUSED = 0, 1, 2
HOUR = 3600
USER_HASH = "_user_hash"
GIVEN = "_given_for_validation"
# A time may be this far ahead of the clock, since a local time is often taken for UTC.
CLOCK_SLACK_SECONDS = 86_400


@dataclass(frozen=True)
class Splitter:
    """A split, with what it needs to know of all the ratings: their items and counts, the latest time that
    can be right, the time to cut at, and the hours of bulk imports."""

    settings: SplitSettings
    seed: int
    items: pa.Array
    counts: np.ndarray
    latest: int
    cut_time: int = 0
    imports: tuple[int, ...] = ()

    def times(self, ratings: pa.Table) -> np.ndarray:
        return in_order(without_hours(times(ratings, self.latest), self.imports), later_rows(ratings))

    def roles(self, ratings: pa.Table) -> np.ndarray:
        """TRAINING, VALIDATION or UNUSED for each row. A user's rows must all be in the table.

        Only a split by time parts the rows of a pair. Any other goes by the last of them.
        """
        later = later_rows(ratings)
        if later is None:
            return self._roles(ratings)
        pair = np.cumsum(~later) - 1
        if self.settings.kind != "time":
            return self._roles(ratings.filter(np.append(~later[1:], True)).drop_columns(columns.LATER))[pair]
        roles = self._roles(ratings)
        return np.where((roles[~later] == UNUSED)[pair], np.uint8(UNUSED), roles)

    def _roles(self, ratings: pa.Table) -> np.ndarray:
        drawn = self.settings.drop_share or self.settings.kind not in ("time", "files")  # hashing the items is slow
        hashed = ratings if drawn else ratings.slice(0, 0)
        hashes = hashed[USER_HASH].to_numpy(), hash_ids(hashed[columns.ITEM])
        held = self._held_out(ratings, pair_draws(*hashes, self.seed))
        roles = np.full(len(ratings), TRAINING, np.uint8)
        if self.settings.drop_share:
            roles[pair_draws(*hashes, self.seed, purpose=1) < self.settings.drop_share] = UNUSED
        roles[held] = VALIDATION
        return roles

    def _held_out(self, ratings: pa.Table, draws: np.ndarray) -> np.ndarray:
        match self.settings.kind:
            case "random" | "auto":
                return draws < self.settings.share
            case "balanced":
                chances = balanced_chances(self.counts, self.settings.share, self.settings.balance_floor)
                return draws < chances[pc.index_in(ratings[columns.ITEM], self.items).to_numpy()]
            case "time":
                return self.times(ratings) > self.cut_time
            case "last":
                return _newest(ratings[USER_HASH].to_numpy(), times(ratings, self.latest), draws, self.settings.last)
            case "files":
                return ratings[GIVEN].to_numpy()


def times(ratings: pa.Table, latest: int) -> np.ndarray:
    """Each row's time. One with none, or with one after `latest`, has `UNKNOWN_TIME`."""
    found = pc.fill_null(ratings[columns.TIME].cast(pa.int64()), UNKNOWN_TIME).to_numpy()
    return np.where(found > latest, UNKNOWN_TIME, found)


def later_rows(ratings: pa.Table) -> np.ndarray | None:
    """Marks the cleaned rows that follow another of their pair; None where there are none."""
    return ratings[columns.LATER].to_numpy() if columns.LATER in ratings.column_names and len(ratings) else None


def in_order(found: np.ndarray, later: np.ndarray | None) -> np.ndarray:
    """The times, where a later row that has none takes that of the row before it."""
    if later is None:
        return found
    return found[np.maximum.accumulate(np.arange(len(found)) * (~later | (found != UNKNOWN_TIME)))]


def without_hours(found: np.ndarray, hours: tuple[int, ...]) -> np.ndarray:
    return np.where(np.isin(found // HOUR, hours), UNKNOWN_TIME, found) if hours else found


@dataclass(frozen=True)
class TimeSketch:
    """Evenly spaced quantiles of a shard's times, the `rows` that they stand for, and how many of those have no time
    or one in the future."""

    points: np.ndarray
    rows: int
    missing: int
    future: int
    first: int

    @classmethod
    def of(cls, ratings: pa.Table, latest: int, points: int = 4000) -> "TimeSketch":
        ordered, missing = np.sort(times(ratings, latest)), ratings[columns.TIME].null_count
        unknown = int(np.searchsorted(ordered, UNKNOWN_TIME, "right"))
        chosen = np.linspace(0, len(ordered) - 1, min(points, len(ordered))).astype(int)
        return cls(
            ordered[chosen], len(ordered), missing, unknown - missing, int(ordered[unknown:].min(initial=latest))
        )

    def without(self, hours: tuple[int, ...]) -> "TimeSketch":
        """With the times in these hours taken for unknown."""
        return replace(self, points=np.sort(without_hours(self.points, hours)))


def weighted_times(sketches: list[TimeSketch]) -> tuple[np.ndarray, np.ndarray]:
    """All points, and how many ratings each stands for."""
    weights = [np.full(len(one.points), one.rows / max(len(one.points), 1)) for one in sketches]
    return np.concatenate([sketch.points for sketch in sketches]), np.concatenate(weights)


def time_quantiles(sketches: list[TimeSketch], shares: np.ndarray) -> np.ndarray:
    """The times up to which about these shares of all ratings lie."""
    values, weights = weighted_times(sketches)
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order]) / weights.sum()
    return values[order][np.minimum(np.searchsorted(reached, shares - 1e-9), len(values) - 1)]


def balanced_chances(counts: np.ndarray, share: float, floor: int) -> np.ndarray:
    """Each item's chance that a rating of it is held out, for a draw by weight without replacement."""
    weights = 1 / np.maximum(counts, floor)
    low, high = 0.0, 50 / weights.min()
    for _ in range(60):
        rate = (low + high) / 2
        chances = -np.expm1(-rate * weights)
        low, high = (rate, high) if chances @ counts < share * counts.sum() else (low, rate)
    return chances


def _newest(users: np.ndarray, when: np.ndarray, ties: np.ndarray, last: int) -> np.ndarray:
    order = np.lexsort((ties, when, users))
    ordered = users[order]
    position = np.arange(len(order))
    first, end = np.searchsorted(ordered, ordered, "left"), np.searchsorted(ordered, ordered, "right")
    held = np.empty(len(order), bool)
    held[order] = (position >= end - last) & (position > first)
    return held
