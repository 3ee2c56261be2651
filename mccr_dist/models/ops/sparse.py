"""Dot products of chosen pairs, and centred rows, without the large tensors that their plain forms would hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.jit import AHEAD, cached_fast_jit, prefetch


@dataclass(frozen=True)
class Pairs:
    """A list of (user, item) positions whose dot products are wanted."""

    users: Tensor
    items: Tensor

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray) -> "Pairs":
        return cls(torch.from_numpy(users).long(), torch.from_numpy(items).long())

    def dots(self, users: Tensor, items: Tensor) -> Tensor:
        """[pairs] from [users, d] and [items, d]. A CPU never holds [pairs, d]."""
        return all_dots([self], [users], items)[0]

    def plain_dots(self, users: Tensor, items: Tensor) -> Tensor:
        return (users.index_select(0, self.users) * items.index_select(0, self.items)).sum(1)


def all_dots(lists: list[Pairs], users: list[Tensor], items: Tensor) -> list[Tensor]:
    """The `dots` of several lists, each with its own users' vectors, and with one gradient for the items."""
    if items.device.type != "cpu":
        return [pairs.plain_dots(own, items) for pairs, own in zip(lists, users, strict=True)]
    kind = torch.promote_types(items.dtype, torch.float32)
    return list(_Dots.apply(lists, items.to(kind), *(own.to(kind) for own in users)))


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lists: list[Pairs], items: Tensor, *users: Tensor) -> tuple[Tensor, ...]:
        context.lists = lists
        context.save_for_backward(items, *users)
        parts = zip(lists, users, strict=True)
        return tuple(torch.from_numpy(_dots(*_arrays(pairs.users, pairs.items, own, items))) for pairs, own in parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        items, *users = context.saved_tensors
        for_items, for_users = items.new_zeros(items.shape), {id(own): own.new_zeros(own.shape) for own in users}
        for pairs, own, gradient in zip(context.lists, users, gradients, strict=True):
            _add_gradients(*_arrays(pairs.users, pairs.items, own, items, gradient, for_users[id(own)], for_items))
        return None, for_items, *(for_users.pop(id(own), None) for own in users)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@cached_fast_jit
def _dots(rows: np.ndarray, columns: np.ndarray, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    dots = np.zeros(len(rows), items.dtype)
    for pair in range(len(rows)):
        prefetch(items, columns[min(pair + AHEAD, len(rows) - 1)])
        user, item, total = np.uint64(rows[pair]), np.uint64(columns[pair]), dots[pair]
        for j in range(items.shape[1]):
            total += users[user, j] * items[item, j]
        dots[pair] = total
    return dots


@cached_fast_jit
def _add_gradients(
    rows: np.ndarray,
    columns: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    gradient: np.ndarray,
    for_users: np.ndarray,
    for_items: np.ndarray,
) -> None:
    for pair in range(len(rows)):
        coming = columns[min(pair + AHEAD, len(rows) - 1)]
        prefetch(items, coming)
        prefetch(for_items, coming)
        user, item, slope = np.uint64(rows[pair]), np.uint64(columns[pair]), gradient[pair]
        for j in range(items.shape[1]):
            for_users[user, j] += slope * items[item, j]
        for j in range(items.shape[1]):
            for_items[item, j] += slope * users[user, j]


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
