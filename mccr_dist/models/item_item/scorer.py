"""Scoring with the item-item weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.models.item_item import kernels
from mccr_dist.models.item_item.device import DeviceWeights
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, with_values
from mccr_dist.store.formats import Arrays


@dataclass(eq=False)
class ItemItem(Scorer):
    """A like of item i adds row i of `weights` [size, size], which reach as far as the last covered item.

    `covered` is the number of items that it was fitted on. With `by_time`, a user's later likes weigh more.
    """

    weights: scipy.sparse.csr_matrix
    covered: int
    by_time: bool = False
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def of(cls, stored: Arrays, by_time: bool = False) -> "ItemItem":
        """The first release stored no offsets, but rows of one length. Without `covered`, every row is."""
        columns, weights = stored["columns"], stored["weights"]
        offsets = stored["offsets"] if "offsets" in stored else np.arange(len(columns) + 1) * columns.shape[1]
        matrix = scipy.sparse.csr_matrix((weights.ravel(), columns.ravel(), offsets), (len(offsets) - 1,) * 2)
        return cls(matrix, int(stored["covered"][0]) if "covered" in stored else len(offsets) - 1, by_time)

    def arrays(self) -> Arrays:
        return dict(zip(("offsets", "columns", "weights"), self._csr, strict=True), covered=np.array([self.covered]))

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        return Scores.plain(users, sparse=users.latest(self, lambda: self._product(self._weighted(users).liked)))

    def _product(self, liked: scipy.sparse.csr_matrix) -> scipy.sparse.csr_matrix:
        likes = liked.indptr, liked.indices, liked.data
        if self.device.type == "cpu":
            found = kernels.product(*likes, *self._csr, self._terms(liked))
        else:
            found = self._on_device.product(*likes)
        scores = scipy.sparse.csr_matrix(found, liked.shape)
        scores.has_sorted_indices = True
        return scores

    @cached_property
    def _on_device(self) -> DeviceWeights:
        return DeviceWeights.of(self.weights, self.device)

    def cells(self, users: UserBatch) -> np.ndarray:
        return 2 * self._terms(users.liked)

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        offsets, ratings = users.ratings()
        likes = offsets, users.shard.item[ratings], self._weighted(users).like_weights()
        if self.device.type == "cpu":
            return kernels.credit(*likes, *self._csr, items)
        return self._on_device.credit(*likes, items)

    def moved(self, places: np.ndarray) -> "ItemItem":
        """The same with item i at index `places[i]`. One whose place is -1 is dropped."""
        places = places[: self.weights.shape[0]]
        staying, size = np.flatnonzero(places >= 0), int(places.max(initial=0)) + 1
        staying = staying[np.argsort(places[staying])]
        rows, sizes = self.weights[staying], np.zeros(size + 1, np.int32)
        sizes[places[staying] + 1] = np.diff(rows.indptr)
        columns = places.take(rows.indices)
        entries = rows.data * (columns >= 0), np.maximum(columns, 0), np.cumsum(sizes)
        weights = scipy.sparse.csr_matrix(entries, (size, size))
        weights.eliminate_zeros()
        return replace(self, weights=weights)

    def sharpened(self, vectors: Tensor, sharpness: float) -> "ItemItem":
        """With each pair's weight raised or lowered by the cosine of its items' `vectors`."""
        offsets, columns, weights = self._csr
        units = functional.normalize(vectors[: len(offsets) - 1], eps=1e-6)
        cosines = (
            kernels.dots(offsets, columns, units.numpy()) if units.device.type == "cpu" else self._on_device.dots(units)
        )
        return replace(self, weights=with_values(self.weights, weights * np.exp(np.float32(sharpness) * cosines)))

    def flattened(self, flatness: float) -> "ItemItem":
        """With each weight's size raised to the power 1 - `flatness`, so that many weak links outweigh a strong one."""
        weights = self.weights.data
        flatter = np.copysign(np.abs(weights) ** np.float32(1 - flatness), weights)
        return replace(self, weights=with_values(self.weights, flatter))

    @property
    def _csr(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.weights.indptr, self.weights.indices, self.weights.data

    def _weighted(self, users: UserBatch) -> UserBatch:
        return users.by_recency() if self.by_time else users

    def _terms(self, liked: scipy.sparse.csr_matrix) -> np.ndarray:
        """The most items that each user's likes can reach."""
        starts, stops = (self.weights.indptr.take(liked.indices + end, mode="clip") for end in (0, 1))
        return np.diff(np.append(0, np.cumsum(stops - starts, dtype=np.int64))[liked.indptr]).clip(
            max=self.weights.shape[0]
        )
