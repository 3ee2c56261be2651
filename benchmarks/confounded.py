"""Synthetic ratings with a planted criterion confounder, and the true tastes behind them.

A user's true taste for an item is a dot product of hidden vectors. Apart from that, every user has a dominant
criterion, and every item a class: the criterion that it is good at. The dominant criterion is the confounder. It
tilts the user's criterion ratings toward itself, and it gets them shown items of its class far more often, where a
halo also lifts their overall rating. Neither has any bearing on what they truly like.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mccr_dist import columns

CRITERIA = ("aroma", "taste", "appearance", "palate")
TRULY_LIKED_SHARE = 0.1
_TASTE_DIMENSIONS = 4


@dataclass(frozen=True)
class Confounded:
    """Ids are indices. `relevant` [users, items] marks what is truly liked and not rated."""

    ratings: pa.Table
    relevant: np.ndarray
    dominant: np.ndarray
    item_class: np.ndarray


def confounded(users: int, items: int, per_user: int, exposure: float, seed: int) -> Confounded:
    """Each user rates `per_user` items; one of their dominant class has `exposure` times the odds of being drawn."""
    rng = np.random.default_rng(seed)
    taste = rng.normal(size=(users, _TASTE_DIMENSIONS)) @ rng.normal(size=(_TASTE_DIMENSIONS, items))
    taste /= taste.std(axis=1, keepdims=True)
    dominant, item_class = rng.integers(len(CRITERIA), size=users), rng.integers(len(CRITERIA), size=items)
    matching = dominant[:, None] == item_class

    log_odds = 0.8 * taste + np.log(exposure) * matching + rng.gumbel(size=taste.shape)
    item = np.argsort(-log_odds, axis=1)[:, :per_user].ravel()
    user = np.repeat(np.arange(users), per_user)

    def rating(mean: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(2 * (mean + rng.normal(0, 0.5, len(user)))) / 2, 1, 5)

    liking = taste[user, item]
    table = {
        columns.USER: user,
        columns.ITEM: item,
        columns.OVERALL: rating(2.5 + 0.8 * liking + 0.5 * matching[user, item]),
    }
    for index, name in enumerate(CRITERIA):
        table[name] = rating(1.7 + 0.5 * liking + (dominant[user] == index) + (item_class[item] == index))

    relevant = taste >= np.quantile(taste, 1 - TRULY_LIKED_SHARE, axis=1, keepdims=True)
    relevant[user, item] = False
    return Confounded(pa.table(table), relevant, dominant, item_class)
