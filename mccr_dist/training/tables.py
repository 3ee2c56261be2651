"""Where an encoder's item tables are while it trains, and who updates which rows.

A micro-batch is lent only the rows that it reads, so no gradient of a table's size passes through the model or DDP.
Each row is updated by one rank. Here every rank holds a whole table; `sharded_tables` has the other kind.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.params.adam import MOMENTS, Moments, Step, new_moments
from mccr_dist.params.checkpoints import Part, Version, select
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_adam import Rows, add_rows, update_rows
from mccr_dist.params.service import ParameterService
from mccr_dist.store.formats import Arrays

MEAN = "rows/mean"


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
    _slope: Tensor
    """The gradient of the mean, of which each updated row gets its share."""

    def __init__(self, model: Encoder, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self.names, self._vectors, self._centred = model.shardable, model.shardable[0], "item_share" in model.tables
        self._slope = torch.zeros(model.settings.dim, device=ranks.device)
        self._stored_mean: np.ndarray | None = None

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

    def _update_rows(self, rows: dict[str, Rows], places: Tensor, idle: Tensor, step: Step, steps: int) -> Tensor:
        """Update some of this rank's rows, once `_slope` is the sum over all ranks. Returns their move of the mean."""
        shares, slope, moved = self._shares.index_select(0, places), self._slope / self._ranks.size, {}
        self._slope.zero_()
        for name, table in rows.items():
            centring = (shares, slope) if name == self._vectors else (shares * 0, slope.new_zeros(table[0].shape[1]))
            moved[name] = update_rows(f"tables.{name}", table, places, idle, *centring, step, steps)
        return moved[self._vectors]

    def _mean_of(self, own_rows: Tensor) -> Tensor:
        return self._ranks.all_reduce(own_rows.T.mv(self._shares))

    def _set_mean(self, own_rows: Tensor) -> None:
        """The steps keep the mean up to date, so a resumed run goes on from the stored one, with its rounding."""
        stored, self._stored_mean = self._stored_mean, None
        self._mean = self._mean_of(own_rows) if stored is None else torch.tensor(stored).to(self._ranks.device)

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
        self._set_mean(model.tables[self._vectors][self._own])

    @contextmanager
    def lent(self, model: Encoder, batch: Any) -> Iterator[None]:
        nodes = model.nodes(0) if batch is None else batch.blocks.nodes["item"]
        rows = {name: model.tables[name].index_select(0, nodes) for name in self.names}
        with self._lend(model, rows):
            yield
        for name, one in rows.items():
            if one.grad is not None:
                add_rows(self._gradients[name], nodes, one.grad, 1 / self._ranks.size)

    def update(self, model: Encoder, average: Encoder, moments: dict[str, Moments], step: Step) -> None:
        """Two rounds between the ranks: a reduce-scatter of the gradients, and an all-gather of the weights."""
        self._reduce_scatter()
        rows = {}
        for name, gradient in self._gradients.items():
            state = moments[f"tables.{name}"] = moments.get(f"tables.{name}") or new_moments(gradient)
            state["step"] += 1
            whole = (model.tables[name], average.tables[name], *(state[kind] for kind in MOMENTS), gradient)
            rows[name] = Rows(*(table[self._own] for table in whole))
        places, moves = model.nodes(len(self._shares)), self._mean.new_zeros(self._ranks.size, len(self._mean))
        moves[self._ranks.rank] = self._update_rows(rows, places, places * 0, step, int(state["step"]) - 1)
        weights = self._slices(model.tables[name] for name in self.names)
        self._all_gather([[move, *slices] for move, slices in zip(moves, weights, strict=True)])
        self._mean = self._mean + moves.sum(0)

    def _reduce_scatter(self) -> None:
        """Add the other ranks' gradients of this rank's slice and of the mean, and set the other slices to zero."""
        rank, slices = self._ranks.rank, self._slices(self._gradients.values())
        sent = [[self._slope, *theirs] for theirs in slices]
        received = [[torch.empty_like(own) for own in sent[rank] if other != rank] for other in range(len(sent))]
        self._ranks.exchange(sent, received)
        for other in range(len(sent)):
            if other != rank:
                for own, part in zip(sent[rank], received[other], strict=True):
                    own += part
                for theirs in slices[other]:
                    theirs.zero_()

    def _all_gather(self, by_rank: list[list[Tensor]]) -> None:
        self._ranks.exchange([by_rank[self._ranks.rank]] * self._ranks.size, by_rank)

    def _slices(self, tables: Iterable[Tensor]) -> list[list[Tensor]]:
        """Each rank's slice of each table."""
        whole = list(tables)
        return [[table[start:stop] for table in whole] for start, stop in itertools.pairwise(self._edges)]

    def complete(self, average: Encoder) -> None:
        self._all_gather(self._slices(average.tables[name] for name in self.names))

    def parts(
        self, version: int, rest: Arrays, notes: dict[str, Any], roles: tuple[str, ...], copy: bool
    ) -> list[Part]:
        return super().parts(version, rest | select({MEAN: self._mean.cpu().numpy()}, roles), notes, roles, copy)

    def load(self, service: ParameterService, version: int) -> Version:
        found = super().load(service, version)
        self._stored_mean = found.arrays.get(MEAN)
        return found
