"""Why an item has its score: the parts of that very score, and what each of the user's ratings adds to it."""

import numpy as np
import scipy.sparse
import torch

from mccr_dist.data.views import in_view
from mccr_dist.jit import cached_jit
from mccr_dist.ranking.ranker import Lists, Ranker
from mccr_dist.ranking.scorer import UserBatch


def score_parts(ranker: Ranker, users: UserBatch, items: np.ndarray) -> dict[str, np.ndarray]:
    """By name, the parts [users, n] that add up to the published score of each user's `items` [users, n]."""
    parts = {name: part.at(items).cpu() for name, part in ranker.parts(users).items()}
    raw = torch.stack(list(parts.values())).sum(0)
    slope = torch.where(raw != 0, ranker.model.link(raw, ranker.view) / raw, 1)
    found = {name: (part * slope).numpy() for name, part in parts.items()}
    if ranker.fuse_weight:
        criteria = ranker.criterion_scores(users, items)
        found["criteria"] = ranker.fuse_weight * criteria.mean(0)
    return found


def credit(ranker: Ranker, users: UserBatch, items: np.ndarray) -> np.ndarray:
    """[ratings, n]: what each of `users.ratings()` adds to the raw score of its user's `items`.

    Another component's part need be no plain sum, so it is shared out by each rating's part in the sum behind it.
    """
    offsets, ratings = users.ratings()
    total = np.zeros((len(ratings), items.shape[1]), np.float32)
    if not ranker.view and (own := ranker.model.credit(users, items)) is not None:
        total += own * np.float32(ranker.weights.get("model", 1))
    traced = {name: one.credit(users, items) for name, one in ranker.others.items() if ranker.weights.get(name, 1)}
    for name, part in ranker.parts(users).items() if any(one is not None for one in traced.values()) else ():
        if (shares := traced.get(name)) is not None:
            owned = np.ones(len(ratings), np.float32), np.arange(len(ratings)), offsets
            sums = scipy.sparse.csr_matrix(owned, (len(users), len(ratings))) @ shares
            rates = np.divide(part.at(items).numpy(), sums, out=np.zeros_like(sums), where=np.abs(sums) > 1e-20)
            total += shares * np.repeat(rates, np.diff(offsets), axis=0)
    return total


def because(ranker: Ranker, users: UserBatch, lists: Lists) -> np.ndarray:
    """[users, n]: the liked item that adds most to each listed item's score, or -1 where none adds anything."""
    found = np.full(lists.items.shape, -1)
    for block in ranker.blocks(np.flatnonzero(~lists.fallback), users):
        (offsets, ratings), shard = (some := users[block]).ratings(), users.shard
        liked = np.where(in_view(shard.masks[ratings], 0), shard.item[ratings], -1)
        found[block] = _most(offsets, liked, credit(ranker, some, lists.items[block]))
    return found


@cached_jit
def _most(offsets: np.ndarray, liked: np.ndarray, credit: np.ndarray) -> np.ndarray:
    found = np.full((len(offsets) - 1, credit.shape[1]), -1)
    for user in range(len(found)):
        best = np.zeros(credit.shape[1], np.float32)
        for rating in range(offsets[user], offsets[user + 1]):
            for place in range(len(best) if liked[rating] >= 0 else 0):
                if credit[rating, place] > best[place]:
                    best[place], found[user, place] = credit[rating, place], liked[rating]
    return found
