"""Sparse products with fast gradients, on `embedding_bag`, which takes unsorted and repeated columns as they are."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.jit import cached_jit

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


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


@dataclass(frozen=True)
class Pairs:
    """A list of (user, item) positions whose dot products are wanted."""

    users: Tensor
    items: Tensor
    by_user: Bags
    by_item: Bags

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, user_count: int, item_count: int) -> "Pairs":
        by_user, by_item = Bags.of(users, items, user_count), Bags.of(items, users, item_count)
        return cls(torch.from_numpy(users).long(), torch.from_numpy(items).long(), by_user, by_item)

    def dots(self, users: Tensor, items: Tensor) -> Tensor:
        """[pairs] from [users, d] and [items, d], without ever holding [pairs, d] on a CPU."""
        if users.is_cuda or len(self.users) > len(users) * len(items):
            return (users[self.users] * items[self.items]).sum(1)
        return _Dots.apply(users, items.to(users.dtype), self)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, users: Tensor, items: Tensor, pairs: Pairs) -> Tensor:
        context.pairs = pairs
        context.save_for_backward(users, items)
        bags = pairs.by_user
        dots = torch.zeros(len(bags.columns), dtype=torch.promote_types(users.dtype, torch.float32))
        shape = (len(users), len(items))
        pattern = torch.sparse_csr_tensor(bags.offsets, bags.columns, dots, shape, check_invariants=False)
        with torch.autocast("cpu", enabled=False):
            found = torch.sparse.sampled_addmm(pattern, users.to(dots.dtype), items.to(dots.dtype).T, beta=0).values()
        return dots.index_copy_(0, bags.entries.long(), found)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        users, items = context.saved_tensors
        return context.pairs.by_user.product(gradient, items), context.pairs.by_item.product(gradient, users), None


def centred_rows(table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """`table[rows] - shares @ table`, whose gradient takes one pass over the table."""
    return _CentredRows.apply(table, rows, shares)


class _CentredRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        context.save_for_backward(rows, shares)
        return table.index_select(0, rows).sub_(shares @ table)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, shares = context.saved_tensors
        return torch.outer(shares, -gradient.sum(0)).index_add_(0, rows, gradient), None, None
