"""Which rank holds each row of a sharded table, and how rows and their gradients travel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mccr_dist.params.ranks import Ranks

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

    `asked` are the places among this rank's rows that were asked for, by one rank after another.
    """

    def __init__(self, blocks: RowBlocks, wanted: Tensor) -> None:
        self._ranks, size = blocks.ranks, blocks.ranks.size
        block = wanted // blocks.height
        owners, self._order = (block % size).sort(stable=True)
        counts = torch.bincount(owners, minlength=size)
        self._wanted, self._asked = counts.tolist(), self._ranks.all_to_all(counts, [1] * size, [1] * size).tolist()
        places = block // size * blocks.height + wanted % blocks.height
        self.asked = self._ranks.all_to_all(places[self._order], self._wanted, self._asked)

    def pull(self, own: Tensor) -> Tensor:
        """The wanted rows of the table of which this rank holds `own`."""
        rows = self._ranks.all_to_all(own.index_select(0, self.asked), self._asked, self._wanted)
        return rows if self._ranks.size == 1 else torch.empty_like(rows).index_copy_(0, self._order, rows)

    def push(self, gradient: Tensor) -> Tensor:
        """From the gradients of the wanted rows to those of the `asked` ones."""
        if self._ranks.size == 1:
            return gradient
        return self._ranks.all_to_all(gradient.index_select(0, self._order), self._wanted, self._asked)
