"""A shard as one encoder sees it, and the weighted hops over its edges."""

from functools import cached_property

import numpy as np
import torch

from mccr_dist.data.features import History
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import degrees, in_view, user_means
from mccr_dist.graph.hops import Bags, Hop
from mccr_dist.graph.wiring import OTHER, Side, Wiring
from mccr_dist.jit import cached_jit


class ShardEdges:
    """The visible edges of one shard, in the encoder's views. Item degrees are those over all shards.

    Edges, degrees and weights are all as they were at `moment`, by default the last.
    """

    def __init__(
        self,
        graph: GraphStore,
        index: int,
        wiring: Wiring,
        with_validation: bool,
        shard: Shard | None = None,
        history: History | None = None,
        moment: int | None = None,
    ) -> None:
        self.graph, self.index, self.wiring, self.with_validation = graph, index, wiring, with_validation
        self.shard = shard or graph.shard(index)
        self.first_user, self.shards = graph.first_user(index), graph.info.shards
        self.snapshot = Snapshot(graph, with_validation, wiring.timed, moment)
        self.history = history or self.snapshot.history(self.shard)
        self.visible = self.snapshot.visible(self.history)
        self.ends: dict[Side, np.ndarray] = {
            "user": self.shard.user[self.visible],
            "item": self.shard.item[self.visible],
        }
        self.counts: dict[Side, int] = {"user": self.shard.users, "item": graph.info.items}

        self.views = 1 + wiring.criteria
        self.masks = self.shard.masks[self.visible] & np.uint64(2**self.views - 1)
        if wiring.dislikes:
            self.masks |= (~in_view(self.masks, 0)).astype(np.uint64) << np.uint64(self.views)
            self.views += 1
        # What a user rated at all, liked or not, says what they will pick up next.
        self.message_masks = self.masks | np.uint64(wiring.timed)

    def at(self, moment: int) -> "ShardEdges":
        return ShardEdges(self.graph, self.index, self.wiring, self.with_validation, self.shard, self.history, moment)

    @cached_property
    def weights(self) -> np.ndarray:
        return self.shard.weights(self.visible)

    @cached_property
    def strength(self) -> np.ndarray:
        strength = self.weights * self.history.recency(self.visible)
        if not self.wiring.rating_weights:
            return strength
        lift = self.shard.lift[self.visible]
        if self.snapshot.clock.dated:  # against the user's mean as it was then
            lift = lift - user_means(lift, self.ends["user"], np.ones(len(lift), bool))
        return strength * np.exp(np.float32(self.wiring.rating_weights) * lift)

    @cached_property
    def degrees(self) -> dict[Side, np.ndarray]:
        """[nodes, views + 1] for each side; see `views.degrees`."""
        stored = self.snapshot.degrees
        overall = stored[:, -1:] if self.wiring.timed else stored[:, :1]
        dislikes = [stored[:, -1:] - stored[:, :1]] * self.wiring.dislikes
        return {
            "user": degrees(self.ends["user"], self.message_masks, self.shard.users, self.views),
            "item": np.hstack([overall, stored[:, 1 : 1 + self.wiring.criteria], *dislikes, stored[:, -1:]]),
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

    def into_users(self, edges: np.ndarray) -> np.ndarray:
        """[views, edges]: the weight of each edge's message to its user."""
        own, senders = self._factors["user"]
        views = np.arange(self.wiring.routes["user"].views, dtype=np.uint64)[:, None]
        weights = own[: len(views), self.ends["user"][edges]] * senders[: len(views), self.ends["item"][edges]]
        return (self.message_masks[edges] >> views & np.uint64(1)).astype(np.float32) * weights * self.strength[edges]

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

    def whole_hop(self, side: Side, items: np.ndarray | None = None) -> Hop:
        """The hop over all edges. Into the items, it is this shard's part of the exact sum over all shards.

        With `items`, only those take part, and in that order.
        """
        positions = {end: np.arange(count, dtype=np.int32) for end, count in self.counts.items()}
        if items is None:
            return self.hop(side, np.arange(len(self)), self.message_masks, 1, positions, self.counts, trainable=False)
        positions["item"][:] = -1
        positions["item"][items] = np.arange(len(items))
        edges, counts = np.flatnonzero(positions["item"][self.ends["item"]] >= 0), self.counts.copy()
        counts["item"] = len(items)
        return self.hop(side, edges, self.message_masks[edges], 1, positions, counts, trainable=False)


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
