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
from mccr_dist.jit import cached_jit


class Frontier:
    """A growing list of distinct nodes, and each one's position in it (-1 where it is absent)."""

    def __init__(self, count: int) -> None:
        self.nodes = np.empty(0, np.int32)
        self.positions = np.full(count, -1, np.int32)

    def __len__(self) -> int:
        return len(self.nodes)

    def add(self, nodes: np.ndarray) -> None:
        new = np.sort(_claim(self.positions, nodes.astype(np.int32, copy=False)))
        self.positions[new] = np.arange(len(self), len(self) + len(new), dtype=np.int32)
        self.nodes = np.concatenate([self.nodes, new])


@cached_jit
def _claim(positions: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The distinct nodes that have no position yet. They get one, for now any."""
    new, count = np.empty(len(nodes) + 1, np.int32), 0
    for node in nodes:
        new[np.uint64(count)] = node
        count += positions[np.uint32(node)] < 0
        positions[np.uint32(node)] = max(positions[np.uint32(node)], 0)
    return new[:count]


class _Crowd:
    """One side's nodes that have more edges in a view than the fan-out. The others keep all theirs, with no draw."""

    def __init__(self, edges: ShardEdges, side: Side, view: int | None, fanout: int) -> None:
        self._edges, self._side, self._view, self._fanout = edges, side, view, fanout
        ends = edges.ends[side]
        if side == "user":
            self.degrees = edges.user_degrees[:, -1 if view is None else view]
        else:
            self.degrees = np.bincount(ends.take(members(edges, view)), minlength=edges.counts[side])
        self._crowded = self.degrees > fanout
        self._theirs = self._crowded.take(ends) if self._crowded.any() else None

    @functools.cached_property
    def _graph(self) -> tuple[Any, np.ndarray]:
        return heterograph(self._edges, [self._view], self._theirs), members(self._edges, self._view, self._theirs)

    def draw(self, frontier: Frontier, among: np.ndarray, seed: int) -> np.ndarray:
        """Marks the edges into the frontier that are kept. The draw is that of the nodes `among` which it is."""
        edges = self._edges
        chosen = (frontier.positions >= 0).take(edges.ends[self._side])
        if self._theirs is not None and len(nodes := among[self._crowded[among]]):
            (graph, ids), kept = self._graph, ~self._theirs
            kept[ids.take(_sample_neighbours(graph, self._side, self._view, nodes, self._fanout, seed))] = True
            chosen &= kept
        return chosen if self._view is None else chosen & in_view(edges.message_masks, self._view)


class Sampler:
    """Samples blocks whose weighted sums are unbiased estimates of those over the whole graph."""

    def __init__(self, edges: ShardEdges, settings: TrainSettings) -> None:
        self.edges = edges
        limits = settings.user_fanout, settings.item_fanout
        self._fanouts = {side: limit or len(edges) + 1 for side, limit in zip(SIDES, limits, strict=True)}
        self._views: list[int | None] = [*range(edges.views)] if settings.fanout_per_view else [None]
        self._crowds: dict[tuple[Side, int | None], _Crowd] = {}

    def sample(
        self,
        seeds: dict[Side, Frontier],
        held_out: np.ndarray | None,
        rng: np.random.Generator,
        among: np.ndarray | None = None,
    ) -> Blocks:
        """The blocks of the seeds, which grow into the input nodes. Edges marked in `held_out` carry no message.

        In a single hop into users, they get the neighbours that they would get `among` more users.
        """
        kept_share = 1.0 if held_out is None else 1 - np.count_nonzero(held_out) / max(len(held_out), 1)
        hops: list[dict[Side, Hop]] = []
        counts = [{side: len(seeds[side]) for side in SIDES}]
        for sides in reversed(self.edges.wiring.layers):
            drawn = {side: self._draw(side, seeds[side], among, held_out, rng) for side in sides}
            ends = {side: {end: self.edges.ends[end][drawn[side][0]] for end in SIDES} for side in sides}
            for side in sides:
                seeds[OTHER[side]].add(ends[side][OTHER[side]])
            counts.insert(0, {side: len(seeds[side]) for side in SIDES})
            hops.insert(0, {})
            for side, (chosen, masks, scale) in drawn.items():
                # An item hears only this shard's users, who stand for all the shards'.
                scale *= (self.edges.shards if side == "item" else 1) / (kept_share or 1)
                nodes = {side: seeds[side].nodes[: counts[1][side]], OTHER[side]: seeds[OTHER[side]].nodes}
                places = {end: seeds[end].positions.take(ends[side][end]) for end in SIDES}
                hops[0][side] = self.edges.hop(side, chosen, masks, scale, nodes, places)
        nodes = {"user": seeds["user"].nodes + self.edges.first_user, "item": seeds["item"].nodes}
        return Blocks({side: torch.from_numpy(nodes[side]).long() for side in SIDES}, hops, counts)

    def _draw(
        self,
        side: Side,
        frontier: Frontier,
        among: np.ndarray | None,
        held_out: np.ndarray | None,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Edges into the frontier, the views that each counts in, and [views or 1, frontier] how many edges a node's
        drawn one stands for."""
        edges, masks, scales, among = [], [], [], frontier.nodes if among is None else among
        for view in self._views[: self.edges.wiring.routes[side].views]:
            if (side, view) not in self._crowds:
                self._crowds[side, view] = _Crowd(self.edges, side, view, self._fanouts[side])
            chosen = self._crowds[side, view].draw(frontier, among, int(rng.integers(2**31)))
            edges.append(np.flatnonzero(chosen if held_out is None else chosen & ~held_out))
            own = self.edges.message_masks.take(edges[-1])
            masks.append(own if view is None else np.full_like(own, 1 << view))
            scales.append(np.maximum(self._crowds[side, view].degrees.take(frontier.nodes) / self._fanouts[side], 1))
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
