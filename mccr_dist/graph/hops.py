"""Sparse products with fast gradients, on `embedding_bag`, which takes unsorted and repeated columns as they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.jit import cached_jit


@cached_jit
def _sort_by_row(rows: np.ndarray, columns: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A stable counting sort: where each row starts, the sorted columns, and where each of them came from."""
    offsets = np.zeros(height + 2, np.int32)
    for row in rows:
        offsets[row + 2] += 1
    for row in range(height):
        offsets[row + 2] += offsets[row + 1]
    ordered, entries = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    for entry in range(len(rows)):
        slot = offsets[rows[entry] + 1]
        offsets[rows[entry] + 1] = slot + 1
        ordered[slot], entries[slot] = columns[entry], entry
    return offsets[:-1], ordered, entries


@dataclass(frozen=True)
class Bags:
    """A sparse pattern by rows. Slot j holds entry `entries[j]` of the list that it was made from."""

    offsets: Tensor
    columns: Tensor
    entries: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, height: int) -> "Bags":
        arrays = _sort_by_row(
            np.ascontiguousarray(rows, np.int32), np.ascontiguousarray(columns, np.int32), int(height)
        )
        return cls(*(torch.from_numpy(array) for array in arrays))

    def product(self, values: Tensor, dense: Tensor) -> Tensor:
        """The matrix with these values [entries], times `dense` [width, d]."""
        if not len(self.columns):
            return dense.new_zeros(len(self.offsets) - 1, dense.shape[1])
        weights = values.index_select(0, self.entries).to(dense.dtype)
        return functional.embedding_bag(
            self.columns,
            dense.detach().contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )


@dataclass(frozen=True)
class Hop:
    """The messages into one side's nodes at one layer: a sparse matrix per view, stacked into one.

    Views mostly overlap, so one marked in `relative` is stored as its difference from view 0.
    With `shared` a sender has one vector for all views. `transposed` is needed only for gradients.
    """

    matrix: Bags
    transposed: Bags | None
    weights: Tensor
    relative: tuple[bool, ...]
    shared: bool

    def __call__(self, messages: list[Tensor]) -> Tensor:
        """From the senders' vectors (one [senders, d], or one per view) to weighted sums [views, receivers, d]."""
        if not self.shared and len(messages) == 1:
            messages = messages * len(self.relative)
        return _Aggregate.apply(messages[0] if self.shared else torch.cat(messages), self)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, messages: Tensor, hop: Hop) -> Tensor:
        context.hop = hop
        views = len(hop.relative)
        sums = hop.matrix.product(hop.weights, messages)
        sums = sums.view(views, len(sums) // views, messages.shape[1])
        for view in np.flatnonzero(hop.relative):
            sums[view] += sums[0]
        return sums

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        hop = context.hop
        stacked = gradient.clone() if any(hop.relative) else gradient
        for view in np.flatnonzero(hop.relative):
            stacked[0] += stacked[view]
        return hop.transposed.product(hop.weights, stacked.flatten(0, 1)), None
