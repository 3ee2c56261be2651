"""A shard as one encoder sees it, and the weighted hops over its edges."""

from functools import cached_property

import numpy as np
import torch

from mccr_dist.graph.shards import GraphStore, Shard
from mccr_dist.graph.views import degrees, in_view
from mccr_dist.model.encoder import OTHER, Side, Wiring
from mccr_dist.model.sparse import Bags, Hop


class ShardEdges:
    """The visible edges of one shard, in the encoder's views. Item degrees are those over all shards."""

    def __init__(self, graph: GraphStore, index: int, wiring: Wiring, with_validation: bool) -> None:
        self.shard: Shard = graph.shard(index)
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
        """The hop into `side` over some edges, each scaled, and counted in the views of its mask.

        `positions` gives each node's row, and `counts` the number of receivers and of senders.
        """
        route, other = self.wiring.routes[side], OTHER[side]
        shared = route.degrees == "rated" or route.views == 1
        receivers, senders = self.ends[side][edges], self.ends[other][edges]
        strength = (self.strength[edges] * scale).astype(np.float32, copy=False)
        own_factors, sender_factors = self._factors[side]
        overall = in_view(masks, 0)
        rows, columns, weights, relative = [], [], [], []
        for view in range(route.views):
            member = in_view(masks, view)
            differs = member ^ overall
            relative.append(bool(shared and view and np.count_nonzero(differs) < np.count_nonzero(member)))
            chosen = np.flatnonzero(differs if relative[-1] else member)
            to, source = receivers[chosen], senders[chosen]
            weight = strength[chosen] * own_factors[view % len(own_factors)][to]
            weight *= sender_factors[view % len(sender_factors)][source]
            weights.append(np.where(member[chosen], weight, -weight) if relative[-1] else weight)
            rows.append(positions[side][to] + view * counts[side])
            columns.append(positions[other][source] + (0 if shared else view * counts[other]))
        row, column = np.concatenate(rows), np.concatenate(columns)
        return Hop(
            Bags.of(row, column, route.views * counts[side]),
            Bags.of(column, row, counts[other] * (1 if shared else route.views)) if trainable else None,
            torch.from_numpy(np.concatenate(weights)),
            tuple(relative),
            shared,
        )

    def whole_hop(self, side: Side) -> Hop:
        """The hop over all edges. Into the items, it is this shard's part of the exact sum over all shards."""
        positions = {end: np.arange(count, dtype=np.int32) for end, count in self.counts.items()}
        return self.hop(side, np.arange(len(self)), self.masks, 1, positions, self.counts, trainable=False)
