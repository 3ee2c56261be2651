"""A shard as one encoder sees it, and the weighted hops over its edges."""

from functools import cached_property

import numpy as np
import torch

from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.views import degrees, in_view
from mccr_dist.graph.hops import Bags, Hop
from mccr_dist.graph.wiring import OTHER, Side, Wiring
from mccr_dist.jit import cached_jit


class ShardEdges:
    """The visible edges of one shard, in the encoder's views. Item degrees are those over all shards."""

    def __init__(
        self, graph: GraphStore, index: int, wiring: Wiring, with_validation: bool, shard: Shard | None = None
    ) -> None:
        self.shard, self.index = shard or graph.shard(index), index
        self.wiring = wiring
        self.first_user = graph.first_user(index)
        self.shards = graph.info.shards
        visible = self.shard.visible(with_validation)
        self.ends: dict[Side, np.ndarray] = {"user": self.shard.user[visible], "item": self.shard.item[visible]}
        self.counts: dict[Side, int] = {"user": self.shard.users, "item": graph.info.items}
        self.strength = np.exp(np.float32(wiring.rating_weights) * self.shard.lift[visible])

        self.views = 1 + wiring.criteria
        self.masks = self.shard.masks[visible] & np.uint64(2**self.views - 1)
        stored = graph.item_degrees(with_validation)
        item_degrees = [stored[:, : self.views], stored[:, -1:]]
        if wiring.dislikes:
            self.masks |= (~in_view(self.masks, 0)).astype(np.uint64) << np.uint64(self.views)
            item_degrees.insert(1, stored[:, -1:] - stored[:, :1])
            self.views += 1
        self.degrees: dict[Side, np.ndarray] = {
            "user": degrees(self.ends["user"], self.masks, self.shard.users, self.views),
            "item": np.concatenate(item_degrees, axis=1),
        }

    def __len__(self) -> int:
        return len(self.masks)

    @cached_property
    def _keys(self) -> np.ndarray:
        return np.append(self.ends["user"].astype(np.int64) * self.counts["item"] + self.ends["item"], 2**62)

    def has(self, users: np.ndarray, items: np.ndarray, view: int | None = None) -> np.ndarray:
        """Whether each pair is an edge of the view, or with no view, whether it is rated at all."""
        keys = users.astype(np.int64) * self.counts["item"] + items
        found = np.searchsorted(self._keys, keys)
        present = self._keys[found] == keys
        if view is not None:
            present[present] = in_view(self.masks[found[present]], view)
        return present

    @cached_property
    def _factors(self) -> dict[Side, tuple[np.ndarray, np.ndarray]]:
        """For each receiving side, the degree factors [views or 1, nodes] of the receivers and of the senders."""
        factors = {}
        for side, route in self.wiring.routes.items():
            own, senders = (self._degrees_of(end, route.degrees) for end in (side, OTHER[side]))
            sender_factors = np.maximum(senders, 1) ** -route.sender_power
            if route.unit_gain and senders[0].any():
                sender_factors /= np.average(sender_factors[0] ** 2, weights=senders[0]) ** 0.5
            factors[side] = (np.maximum(own, 1) ** -route.own_power, sender_factors)
        return factors

    def _degrees_of(self, side: Side, kind: str) -> np.ndarray:
        table = self.degrees[side].T.astype(np.float32, order="C")
        if kind == "rated":
            return table[-1:]
        return table[:-1].sum(0, keepdims=True) if kind == "expanded" and side == "user" else table[:-1]

    def hop(
        self,
        side: Side,
        edges: np.ndarray,
        masks: np.ndarray,
        scale: np.ndarray | float,
        positions: dict[Side, np.ndarray],
        counts: dict[Side, int],
        trainable: bool,
    ) -> Hop:
        """The hop into `side` over some edges, each counted in the views of its mask.

        `scale` [views or 1, nodes] multiplies what each node receives. `positions` gives each node's row, and
        `counts` the number of receivers and of senders.
        """
        route, other = self.wiring.routes[side], OTHER[side]
        own_factors, sender_factors = self._factors[side]
        own_factors = (own_factors[: route.views] * scale).astype(np.float32)
        shared = route.degrees == "rated" or route.views == 1
        members, differing = _count_views(masks, route.views)
        relative = (differing < members) & (shared and len(own_factors) == 1)
        relative[0] = False
        sizes = np.where(relative, differing, members)
        rows, columns, weights = (np.empty(sizes.sum(), kind) for kind in (np.int32, np.int32, np.float32))
        start = 0
        for view in range(route.views):
            receivers = (self.ends[side], positions[side], own_factors[view % len(own_factors)], view * counts[side])
            shift = 0 if shared else view * counts[other]
            senders = (self.ends[other], positions[other], sender_factors[view % len(sender_factors)], shift)
            entries = (rows[start:], columns[start:], weights[start:])
            _list_entries(edges, masks, view, int(relative[view]), self.strength, *receivers, *senders, *entries)
            start += sizes[view]
        return Hop(
            Bags.of(rows, columns, route.views * counts[side]),
            Bags.of(columns, rows, counts[other] * (1 if shared else route.views)) if trainable else None,
            torch.from_numpy(weights),
            tuple(relative.tolist()),
            shared,
        )

    def whole_hop(self, side: Side) -> Hop:
        """The hop over all edges. Into the items, it is this shard's part of the exact sum over all shards."""
        positions = {end: np.arange(count, dtype=np.int32) for end, count in self.counts.items()}
        return self.hop(side, np.arange(len(self)), self.masks, 1, positions, self.counts, trainable=False)


@cached_jit
def _count_views(masks: np.ndarray, views: int) -> tuple[np.ndarray, np.ndarray]:
    """For each view, how many edges it has, and on how many it differs from view 0."""
    members, differing = np.zeros(views, np.int64), np.zeros(views, np.int64)
    for view in range(views):
        inside = apart = 0
        for mask in masks.view(np.int64):
            inside += mask >> view & 1
            apart += (mask >> view ^ mask) & 1
        members[view], differing[view] = inside, apart
    return members, differing


@cached_jit
def _list_entries(
    edges: np.ndarray,
    masks: np.ndarray,
    view: int,
    relative: int,
    strength: np.ndarray,
    receivers: np.ndarray,
    receiver_positions: np.ndarray,
    receiver_factors: np.ndarray,
    first_row: int,
    senders: np.ndarray,
    sender_positions: np.ndarray,
    sender_factors: np.ndarray,
    first_column: int,
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill in one view's matrix, or with `relative` 1 its difference from view 0."""
    entry = 0
    for index, mask in enumerate(masks.view(np.int64)):
        sign = (mask >> view & 1) - (mask & relative)
        if sign:
            edge = edges[index]
            receiver, sender = receivers[edge], senders[edge]
            rows[entry] = first_row + receiver_positions[receiver]
            columns[entry] = first_column + sender_positions[sender]
            weights[entry] = sign * strength[edge] * receiver_factors[receiver] * sender_factors[sender]
            entry += 1
