"""What is known at a moment of how often and how lately a user has had an item."""

from dataclasses import dataclass

import numpy as np

from mccr_dist.data.features import ITEM_FEATURES
from mccr_dist.data.shards import Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.splits import TRAINING, UNUSED

_HALF_LIVES = (1, 4, 16, np.inf)
_OTHER_HALF_LIVES = (0.25, 4)
_VISIT_HALF_LIVES = (1, 4)
_RATE_HALF_LIVES = (1, 4, np.inf)
_AGE_FLOOR = 0.05
PAIR_FEATURES = len(_HALF_LIVES + _OTHER_HALF_LIVES + _VISIT_HALF_LIVES) + 9
FEATURES = PAIR_FEATURES + ITEM_FEATURES + len(_RATE_HALF_LIVES)


@dataclass(frozen=True)
class Log:
    """All rows of a shard that a snapshot has: each one's `pair` and `period`, whether it is a `hit`, and whether it
    is a hit of a pair that had a row before, and so one `again`."""

    shard: Shard
    pair: np.ndarray
    period: np.ndarray
    hit: np.ndarray
    again: np.ndarray

    @classmethod
    def of(cls, snapshot: Snapshot, shard: Shard) -> "Log":
        role, period = np.append(shard.role, shard.later_role), snapshot.history(shard).period
        period = np.append(period, snapshot.clock.period_of(shard.later_time))
        known = (role != UNUSED if snapshot.with_validation else role == TRAINING) & (period < snapshot.moment)
        pair, hit = np.append(np.arange(len(shard.user)), shard.later_pair), shard.at_first.hits()
        hit, again = (np.append(first, shard.later_hit) for first in (hit, np.zeros_like(hit)))
        return cls(snapshot.then(shard), pair[known], period[known], hit[known], again[known])

    def before(self, moment: int) -> "Log":
        rows = self.period < moment
        return Log(self.shard, self.pair[rows], self.period[rows], self.hit[rows], self.again[rows])

    @property
    def listable(self) -> np.ndarray:
        """The pairs that have a row and may be listed, as rising indices."""
        return np.flatnonzero((self.sums(None) > 0) & self.shard.listable)

    def sums(self, weights: np.ndarray | None) -> np.ndarray:
        """Over each pair's rows."""
        return np.bincount(self.pair, weights, len(self.shard.user))

    def shares(self) -> np.ndarray:
        """Each pair's hits as a share of its user's rows. Any other row counts as a tenth of a hit."""
        rows = np.bincount(self.shard.user, self.sums(None), self.shard.users)
        return self.sums(np.where(self.hit, 1, 0.1)) / np.maximum(rows, 1)[self.shard.user]

    def repeat_rates(self, ages: np.ndarray, items: int) -> np.ndarray:
        """[items, 3]: the log of each item's hits again over its other rows, of late and in all."""
        item, rates = self.shard.item[self.pair], []
        for life in _RATE_HALF_LIVES:
            weights = np.exp2(-ages / life)[self.period]
            again, others = (np.bincount(item, weights * rows, items) for rows in (self.again, ~self.again))
            usual = (again.sum() + 1) / (others.sum() + 1)
            rates.append(np.log((again / usual + 3) / (others + 3)))
        return np.column_stack(rates).astype(np.float32)

    def features(self, ages: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """[pairs, PAIR_FEATURES]. Time counts in windows and in *visits*, the periods in which the user has a row."""
        shard, owner, user = self.shard, self.shard.user[self.pair].astype(np.int64), self.shard.user[pairs]
        visits, place = np.unique(owner * len(ages) + self.period, return_inverse=True)
        visited = np.bincount(visits // len(ages), minlength=shard.users)
        last_visit = np.cumsum(visited) - 1
        since = last_visit[owner] - place

        def by_age(lives: tuple[float, ...], rows: np.ndarray) -> list[np.ndarray]:
            return [self.sums(np.exp2(-ages / life)[self.period] * rows) for life in lives]

        counts = by_age(_HALF_LIVES, self.hit) + by_age(_OTHER_HALF_LIVES, ~self.hit)
        counts += [self.sums(np.exp2(-since / life) * self.hit) for life in _VISIT_HALF_LIVES]
        first, last = np.full(len(shard.user), len(visits)), np.zeros(len(shard.user), np.int64)
        np.minimum.at(first, self.pair, place)
        np.maximum.at(last, self.pair, place)
        log_ages, recent = np.log(ages + _AGE_FLOOR)[visits % len(ages)] / 2, np.exp2(-ages / 8)[self.period]
        again, others = (np.bincount(owner, recent * rows, shard.users) for rows in (self.again, ~self.again))
        columns = [
            *(np.log(count[pairs] + 0.1) / 2 for count in counts),
            *(log_ages[places] for places in (first[pairs], last[pairs], last_visit[user])),
            np.log1p(last_visit[user] - last[pairs]) - 1,
            np.log(visited[user]) - 1,
            np.log(np.bincount(owner, minlength=shard.users)[user]) / 2 - 2,
            np.log((again + 1) / (others + 2))[user],
            np.zeros(len(pairs)) if shard.weight is None else np.log(shard.weight[pairs] + 0.1),
            np.zeros(len(pairs)) if shard.values is None else ~np.isnan(shard.values[pairs, 0]),
        ]
        return np.column_stack(columns).astype(np.float32)
