"""An encoder's scores: the items' side over all shards, and then any shard's users from it."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.data.features import ItemState
from mccr_dist.data.shards import GraphStore
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.models.base import Dataset
from mccr_dist.models.encoder import Embeddings, Encoder
from mccr_dist.models.exposure import ExposureScorer
from mccr_dist.models.propagation import ItemSide, Sent, embed_items, embed_users, item_sums
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch

# Shards are summed in fixed groups, so the rounding does not depend on the engine. A group's sum is as large as the
# item table, and sending it takes about as long as summing a shard.
GROUPS = 64
GROUP_SHARDS = 4


@dataclass(eq=False)
class EncoderScorer(Scorer):
    encoder: Encoder
    items: ItemSide
    now: ExposureScorer | None

    def __post_init__(self) -> None:
        self.timed = self.encoder.timed

    @classmethod
    def of(cls, encoder: Encoder, data: Dataset) -> "EncoderScorer":
        """Propagate over the whole graph."""
        shards = data.graph.info.shards
        groups = np.array_split(range(shards), min(math.ceil(shards / GROUP_SHARDS), GROUPS))
        encoder.requires_grad_(False)

        def total(sent: Sent) -> Tensor:
            parts = data.map(_sum_group, groups, data.graph, encoder, sent, data.with_validation)
            return functools.reduce(Tensor.add_, parts)

        return cls(encoder, embed_items(encoder, total), exposure_now(encoder, data.graph, data.with_validation))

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

    def _users(self, users: UserBatch) -> Embeddings:
        if self not in users.memo:
            wiring, history = self.encoder.wiring, users.history if self.encoder.timed else None
            edges = ShardEdges(users.graph, users.index, wiring, users.with_validation, users.shard, history)
            users.memo[self] = embed_users(self.encoder, edges, self.items)
        return users.memo[self]


def exposure_now(encoder: Encoder, graph: GraphStore, with_validation: bool) -> ExposureScorer | None:
    if encoder.exposure is None:
        return None
    state = ItemState.at(graph.timeline, graph.timeline.now(with_validation), graph.info.items)
    return ExposureScorer.of(encoder.exposure, state)


def _sum_group(shards: np.ndarray, graph: GraphStore, encoder: Encoder, sent: Sent, with_validation: bool) -> Tensor:
    edges = (ShardEdges(graph, index, encoder.wiring, with_validation) for index in shards.tolist())
    return item_sums(encoder, edges, sent)
