"""Batch inference: the items' side over all shards, and then any shard's users from it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mccr_dist.config.serving import ListSettings
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.propagation import ItemSide, Sent, embed_items, embed_users, item_sums
from mccr_dist.graph.shards import GraphStore
from mccr_dist.model.adjustment import backdoor_factors
from mccr_dist.model.encoder import Encoder
from mccr_dist.params.service import ParameterService
from mccr_dist.pipeline.engine import Engine
from mccr_dist.pipeline.models import ModelInfo, ModelStore, Which
from mccr_dist.ranking.ranker import Audience, Ranker

# Shards are summed in fixed groups, so the rounding does not depend on the engine. A group's sum is as large as the
# item table, and sending it takes about as long as summing a shard.
GROUPS = 64
GROUP_SHARDS = 4


@dataclass(frozen=True)
class Scorer:
    """All that a task needs to make one shard's lists."""

    graph: GraphStore
    encoder: Encoder
    items: ItemSide
    ranker: Ranker
    with_validation: bool

    def audience(self, index: int) -> tuple[ShardEdges, Audience]:
        """Every user of a shard."""
        edges = ShardEdges(self.graph, index, self.encoder.wiring, self.with_validation)
        shard, size = edges.shard, self.graph.info.items
        embeddings = embed_users(self.encoder, edges, self.items)
        liked, rated = shard.liked(self.with_validation, size), shard.rated(self.with_validation, size)
        return edges, Audience(embeddings, np.arange(shard.users), liked, rated)

    def ranking(self, settings: ListSettings, candidates: np.ndarray | None = None) -> "Scorer":
        """The same, ordering the items, or some of them, as the job asks."""
        view = self.graph.info.views.index(settings.rank_by)
        ranker = replace(self.ranker, view=view, fuse_weight=0 if view else settings.fuse_weight)
        return replace(self, ranker=ranker if candidates is None else replace(ranker, candidates=candidates))


def load_scorer(
    engine: Engine, models: ModelStore, which: Which, info: ModelInfo, service: ParameterService | None = None
) -> Scorer:
    """Propagate over the full graph: with the validation rows for the final model, and without for the selected."""
    graph, with_validation = models.graph, which == "final"
    encoder = models.encoder(which, info, service).to(engine.task_device())
    count = min(math.ceil(graph.info.shards / GROUP_SHARDS), GROUPS)
    groups = [group.tolist() for group in np.array_split(range(graph.info.shards), count)]

    def total(sent: Sent) -> Tensor:
        parts = engine.map(_sum_group, groups, graph, encoder, sent, with_validation)
        summed = next(parts)
        for part in parts:
            summed += part
        return summed

    items = embed_items(encoder, total)
    factors = backdoor_factors(np.array(graph.info.mean_distribution), encoder.settings)[: encoder.scored_criteria]
    ranker = Ranker(
        items.embeddings,
        candidates=np.arange(graph.info.items),
        likes=graph.item_degrees(with_validation)[:, 0],
        factors=factors,
        slope=encoder.settings.negative_slope,
        signal=models.signal(which, info),
        signal_weight=info.item_item_weight,
    )
    return Scorer(graph, encoder, items, ranker, with_validation)


def _sum_group(
    shards: list[int], graph: GraphStore, encoder: Encoder, sent: Sent, with_validation: bool
) -> torch.Tensor:
    return item_sums(encoder, (ShardEdges(graph, index, encoder.wiring, with_validation) for index in shards), sent)
