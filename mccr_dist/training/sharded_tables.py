"""Item tables whose rows are divided among the ranks.

A micro-batch fetches the rows that it reads, and sends their gradients back. A step updates only those rows, after
catching each up on the steps that it sat out.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.params.adam import MOMENTS, Moments, Step
from mccr_dist.params.checkpoints import Part, Version, select
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_adam import Rows, catch_up_rows
from mccr_dist.params.row_exchange import RowBlocks, RowExchange
from mccr_dist.params.service import ParameterService
from mccr_dist.store.formats import Arrays
from mccr_dist.training.tables import MEAN, LentTables
from mccr_dist.training.task import VALIDATED_ITEMS

_MOMENT_ROLES = tuple(f"adam/{kind}" for kind in MOMENTS)
_LAST_STEP = "rows/last_step"


class ShardedTables(LentTables):
    """`rows[name][role]` holds this rank's rows of an item table, with their averages and Adam's moments."""

    _last: Tensor
    """The step up to which each row has been updated."""
    _read: Tensor
    """Whether a micro-batch of this step has read each row."""
    _step: Step
    """The latest."""

    def __init__(self, model: Encoder, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self._blocks, self._steps = RowBlocks(model.sizes.items, ranks), 0
        self.rows: dict[str, dict[str, Tensor]] = {name: {} for name in self.names}
        self._gradients: dict[str, Tensor] = {}

    def split_off(self, model: Encoder) -> Encoder:
        for name, table in self.rows.items():
            table["model"] = own = self._blocks.own_rows(model.tables[name])
            table["average"] = own.clone()
            for role in _MOMENT_ROLES:
                table[role] = torch.zeros_like(own)
            if "best" not in table:
                table["best"] = own.clone()
            self._gradients[name] = torch.zeros_like(own)
        self._steps, self._last = 0, torch.zeros(len(own), dtype=torch.int64, device=self._ranks.device)
        self._read = torch.zeros_like(self._last, dtype=torch.bool)
        return model.without_tables()

    def settle(self, model: Encoder) -> None:
        self._shares = self._blocks.own_rows(self._item_shares(model))
        self._set_mean(self.rows[self._vectors]["model"])

    def rounds(self, batches: list[Any], per_step: int) -> list[Any]:
        """A rank with fewer micro-batches than the others still serves them its rows."""
        return [None] * (math.ceil(per_step / self._ranks.size) - len(batches)) + [*batches]

    @contextmanager
    def lent(self, model: Encoder, batch: Any) -> Iterator[None]:
        exchange = RowExchange(self._blocks, model.nodes(0) if batch is None else batch.blocks.nodes["item"])
        tables = {name: roles["model"] for name, roles in self.rows.items()}
        rows = {name: exchange.pull(table, self._centre(name, table)) for name, table in tables.items()}
        with self._lend(model, rows):
            yield
        self._read.index_fill_(0, exchange.read, True)
        for name, one in rows.items():
            gradient = torch.zeros_like(one) if one.grad is None else one.grad
            self._add_to_slope(name, exchange.push(gradient, self._gradients[name], 1 / self._ranks.size))

    def update(self, model: Encoder, average: Encoder, moments: dict[str, Moments], step: Step) -> None:
        places, self._slope = self._read.nonzero().squeeze(1), self._ranks.all_reduce(self._slope)
        moved = self._update_rows(self._stepped(), places, self._steps - self._last[places], step, self._steps)
        self._mean = self._mean + self._ranks.all_reduce(moved)
        self._step, self._steps = step, self._steps + 1
        self._last.index_fill_(0, places, self._steps)
        self._read.zero_()

    def complete(self, average: Encoder) -> None:
        for name, rows in self._stepped().items():
            catch_up_rows(f"tables.{name}", rows, self._steps - self._last, self._step, self._steps)
        self._last.fill_(self._steps)
        self._mean = self._mean_of(self.rows[self._vectors]["model"])

    def _stepped(self) -> dict[str, Rows]:
        first, second = _MOMENT_ROLES
        return {
            name: Rows(table["model"], table["average"], table[first], table[second], self._gradients[name])
            for name, table in self.rows.items()
        }

    def validated(self, average: Encoder) -> Encoder:
        """The average, over no more than the most rated `VALIDATED_ITEMS`."""
        encoder, count = copy.copy(average), min(self._blocks.rows, VALIDATED_ITEMS)
        exchange = RowExchange(self._blocks, encoder.nodes(count))
        tables = {name: roles["average"] for name, roles in self.rows.items()}
        rows = {name: exchange.pull(table, table.new_zeros(table.shape[1])) for name, table in tables.items()}
        rows[self._vectors] -= self._mean_of(tables[self._vectors])
        encoder.sizes = replace(encoder.sizes, items=count)
        encoder.given = ItemRows(rows, self._category_shares)
        return encoder

    def copy(self, source: str, *targets: str) -> None:
        for table in self.rows.values():
            for target in targets:
                table[target].copy_(table[source])

    def checkpoint_bytes(self, rest: int) -> int:
        own = sum(rows.nbytes for table in self.rows.values() for rows in table.values())
        return own + (0 if self._ranks.rank else rest)

    def parts(
        self, version: int, rest: Arrays, notes: dict[str, Any], roles: tuple[str, ...], copy: bool
    ) -> list[Part]:
        """A part for each block, the first with all that is not sharded."""
        steps = {f"adam/step/tables.{name}": torch.tensor([self._steps]).numpy() for name in self.rows}
        rest, parts = select(rest | steps | {MEAN: self._mean.cpu().numpy()}, roles), []
        for block in self._blocks.own:
            arrays = {name: array[: 0 if block else None].copy() for name, array in rest.items()}
            wanted = {name: rows for name, rows in self._block(block).items() if name.startswith(roles)}
            arrays |= {name: rows.to("cpu", copy=copy).numpy() for name, rows in wanted.items()}
            parts.append(Part(version, block, self._blocks.count, arrays, notes, held=False))
        return parts

    def load(self, service: ParameterService, version: int) -> Version:
        """Earlier releases updated every row at each step, and so stored neither the last steps nor the mean."""
        first = service.checkpoints.read(version, part=0)
        self._steps = int(first.arrays.get(f"adam/step/tables.{self._vectors}", [0])[0])
        self._last.fill_(self._steps)
        for block in self._blocks.own:
            arrays = service.checkpoints.read(version, part=block).arrays if block else first.arrays
            for name, rows in self._block(block).items():
                if name in arrays:
                    rows.copy_(torch.from_numpy(arrays[name]))
        self._stored_mean = first.arrays.get(MEAN)
        return replace(first, arrays=self._unsharded(first.arrays))

    def _block(self, block: int) -> dict[str, Tensor]:
        place = self._blocks.place(block)
        return {_LAST_STEP: self._last[place]} | {
            f"{role}/tables.{name}": rows[place] for name, table in self.rows.items() for role, rows in table.items()
        }

    def _unsharded(self, arrays: Arrays) -> Arrays:
        """What the encoders and their optimiser hold of a checkpoint's first part."""
        sharded = {key for key in arrays if key.rpartition("/tables.")[2] in self.rows}
        kept = (key for key in arrays if not (key in sharded and key.startswith("adam/")))
        return {key: arrays[key][: 0 if key in sharded else None] for key in kept}
