"""Keeping a rush of new accounts on one item out of the timeline, and so out of exposure and trending.

Accounts are free, and so are a few ordinary ratings to dress them up. A past is not. A real launch draws newcomers
too, but it draws the site's regulars along with them. No rule here looks at a later period.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mccr_dist.data.timeline import Clock
from mccr_dist.jit import cached_jit

PAST_RATINGS, PAST_SHARE = 3, 1 / 40
"""A regular has so many ratings that are older than this share of the periods. Anyone else is a newcomer."""
TOLERANCE = 4
"""An item may draw so many times as many newcomers for each regular as the whole site does."""
RUSH = 8
"""Fewer newcomers than this beyond those are put down to chance."""
_MOST_NAMED = 10


def by_newcomers(user: np.ndarray, period: np.ndarray, periods: int) -> np.ndarray:
    """Marks the ratings whose account had no past yet. They are sorted by user."""
    ordered = np.sort(user.astype(np.int64) << 16 | period) & 0xFFFF
    sizes = np.bincount(user)
    enough = ordered.take(np.cumsum(sizes) - sizes + PAST_RATINGS - 1, mode="clip") if len(user) else sizes
    return period <= np.where(sizes < PAST_RATINGS, periods, enough + int(PAST_SHARE * periods))[user]


@dataclass(frozen=True)
class Intake:
    """The whole site's `odds` [periods] that a recent rating is a newcomer's, and the `times` of the periods."""

    odds: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, clock: Clock, newcomers: np.ndarray) -> "Intake":
        """From the count of their ratings in each period. Recent means under a half-life of a window."""
        times = clock.elapsed[1:] / clock.window
        weights = np.tril(np.exp2((times - times[:, None]).clip(max=0)))
        return cls(weights @ newcomers / (weights @ (np.diff(clock.elapsed) - newcomers) + 1), times)

    def in_a_rush(self, item: np.ndarray, period: np.ndarray, new: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """Marks the ratings that are not to count. Of a period's, those with the lowest `ties` are counted first."""
        keys = (item.astype(np.int64) << 10 | period) << 1 | new
        order, found = np.argsort(keys << 20 | ties), np.empty(len(item), bool)
        found[order] = _rushes(keys[order], TOLERANCE * self.odds, self.times)
        return found


def pushed_items(items: pa.Table, uncounted: np.ndarray) -> list[dict[str, Any]]:
    """The ids and names of the items with the most ratings that were not counted of late."""
    found = np.flatnonzero(uncounted >= RUSH)
    found = found[np.argsort(-uncounted[found], kind="stable")[:_MOST_NAMED]]
    rows = zip(items.take(found).to_pylist(), uncounted[found].tolist(), strict=True)
    return [row | {"uncounted": count} for row, count in rows]


@cached_jit
def _rushes(keys: np.ndarray, odds: np.ndarray, times: np.ndarray) -> np.ndarray:
    """From sorted keys of item, period and being a newcomer's."""
    found, first, before = np.zeros(len(keys), np.bool_), 0, -1
    regulars = newcomers = counted = 0.0
    while first < len(keys):
        place, last, new = keys[first] >> 1, first, 0
        while last < len(keys) and keys[last] >> 1 == place:
            new += keys[last] & 1
            last += 1
        period = place & 1023
        fading = 2.0 ** (times[before & 1023] - times[period]) if place >> 10 == before >> 10 else 0.0
        regulars, newcomers, counted = (
            regulars * fading + last - first - new,
            newcomers * fading + new,
            counted * fading,
        )
        allowed = 1 + odds[period] * (regulars + 0.5)
        kept = new if newcomers < allowed + RUSH else min(max(int(allowed - counted), 0), new)
        found[last - new + kept : last] = True
        first, before, counted = last, place, counted + kept
    return found
