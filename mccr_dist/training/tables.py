"""Where an encoder's item tables are while it trains, and who updates which rows.

A micro-batch is lent only the rows that it reads, so no gradient of a table's size passes through the model or DDP.
Each row is updated by one rank. Here every rank holds a whole table; `sharded_tables` has the other kind.
"""

import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.params.adam import MOMENTS, Moments, Step, new_moments
from mccr_dist.params.checkpoints import Part, Version
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.service import ParameterService
from mccr_dist.store.formats import Arrays

# A CPU updates this many rows at a time, so that they stay in its cache from one operation to the next.
_CPU_ROWS = 1024
_GPU_ROWS = 1 << 18


class Tables:
    """For a model with no `shardable` table: its tables are under DDP like any parameter, so there is little to do."""

    names: tuple[str, ...] = ()
    """The tables that are updated here, and not by the learner."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._ranks = ranks

    def split_off(self, model: Any) -> Any:
        """Take the tables of a model that training starts from. Returns the module that the learner is to hold."""
        return model

    def settle(self, model: Any) -> None:
        """Called on all ranks, once the weights have been set by anything but a step."""

    def rounds(self, batches: list[Any], per_step: int) -> list[Any]:
        """A rank's micro-batches of a step, with None where it has to keep step with the others."""
        return [*batches] or [None]

    @contextmanager
    def lent(self, model: Any, batch: Any) -> Iterator[None]:
        """Let the model read a micro-batch's rows during the block, and keep their gradients."""
        yield

    def update(self, model: Any, average: Any, moments: dict[str, Moments], step: Step) -> None:
        """Apply the gradients, and move the average toward the weights."""

    def complete(self, average: Any) -> None:
        """Bring every row of the average up to date. Every rank must call this."""

    def validated(self, average: Any) -> Any:
        """The model that a validation judges, from a complete average."""
        return average

    def copy(self, source: str, *targets: str) -> None:
        """Between the roles `model`, `average` and `best`."""

    def checksum(self, rest: int) -> int:
        return rest

    def checkpoint_bytes(self, rest: int) -> int:
        """The size of this rank's parts of a checkpoint, where the learner holds `rest` bytes."""
        return rest // self._ranks.size

    def parts(
        self, version: int, rest: Arrays, notes: dict[str, Any], roles: tuple[str, ...], copy: bool
    ) -> list[Part]:
        """This rank's parts of a checkpoint, with the arrays whose names start with one of `roles`.

        Unless they are a `copy`, they may share memory with the tables.
        """
        return [Part.cut(version, self._ranks.rank, self._ranks.size, rest, notes)]

    def load(self, service: ParameterService, version: int) -> Version:
        """Take up a checkpoint, and return the rest. It involves no other rank, since only some may find damage."""
        return service.pull(version)


class LentTables(Tables):
    """What whole and sharded tables share: the rows are centred as they are lent, and a rank has rows of its own."""

    _shares: Tensor
    """The weight of each of this rank's rows in the mean."""
    _mean: Tensor
    """What the items' own vectors are centred on. Where the model does not centre them, the shares are zero."""

    def __init__(self, model: Encoder, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self.names, self._vectors, self._centred = model.shardable, model.shardable[0], "item_share" in model.tables
        self._chunk = _CPU_ROWS if ranks.device.type == "cpu" else _GPU_ROWS
        self._slope = torch.zeros(model.settings.dim, device=ranks.device)

    def _item_shares(self, model: Encoder) -> Tensor:
        shares, categories = model.item_shares() * self._centred, model.categories
        self._category_shares = categories.shares(shares) if categories is not None and self._centred else None
        return shares

    @contextmanager
    def _lend(self, model: Encoder, rows: dict[str, Tensor]) -> Iterator[None]:
        """After the block, the rows that were used have their `grad`."""
        if self._centred:
            rows[self._vectors].sub_(self._mean)
        model.given = ItemRows({name: one.requires_grad_() for name, one in rows.items()}, self._category_shares)
        yield
        model.given = None
        if self._centred and (gradient := rows[self._vectors].grad) is not None:
            self._slope -= gradient.sum(0)

    def _take_slope(self) -> Tensor:
        """The step's gradient of the mean, of which each row gets its share."""
        slope, self._slope = self._slope, torch.zeros_like(self._slope)
        return self._ranks.all_reduce(slope).div_(self._ranks.size)

    def _mean_of(self, own_rows: Tensor) -> Tensor:
        return self._ranks.all_reduce(self._shares @ own_rows)

    def checksum(self, rest: int) -> int:
        """The mean stands for the rows, each of which only one rank updates."""
        return zlib.crc32(self._mean.cpu().numpy().data, rest)


class WholeTables(LentTables):
    """The tables stay in the learner's modules, and each rank updates a slice of the rows and sends it to the others.

    That slice is the one that `Part.cut` gives it to store. Outside it, a rank's averages and moments go stale.
    """

    def __init__(self, model: Encoder, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        height, taller = divmod(model.sizes.items, ranks.size)
        self._edges = [rank * height + min(rank, taller) for rank in range(ranks.size + 1)]
        self._own = slice(*self._edges[ranks.rank : ranks.rank + 2])
        self._gradients = {name: torch.zeros(model.tables[name].shape, device=ranks.device) for name in self.names}

    def split_off(self, model: Encoder) -> Encoder:
        for name in self.names:
            model.tables[name].requires_grad_(False)
        return model

    def settle(self, model: Encoder) -> None:
        self._shares = self._item_shares(model)[self._own]
        self._mean = self._mean_of(model.tables[self._vectors][self._own])

    @contextmanager
    def lent(self, model: Encoder, batch: Any) -> Iterator[None]:
        nodes = model.nodes(0) if batch is None else batch.blocks.nodes["item"]
        rows = {name: model.tables[name].index_select(0, nodes) for name in self.names}
        with self._lend(model, rows):
            yield
        for name, one in rows.items():
            if one.grad is not None:
                self._gradients[name].index_add_(0, nodes, one.grad, alpha=1 / self._ranks.size)

    def update(self, model: Encoder, average: Encoder, moments: dict[str, Moments], step: Step) -> None:
        slope = self._take_slope()
        for name, gradients in self._gradients.items():
            key, weights = f"tables.{name}", model.tables[name]
            state = moments[key] = moments.get(key) or new_moments(weights)
            whole = (weights, average.tables[name], *(state[kind] for kind in MOMENTS), gradients)
            received = self._ranks.scatter_slices(self._slices(gradients))
            own = (self._shares, *(rows[self._own] for rows in whole), *received)
            for shares, rows, mean, first, second, gradient, *others in zip(
                *(rows.split(self._chunk) for rows in own), strict=True
            ):
                for other in others:
                    gradient += other
                if name == self._vectors:
                    gradient.addr_(shares, slope)
                step.apply(key, rows, gradient, first, second, state["step"].clone())
                mean.lerp_(rows, step.rate())
                gradient.zero_()
            state["step"] += 1
            gradients[: self._own.start].zero_()
            gradients[self._own.stop :].zero_()
            self._ranks.gather_slices(self._slices(weights))
        self._mean = self._mean_of(model.tables[self._vectors][self._own])

    def complete(self, average: Encoder) -> None:
        for name in self.names:
            self._ranks.gather_slices(self._slices(average.tables[name]))

    def _slices(self, table: Tensor) -> list[Tensor]:
        return [table[start:stop] for start, stop in itertools.pairwise(self._edges)]
