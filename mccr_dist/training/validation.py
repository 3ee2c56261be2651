"""Accuracy on the validation rows during training: unsampled propagation, with each rank scoring its own shards."""

import math

import numpy as np
import torch

from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.propagation import embed_items, embed_users, item_sums
from mccr_dist.model.encoder import Encoder
from mccr_dist.ranking import top_n
from mccr_dist.ranking.vectors import item_vectors, user_vectors
from mccr_dist.training.ranks import Ranks

CUTOFF = 20


def validate(encoder: Encoder, shards: list[ShardEdges], most_users: int, ranks: Ranks) -> tuple[float, float] | None:
    """Recall@20 and NDCG@20, the same on every rank; None where nobody likes a validation item.

    Where the ranks bring only some of the graph's shards, their users stand for all.
    """
    brought, whole = sum(ranks.each(len(shards))), max(ranks.each(shards[0].shards if shards else 0))
    items = embed_items(encoder, lambda sent: ranks.total(item_sums(encoder, shards, sent)).mul_(whole / brought))
    catalogue = item_vectors(items.embeddings)
    sums = np.zeros(4)
    for edges in shards:
        truth = edges.shard.truth(len(catalogue))
        chosen = np.flatnonzero(truth.getnnz(axis=1))[: math.ceil(most_users / brought)]
        users = user_vectors(embed_users(encoder, edges, items), items.embeddings, 0, torch.from_numpy(chosen))
        if users.abs().sum() * catalogue.abs().max() < torch.finfo().max / 2:
            _, lists = top_n(users, catalogue, CUTOFF, edges.shard.rated(False, len(catalogue))[chosen])
            sums += accuracy_sums(lists.cpu().numpy(), truth[chosen], CUTOFF)
        else:
            sums += math.nan
    count, _, recall, ndcg = ranks.total(torch.from_numpy(sums)).tolist()
    return (recall / count, ndcg / count) if count else None
