"""An encoder's scores: the items' side over all shards, and then any shard's users from it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.data.shards import GraphStore
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.hops import Hop
from mccr_dist.jit import cached_fast_jit, prefetch
from mccr_dist.models.base import Dataset
from mccr_dist.models.encoder import Embeddings, Encoder
from mccr_dist.models.exposure import ExposureScorer
from mccr_dist.models.propagation import ItemSide, Sent, device_of, embed_items, embed_users, item_sums, shard_sums
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch

# Shards are summed in fixed groups, so the rounding does not depend on the engine. A group's sum can be as large as
# the item table, and sending it takes about as long as summing a shard.
GROUPS = 64
GROUP_SHARDS = 4
MANY_ITEMS = 1_000_000
"""Above this, shards share so few items that a larger group only makes a larger sum."""


@dataclass(eq=False)
class EncoderScorer(Scorer):
    encoder: Encoder
    items: ItemSide
    now: ExposureScorer | None

    def __post_init__(self) -> None:
        self.timed = self.encoder.timed
        self.knows_new_users = not any(table.startswith("user") for table in self.encoder.tables)

    @classmethod
    def of(cls, encoder: Encoder, data: Dataset) -> "EncoderScorer":
        """Propagate over the whole graph."""
        shards = data.graph.info.shards
        together = GROUP_SHARDS if encoder.sizes.items <= MANY_ITEMS else 1
        groups = np.array_split(range(shards), min(math.ceil(shards / together), GROUPS))
        light = encoder.requires_grad_(False).without_tables()

        def total(sent: Sent) -> Tensor:
            shape = encoder.wiring.routes["item"].views, encoder.sizes.items, encoder.message_width()
            sums = torch.zeros(shape, device=device_of(encoder))
            for items, part in data.map(_sum_group, groups, data.graph, light, sent, data.with_validation):
                for view, rows in zip(sums, part, strict=True):
                    view.index_add_(0, items, rows)
            return sums

        return cls(light, embed_items(encoder, total), exposure_now(encoder, data.graph, data.with_validation))

    @property
    def criterion_factors(self) -> np.ndarray:
        mean = np.array(self.encoder.sizes.mean_distribution)
        return self.encoder.criterion_factors(mean)[: self.encoder.scored_criteria]

    @property
    def exposure(self) -> Scorer | None:
        return self.now

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        items = self.items.embeddings
        rows = torch.from_numpy(users.rows).to(items.overall.device)
        return Scores(self._users(users).vectors(view, rows), items.vectors(view), items.offsets(view))

    def link(self, raw: Tensor, view: int = 0) -> Tensor:
        scores = functional.leaky_relu(raw, self.encoder.settings.negative_slope)
        return scores * float(self.criterion_factors[view - 1]) if view else scores

    def attention(self, users: UserBatch) -> np.ndarray | None:
        found = self._users(users).attention
        return None if found is None else found.sum(1).double().cpu().numpy()

    @property
    def item_vectors(self) -> Tensor:
        return self.items.embeddings.overall

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray | None:
        embeddings, (offsets, ratings) = self._users(users), users.ratings()
        if (mixing := self.encoder.mixing(embeddings.attention, users.shard.users)) is None:
            return None
        edges, owners = self._edges(users), users.shard.user[ratings]
        hop, places = self._hop(users), np.searchsorted(edges.rows, ratings).clip(max=max(len(edges) - 1, 0))
        members = hop.masks.numpy()[places] >> np.arange(len(hop.relative))[:, None] & edges.visible[ratings]
        weights = members.astype(np.float32) * hop.weights.numpy()[:, places] * mixing[0].numpy()[:, owners]
        if embeddings.scale is not None:
            weights *= embeddings.scale.cpu().numpy()[owners, 0]
        own, tables = (offsets, users.shard.item[ratings], weights.T.copy()), (self.items.sent[0][0], self.item_vectors)
        if self.item_vectors.device.type != "cpu":
            return credit_plainly(*own, mixing[1].numpy(), *tables, items)
        return _credit(*own, mixing[1].numpy(), *(table.numpy() for table in tables), items)

    def users_of(self, edges: ShardEdges) -> UserBatch:
        """All users of a shard whose edges are at hand."""
        users = UserBatch.of(edges.graph, edges.index, edges.with_validation, edges.shard)
        users.memo[self, ShardEdges] = edges
        return users

    def _edges(self, users: UserBatch) -> ShardEdges:
        if (key := (self, ShardEdges)) not in users.memo:
            wiring, history = self.encoder.wiring, users.history if self.encoder.timed else None
            users.memo[key] = ShardEdges(users.graph, users.index, wiring, users.with_validation, users.shard, history)
        return users.memo[key]

    def _hop(self, users: UserBatch) -> Hop:
        return self._edges(users).whole_hop("user", self.encoder.sizes.items)[0]

    def _users(self, users: UserBatch) -> Embeddings:
        if self not in users.memo:
            users.memo[self] = embed_users(self.encoder, self._edges(users), self.items)
        return users.memo[self]


def credit_plainly(
    offsets: np.ndarray,
    rated: np.ndarray,
    weights: np.ndarray,
    gates: np.ndarray,
    sent: Tensor,
    vectors: Tensor,
    listed: np.ndarray,
) -> np.ndarray:
    """`_credit` in torch, on the tables' device."""
    owners = np.repeat(np.arange(len(listed)), np.diff(offsets))
    users, items, shares, scales, lists = (
        torch.tensor(one).to(sent.device) for one in (owners, rated, weights, gates, listed)
    )
    messages, credit = (shares @ scales) * sent[items.long()], sent.new_empty(len(rated), listed.shape[1])
    for place in range(listed.shape[1]):
        credit[:, place] = (messages * vectors[lists[:, place]][users]).sum(1)
    return credit.cpu().numpy()


@cached_fast_jit
def _credit(
    offsets: np.ndarray,
    rated: np.ndarray,
    weights: np.ndarray,
    gates: np.ndarray,
    sent: np.ndarray,
    vectors: np.ndarray,
    listed: np.ndarray,
) -> np.ndarray:
    """[ratings, n]: each rating's gated message, times the vector of each of its user's listed items."""
    n, width = listed.shape[1], sent.shape[1]
    credit, message = np.zeros((len(rated), n), np.float32), np.empty(width, np.float32)
    targets = np.empty((n, width), np.float32)
    for user in range(len(listed)):
        for place in range(n):
            for j in range(width):
                targets[place, j] = vectors[listed[user, place], j]
        for rating in range(offsets[user], offsets[user + 1]):
            prefetch(sent, rated[min(rating + 1, len(rated) - 1)])
            message[:] = 0
            for view in range(len(gates)):
                weight, item = weights[rating, view], np.uint32(rated[rating])
                for j in range(width):
                    message[j] += weight * gates[view, j] * sent[item, j]
            for place in range(0, n, 4):  # four sums at once share the loads of the message
                one, two = np.uint64(place), np.uint64(min(place + 1, n - 1))
                three, four = np.uint64(min(place + 2, n - 1)), np.uint64(min(place + 3, n - 1))
                first = second = third = fourth = np.float32(0)
                for j in range(width):
                    first += message[j] * targets[one, j]
                    second += message[j] * targets[two, j]
                    third += message[j] * targets[three, j]
                    fourth += message[j] * targets[four, j]
                credit[rating, one], credit[rating, two] = first, second
                credit[rating, three], credit[rating, four] = third, fourth
    return credit


def exposure_now(encoder: Encoder, graph: GraphStore, with_validation: bool) -> ExposureScorer | None:
    if encoder.exposure is None:
        return None
    return ExposureScorer.of(encoder.exposure, Snapshot(graph, with_validation), encoder.sizes.items)


def _sum_group(
    shards: np.ndarray, graph: GraphStore, encoder: Encoder, sent: Sent, with_validation: bool
) -> tuple[Tensor, Tensor]:
    """Some items, among them all that these shards have rated, and their sums."""
    edges = (ShardEdges(graph, index, encoder.wiring, with_validation) for index in shards.tolist())
    if len(shards) > 1:
        return encoder.nodes(graph.info.items), item_sums(encoder, edges, sent)
    return shard_sums(encoder, next(edges), sent)
