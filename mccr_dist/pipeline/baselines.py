"""Popularity and EASE, on the liked overall training ratings of a prepared graph."""

import math
from functools import reduce
from operator import add

import numpy as np
import scipy.sparse
import torch

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.graph.shards import GraphStore
from mccr_dist.ranking.item_item import ItemItem, fit_item_item
from mccr_dist.ranking.topn import top_n

EASE_L2 = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)
_FIRST_L2 = 100
_BLOCK_USERS = 1024


def fit_ease(graph: GraphStore, l2: float, max_items: int) -> ItemItem:
    """EASE as published (Steck, WWW 2019), over the `max_items` most rated items."""
    plain = ItemItemSettings(max_items=max_items, neighbours=max_items, l2=l2, count_l2=0, user_power=0, item_power=0)
    likes = (graph.shard(index).liked(False, graph.info.items) for index in range(graph.info.shards))
    return fit_item_item(likes, graph.info.items, plain)


def best_ease(graph: GraphStore, max_items: int, most_users: int) -> tuple[float, ListTally]:
    """Climb `EASE_L2` until both neighbours have a lower validation NDCG@20."""
    tallies: dict[int, ListTally] = {}
    counts, best = graph.item_degrees(False)[:, -1], EASE_L2.index(_FIRST_L2)
    places = range(len(EASE_L2))
    while untried := [place for place in (best, best + 1, best - 1) if place in places and place not in tallies]:
        tallies[untried[0]] = tally_baseline(graph, fit_ease(graph, EASE_L2[untried[0]], max_items), most_users)
        best = max(tallies, key=lambda place: tallies[place].figures(counts)["ndcg@20"])
    return EASE_L2[best], tallies[best]


def tally_baseline(graph: GraphStore, ease: ItemItem | None, most_users: int) -> ListTally:
    """EASE's lists, or with None popularity's, for the users that the evaluate stage scores."""
    size, degrees = graph.info.items, graph.item_degrees(False)
    classes, tallies = criterion_classes(degrees), []
    for index in range(graph.info.shards):
        shard = graph.shard(index)
        truth, liked, rated = shard.truth(size), shard.liked(False, size), shard.rated(False, size)
        chosen = np.flatnonzero(truth.getnnz(axis=1))[: math.ceil(most_users / graph.info.shards)]
        for start in range(0, len(chosen), _BLOCK_USERS):
            block = chosen[start : start + _BLOCK_USERS]
            lists = _lists(ease, degrees[:, 0], liked[block], rated[block])
            tallies.append(ListTally.of(lists, liked[block], classes, truth[block]))
    return reduce(add, tallies)


def _lists(
    ease: ItemItem | None, likes: np.ndarray, liked: scipy.sparse.csr_matrix, rated: scipy.sparse.csr_matrix
) -> np.ndarray:
    """A user who likes nothing gets the popular items from EASE too, as from the model."""
    by_popularity = np.ones(liked.shape[0], bool) if ease is None else np.diff(liked.indptr) == 0
    users, items = (torch.from_numpy(column).float()[:, None] for column in (by_popularity, likes))
    boost = None if ease is None else torch.from_numpy(ease.scores(liked))
    return top_n(users, items, max(CUTOFFS), rated, boost=boost)[1].numpy()
