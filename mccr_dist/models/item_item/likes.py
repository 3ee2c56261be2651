"""The likes that the item-item model is fitted on, scaled so that their Gram matrix is the A of `fitting`."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import in_view

HALF_LIFE = 8
"""The windows over which the weight of a pair of likes halves."""
MOST_WEIGHTS = 1 << 25
LONGEST_HISTORY = 4096
"""A user with more likes than this counts, for each item, with an evenly spaced sample of them."""
_LEAST_LIVELY = 1000


@dataclass(frozen=True)
class Csr:
    """A sparse matrix as tensors, which the engine can keep between tasks."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_matrix) -> "Csr":
        return cls(*map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)))

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.offsets.numpy(), self.columns.numpy(), self.values.numpy()

    def matrix(self, width: int) -> scipy.sparse.csr_matrix:
        return scipy.sparse.csr_matrix(self.arrays()[::-1], (len(self.offsets) - 1, width))

    def to(self, device: torch.device) -> "Csr":
        return Csr(self.offsets.to(device), self.columns.to(device), self.values.to(device))


@dataclass(frozen=True)
class Likes:
    """The scaled likes of the covered `items`, as [users, covered] and as its transpose. The rest is [covered].

    Attributes:
        penalties, counts: Each item's ridge penalty, and its weighted count of likes.
        diagonal: That of A.
        terms: How many products its row of A adds up, at most.
        lengths: The most weights that it keeps.
    """

    by_user: Csr
    by_item: Csr
    items: Tensor
    penalties: Tensor
    counts: Tensor
    diagonal: Tensor
    terms: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, liked: scipy.sparse.csr_matrix, items: np.ndarray, settings: ItemItemSettings) -> "Likes":
        """From weighted likes [users, all items]."""
        squares = _with_values(liked, np.square(liked.data, dtype=np.float64))
        totals = squares @ np.ones(liked.shape[1])
        weights = np.maximum(np.diff(liked.indptr), 1) ** -settings.user_power
        weights *= totals.sum() / (weights @ totals or 1)
        counts, diagonal = ((squares.T @ one)[items] for one in (np.ones_like(weights), weights))
        penalties = settings.l2 + settings.count_l2 * diagonal
        del squares

        scaled = liked[:, items]
        sizes = np.diff(scaled.indptr)
        scaled.data *= np.repeat(np.sqrt(weights).astype(np.float32), sizes)
        scaled.data *= (penalties**-0.5).astype(np.float32).take(scaled.indices)
        fans = scaled.T.tocsr()
        terms = _with_values(fans, np.ones(fans.nnz, np.int64)) @ np.minimum(sizes, LONGEST_HISTORY)
        lengths = _row_lengths(np.diff(fans.indptr), settings.neighbours)
        floats = (one.astype(np.float32) for one in (penalties, counts, diagonal / penalties))
        return cls(Csr.of(scaled), Csr.of(fans), *map(torch.from_numpy, (items.astype("i4"), *floats, terms, lengths)))


def weighted_likes(snapshot: Snapshot, shard: Shard) -> scipy.sparse.csr_matrix:
    """[a shard's users, all items]. A pair's weight is the product of two of these."""
    shard = snapshot.then(shard)
    liked = snapshot.visible(history := snapshot.history(shard)) & in_view(shard.masks, 0)
    weights = snapshot.weights(history, liked, 2 * HALF_LIFE)
    return shard.liked(snapshot.with_validation, snapshot.graph.info.items, weights)


def covered_items(snapshot: Snapshot, settings: ItemItemSettings) -> np.ndarray:
    """The items most rated of late, as rising indices. Where ratings age, those with two fresh ratings' worth."""
    recent = snapshot.decayed(HALF_LIFE)
    count = min(np.count_nonzero(snapshot.degrees[:, -1]), settings.max_items or len(recent))
    if snapshot.clock.dated:
        count = min(count, max(np.count_nonzero(recent >= 2), _LEAST_LIVELY))
    return np.sort(np.argsort(-recent, kind="stable")[:count])


def _with_values(matrix: scipy.sparse.csr_matrix, values: np.ndarray) -> scipy.sparse.csr_matrix:
    return scipy.sparse.csr_matrix((values, matrix.indices, matrix.indptr), matrix.shape)


def _row_lengths(fans: np.ndarray, neighbours: int) -> np.ndarray:
    """Up to `neighbours` each. Where that would pass `MOST_WEIGHTS`, rare items keep fewer, by their fans."""
    per_fan = float(neighbours)
    while (lengths := np.minimum(fans * per_fan, min(neighbours, len(fans))).astype(np.int64)).sum() > MOST_WEIGHTS:
        per_fan *= 0.9
    return lengths
