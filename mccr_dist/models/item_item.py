"""The item-item signal: EASE over the most rated items, with weights against heavy users and popular items."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from scipy.linalg import lapack

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.views import in_view
from mccr_dist.errors import TrainingError
from mccr_dist.jit import cached_jit
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch

_BLOCK = 256
_TILE = 32
# Counts well below this are mostly chance, so the damping of popular items hardly tells them apart.
RARE_COUNT = 20
HALF_LIFE = 8
"""The windows over which the weight of a pair of likes halves."""
_LEAST_HEAD = 1000


@dataclass(eq=False)
class ItemItem(Scorer):
    """A like of item i adds `weights[i]` to the items `columns[i]`; both are [head, neighbours].

    Items are indexed by falling count, so the head is the first ones.
    """

    columns: np.ndarray
    weights: np.ndarray

    def __post_init__(self) -> None:
        self.head_size = len(self.weights)

    def scores(self, liked: scipy.sparse.csr_matrix) -> np.ndarray:
        """[users, head], from their likes [users, items]."""
        scores = np.zeros((liked.shape[0], self.head_size), np.float32)
        _add_scores(liked.indptr, liked.indices, liked.data, self.columns, self.weights, scores)
        return scores

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        return Scores.plain(users, head=torch.from_numpy(self.scores(users.liked)))

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        offsets, ratings = users.ratings()
        return _credit(offsets, users.shard.item[ratings], users.like_weights(), self.columns, self.weights, items)

    def carried_over(self, source: GraphStore, graph: GraphStore, most_items: int) -> "ItemItem":
        """The same by another graph's item indices. What falls outside its head is dropped."""
        head, places = min(graph.info.items, most_items), source.item_places(graph)[: self.head_size]
        moved = ItemItem(*(np.zeros((head, array.shape[1]), array.dtype) for array in (self.columns, self.weights)))
        places = np.where(places < head, places, -1)
        kept = places >= 0
        targets = places[self.columns[kept]]
        moved.columns[places[kept]] = np.maximum(targets, 0)
        moved.weights[places[kept]] = self.weights[kept] * (targets >= 0)
        return moved


def solve(shards: Iterable[scipy.sparse.csr_matrix], items: int, settings: ItemItemSettings) -> np.ndarray:
    """All the weights [head, head], fitted on each shard's weighted likes [users, items] in turn, in one matrix."""
    head = min(items, settings.max_items)
    gram, counts, total = np.zeros((head, head), np.float32), np.zeros(items), 0.0
    for liked in shards:
        sizes = np.diff(liked.indptr)
        weights = np.maximum(sizes, 1).astype(np.float32) ** -settings.user_power
        _add_upper_gram(liked.indptr, liked.indices, liked.data, weights, gram)
        counts += np.bincount(liked.indices, liked.data**2, items)
        total += float(np.repeat(weights, sizes).astype(np.float64) @ liked.data**2)
    gram *= np.float32(counts.sum() / total if total else 1)
    np.fill_diagonal(gram, gram.diagonal() * (1 + settings.count_l2) + settings.l2)
    _invert_upper(gram)
    _mirror_upper(gram)
    gram *= (-((counts[:head] + RARE_COUNT) ** -settings.item_power) / gram.diagonal()).astype(np.float32)
    np.fill_diagonal(gram, 0)
    return gram


def fit_item_item(shards: Iterable[scipy.sparse.csr_matrix], items: int, settings: ItemItemSettings) -> ItemItem:
    """`solve`, keeping each item's largest weights."""
    dense = solve(shards, items, settings)
    dropped = max(len(dense) - settings.neighbours, 0)
    blocks = (np.abs(dense[start : start + _BLOCK]) for start in range(0, len(dense), _BLOCK))
    columns = np.concatenate([np.sort(np.argpartition(rows, dropped)[:, dropped:]) for rows in blocks])
    return ItemItem(columns.astype(np.int32), np.take_along_axis(dense, columns, axis=1))


def fit_on_recent(graph: GraphStore, with_validation: bool, settings: ItemItemSettings) -> ItemItem:
    """`fit_item_item` with older likes weighing less, over no more items than have two fresh ratings' worth."""
    timeline, items = graph.timeline, graph.info.items
    now = timeline.now(with_validation)
    weights = np.exp2(-timeline.ages(now) / HALF_LIFE / 2).astype(np.float32)  # a pair's weight is a product of two
    lively = np.count_nonzero(timeline.decayed(now, items, np.array([HALF_LIFE])) >= 2)

    def likes(shard: Shard) -> scipy.sparse.csr_matrix:
        assert shard.time is not None
        edges = shard.visible(with_validation) & in_view(shard.masks, 0)
        return shard.liked(with_validation, items, weights[timeline.period_of(shard.time[edges])])

    head = settings.model_copy(update={"max_items": min(settings.max_items, max(int(lively), _LEAST_HEAD))})
    return fit_item_item((likes(graph.shard(index)) for index in range(graph.info.shards)), items, head)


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
def _add_upper_gram(
    offsets: np.ndarray, items: np.ndarray, values: np.ndarray, weights: np.ndarray, gram: np.ndarray
) -> None:
    for user in range(len(weights)):
        stop = offsets[user] + np.searchsorted(items[offsets[user] : offsets[user + 1]], len(gram))
        for first in range(offsets[user], stop):
            row, weight = gram[items[first]], weights[user] * values[first]
            for second in range(first, stop):
                row[np.uint32(items[second])] += weight * values[second]


@cached_jit
def _add_scores(
    offsets: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
) -> None:
    for user in range(len(scores)):
        row = scores[user]
        for entry in range(offsets[user], offsets[user + 1]):
            item, value = items[entry], values[entry]
            if item < len(weights):
                for place in range(weights.shape[1]):
                    row[np.uint32(columns[item, place])] += value * weights[item, place]


@cached_jit
def _credit(
    offsets: np.ndarray,
    rated: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    listed: np.ndarray,
) -> np.ndarray:
    credit, places = np.zeros((len(rated), listed.shape[1]), np.float32), np.full(len(weights), -1, np.int32)
    for user in range(len(listed)):
        for place, item in enumerate(listed[user]):
            if 0 <= item < len(weights):
                places[item] = place
        for rating in range(offsets[user], offsets[user + 1]):
            liked = rated[rating]
            for entry in range(weights.shape[1] if values[rating] != 0 and liked < len(weights) else 0):
                found = places[columns[liked, entry]]
                if found >= 0:
                    credit[rating, found] += values[rating] * weights[liked, entry]
        for item in listed[user]:
            if 0 <= item < len(weights):
                places[item] = -1
    return credit
