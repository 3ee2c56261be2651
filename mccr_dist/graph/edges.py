"""A shard as one encoder sees it, and the weighted hops over its edges."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from mccr_dist.data.events import FIRST_KIND
from mccr_dist.data.features import History
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import degrees, in_view, user_means
from mccr_dist.graph.hops import Hop
from mccr_dist.graph.wiring import OTHER, Route, Side, Wiring
from mccr_dist.jit import cached_jit


class ShardEdges:
    """The visible edges of one shard, in the encoder's views. Item degrees are those over all shards.

    Edges, degrees and weights are all as they were at `moment`, by default the last. `rows` are the edges' places in
    the shard; where `users` marks some, only theirs are taken. Nothing here costs more on a larger site.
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
        users: np.ndarray | None = None,
    ) -> None:
        self.graph, self.index, self.wiring, self.with_validation = graph, index, wiring, with_validation
        self.first_user, self.shards = graph.first_user(index), graph.info.shards
        self.snapshot = Snapshot(graph, with_validation, wiring.timed, moment)
        self.shard = self.snapshot.then(shard or graph.shard(index))
        self.history = history or self.snapshot.history(self.shard)
        self.visible = self.snapshot.visible(self.history)
        if users is not None:
            self.visible &= users.repeat(np.diff(self.history.user_starts))
        self.rows = np.flatnonzero(self.visible)
        self.ends: dict[Side, np.ndarray] = {
            "user": self.shard.user.take(self.rows),
            "item": self.shard.item.take(self.rows),
        }
        self.counts: dict[Side, int] = {"user": self.shard.users, "item": graph.info.items}
        self.views = 1 + wiring.criteria + wiring.dislikes + wiring.kinds
        self._whole: dict[tuple[Side, int | None], tuple[Hop, np.ndarray]] = {}

    def at(self, moment: int, users: np.ndarray | None = None) -> "ShardEdges":
        parts = self.graph, self.index, self.wiring, self.with_validation, self.shard, self.history
        return ShardEdges(*parts, moment, users)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def masks(self) -> np.ndarray:
        return self.masks_of(slice(None))

    def masks_of(self, edges: np.ndarray | slice) -> np.ndarray:
        liked = 1 + self.wiring.criteria
        masks = self.shard.masks.take(self.rows[edges]) & np.uint64(2**liked - 1)
        if self.wiring.kinds and self.shard.marks is not None:
            kinds = self.shard.marks.take(self.rows[edges]).astype(np.uint64) >> np.uint64(FIRST_KIND)
            masks |= kinds << np.uint64(liked + self.wiring.dislikes)
        return masks | (~in_view(masks, 0)).astype(np.uint64) << np.uint64(liked) if self.wiring.dislikes else masks

    @cached_property
    def message_masks(self) -> np.ndarray:
        """By time, what a user rated at all, liked or not, says what they will pick up next."""
        return self.masks | np.uint64(self.wiring.timed)

    def weights_of(self, edges: np.ndarray | slice) -> np.ndarray:
        rows = self.rows[edges]
        return np.ones(len(rows), np.float32) if self.shard.weight is None else self.shard.weight.take(rows)

    @cached_property
    def strength(self) -> np.ndarray:
        strength = self.history.recency(self.rows)
        if self.shard.weight is not None:
            strength *= self.weights_of(slice(None))
        if not self.wiring.rating_weights:
            return strength
        lift = self.shard.lift.take(self.rows)
        if self.snapshot.clock.dated:  # against the user's mean as it was then
            lift = lift - user_means(lift, self.ends["user"], np.ones(len(lift), bool))
        return strength * np.exp(np.float32(self.wiring.rating_weights) * lift)

    @cached_property
    def user_degrees(self) -> np.ndarray:
        """[users, views + 1]; see `views.degrees`."""
        return degrees(self.ends["user"], self.message_masks, self.shard.users, self.views)

    def item_degrees(self, items: np.ndarray) -> np.ndarray:
        """The same for some items, less the views of the kinds of event, whose routes go by all rated edges."""
        stored = self.snapshot.degrees_of(items)
        overall = stored[:, -1:] if self.wiring.timed else stored[:, :1]
        dislikes = [stored[:, -1:] - stored[:, :1]] * self.wiring.dislikes
        return np.hstack([overall, stored[:, 1 : 1 + self.wiring.criteria], *dislikes, stored[:, -1:]])

    def has(self, users: np.ndarray, items: np.ndarray, view: int | None = None) -> np.ndarray:
        """Whether each pair is an edge of the view, or with no view, whether it is rated at all."""
        found = _find(self.user_starts, self.ends["item"], users.astype(np.int32), items.astype(np.int32))
        present = found >= 0
        if view is not None:
            present[present] = in_view(self.masks_of(found[present]), view)
        return present

    @cached_property
    def user_starts(self) -> np.ndarray:
        """[users + 1]: where each user's edges start."""
        return np.searchsorted(self.rows, self.history.user_starts)

    def _factors(self, side: Side, route: Route, nodes: np.ndarray, sending: bool) -> np.ndarray:
        """[views or 1, nodes]: what their degrees multiply the messages by that they send, or receive."""
        table = self._degrees(side, route, nodes)
        if not sending:
            return np.maximum(table, 1) ** -route.own_power
        factors = np.maximum(table, 1) ** -route.sender_power
        if route.unit_gain and side == "item":
            factors /= self.snapshot.once(("gain", route, self.wiring.timed), lambda: self._item_gain(route))
        elif route.unit_gain:
            factors /= _gain(self._degrees(side, route, np.arange(self.shard.users))[0], route.sender_power)
        return factors

    def _item_gain(self, route: Route) -> float:
        if self.snapshot.earlier is not None:
            return _gain((sample := self.snapshot.item_sample).ratings, route.sender_power, sample.stands_for)
        return _gain(self._degrees("item", route, np.arange(self.counts["item"]))[0], route.sender_power)

    def _degrees(self, side: Side, route: Route, nodes: np.ndarray) -> np.ndarray:
        table = (self.user_degrees.take(nodes, axis=0) if side == "user" else self.item_degrees(nodes)).T
        if route.degrees == "rated":
            return table[-1:].astype(np.float32)
        table = table[:-1].sum(0, keepdims=True) if route.degrees == "expanded" and side == "user" else table[:-1]
        return table[: route.views].astype(np.float32, order="C")

    def hop(
        self,
        side: Side,
        edges: np.ndarray | slice,
        masks: np.ndarray,
        scale: np.ndarray | float,
        nodes: dict[Side, np.ndarray],
        places: dict[Side, np.ndarray],
    ) -> Hop:
        """The hop into `side` over some edges, each counted in the views of its mask.

        `places` gives each edge's ends among the `nodes`. `scale` [views or 1, receivers] multiplies what they receive.
        """
        route, other = self.wiring.routes[side], OTHER[side]
        own = (self._factors(side, route, nodes[side], sending=False) * scale).astype(np.float32)
        sent = self._factors(other, route, nodes[other], sending=True)
        weights = own.take(places[side], axis=1) * sent.take(places[other], axis=1)
        weights *= self.strength[edges]
        masks = masks.view(np.int64)
        members, differing = _count_views(masks[:: len(masks) // 4096 + 1].copy(), route.views)
        relative = (differing < members) & (route.degrees == "rated" and len(weights) == 1)
        relative[0] = False
        receivers, senders, bits, values = map(torch.from_numpy, (places[side], places[other], masks, weights))
        return Hop(receivers, senders, bits, values, len(nodes[side]), tuple(relative.tolist()))

    def whole_hop(self, side: Side, items: int | None = None) -> tuple[Hop, np.ndarray]:
        """The hop over all edges, or over those of the first `items`, and the items that have any, in rising order.

        Into the items, it is this shard's part of the exact sum over all shards, with a row for each of those alone.
        Into the users, it reads the vectors of all items.
        """
        if (side, items) not in self._whole:
            self._whole[side, items] = self._whole_hop(side, items)
        return self._whole[side, items]

    def _whole_hop(self, side: Side, items: int | None) -> tuple[Hop, np.ndarray]:
        everything = items is None or items >= self.counts["item"]
        edges = slice(None) if everything else np.flatnonzero(self.ends["item"] < items)
        rated, places = _distinct(self.ends["item"][edges], self.counts["item"])
        nodes: dict[Side, np.ndarray] = {"user": np.arange(self.shard.users), "item": rated}
        ends: dict[Side, np.ndarray] = {"user": self.ends["user"][edges], "item": places}
        hop = self.hop(side, edges, self.message_masks[edges], 1, nodes, ends)
        return hop if side == "item" else replace(hop, senders=torch.from_numpy(self.ends["item"][edges])), rated


def _gain(degrees: np.ndarray, power: float, stands_for: np.ndarray | float = 1) -> float:
    """The root of the mean square of the senders' factors, over the edges."""
    edges = degrees.astype(np.float64) * stands_for
    return float(np.average(np.maximum(degrees, 1) ** (-2.0 * power), weights=edges)) ** 0.5 if edges.any() else 1


def _distinct(items: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct items, and each one's place among them."""
    if 16 * len(items) < count:
        rated, places = np.unique(items, return_inverse=True)
        return rated, places.astype(np.int32)
    present = np.zeros(count, bool)
    present[items] = True
    return np.flatnonzero(present), np.cumsum(present, dtype=np.int32).take(items) - 1


@cached_jit
def _find(starts: np.ndarray, rated: np.ndarray, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Each pair's edge, or -1."""
    found = np.full(len(users), -1)
    for pair, user in enumerate(users):
        edge, left = starts[user], starts[user + 1] - starts[user]
        while left > 1:
            edge += (left >> 1) * (rated[np.uint64(edge + (left >> 1))] <= items[pair])
            left -= left >> 1
        if left and rated[edge] == items[pair]:
            found[pair] = edge
    return found


@cached_jit
def _count_views(masks: np.ndarray, views: int) -> tuple[np.ndarray, np.ndarray]:
    """For each view, how many edges it has, and on how many it differs from view 0."""
    members, differing = np.zeros(views, np.int64), np.zeros(views, np.int64)
    for view in range(views):
        inside = apart = 0
        for mask in masks:
            inside += mask >> view & 1
            apart += (mask >> view ^ mask) & 1
        members[view], differing[view] = inside, apart
    return members, differing
