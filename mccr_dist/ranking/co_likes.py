"""Which items are liked together: the shrunk cosine of their likes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from mccr_dist.data.shards import Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import in_view

MOST_RATINGS = 1 << 23
"""Shards are read until they have this many ratings. Their users stand for all."""
LARGEST_BASKET = 4096
SIZE_POWER, SHRINKAGE = 0.25, 8
RUN_LENGTH, RUN_WEIGHT = 8, 0.35
_BLOCK_CELLS = 1 << 23


@dataclass(frozen=True)
class CoLikes:
    """A *basket* is all of a user's likes or, with times, also those in a run of their consecutive ratings. So items
    that are rated close together count for more. A large basket counts for less.

    `by_basket` [baskets, items] has columns of nearly unit length, and `by_item` is its transpose.
    """

    by_basket: scipy.sparse.csr_matrix
    by_item: scipy.sparse.csr_matrix

    @classmethod
    def of(cls, snapshot: Snapshot) -> "CoLikes":
        graph = snapshot.graph
        shards = max(int(np.searchsorted(np.cumsum(graph.info.shard_ratings), MOST_RATINGS, "right")), 1)
        parts = [part for index in range(shards) for part in _baskets(snapshot, snapshot.then(graph.shard(index)))]
        baskets = scipy.sparse.vstack(parts, "csr")
        squares = np.bincount(baskets.indices, baskets.data**2, graph.info.items)
        baskets.data *= ((squares + SHRINKAGE) ** -0.5).astype(np.float32)[baskets.indices]
        return cls(baskets, baskets.T.tocsr())

    def cosines(self, items: np.ndarray) -> scipy.sparse.csr_matrix:
        """[some items, all items]."""
        return (self.by_item[items] @ self.by_basket).sorted_indices()

    def blocks(self, items: np.ndarray, most: int) -> list[np.ndarray]:
        """The items, few enough at a time that their cosines fit in memory, and at `most` so many."""
        rows, starts = self.by_item[items], self.by_basket.indptr
        terms = np.append(0, np.cumsum(starts[rows.indices + 1] - starts[rows.indices], dtype=np.int64))
        cells = np.diff(terms[rows.indptr]).clip(max=self.by_item.shape[0]).clip(min=_BLOCK_CELLS // most)
        return np.split(items, np.flatnonzero(np.diff(np.cumsum(cells) // _BLOCK_CELLS)) + 1)


def _baskets(snapshot: Snapshot, shard: Shard) -> Iterator[scipy.sparse.csr_matrix]:
    liked = np.flatnonzero(shard.visible(snapshot.with_validation) & in_view(shard.masks, 0))
    users = shard.user[liked].astype(np.int64)
    kinds = [(users, 1.0)]
    if snapshot.clock.dated:
        kinds.append((users << 32 | (snapshot.history(shard).place[liked] // RUN_LENGTH).astype(np.int64), RUN_WEIGHT))
    for keys, weight in kinds:
        _, rows, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        kept = sizes[rows] <= LARGEST_BASKET
        values = (weight * sizes[rows[kept]] ** -SIZE_POWER).astype(np.float32)
        shape = len(sizes), snapshot.graph.info.items
        yield scipy.sparse.csr_matrix((values, (rows[kept], shard.item[liked[kept]])), shape)
