"""Which ratings train and which validate. No rule looks at row order or at how the input was cut."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config.data import SplitSettings
from mccr_dist.data.ids import hash_ids, pair_draws
from mccr_dist.errors import InputError

TRAINING, VALIDATION, UNUSED = 0, 1, 2
USER_HASH = "_user_hash"
GIVEN = "_given_for_validation"


@dataclass(frozen=True)
class Splitter:
    """A split, with what it needs to know of all the ratings: their items and counts, and the time to cut at."""

    settings: SplitSettings
    seed: int
    items: pa.Array
    counts: np.ndarray
    cut_time: float = 0

    def roles(self, ratings: pa.Table) -> np.ndarray:
        """TRAINING, VALIDATION or UNUSED for each row. A user's rows must all be in the table."""
        hashes = ratings[USER_HASH].to_numpy(), hash_ids(ratings[columns.ITEM])
        held = self._held_out(ratings, pair_draws(*hashes, self.seed))
        roles = np.full(len(ratings), TRAINING, np.uint8)
        if self.settings.drop_share:
            roles[pair_draws(*hashes, self.seed, purpose=1) < self.settings.drop_share] = UNUSED
        roles[held] = VALIDATION
        return roles

    def _held_out(self, ratings: pa.Table, draws: np.ndarray) -> np.ndarray:
        match self.settings.kind:
            case "random":
                return draws < self.settings.share
            case "balanced":
                chances = balanced_chances(self.counts, self.settings.share, self.settings.balance_floor)
                return draws < chances[pc.index_in(ratings[columns.ITEM], self.items).to_numpy()]
            case "time":
                return times(ratings) > self.cut_time
            case "last":
                return _newest(ratings[USER_HASH].to_numpy(), times(ratings), draws, self.settings.last)
            case "files":
                return ratings[GIVEN].to_numpy()


def times(ratings: pa.Table) -> np.ndarray:
    """Each row's time. One without counts as the oldest."""
    return pc.fill_null(ratings[columns.TIME].cast(pa.float64(), safe=False), -np.inf).to_numpy()


def time_sketch(ratings: pa.Table, points: int = 2000) -> tuple[np.ndarray, int]:
    """Evenly spaced quantiles of a shard's times, and how many rows they stand for."""
    ordered = np.sort(times(ratings))
    return ordered[np.linspace(0, len(ordered) - 1, min(points, len(ordered))).astype(int)], len(ordered)


def cut_time(sketches: list[tuple[np.ndarray, int]], share: float) -> float:
    """The time after which about `share` of all ratings lie."""
    values = np.concatenate([points for points, _ in sketches])
    weights = np.concatenate([np.full(len(points), rows / max(len(points), 1)) for points, rows in sketches])
    if not np.isfinite(values).any():
        raise InputError("The split by time needs times, and no rating has one. Use split.kind: random.")
    return float(np.quantile(values, 1 - share, weights=weights, method="inverted_cdf"))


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
