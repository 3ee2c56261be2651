"""Item tables of which every rank holds all the rows, and updates a slice."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mccr_dist.models.encoder import Encoder
from mccr_dist.params.adam import MOMENTS, Moments, Step, new_moments
from mccr_dist.params.checkpoints import Part, Version, select
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_adam import Rows
from mccr_dist.params.row_moves import add_rows, copy_rows
from mccr_dist.params.service import ParameterService
from mccr_dist.params.shared_memory import shared_zeros
from mccr_dist.store.formats import Arrays
from mccr_dist.training.tables import MEAN, LentTables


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
        every, rows = model.nodes(len(nodes)), {}
        for name in self.names:
            table = model.tables[name]
            rows[name] = table.new_empty(len(nodes), table.shape[1])
            copy_rows(rows[name], every, table, nodes, self._centre(name, table))
        with self._lend(model, rows):
            yield
        for name, one in rows.items():
            if one.grad is not None:
                self._add_to_slope(name, add_rows(self._gradients[name], nodes, one.grad, every, 1 / self._ranks.size))

    def update(self, model: Encoder, average: Encoder, moments: dict[str, Moments], step: Step) -> None:
        """Two rounds between the ranks: a reduce-scatter of the gradients, and an all-gather of the weights."""
        self._reduce_scatter()
        rows = {}
        for name, gradient in self._gradients.items():
            state = moments[f"tables.{name}"] = moments.get(f"tables.{name}") or new_moments(gradient)
            state["step"] += 1
            whole = (model.tables[name], average.tables[name], *(state[kind] for kind in MOMENTS), gradient)
            rows[name] = Rows(*(table[self._own] for table in whole))
        places = model.nodes(len(self._shares))
        moved = self._update_rows(rows, places, places * 0, step, int(state["step"]) - 1)
        self._mean = self._mean + self._hand_round(model, moved)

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

    def _hand_round(self, model: Encoder, moved: Tensor) -> Tensor:
        """Give every rank this one's new weights. Returns the sum of all their moves of the mean."""
        moves, weights = moved.repeat(self._ranks.size, 1), self._slices(model.tables[name] for name in self.names)
        self._all_gather([[move, *slices] for move, slices in zip(moves, weights, strict=True)])
        return moves.sum(0)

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


class OneHostTables(WholeTables):
    """Whole tables on one host. The ranks map the same weights and each other's gradients, so no row is sent.

    Each of a step's two all-reduces is also a barrier: one ends the reading of weights, and one the writing.
    Whatever else sets the weights writes the same values on all ranks.
    """

    def __init__(self, model: Encoder, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self._by_rank = {}
        for name in self.names:
            table = model.tables[name]
            table.data = shared_zeros(ranks, *table.shape).copy_(table.data)
            self._by_rank[name] = shared_zeros(ranks, ranks.size, *table.shape)
            self._gradients[name] = self._by_rank[name][ranks.rank]

    def _reduce_scatter(self) -> None:
        self._slope = self._ranks.all_reduce(self._slope)
        for name, by_rank in self._by_rank.items():
            for rank, part in enumerate(by_rank[:, self._own]):
                if rank != self._ranks.rank:
                    self._gradients[name][self._own].add_(part)
                    part.zero_()

    def _hand_round(self, model: Encoder, moved: Tensor) -> Tensor:
        return self._ranks.all_reduce(moved)
