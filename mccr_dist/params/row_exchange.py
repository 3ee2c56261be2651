"""Which rank holds each row of a sharded table, and how rows and their gradients travel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_moves import add_rows, copy_rows

BLOCK_ROWS = 16_384
LEAST_BLOCKS = 16


@dataclass(frozen=True)
class RowBlocks:
    """A table's `rows` in blocks, which are dealt out to the ranks in turn. A rank keeps its own one after another.

    The blocks do not depend on the ranks, so any number of them can read a checkpoint that has a part per block.
    """

    rows: int
    ranks: Ranks

    @property
    def height(self) -> int:
        return min(math.ceil(self.rows / LEAST_BLOCKS), BLOCK_ROWS)

    @property
    def count(self) -> int:
        return math.ceil(self.rows / self.height)

    @property
    def own(self) -> range:
        return range(self.ranks.rank, self.count, self.ranks.size)

    def place(self, block: int) -> slice:
        """Where one of this rank's blocks lies among its rows."""
        start = block // self.ranks.size * self.height
        return slice(start, start + min(self.height, self.rows - block * self.height))

    def own_rows(self, whole: Tensor) -> Tensor:
        """A copy of this rank's rows of a whole table, on its device."""
        blocks = whole.detach().split(self.height)[self.ranks.rank :: self.ranks.size]
        return torch.cat([whole.detach()[:0], *blocks]).to(self.ranks.device)


class RowExchange:
    """Every rank asks for some distinct rows. All ranks must make one, and call its methods in the same order.

    A rank's own rows do not travel. `read` are the places among them that any rank asked for.
    """

    def __init__(self, blocks: RowBlocks, wanted: Tensor) -> None:
        self._ranks, size = blocks.ranks, blocks.ranks.size
        block = wanted // blocks.height
        places, owners = block // size * blocks.height + wanted % blocks.height, block % size
        owners, order = owners.masked_fill(owners == blocks.ranks.rank, size).sort(stable=True)
        counts = torch.bincount(owners, minlength=size + 1)[:size]
        self._wanted, self._asked = counts.tolist(), self._ranks.all_to_all(counts, [1] * size, [1] * size).tolist()
        self._remote, self._local = order.tensor_split([sum(self._wanted)])
        self._own = places[self._local]
        self._lent = self._ranks.all_to_all(places[self._remote], self._wanted, self._asked)
        self.read = torch.cat([self._own, self._lent])

    def pull(self, own: Tensor, less: Tensor) -> Tensor:
        """The wanted rows of the table of which this rank holds `own`, each less a vector."""
        rows = own.new_empty(len(self._remote) + len(self._local), own.shape[1])
        received = self._ranks.all_to_all(own.index_select(0, self._lent), self._asked, self._wanted)
        copy_rows(rows, self._remote, received, _every(received), less)
        copy_rows(rows, self._local, own, self._own, less)
        return rows

    def push(self, gradient: Tensor, own: Tensor, scale: float) -> Tensor:
        """Add the gradients of the wanted rows to their owners' `own`. Returns the sum of what this rank was given."""
        received = self._ranks.all_to_all(gradient.index_select(0, self._remote), self._wanted, self._asked)
        total = add_rows(own, self._own, gradient, self._local, scale)
        return total + add_rows(own, self._lent, received, _every(received), scale)


def _every(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)
