"""What is known of items and users at a moment, from the ratings before it and from nothing else."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mccr_dist.data.item_timeline import HALF_LIVES, POINTS, ItemState
from mccr_dist.data.shards import Shard
from mccr_dist.data.splits import UNUSED
from mccr_dist.data.timeline import Clock
from mccr_dist.jit import cached_fast_jit

USER_HALF_LIVES = np.array([1, 8])
ITEM_FEATURES = len(HALF_LIVES) + 5
USER_FEATURES = len(USER_HALF_LIVES) + 2
_COUNT_FLOOR = 0.1
_AGE_FLOOR = 0.05
_PRIOR_RATINGS = 3


@dataclass(frozen=True)
class ItemFeatures:
    """Turns items' states at a moment into their features [items, ITEM_FEATURES].

    These are the logs of the count at each half-life and in all, of the times since the first and the last rating and
    of the share of likes; and the mean rating. They are centred on the item of a typical recent rating, so that they
    mean the same as the site grows.
    """

    log_ages: np.ndarray
    usual_likes: float
    usual_points: float
    centre: np.ndarray

    @classmethod
    def of(cls, state: ItemState, ages: np.ndarray, stands_for: np.ndarray | float = 1) -> "ItemFeatures":
        """From all items, or from a sample in which each `stands_for` several."""
        columns = state.ratings, state.counts[:, 0], state.sums[:, 0]
        ratings, likes, points = (float((column * stands_for).sum(dtype=np.float64)) for column in columns)
        log_ages = np.log(ages + _AGE_FLOOR).astype(np.float32)
        plain = cls(log_ages, (likes + 1) / (ratings + 1), points / max(ratings, 1), np.zeros(1, np.float32))
        recent = (state.recent * stands_for).astype(np.float64)
        return replace(plain, centre=(recent @ plain(state) / max(recent.sum(), 1e-30)).astype(np.float32))

    def __call__(self, state: ItemState) -> np.ndarray:
        ratings, likes = state.ratings.astype(np.float32), state.counts[:, 0].astype(np.float32)
        counts = np.log(np.column_stack([state.sums[:, 1:], ratings]) + _COUNT_FLOOR)
        liked = np.log((likes + _PRIOR_RATINGS * self.usual_likes) / (ratings + _PRIOR_RATINGS))
        quality = (state.sums[:, 0] - ratings * self.usual_points) / (ratings + _PRIOR_RATINGS) / POINTS
        return np.column_stack([counts, self.log_ages.take(state.span), 3 * liked, 15 * quality]) / 2 - self.centre


class History:
    """The order of a shard's ratings in time."""

    def __init__(self, shard: Shard, clock: Clock) -> None:
        self.shard, self.clock = shard, clock
        self._time = shard.time if clock.dated and shard.time is not None else np.zeros(len(shard.user), np.int64)
        self.period = shard.period if clock.dated and shard.period is not None else clock.period_of(self._time)

    @cached_property
    def place(self) -> np.ndarray:
        """How many of its user's ratings precede each rating. Those of one time share their mean place."""
        if self.shard.place is not None:
            return self.shard.place
        used = np.flatnonzero(self.shard.role != UNUSED)
        seconds = self._time[used].clip(-(1 << 38), (1 << 38) - 1) + (1 << 38)  # which reaches 8,000 years either way
        order = used[np.argsort(self.shard.user[used].astype(np.int64) << 39 | seconds)]
        user, time = self.shard.user[order], self._time[order]
        starts = np.flatnonzero(np.append(True, (user[1:] != user[:-1]) | (time[1:] != time[:-1]))[: len(order)])
        sizes = np.diff(starts, append=len(order))
        place = np.zeros(len(self._time), np.float32)
        place[order] = (
            np.repeat(starts + (sizes - 1) / 2, sizes)
            - np.searchsorted(user, np.arange(self.shard.users, dtype=user.dtype))[user]
        )
        return place

    def recency(self, rows: np.ndarray) -> np.ndarray:
        """The weights of some users' ratings up to a moment, given as rising indices.

        A rating with n later ones weighs the fourth root of 1 / (1 + n), and each user's have a mean square of 1.
        """
        if not self.clock.dated:
            return np.ones(len(rows), np.float32)
        return _recency(self._starts(rows), self.place.take(rows))

    def user_features(self, rows: np.ndarray, moment: int) -> np.ndarray:
        """[users, USER_FEATURES], from those ratings: the logs of the count in all and at each half-life, and of the
        idle time."""
        ages, starts = self.clock.ages(moment), self._starts(rows)
        counts, last = _user_totals(starts, self.period.take(rows), np.exp2(-ages[:, None] / USER_HALF_LIVES))
        total, idle = np.log1p(np.diff(starts)) - 2, np.log(ages[last] + _AGE_FLOOR) / 2
        return np.column_stack([total, np.log1p(counts), idle]).astype(np.float32)

    @cached_property
    def user_starts(self) -> np.ndarray:
        """[users + 1]: where each user's ratings start in the shard."""
        return np.searchsorted(self.shard.user, np.arange(self.shard.users + 1, dtype=np.int32))

    def _starts(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(rows, self.user_starts)


@cached_fast_jit
def _recency(starts: np.ndarray, places: np.ndarray) -> np.ndarray:
    weights = np.empty(len(places), np.float32)
    for user in range(len(starts) - 1):
        first, last = np.uint64(starts[user]), np.uint64(starts[user + 1])
        count, total = np.float32(last - first), np.float32(0)
        for row in range(first, last):
            weights[row] = np.float32(1) / np.sqrt(count - places[row])
            total += weights[row]
        for row in range(first, last):
            weights[row] = np.sqrt(weights[row] * (count / total))
    return weights


@cached_fast_jit
def _user_totals(starts: np.ndarray, periods: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each user's two weighted counts, and the period of their last rating."""
    counts, last = np.zeros((len(starts) - 1, 2)), np.zeros(len(starts) - 1, np.int16)
    for user in range(len(last)):
        short, long, latest = 0.0, 0.0, 0
        for row in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            period = periods[row] & 0x7FFF
            short, long, latest = short + weights[period, 0], long + weights[period, 1], max(latest, period)
        counts[user, 0], counts[user, 1], last[user] = short, long, latest
    return counts, last
