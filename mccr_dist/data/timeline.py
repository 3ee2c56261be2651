"""When the ratings were made: the periods that time is cut into, and every item's ratings in each.

Time is measured in ratings, not in days. One unit, a *window*, is the time that the site takes to gather a set share
of its ratings. So every time scale follows the data, and neither a pause nor a stray date stretches it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mccr_dist.jit import cached_jit

PERIODS = 400
POINTS = 100
UNKNOWN_TIME = np.iinfo(np.int64).min
"""Stands for a time that is missing or cannot be right. Such a rating counts as the oldest."""


def window_share(ratings: int) -> float:
    """The share of the ratings in a window: a fortieth, or more where that would be too few to learn from."""
    return float(np.clip(2000 / ratings, 0.025, 0.1))


@dataclass(frozen=True)
class Clock:
    """Period p holds the ratings after `ends[p - 1]`, up to and including `ends[p]`.

    A *moment* m is the instant at which the first m periods are over. Ratings without times are a single period,
    in which nothing ages.

    Attributes:
        ends: [periods], rising Unix seconds. Equal times are always in one period.
        elapsed: [periods + 1], how many ratings there are at each moment.
        cut: The moment at which the validation rows begin.
    """

    ends: np.ndarray
    elapsed: np.ndarray
    cut: int

    @classmethod
    def stopped(cls) -> "Clock":
        return cls(np.zeros(1, np.int64), np.zeros(2), 1)

    @property
    def dated(self) -> bool:
        return len(self.ends) > 1

    @property
    def window(self) -> float:
        """The ratings in a window."""
        return max(self.elapsed[-1] * window_share(max(self.elapsed[-1], 1)), 1)

    def now(self, with_validation: bool) -> int:
        return len(self.ends) if with_validation else self.cut

    def period_of(self, times: np.ndarray) -> np.ndarray:
        """A time after the last period counts as in it."""
        return np.searchsorted(self.ends[:-1], times).astype(np.int16)

    def ages(self, moment: int) -> np.ndarray:
        """[moment]: how many windows lie between the middle of each earlier period and the moment."""
        return (self.elapsed[moment] - (self.elapsed[:moment] + self.elapsed[1 : moment + 1]) / 2) / self.window


@dataclass(frozen=True)
class Timeline:
    """Every item's ratings in each period. Nothing that is worked out for a moment reads a later period.

    Attributes:
        ends, training_periods: The clock's `ends`, and [1] its `cut`.
        period, item: [entries], sorted by period: each item that was rated in each period.
        counts: [entries, views + 1], its likes there in each view, and then its ratings.
        points: [entries], the sum of its overall ratings there, each from 0 to `POINTS` along the scale.
    """

    ends: np.ndarray
    training_periods: np.ndarray
    period: np.ndarray
    item: np.ndarray
    counts: np.ndarray
    points: np.ndarray

    @cached_property
    def clock(self) -> Clock:
        elapsed = np.append(0, np.cumsum(np.bincount(self.period, self.counts[:, -1], len(self.ends))))
        return Clock(self.ends, elapsed, int(self.training_periods[0]))

    def sums(self, moment: int, items: int, weights: np.ndarray, view: int = -1) -> np.ndarray:
        """[items, k]: each item's ratings before a moment, or its likes in a view, under k `weights` [moment, k]."""
        stop, sums = np.searchsorted(self.period, np.int16(moment)), np.zeros((items, weights.shape[1]))
        _add_weighted(self.period[:stop], self.item, np.ascontiguousarray(self.counts[:stop, view]), weights, sums)
        return sums

    def decayed(self, moment: int, items: int, half_lives: np.ndarray, view: int = -1) -> np.ndarray:
        """`sums`, with a rating's weight halving over each of the `half_lives`, which are in windows."""
        return self.sums(moment, items, np.exp2(-np.minimum(self.clock.ages(moment)[:, None] / half_lives, 100)), view)

    def degrees(self, moment: int, items: int) -> np.ndarray:
        """[items, views + 1] at a moment, like `views.degrees`."""
        ones = np.ones((moment, 1))
        return np.hstack([self.sums(moment, items, ones, view) for view in range(self.counts.shape[1])]).astype("i4")

    def spans(self, moment: int, items: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each item at a moment: the periods of its first and its last rating, and the sum of its points."""
        stop = np.searchsorted(self.period, np.int16(moment))
        first, last = np.full(items, moment - 1, np.int16), np.zeros(items, np.int16)
        np.minimum.at(first, self.item[:stop], self.period[:stop])
        np.maximum.at(last, self.item[:stop], self.period[:stop])
        return first, last, np.bincount(self.item[:stop], self.points[:stop], items)


def add_entries(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """From keys and their rows of counts to the distinct keys, sorted, each with the sum of its rows."""
    keys, counts = zip(*parts, strict=True)
    distinct, places = np.unique(np.concatenate(keys), return_inverse=True)
    columns = [np.bincount(places, column, len(distinct)) for column in np.concatenate(counts).T]
    return distinct, np.stack(columns, axis=1).astype(np.int32)


@cached_jit
def _add_weighted(
    periods: np.ndarray, items: np.ndarray, counts: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for entry in range(len(periods)):
        for column in range(weights.shape[1]):
            sums[items[entry], column] += counts[entry] * weights[periods[entry], column]
