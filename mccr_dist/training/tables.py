"""Where an encoder's item tables are while it trains, and who updates which rows.

A micro-batch is lent only the rows that it reads, so no gradient of a table's size passes through the model or DDP.
Each row is updated by one rank. The two kinds are in `whole_tables` and `sharded_tables`.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.params.adam import Moments, Step
from mccr_dist.params.checkpoints import Part, Version
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_adam import Rows, update_rows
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

    def _centre(self, name: str, table: Tensor) -> Tensor:
        """What is taken off a table's rows as they are lent."""
        return self._mean if name == self._vectors else table.new_zeros(table.shape[1])

    @contextmanager
    def _lend(self, model: Encoder, rows: dict[str, Tensor]) -> Iterator[None]:
        """After the block, the rows that were used have their `grad`."""
        model.given = ItemRows({name: one.requires_grad_() for name, one in rows.items()}, self._category_shares)
        yield
        model.given = None

    def _add_to_slope(self, name: str, total: Tensor) -> None:
        """Take in the sum of some lent rows' gradients."""
        if name == self._vectors:
            self._slope -= total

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
