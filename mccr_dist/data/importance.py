"""What matters to a user: how strongly each criterion drives their overall rating."""

import numpy as np

from mccr_dist.data.shards import Shard

PRIOR_RATINGS = 60
"""A user's own ratings count as much as everyone's once they have this many."""


def criterion_weights(shard: Shard, users: np.ndarray) -> np.ndarray:
    """[users, criteria]: the slopes of the overall rating on the criteria, all in standard deviations.

    Each value is taken against its user's mean. A user's slopes are shrunk toward those of the whole shard.
    """
    assert shard.values is not None
    known = ~np.isnan(shard.values)
    sums, counts = ([np.bincount(shard.user, one) for one in part.T] for part in (np.nan_to_num(shard.values), known))
    centred = np.nan_to_num(shard.values - (np.array(sums) / np.maximum(counts, 1)).T[shard.user])
    centred /= np.maximum(np.sqrt((centred**2).sum(0) / np.maximum(known.sum(0), 1)), 1e-6)

    def slopes(rows: np.ndarray, usual: np.ndarray, ridge: float) -> np.ndarray:
        overall, criteria = rows[:, 0], rows[:, 1:]
        gram = criteria.T @ criteria + ridge * np.eye(len(usual))
        return usual + np.linalg.solve(gram, criteria.T @ (overall - criteria @ usual))

    usual = slopes(centred, np.zeros(centred.shape[1] - 1), 1)
    return np.array([slopes(centred[shard.user == user], usual, PRIOR_RATINGS) for user in users])
