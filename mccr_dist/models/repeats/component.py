"""Repeats as a component, and their part of the score."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch

from mccr_dist.models.base import Dataset, Fitted, Fitting, Model
from mccr_dist.models.repeats.features import Log
from mccr_dist.models.repeats.fitting import NETWORK, fit_repeats, log_odds
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, with_values
from mccr_dist.store.formats import Arrays

FIRST_ITEMS = 2048
"""These, the most rated of late, stand for all new items."""
TASTE = 0.15
"""The weight that the rest of the score keeps among a user's own items."""
_PAIRS_AT_ONCE = 1 << 16


class Repeats(Model):
    """It is fitted anew in every run, on a sample of a bounded size."""

    def fit(self, fitting: Fitting) -> Fitted:
        snapshots = [data.snapshot for data in fitting.datasets.values()]
        found = fitting.datasets["selected"].map(fit_repeats, snapshots, fitting.seed)
        return Fitted(dict(zip(fitting.datasets, found, strict=True)))

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return RepeatScorer(weights)


@dataclass(eq=False)
class RepeatScorer(Scorer):
    """The log odds of each item that a user has and may be listed, against all their new items together."""

    weights: Arrays

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        if self not in users.memo:
            users.memo[self] = self._of_shard(users)
        return Scores.plain(users, sparse=users.memo[self][users.rows])

    def cells(self, users: UserBatch) -> np.ndarray:
        return np.full(len(users), FIRST_ITEMS)

    def _of_shard(self, users: UserBatch) -> scipy.sparse.csr_matrix:
        log, edges = Log.of(users.snapshot, users.shard), np.zeros(len(users.shard.user), bool)
        edges[pairs := log.listable] = True
        shares = torch.from_numpy(log.shares()[pairs].astype(np.float32))
        odds = shares.log()
        if self.weights and len(pairs):
            own, items = log.features(users.snapshot.ages, pairs), self.weights["items"][log.shard.item[pairs]]
            network = [torch.tensor(self.weights[name]) for name in NETWORK]
            odds = log_odds(network, torch.from_numpy(np.hstack([own, items])), shares)
        return with_values(users.shard.matrix(edges, users.graph.info.items), odds.numpy())


def among_new_items(ranker: Ranker, users: UserBatch, rest: Scores) -> Scores:
    """What must be added to the `rest` of the score, for a user's own items to stand at their odds among the new ones.

    The rest is trained as a softmax, so the log of the sum of its exponentials is the score of all new items together.
    """
    odds = ranker.others["repeats"].score(users).sparse
    assert odds is not None
    rows, first = np.repeat(np.arange(len(users)), np.diff(odds.indptr)), slice(FIRST_ITEMS)
    parts = None if rest.offset is None else rest.offset[first], None if rest.head is None else rest.head[:, first]
    new = Scores(rest.users, rest.items[first], *parts, None if rest.sparse is None else rest.sparse[:, first])
    dense, had = new.dense().cpu(), (users.rated + users.liked)[:, first].nonzero()
    lowest = dense.min(1).values
    dense[tuple(torch.from_numpy(one).long() for one in had)] = -torch.inf
    together = dense.logsumexp(1).maximum(lowest).numpy()

    own = _at_pairs(rest, rows, odds.indices)
    usual = np.bincount(rows, own, len(users)) / np.maximum(np.diff(odds.indptr), 1)
    wanted = together[rows] + odds.data + np.log(ranker.weights["repeats"]) + TASTE * (own - usual[rows])
    return Scores.plain(users, sparse=with_values(odds, (wanted - own).astype(np.float32)))


def _at_pairs(scores: Scores, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    found = np.zeros(len(rows), np.float32)
    for start in range(0, len(rows), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        user, item = (torch.from_numpy(one[some]).long().to(scores.items.device) for one in (rows, items))
        part = (scores.users[user] * scores.items[item]).sum(1)
        found[some] = (part if scores.offset is None else part + scores.offset[item]).cpu().numpy()
    if scores.sparse is not None and len(rows):
        found += np.asarray(scores.sparse[rows, items]).ravel()
    return found
