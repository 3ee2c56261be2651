"""The two kinds of embedding table: whole on every rank, or with their rows divided among the ranks.

With sharded tables, a micro-batch fetches the rows that it reads, and sends their gradients back. The arithmetic is the
same: since the centring and the penalty give every row a gradient, each rank updates all of its own rows at each step.
"""

import copy
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.params.adam import MOMENTS
from mccr_dist.params.checkpoints import Part, Version
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_exchange import RowBlocks, RowExchange
from mccr_dist.params.service import ParameterService, Pusher
from mccr_dist.store.formats import Arrays
from mccr_dist.training.task import VALIDATED_ITEMS

_MOMENT_ROLES = [f"adam/{kind}" for kind in MOMENTS]
# A CPU updates this many rows at a time, so that they stay in its cache from one operation to the next.
_CPU_ROWS = 1024
_GPU_ROWS = 1 << 18
Optimise = Callable[[str, Tensor, Tensor, dict[str, Tensor]], None]
"""Updates a parameter, given its name, weights, gradient and Adam's state."""


class WholeTables:
    """The tables stay in the learner's modules, under DDP like every other parameter. So there is little to do."""

    def split_off(self, model: Any) -> Any:
        """Take the tables of a model that training starts from. Returns the module that the learner is to hold."""
        return model

    def rounds(self, batches: list[Any], per_step: int) -> list[Any]:
        """A rank's micro-batches of a step, with None where it has to keep step with the others."""
        return [*batches] or [None]

    @contextmanager
    def lent(self, model: Any, batch: Any) -> Iterator[None]:
        """Let the model read a micro-batch's rows during the block, and keep their gradients."""
        yield

    def update(self, optimise: Optimise, rate: float) -> None:
        """Apply the gradients, and move the average toward the weights by `rate`."""

    def validated(self, average: Any) -> Any:
        """The model that a validation judges."""
        return average

    def copy(self, source: str, *targets: str) -> None:
        """Between the roles `model`, `average` and `best`."""

    def checksum(self, rest: int) -> int:
        return rest

    def save(self, pusher: Pusher, version: int, rest: Arrays, notes: dict[str, Any], keep: int) -> None:
        """Hand this rank's part of a checkpoint to the parameter service. `keep` is a version that must stay."""
        pusher.push(version, rest, notes, keep)

    def load(self, service: ParameterService, version: int) -> Version:
        """Take up a checkpoint, and return the rest. It involves no other rank, since only some may find damage."""
        return service.pull(version)

    def settle(self, model: Any) -> None:
        """Called on all ranks, once the weights have been set by anything but a step."""


class ShardedTables(WholeTables):
    """`rows[name][role]` holds this rank's rows of an item table, with their averages and Adam's moments."""

    _mean: Tensor
    """What the vectors are centred on. Its gradient is shared out among all the rows."""

    def __init__(self, encoder: Encoder, ranks: Ranks) -> None:
        self._ranks, self._blocks = ranks, RowBlocks(encoder.sizes.items, ranks)
        self.rows: dict[str, dict[str, Tensor]] = {name: {} for name in encoder.shardable}
        self._vectors, self._steps = encoder.shardable[0], 0
        self._chunk = _CPU_ROWS if ranks.device.type == "cpu" else _GPU_ROWS
        self._gradients: list[tuple[Tensor, dict[str, Tensor]]] = []

    def split_off(self, model: Encoder) -> Encoder:
        for name, table in self.rows.items():
            table["model"] = own = self._blocks.own_rows(model.tables[name])
            table |= {"average": own.clone()} | {role: torch.zeros_like(own) for role in _MOMENT_ROLES}
            if "best" not in table:
                table["best"] = own.clone()
        self._steps = 0
        return model.without_tables()

    def rounds(self, batches: list[Any], per_step: int) -> list[Any]:
        """A rank with fewer micro-batches than the others still serves them its rows."""
        return [None] * (math.ceil(per_step / self._ranks.size) - len(batches)) + [*batches]

    @contextmanager
    def lent(self, model: Encoder, batch: Any) -> Iterator[None]:
        exchange = RowExchange(self._blocks, model.nodes(0) if batch is None else batch.blocks.nodes["item"])
        rows = {name: exchange.pull(table["model"]).requires_grad_() for name, table in self.rows.items()}
        model.given = ItemRows(rows, self._mean, self._category_shares)
        yield
        model.given = None
        found = {name: torch.zeros_like(one) if one.grad is None else one.grad for name, one in rows.items()}
        self._gradients.append((exchange.asked, {name: exchange.push(one) for name, one in found.items()}))

    def update(self, optimise: Optimise, rate: float) -> None:
        slope = self._ranks.all_reduce(torch.zeros_like(self._mean) if self._mean.grad is None else self._mean.grad)
        height = self._chunk
        starts = torch.arange(0, len(self._shares) + height, height, device=self._ranks.device)
        ordered = [asked.sort(stable=True) for asked, _ in self._gradients]
        bounds = [torch.searchsorted(places, starts).tolist() for places, _ in ordered]
        mean = torch.zeros_like(self._mean)
        for name, table in self.rows.items():
            for index, start in enumerate(range(0, len(self._shares), height)):
                own = {role: rows[start : start + height] for role, rows in table.items()}
                shares, centred = self._shares[start : start + height], name == self._vectors
                gradient = torch.outer(shares, slope) if centred else torch.zeros_like(own["model"])
                for (places, order), cuts, (_, sent) in zip(ordered, bounds, self._gradients, strict=True):
                    here = slice(*cuts[index : index + 2])
                    gradient.index_add_(0, places[here] - start, sent[name].index_select(0, order[here]))
                state = {kind: own[f"adam/{kind}"] for kind in MOMENTS} | {"step": gradient.new_full((), self._steps)}
                optimise(f"tables.{name}", own["model"], gradient.div_(self._ranks.size), state)
                own["average"].lerp_(own["model"], rate)
                if centred:
                    mean += shares @ own["model"]
        self._gradients.clear()
        self._steps += 1
        self._mean = self._ranks.all_reduce(mean).requires_grad_()

    def settle(self, model: Encoder) -> None:
        shares, categories = model.item_shares(), model.categories
        self._shares = self._blocks.own_rows(shares)
        self._category_shares = None if categories is None else categories.shares(shares)
        self._mean = self._mean_of("model").requires_grad_()

    def _mean_of(self, role: str) -> Tensor:
        """Summed as a step sums it, so that a resumed run goes on to the last bit."""
        height = self._chunk
        rows = self.rows[self._vectors][role]
        mean = rows.new_zeros(rows.shape[1])
        for start in range(0, len(rows), height):
            mean += self._shares[start : start + height] @ rows[start : start + height]
        return self._ranks.all_reduce(mean)

    def validated(self, average: Encoder) -> Encoder:
        """The average, over no more than the most rated `VALIDATED_ITEMS`."""
        encoder, count = copy.copy(average), min(self._blocks.rows, VALIDATED_ITEMS)
        exchange = RowExchange(self._blocks, encoder.nodes(count))
        rows = {name: exchange.pull(table["average"]) for name, table in self.rows.items()}
        encoder.sizes = replace(encoder.sizes, items=count)
        encoder.given = ItemRows(rows, self._mean_of("average"), self._category_shares)
        return encoder

    def copy(self, source: str, *targets: str) -> None:
        for table in self.rows.values():
            for target in targets:
                table[target].copy_(table[source])

    def checksum(self, rest: int) -> int:
        """The mean stands for the rows, which no two ranks share."""
        return zlib.crc32(self._mean.detach().cpu().numpy().data, rest)

    def save(self, pusher: Pusher, version: int, rest: Arrays, notes: dict[str, Any], keep: int) -> None:
        """A part for each block, the first with all that is not sharded. Nothing is copied, so training waits."""
        rest = rest | {f"adam/step/tables.{name}": torch.tensor([self._steps]).numpy() for name in self.rows}
        for block in self._blocks.own:
            arrays = {name: array[: 0 if block else None] for name, array in rest.items()}
            arrays |= {name: rows.cpu().numpy() for name, rows in self._block(block).items()}
            pusher.send(Part(version, block, self._blocks.count, arrays, notes, held=False), keep)

    def load(self, service: ParameterService, version: int) -> Version:
        first = service.checkpoints.read(version, part=0)
        for block in self._blocks.own:
            arrays = service.checkpoints.read(version, part=block).arrays if block else first.arrays
            for name, rows in self._block(block).items():
                rows.copy_(torch.from_numpy(arrays[name]))
        self._steps = int(first.arrays[f"adam/step/tables.{self._vectors}"][0])
        return replace(first, arrays=self._unsharded(first.arrays))

    def _block(self, block: int) -> dict[str, Tensor]:
        place = self._blocks.place(block)
        return {
            f"{role}/tables.{name}": rows[place] for name, table in self.rows.items() for role, rows in table.items()
        }

    def _unsharded(self, arrays: Arrays) -> Arrays:
        """What the encoders and their optimiser hold of a checkpoint's first part."""
        sharded = {key for key in arrays if key.rpartition("/tables.")[2] in self.rows}
        kept = (key for key in arrays if not (key in sharded and key.startswith("adam/")))
        return {key: arrays[key][: 0 if key in sharded else None] for key in kept}
