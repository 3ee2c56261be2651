"""The item-item signal: EASE over the most rated items, with weights against heavy users and popular items."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.errors import TrainingError
from mccr_dist.jit import cached_jit

_BLOCK = 256
_TILE = 32
# Counts well below this are mostly chance, so the damping of popular items hardly tells them apart.
RARE_COUNT = 20


@dataclass(frozen=True)
class ItemItem:
    """A like of item i adds `weights[i]` to the items `columns[i]`; both are [head, neighbours].

    Items are indexed by falling count, so the head is the first ones.
    """

    columns: np.ndarray
    weights: np.ndarray

    @property
    def head(self) -> int:
        return len(self.weights)

    def scores(self, liked: scipy.sparse.csr_matrix) -> np.ndarray:
        """[users, head], from their likes [users, items]."""
        scores = np.zeros((liked.shape[0], self.head), np.float32)
        _add_scores(liked.indptr, liked.indices, self.columns, self.weights, scores)
        return scores

    def standard_scores(self, liked: scipy.sparse.csr_matrix, deviations: np.ndarray) -> np.ndarray:
        """`scores`, each user's scaled to the given root mean square."""
        scores = self.scores(liked)
        own = np.sqrt(np.einsum("ij,ij->i", scores, scores) / max(self.head, 1))
        scores *= np.divide(deviations, own, out=np.zeros_like(own), where=own > 1e-12)[:, None]
        return scores


def fit_item_item(shards: Iterable[scipy.sparse.csr_matrix], items: int, settings: ItemItemSettings) -> ItemItem:
    """Fit on each shard's likes [users, items] in turn, in one head x head matrix."""
    head = min(items, settings.max_items)
    gram, counts, total = np.zeros((head, head), np.float32), np.zeros(items), 0.0
    for liked in shards:
        sizes = np.diff(liked.indptr)
        weights = np.maximum(sizes, 1).astype(np.float32) ** -settings.user_power
        _add_upper_gram(liked.indptr, liked.indices, weights, gram)
        counts += np.bincount(liked.indices, minlength=items)
        total += float(weights @ sizes)
    gram *= np.float32(counts.sum() / total if total else 1)
    np.fill_diagonal(gram, gram.diagonal() * (1 + settings.count_l2) + settings.l2)
    _invert_upper(gram)
    _mirror_upper(gram)

    kept = min(settings.neighbours, head)
    columns, weights = np.empty((head, kept), np.int32), np.empty((head, kept), np.float32)
    scale = (-((counts[:head] + RARE_COUNT) ** -settings.item_power) / gram.diagonal()).astype(np.float32)
    for start in range(0, head, _BLOCK):
        block = slice(start, start + _BLOCK)
        rows = gram[block] * scale
        np.fill_diagonal(rows[:, block], 0)
        columns[block] = np.sort(np.argpartition(np.abs(rows), head - kept, axis=1)[:, head - kept :], axis=1)
        weights[block] = np.take_along_axis(rows, columns[block], axis=1)
    return ItemItem(columns, weights)


def _invert_upper(matrix: np.ndarray) -> None:
    """In place. LAPACK reads by columns, so the upper triangle here is its lower one."""
    factor, failed = lapack.spotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
    if failed or lapack.spotri(factor, lower=True, overwrite_c=True)[1]:
        raise TrainingError("The item-item matrix cannot be inverted. Raise item_item.l2.")


@cached_jit
def _mirror_upper(matrix: np.ndarray) -> None:
    """Copy the upper triangle to the lower, in tiles that stay in the cache."""
    size = len(matrix)
    for top in range(0, size, _TILE):
        for left in range(0, top + 1, _TILE):
            for row in range(top, min(top + _TILE, size)):
                for column in range(left, min(left + _TILE, row)):
                    matrix[row, column] = matrix[column, row]


@cached_jit
def _add_upper_gram(offsets: np.ndarray, items: np.ndarray, weights: np.ndarray, gram: np.ndarray) -> None:
    for user in range(len(weights)):
        liked = items[offsets[user] : offsets[user + 1]]
        liked = liked[: np.searchsorted(liked, len(gram))]
        for first in range(len(liked)):
            row = gram[liked[first]]
            for second in liked[first:]:
                row[second] += weights[user]


@cached_jit
def _add_scores(
    offsets: np.ndarray, items: np.ndarray, columns: np.ndarray, weights: np.ndarray, scores: np.ndarray
) -> None:
    for user in range(len(scores)):
        row = scores[user]
        for item in items[offsets[user] : offsets[user + 1]]:
            if item < len(weights):
                for place in range(weights.shape[1]):
                    row[np.uint32(columns[item, place])] += weights[item, place]
