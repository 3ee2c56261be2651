"""From some users' cleaned rows to their shard, which has one entry for each pair of a user and an item."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mccr_dist.data import views
from mccr_dist.data.events import EVENT, WANTED
from mccr_dist.data.shards import Shard
from mccr_dist.data.splits import TRAINING, UNUSED
from mccr_dist.data.timeline import UNKNOWN_TIME
from mccr_dist.jit import cached_jit


@dataclass(frozen=True)
class Rows:
    """Sorted by user, item and time. `values` [views][rows] and `weight` are the pair's once it has the row, and
    `marks` are the row's own; see `EventRules.marks`."""

    user: np.ndarray
    item: np.ndarray
    role: np.ndarray
    time: np.ndarray | None
    values: Sequence[np.ndarray]
    weight: np.ndarray | None
    marks: np.ndarray | None = None

    def shard(self, users: int, cuts: Sequence[views.Cut], span: float, timed: bool, marked: bool) -> Shard:
        """`span` is the length of the overall scale. Only a `marked` shard keeps its marks."""
        user, role = self.user, self.role
        later = np.append(False, (user[1:] == user[:-1]) & (self.item[1:] == self.item[:-1]))[: len(user)]
        training, repeated = role == TRAINING, later.any()
        at_cut = standing(training, later) if repeated else training
        known, when = (role != UNUSED, self.time) if timed else (at_cut, None)
        masks, marks = views.view_masks(self.values, cuts, user, known, when), None
        if self.marks is not None:
            marks = _gathered(self.marks, later)
            masks |= ((marks & EVENT != 0) & np.isnan(self.values[0])).astype(np.uint64)
        lift = np.nan_to_num(self.values[0] - views.user_means(self.values[0], user, at_cut)) / np.float32(span)
        distribution = views.criterion_distribution(views.degrees(user[at_cut], masks[at_cut], users, len(cuts)))
        values = np.stack(self.values, axis=1).astype(np.float32)
        found = {"masks": masks, "lift": lift, "values": values, "weight": self.weight}
        state = {name: one for name, one in (found | {"marks": marks if marked else None}).items() if one is not None}
        if not repeated:
            return Shard(user, self.item, role=role, distribution=distribution, time=self.time, **state)

        first, rows = np.flatnonzero(~later), np.flatnonzero(later)
        last, hit = np.append(first[1:], len(user)) - 1, views.in_view(masks[rows], 0)
        return Shard(
            user[first],
            self.item[first],
            role=role[first],
            distribution=distribution,
            time=None if self.time is None else self.time[first],
            **{name: array[last] for name, array in state.items()},
            later_pair=(rows - np.arange(len(rows)) - 1).astype(np.int32),
            later_role=role[rows],
            later_time=np.full(len(rows), UNKNOWN_TIME) if self.time is None else self.time[rows],
            later_hit=hit if self.marks is None else hit & (self.marks[rows] & WANTED != 0),
            **{f"later_{name}": array[rows - 1] for name, array in state.items()},
        )


def standing(chosen: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Marks the last of each pair's `chosen` rows, which must be its first ones."""
    return chosen & ~np.append((chosen & later)[1:], False)[: len(chosen)]


@cached_jit
def _gathered(own: np.ndarray, later: np.ndarray) -> np.ndarray:
    marks = own.copy()
    for row in range(1, len(marks)):
        if later[row]:
            marks[row] |= marks[row - 1]
    return marks
