"""A learner whose item tables, with their averages and Adam's moments, are divided among the ranks.

A micro-batch fetches the rows that it reads, and sends their gradients back. The arithmetic is that of `Learner`: since
the centring and the penalty give every row a gradient, each rank still updates all of its own rows at each step.
"""

import copy
import math
import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mccr_dist.config import Job
from mccr_dist.models.encoder import Encoder, ItemRows
from mccr_dist.models.losses import MicroBatch
from mccr_dist.params.adam import MOMENTS
from mccr_dist.params.checkpoints import Part, Version
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_exchange import RowBlocks, RowExchange
from mccr_dist.params.service import ParameterService, Pusher
from mccr_dist.store.formats import Arrays
from mccr_dist.training.learner import Learner
from mccr_dist.training.task import VALIDATED_ITEMS

_MOMENT_ROLES = [f"adam/{kind}" for kind in MOMENTS]
# A CPU updates this many rows at a time, so that they stay in its cache from one operation to the next.
_CPU_ROWS = 1024
_GPU_ROWS = 1 << 18


class ShardedLearner(Learner):
    """`tables[name][role]` holds this rank's rows. The encoders hold all else, and that stays under DDP."""

    _mean: Tensor
    """What the vectors are centred on. Its gradient is shared out among all the rows."""

    def __init__(self, encoder: Encoder, job: Job, ranks: Ranks) -> None:
        self._blocks = RowBlocks(encoder.sizes.items, ranks)
        self.tables: dict[str, dict[str, Tensor]] = {}
        for name in encoder.shardable:
            rows = self._blocks.own_rows(encoder.tables[name])
            self.tables[name] = {"model": rows, "average": rows.clone(), "best": rows.clone()}
            self.tables[name] |= {role: torch.zeros_like(rows) for role in _MOMENT_ROLES}
        self._vectors, self._steps = encoder.shardable[0], 0
        self._chunk = _CPU_ROWS if ranks.device.type == "cpu" else _GPU_ROWS
        self._gradients: list[tuple[Tensor, dict[str, Tensor]]] = []
        super().__init__(encoder.without_tables(), job, ranks)
        self._recentre()

    def _rounds(self, batches: list[MicroBatch], per_step: int) -> list[MicroBatch | None]:
        """A rank with fewer micro-batches than the others still serves them its rows."""
        return [None] * (math.ceil(per_step / self._ranks.size) - len(batches)) + [*batches]

    def _learn(self, batch: MicroBatch | None, scale: float) -> Tensor:
        exchange = RowExchange(self._blocks, self.model.nodes(0) if batch is None else batch.blocks.nodes["item"])
        rows = {name: exchange.pull(table["model"]).requires_grad_() for name, table in self.tables.items()}
        self.model.given = ItemRows(rows, self._mean, self._category_shares)
        terms = super()._learn(batch, scale)
        self.model.given = None
        found = {name: torch.zeros_like(one) if one.grad is None else one.grad for name, one in rows.items()}
        self._gradients.append((exchange.asked, {name: exchange.push(one) for name, one in found.items()}))
        return terms

    @torch.no_grad()
    def _update(self, rate: float) -> None:
        super()._update(rate)
        slope = self._ranks.all_reduce(torch.zeros_like(self._mean) if self._mean.grad is None else self._mean.grad)
        height = self._chunk
        starts = torch.arange(0, len(self._shares) + height, height, device=self._ranks.device)
        ordered = [asked.sort(stable=True) for asked, _ in self._gradients]
        bounds = [torch.searchsorted(places, starts).tolist() for places, _ in ordered]
        mean = torch.zeros_like(self._mean)
        for name, table in self.tables.items():
            for index, start in enumerate(range(0, len(self._shares), height)):
                own = {role: rows[start : start + height] for role, rows in table.items()}
                shares, centred = self._shares[start : start + height], name == self._vectors
                gradient = torch.outer(shares, slope) if centred else torch.zeros_like(own["model"])
                for (places, order), cuts, (_, sent) in zip(ordered, bounds, self._gradients, strict=True):
                    here = slice(*cuts[index : index + 2])
                    gradient.index_add_(0, places[here] - start, sent[name].index_select(0, order[here]))
                state = {kind: own[f"adam/{kind}"] for kind in MOMENTS} | {"step": gradient.new_full((), self._steps)}
                self._adam(f"tables.{name}", own["model"], gradient.div_(self._ranks.size), state)
                own["average"].lerp_(own["model"], rate)
                if centred:
                    mean += shares @ own["model"]
        self._gradients.clear()
        self._steps += 1
        self._mean = self._ranks.all_reduce(mean).requires_grad_()

    def _recentre(self) -> None:
        shares, categories = self.model.item_shares(), self.model.categories
        self._shares = self._blocks.own_rows(shares)
        self._category_shares = None if categories is None else categories.shares(shares)
        self._mean = self._mean_of("model").requires_grad_()

    def _mean_of(self, role: str) -> Tensor:
        """Summed as a step sums it, so that a resumed run goes on to the last bit."""
        height = self._chunk
        rows = self.tables[self._vectors][role]
        mean = rows.new_zeros(rows.shape[1])
        for start in range(0, len(rows), height):
            mean += self._shares[start : start + height] @ rows[start : start + height]
        return self._ranks.all_reduce(mean)

    def validated(self) -> Encoder:
        """The average, over no more than the most rated `VALIDATED_ITEMS`."""
        encoder, count = copy.copy(self.average), min(self._blocks.rows, VALIDATED_ITEMS)
        exchange = RowExchange(self._blocks, encoder.nodes(count))
        rows = {name: exchange.pull(table["average"]) for name, table in self.tables.items()}
        encoder.sizes = replace(encoder.sizes, items=count)
        encoder.given = ItemRows(rows, self._mean_of("average"), self._category_shares)
        return encoder

    def keep_as_best(self) -> None:
        super().keep_as_best()
        for table in self.tables.values():
            table["best"].copy_(table["average"])

    def return_to_best(self) -> None:
        super().return_to_best()
        for table in self.tables.values():
            table["model"].copy_(table["best"])
            table["average"].copy_(table["best"])
        self._recentre()

    def start_again(self, encoder: Encoder) -> None:
        super().start_again(encoder.without_tables())
        for name, table in self.tables.items():
            table["average"].copy_(table["model"].copy_(self._blocks.own_rows(encoder.tables[name])))
            for role in _MOMENT_ROLES:
                table[role].zero_()
        self._steps = 0
        self._recentre()

    def checksum(self) -> int:
        """The mean stands for the rows, which no two ranks share."""
        return zlib.crc32(self._mean.detach().cpu().numpy().data, super().checksum())

    def save(self, pusher: Pusher, version: int, notes: dict[str, Any], keep: int) -> None:
        """A part for each block, the first with all that is not sharded. Nothing is copied, so training waits."""
        rest = self.state() | {f"adam/step/tables.{name}": torch.tensor([self._steps]).numpy() for name in self.tables}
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
        self.restore(self._unsharded(first.arrays))
        return first

    def loaded(self) -> None:
        self._recentre()

    def _block(self, block: int) -> dict[str, Tensor]:
        place = self._blocks.place(block)
        return {
            f"{role}/tables.{name}": rows[place] for name, table in self.tables.items() for role, rows in table.items()
        }

    def _unsharded(self, arrays: Arrays) -> Arrays:
        """What the encoders and their optimiser hold of a checkpoint's first part."""
        sharded = {key for key in arrays if key.rpartition("/tables.")[2] in self.tables}
        kept = (key for key in arrays if not (key in sharded and key.startswith("adam/")))
        return {key: arrays[key][: 0 if key in sharded else None] for key in kept}
