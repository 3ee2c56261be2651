"""Accuracy on the validation rows during training: unsampled propagation, with each rank scoring its own shards."""

import math

import numpy as np
import torch

from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.encoder_scorer import EncoderScorer, exposure_now
from mccr_dist.models.propagation import embed_items, embed_users, item_sums
from mccr_dist.params.ranks import Ranks
from mccr_dist.ranking.scorer import UserBatch, combine

CUTOFF = 20


def validate(
    encoder: Encoder, graph: GraphStore, shards: list[ShardEdges], most_users: int, ranks: Ranks
) -> tuple[float, float] | None:
    """Recall@20 and NDCG@20, the same on every rank; None where nobody likes a validation item.

    Where the ranks bring only some of the graph's shards, their users stand for all. An encoder of only the
    first items is judged by its lists of those.
    """
    brought, whole = sum(ranks.all_gather(len(shards))), max(ranks.all_gather(shards[0].shards if shards else 0))
    items = embed_items(encoder, lambda sent: ranks.all_reduce(item_sums(encoder, shards, sent)).mul_(whole / brought))
    scorer, sums = EncoderScorer(encoder, items, exposure_now(encoder, graph, False)), np.zeros(4)
    size = encoder.sizes.items
    candidates = np.arange(min(graph.info.rated_items, size))
    for edges in shards:
        truth = edges.shard.truth(graph.info.items)
        chosen = np.flatnonzero(truth.getnnz(axis=1))[: math.ceil(most_users / brought)]
        users = UserBatch.of(graph, edges.index, False, edges.shard)[chosen]
        users.memo[scorer] = embed_users(encoder, edges, items)
        scores = combine(*(part.score(users).first(size) for part in (scorer, scorer.exposure) if part))
        try:
            sums += accuracy_sums(scores.top(CUTOFF, users.rated[:, :size], candidates)[1], truth[chosen], CUTOFF)
        except ValueError:  # the scores are not finite
            sums += math.nan
    count, _, recall, ndcg = ranks.all_reduce(torch.from_numpy(sums)).tolist()
    return (recall / count, ndcg / count) if count else None
