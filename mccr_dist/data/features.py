"""What is known of items and users at a moment, from the ratings before it and from nothing else."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mccr_dist.data.shards import Shard
from mccr_dist.data.splits import UNUSED
from mccr_dist.data.timeline import POINTS, Clock, Timeline

ITEM_HALF_LIVES = np.array([1 / 16, 1 / 4, 1, 4, 16])
USER_HALF_LIVES = (1, 8)
ITEM_FEATURES = len(ITEM_HALF_LIVES) + 5
USER_FEATURES = len(USER_HALF_LIVES) + 2
RECENCY_POWER = 0.25
"""A rating with n later ones by the same user weighs (1 + n) to minus this power."""
_COUNT_FLOOR = 0.1
_AGE_FLOOR = 0.05
_PRIOR_RATINGS = 3


@dataclass(frozen=True)
class ItemState:
    """The items at a moment: their `features` [items, ITEM_FEATURES], all ratings so far, and the `recent` ones."""

    features: np.ndarray
    ratings: np.ndarray
    recent: np.ndarray

    @classmethod
    def at(cls, timeline: Timeline, moment: int, items: int) -> "ItemState":
        """The features are the mean rating, and the logs of the count at each half-life and in all, of the times since
        the first and the last rating, and of the share of likes.

        They are centred on the item of a typical recent rating, so that they mean the same as the site grows.
        """
        counts = timeline.decayed(moment, items, np.append(ITEM_HALF_LIVES, np.inf))
        ratings, recent = counts[:, -1], counts[:, -3]
        likes = timeline.sums(moment, items, np.ones((moment, 1)), view=0)[:, 0]
        usual = (likes.sum() + 1) / (ratings.sum() + 1)
        liked = np.log((likes + _PRIOR_RATINGS * usual) / (ratings + _PRIOR_RATINGS))
        first, last, points = timeline.spans(moment, items)
        quality = (points - ratings * points.sum() / max(ratings.sum(), 1)) / (ratings + _PRIOR_RATINGS) / POINTS
        ages = np.log(timeline.clock.ages(moment) + _AGE_FLOOR)
        features = np.column_stack([np.log(counts + _COUNT_FLOOR), ages[first], ages[last], 3 * liked, 15 * quality])
        features -= recent @ features / max(recent.sum(), 1e-30)
        return cls((features / 2).astype(np.float32), ratings, recent)


class History:
    """The order of a shard's ratings in time."""

    def __init__(self, shard: Shard, clock: Clock) -> None:
        self.shard, self.clock = shard, clock
        self._time = shard.time if clock.dated and shard.time is not None else np.zeros(len(shard.user), np.int64)
        self.period = clock.period_of(self._time)

    @cached_property
    def place(self) -> np.ndarray:
        """How many of its user's ratings precede each rating. Those of one time share their mean place."""
        used = np.flatnonzero(self.shard.role != UNUSED)
        order = used[np.lexsort((self._time[used], self.shard.user[used]))]
        user, time = self.shard.user[order], self._time[order]
        starts = np.flatnonzero(np.append(True, (user[1:] != user[:-1]) | (time[1:] != time[:-1]))[: len(order)])
        sizes = np.diff(starts, append=len(order))
        place = np.zeros(len(self._time), np.float32)
        place[order] = np.repeat(starts + (sizes - 1) / 2, sizes) - np.searchsorted(user, user)
        return place

    def recency(self, edges: np.ndarray) -> np.ndarray:
        """The weights of the marked ratings, which are all up to some moment. Each user's have a mean square of 1."""
        user = self.shard.user[edges]
        if not self.clock.dated:
            return np.ones(len(user), np.float32)
        counts = np.bincount(user)
        weights = (counts[user].astype(np.float32) - self.place[edges]) ** np.float32(-RECENCY_POWER)
        return weights * np.sqrt(counts / np.maximum(np.bincount(user, weights**2), 1e-30)).astype(np.float32)[user]

    def user_features(self, edges: np.ndarray, moment: int) -> np.ndarray:
        """[users, USER_FEATURES]: the logs of the count in all and at each half-life, and of the idle time."""
        user, period, users = self.shard.user[edges], self.period[edges], self.shard.users
        ages, last = self.clock.ages(moment), np.zeros(users, np.int16)
        np.maximum.at(last, user, period)
        counts = [np.bincount(user, np.exp2(-ages / half_life)[period], users) for half_life in USER_HALF_LIVES]
        total, idle = np.log1p(np.bincount(user, minlength=users)) - 2, np.log(ages[last] + _AGE_FLOOR) / 2
        return np.column_stack([total, *np.log1p(counts), idle]).astype(np.float32)
