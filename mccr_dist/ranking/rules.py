"""A site's rules for a list: caps on items that share a value, and places for new items."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch
from torch.nn import functional

from mccr_dist.data.catalogue import Values
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.jit import cached_jit
from mccr_dist.ranking.scorer import Scores, UserBatch, combine

FEW_RATINGS = 5
SPREAD = 0.55
"""The standard deviation of the noise that spreads the new items over the users."""
_NOISE_DIMENSIONS = 16
_PROBED_USERS = 64
_DENSE_CELLS = 1 << 25


@dataclass(frozen=True)
class Caps:
    """`groups` [items, groups] are the values that each item has, and `limits` how many of each a list may hold.

    No list can be longer than `reach`.
    """

    groups: scipy.sparse.csr_matrix
    limits: np.ndarray
    reach: int

    @classmethod
    def of(cls, catalogue: pa.Table, max_per: Mapping[str, int], listable: np.ndarray) -> "Caps":
        """An item with no value in a column is not capped by it."""
        parts = [(Values.of(catalogue, column).members, limit) for column, limit in max_per.items()]
        reach = min(
            np.minimum(members[listable].getnnz(axis=0), limit).sum() + np.sum(members[listable].getnnz(axis=1) == 0)
            for members, limit in parts
        )
        limits = np.concatenate([np.full(members.shape[1], limit) for members, limit in parts])
        return cls(scipy.sparse.hstack([members for members, _ in parts], "csr"), limits, int(reach))

    def classes(self, items: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Each item's class, and the running total of the places that the classes can fill, each at `most`.

        The items of a class have the same values, so a list takes a class's best first, and few of them.
        """
        groups = self.groups[items]
        marks = groups @ np.random.default_rng(0).integers(1 << 50, size=groups.shape[1])
        _, firsts, classes, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
        places, members = np.minimum(sizes, most), groups[firsts].tocoo()
        np.minimum.at(places, members.row, self.limits[members.col])
        return classes, np.append(0, np.cumsum(places))

    def first(self, ranked: np.ndarray, n: int) -> np.ndarray:
        """Each user's first `n` of the `ranked` items [users, k] that keep within the caps, padded with -1."""
        groups = self.groups.indptr, self.groups.indices, self.limits
        return _take_within(np.zeros(ranked.shape, np.float32), ranked, ranked[:, :0].copy(), *groups, n)[1]

    def broken(self, lists: np.ndarray) -> np.ndarray:
        """Whether each list [users, n] exceeds a cap."""
        users, places = np.nonzero(lists >= 0)
        shape = len(lists), self.groups.shape[0]
        counts = (
            scipy.sparse.csr_matrix((np.ones(len(users)), (users, lists[users, places])), shape) @ self.groups
        ).tocoo()
        return np.bincount(counts.row[counts.data > self.limits[counts.col]], minlength=len(lists)) > 0


def top_within(
    scores: Scores, users: UserBatch, n: int, candidates: np.ndarray, caps: Caps | None
) -> tuple[np.ndarray, np.ndarray]:
    """`Scores.top`, passing over the users' reserved items and whatever would exceed a cap.

    The rule applies before the list is cut: where the top of a user's ranking does not fill it, all of it is read.
    """
    if caps is None and users.reserved is None:
        return scores.top(n, users.rated, candidates)
    reserved = np.zeros((len(users), 0), np.int64) if users.reserved is None else users.reserved
    caps = caps or Caps(scipy.sparse.csr_matrix((users.rated.shape[1], 0)), np.zeros(0, np.int64), users.rated.shape[1])
    best, items = np.full((len(users), n), -np.inf, np.float32), np.full((len(users), n), -1)
    full, depth = (
        np.minimum(n, caps.reach - (reserved >= 0).sum(1)),
        n * (2 if len(caps.limits) else 1) + reserved.shape[1],
    )

    def take(rows: np.ndarray, ranked: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Returns the rows that are not yet full."""
        groups = caps.groups.indptr, caps.groups.indices, caps.limits
        best[rows], items[rows] = _take_within(*ranked, reserved[rows], *groups, n)
        return rows[(items[rows] >= 0).sum(1) < full[rows]]

    first, waiting = np.split(np.arange(len(users)), [_PROBED_USERS])
    short = take(first, scores[first].top(depth, users.rated[first], candidates))
    if 2 * len(short) <= len(first) or depth >= len(candidates):  # else the top seldom fills a list, and is not tried
        waiting = take(waiting, scores[waiting].top(depth, users.rated[waiting], candidates))
    if len(waiting := np.append(short, waiting)) and depth < len(candidates):
        classes, offsets = caps.classes(candidates, n)
        for rows in np.array_split(waiting, len(waiting) * len(scores.items) // _DENSE_CELLS + 1):
            dense = scores[rows].dense().cpu().numpy()
            dense[users.rated[rows].nonzero()] = -np.inf
            owners, places = np.nonzero(reserved[rows] >= 0)
            dense[owners, reserved[rows][owners, places]] = -np.inf
            kept, found = _best_of_classes(dense, candidates, classes, offsets)
            order = np.argsort(-kept, axis=1, kind="stable")
            take(rows, (np.take_along_axis(kept, order, 1), np.take_along_axis(found, order, 1)))
    return best, items


@cached_jit
def _best_of_classes(
    dense: np.ndarray, candidates: np.ndarray, classes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each user's best scores and items of each class, in falling order between the class's `offsets`."""
    kept, found = np.full((len(dense), offsets[-1]), -np.inf, np.float32), np.full((len(dense), offsets[-1]), -1)
    for user in range(len(dense)):
        row, own, items = dense[user], kept[user], found[user]
        for index in range(len(candidates)):
            score, place = row[candidates[index]], offsets[classes[index] + 1] - 1
            if score > own[place]:
                while place > offsets[classes[index]] and score > own[place - 1]:
                    own[place], items[place] = own[place - 1], items[place - 1]
                    place -= 1
                own[place], items[place] = score, candidates[index]
    return kept, found


@cached_jit
def _take_within(
    scores: np.ndarray,
    ranked: np.ndarray,
    reserved: np.ndarray,
    offsets: np.ndarray,
    groups: np.ndarray,
    limits: np.ndarray,
    n: int,
) -> tuple[np.ndarray, np.ndarray]:
    best, items = np.full((len(ranked), n), -np.inf, np.float32), np.full((len(ranked), n), -1)
    room = limits.copy()
    for user in range(len(ranked)):
        for item in reserved[user]:
            _count(item, -1, offsets, groups, room)
        filled = 0
        for place, item in enumerate(ranked[user]):
            if item < 0 or filled == n:
                break
            fits = True
            for other in reserved[user]:
                fits &= other != item
            for entry in range(offsets[item], offsets[item + 1]):
                fits &= room[groups[entry]] > 0
            if fits:
                best[user, filled], items[user, filled] = scores[user, place], item
                filled += 1
                _count(item, -1, offsets, groups, room)
        for taken in (reserved[user], items[user]):
            for item in taken:
                _count(item, 1, offsets, groups, room)
    return best, items


@cached_jit
def _count(item: int, change: int, offsets: np.ndarray, groups: np.ndarray, room: np.ndarray) -> None:
    if item >= 0:
        for entry in range(offsets[item], offsets[item + 1]):
            room[groups[entry]] += change


@dataclass(frozen=True)
class NewItems:
    """The `pool` of items that fill some `places` of each list, from 0, and how promising each item's kind is."""

    pool: np.ndarray
    places: np.ndarray
    promise: np.ndarray

    @classmethod
    def of(cls, graph: GraphStore, allowed: np.ndarray, slots: int, top_n: int) -> "NewItems":
        """New are the unrated items, and those first rated in the last window that have few ratings yet.

        Where they are too few to choose from, any item with few ratings will do.
        """
        now = Snapshot(graph, with_validation=True)
        counts = now.degrees[:, -1]
        new = (counts == 0) | ((counts < FEW_RATINGS) & (now.item_ages() < 1))
        if np.count_nonzero(new[allowed]) < 2 * slots:
            new = counts < FEW_RATINGS
        places = ((np.arange(slots) + 0.5) * top_n / slots).astype(int)
        return cls(allowed[new[allowed]], places, _promise(graph.categories[1], counts))

    def choose(self, taste: Scores, users: UserBatch, caps: Caps | None) -> np.ndarray:
        """[users, slots], by taste and promise, with seeded noise so that not everyone of one taste gets the same."""
        rows = users.shard.stored_rows[users.rows]
        own, items = (
            torch.from_numpy(np.random.default_rng(seed).standard_normal((count, _NOISE_DIMENSIONS), np.float32))
            for seed, count in ((1 + users.index, rows.max(initial=0) + 1), (0, len(self.promise)))
        )
        noise = Scores(own[rows] * SPREAD, functional.normalize(items), torch.from_numpy(self.promise))
        scores = combine(Scores(taste.users, taste.items), noise)
        return top_within(scores, users, min(len(self.places), len(self.pool)), self.pool, caps)[1]

    def merged(self, scores: np.ndarray, items: np.ndarray, chosen: np.ndarray, n: int) -> tuple[np.ndarray, ...]:
        """The lists with the chosen items in their places, and where those are. Each repeats a neighbour's score."""
        order = np.append(np.arange(items.shape[1]), self.places[: chosen.shape[1]] - np.arange(chosen.shape[1]) - 0.5)
        both = np.hstack([items, chosen])
        columns = np.argsort(np.where(both < 0, np.inf, order), axis=1, kind="stable")[:, :n]
        merged, new = np.take_along_axis(both, columns, 1), columns >= items.shape[1]
        above = np.maximum(np.cumsum(~new, axis=1) - 1, 0)
        found = np.take_along_axis(
            np.nan_to_num(np.hstack([scores, np.zeros((len(both), 1), "f4")]), neginf=0), above, 1
        )
        return np.where(merged < 0, -np.inf, found).astype(np.float32), merged, new & (merged >= 0)


def _promise(categories: np.ndarray, demand: np.ndarray) -> np.ndarray:
    """[items]: the log of how much more often than usual the items of each one's categories are rated."""
    rated = demand > 0
    known, size, usual = categories[rated], categories.max(initial=0) + 1, demand[rated].mean()
    sums = np.bincount(known.ravel(), np.repeat(demand[rated], known.shape[1]), size)
    lifts = np.log((sums / usual + 20) / (np.bincount(known.ravel(), minlength=size) + 20))
    lifts[0] = 0
    return lifts[categories].sum(1).astype(np.float32)
