"""The part of the score that turns a user's list away from what they disliked."""

import numpy as np
import torch
from torch.nn import functional

from mccr_dist.data.views import in_view
from mccr_dist.ranking.scorer import Scores, UserBatch


def away_from_dislikes(users: UserBatch, taste: Scores) -> Scores:
    """Minus the directions of each user's disliked items, on the scale of their `taste`.

    A rating in the lowest tenth of the scale counts in full. Milder ones count far less, since users go on to try much
    of the same after those. The sum is divided by the user's number of ratings, and counts up to twice for a user
    who has given little but dislikes.
    """
    shard, (offsets, ratings), (low, high) = users.shard, users.ratings(), users.snapshot.overall_scale
    assert shard.values is not None
    visible = shard.visible(users.with_validation)[ratings]
    owners = np.repeat(np.arange(len(users)), np.diff(offsets))
    depths = ((0.5 - (shard.values[ratings, 0] - low) / (high - low or np.nan)) / 0.4).clip(max=1)
    chosen = np.flatnonzero(visible & ~in_view(shard.masks[ratings], 0) & (depths > 0))
    weights = depths[chosen] ** 4 / np.bincount(owners, visible)[owners[chosen]]
    weights *= 1 + np.bincount(owners[chosen], weights)[owners[chosen]] ** 4
    arrays = owners[chosen], shard.item[ratings[chosen]].astype(np.int64), weights.astype(np.float32)
    rows, items, shares = (torch.from_numpy(one).to(taste.items.device) for one in arrays)
    directions = functional.normalize(functional.embedding(items, taste.items)) * shares[:, None]
    away = torch.zeros_like(taste.users).index_add_(0, rows, directions)
    return Scores(-away * taste.users.norm(dim=1, keepdim=True), taste.items)
