"""Neighbour sampling on one shard."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mccr_dist.config.training import TrainSettings
from mccr_dist.data.views import in_view
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.heterograph import dgl, edge_type, heterograph, members
from mccr_dist.graph.hops import Hop
from mccr_dist.graph.wiring import OTHER, SIDES, Blocks, Side


class Frontier:
    """A growing list of distinct nodes, and each one's position in it (-1 where it is absent)."""

    def __init__(self, count: int) -> None:
        self.nodes = np.empty(0, np.int32)
        self.positions = np.full(count, -1, np.int32)

    def __len__(self) -> int:
        return len(self.nodes)

    def add(self, nodes: np.ndarray) -> None:
        named = np.bincount(nodes, minlength=len(self.positions)) > 0
        new = np.flatnonzero(named & (self.positions < 0)).astype(np.int32)
        self.positions[new] = np.arange(len(self), len(self) + len(new))
        self.nodes = np.concatenate([self.nodes, new])


class Sampler:
    """Samples blocks whose weighted sums are unbiased estimates of those over the whole graph."""

    def __init__(self, edges: ShardEdges, settings: TrainSettings) -> None:
        self.edges = edges
        self._fanouts: dict[Side, int | None] = {"user": settings.user_fanout, "item": settings.item_fanout}
        views: list[int | None] = [*range(edges.views)] if settings.fanout_per_view else [None]
        self._members = {view: members(edges, view) for view in views}
        self._graph = functools.cache(lambda view: heterograph(edges, [view]))
        self._degrees = {
            (side, view): np.bincount(edges.ends[side][chosen], minlength=edges.counts[side])
            for side in SIDES
            for view, chosen in self._members.items()
        }

    def sample(self, seeds: dict[Side, Frontier], held_out: np.ndarray | None, rng: np.random.Generator) -> Blocks:
        """The blocks of the seeds, which grow into the input nodes. Edges marked in `held_out` carry no message."""
        kept_share = 1.0 if held_out is None else 1 - np.count_nonzero(held_out) / max(len(held_out), 1)
        hops: list[dict[Side, Hop]] = []
        counts = [{side: len(seeds[side]) for side in SIDES}]
        for sides in reversed(self.edges.wiring.layers):
            drawn = {side: self._draw(side, seeds[side], held_out, rng) for side in sides}
            for side, (chosen, _, _) in drawn.items():
                seeds[OTHER[side]].add(self.edges.ends[OTHER[side]].take(chosen))
            counts.insert(0, {side: len(seeds[side]) for side in SIDES})
            positions = {side: seeds[side].positions for side in SIDES}
            hops.insert(0, {})
            for side, (chosen, masks, scale) in drawn.items():
                # An item hears only this shard's users, who stand for all the shards'.
                scale *= (self.edges.shards if side == "item" else 1) / (kept_share or 1)
                sizes = {side: counts[1][side], OTHER[side]: counts[0][OTHER[side]]}
                hops[0][side] = self.edges.hop(side, chosen, masks, scale, positions, sizes, trainable=True)
        nodes = {"user": seeds["user"].nodes + self.edges.first_user, "item": seeds["item"].nodes}
        return Blocks({side: torch.from_numpy(nodes[side]).long() for side in SIDES}, hops, counts)

    def _draw(
        self, side: Side, frontier: Frontier, held_out: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Edges into the frontier, the views that each counts in, and [views or 1, nodes] how many edges a node's
        drawn one stands for."""
        edges, masks, scales = [], [], []
        fanout = self._fanouts[side] or len(self.edges) + 1
        for view in list(self._members)[: self.edges.wiring.routes[side].views]:
            degrees, seed = self._degrees[side, view], int(rng.integers(2**31))
            crowded = degrees > fanout
            # A node within the fan-out keeps all its edges, so only the others need a draw.
            chosen = ((frontier.positions >= 0) & ~crowded).take(self.edges.ends[side])
            if len(nodes := frontier.nodes[crowded[frontier.nodes]]):
                drawn = _sample_neighbours(self._graph(view), side, view, nodes, fanout, seed)
                chosen[self._members[view].take(drawn)] = True
            if view is not None:
                chosen &= in_view(self.edges.message_masks, view)
            edges.append(np.flatnonzero(chosen if held_out is None else chosen & ~held_out))
            masks.append(
                self.edges.message_masks.take(edges[-1])
                if view is None
                else np.full(len(edges[-1]), 1 << view, np.uint64)
            )
            scales.append(np.maximum(degrees / fanout, 1))
        return np.concatenate(edges), np.concatenate(masks), np.stack(scales)


def _sample_neighbours(
    graph: Any, side: Side, view: int | None, nodes: np.ndarray, fanout: int, seed: int
) -> np.ndarray:
    """The edge ids of a draw, which follow from the seed whichever thread asks."""

    def draw() -> Any:
        dgl.seed(seed)
        return dgl.sampling.sample_neighbors(graph, {side: torch.from_numpy(nodes)}, fanout, copy_ndata=False)

    return _drawing_thread(os.getpid()).submit(draw).result().edges[edge_type(side, view)].data[dgl.EID].numpy()


@functools.cache
def _drawing_thread(process: int) -> ThreadPoolExecutor:
    """DGL numbers threads as they first draw, and gives each its own stream. So one thread makes every draw."""

    def work_alone() -> None:
        torch.get_num_threads()  # torch sets a thread's OpenMP team on first use, which would undo the next line
        dgl.utils.set_num_threads(1)

    return ThreadPoolExecutor(1, "dgl", initializer=work_alone)
