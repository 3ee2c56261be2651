"""Why an item has its score: the parts of that very score, and what each of the user's ratings adds to it."""

import numpy as np
import scipy.sparse
import torch

from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import in_view
from mccr_dist.jit import cached_fast_jit
from mccr_dist.ranking.ranker import Lists, Ranker
from mccr_dist.ranking.scorer import UserBatch

RELATED = 0.2
"""The least cosine of the vectors of a listed item and of the item that is named as its reason."""
KINDS = ("liked_item", "new", "trending", "popular", "taste")
_LIKED_ITEM, _NEW, _TRENDING, _POPULAR, _TASTE = range(len(KINDS))
# A trending item has some recent ratings, and a larger share of those than of all.
_LEAST_RECENT, _RISE = 3, 2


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
    """[users, n]: the related favourite that adds most to each listed item's score, or -1."""
    found, vectors = np.full(lists.items.shape, -1), ranker.model.item_vectors
    if lists.fallback.all():  # as on the driver, which may not have the vectors
        return found
    if (key := (because, ranker.model)) not in users.memo:
        vectors = torch.zeros(users.rated.shape[1], 0) if vectors is None else vectors
        users.memo[key] = _favourites(users), vectors.cpu().contiguous().numpy()
    favourites, table = users.memo[key]
    for block in ranker.blocks(np.flatnonzero(~lists.fallback), users):
        (offsets, ratings), items = (some := users[block]).ratings(), lists.items[block]
        found[block] = _most(offsets, favourites[ratings], credit(ranker, some, items), items, table)
    return found


def kinds(users: UserBatch, lists: Lists, named: np.ndarray) -> np.ndarray:
    """[users, n]: each listed item's reason, as an index into `KINDS`. `named` is what `because` gives."""
    snapshot = users.snapshot
    found = snapshot.once(kinds, lambda: _item_kinds(snapshot))[lists.items]
    found[(found == _TASTE) & lists.fallback[:, None]] = _TRENDING if snapshot.clock.dated else _POPULAR
    found[named >= 0] = _LIKED_ITEM
    return found if lists.new is None else np.where(lists.new, _NEW, found)


def _item_kinds(snapshot: Snapshot) -> np.ndarray:
    """[items]: the reason for an item that no favourite explains."""
    counts = snapshot.degrees[:, -1]
    found = np.where(counts >= snapshot.usual_count, _POPULAR, _TASTE).astype(np.int8)
    if snapshot.clock.dated:
        recent = snapshot.item_state().latest
        found[(recent >= _LEAST_RECENT) & (recent * counts.sum() > _RISE * counts * recent.sum())] = _TRENDING
        found[snapshot.item_ages() < 1] = _NEW
    return found


def _favourites(users: UserBatch) -> np.ndarray:
    """For each rating of the shard, its item if it is a like at or above its user's mean, and otherwise -1.

    The very middle of a scale counts as a like, but persuades nobody.
    """
    shard = users.shard
    chosen = in_view(shard.masks, 0)
    if shard.values is not None:
        values = shard.values[:, 0]
        low, high = users.snapshot.overall_scale
        known = ~np.isnan(values)
        sums, counts = (np.bincount(shard.user[known], one, shard.users) for one in (values[known], None))
        means = (sums / np.maximum(counts, 1)).astype(np.float32)
        chosen &= ~(values < means[shard.user]) & ((values != (low + high) / 2) | (low == high))
    return np.where(chosen, shard.item, -1)


@cached_fast_jit
def _most(
    offsets: np.ndarray, favourites: np.ndarray, credit: np.ndarray, listed: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Where the `vectors` have no width, every pair of items is related."""
    found, best = np.full(listed.shape, -1), np.zeros(listed.shape[1], np.float32)
    for user in range(len(found)):
        best[:] = 0
        for rating in range(offsets[user], offsets[user + 1]):
            item = favourites[rating]
            for place in range(len(best) if item >= 0 else 0):
                if credit[rating, place] > best[place]:
                    other = listed[user, place]
                    dot = own = theirs = np.float32(0)
                    for j in range(vectors.shape[1]):
                        dot += vectors[item, j] * vectors[other, j]
                        own += vectors[item, j] * vectors[item, j]
                        theirs += vectors[other, j] * vectors[other, j]
                    if dot >= RELATED * np.sqrt(own * theirs):
                        best[place], found[user, place] = credit[rating, place], item
    return found
