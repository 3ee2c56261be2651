"""Dot products of chosen pairs, and centred rows, without the large tensors that their plain forms would hold."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.graph.hops import Bags

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
_CHUNK_PAIRS = 1 << 15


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
        """[pairs] from [users, d] and [items, d], without ever holding [pairs, d]."""
        return _Dots.apply(users, items.to(users.dtype), self)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, users: Tensor, items: Tensor, pairs: Pairs) -> Tensor:
        context.pairs = pairs
        context.save_for_backward(users, items)
        if users.is_cuda or len(pairs.users) > len(users) * len(items):  # neither takes repeated, unsorted columns
            chunks = zip(pairs.users.split(_CHUNK_PAIRS), pairs.items.split(_CHUNK_PAIRS), strict=True)
            return torch.cat([(users[rows] * items[columns]).sum(1) for rows, columns in chunks])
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
