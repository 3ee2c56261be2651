"""EASE as published (Steck, WWW 2019), on the liked overall ratings."""

import numpy as np
import torch
from pydantic import Field

from mccr_dist.config.model import ItemItemSettings, ModelSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model
from mccr_dist.models.item_item import solve
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch
from mccr_dist.store.formats import Arrays

L2_GRID = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)


class EaseSettings(ModelSettings):
    l2: float | None = Field(default=None, gt=0)
    """The ridge penalty. By default it is chosen on validation."""
    max_items: int = Field(default=12_000, ge=1)
    """It covers this many of the most rated items, and holds 4 x this squared bytes."""


class EaseScorer(Scorer):
    def __init__(self, weights: np.ndarray) -> None:
        self.weights, self.head_size = weights, len(weights)

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        return Scores.plain(users, head=torch.from_numpy(users.liked[:, : self.head_size] @ self.weights))

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        (offsets, ratings), last = users.ratings(), self.head_size - 1
        rated, listed = users.shard.item[ratings, None], np.repeat(items, np.diff(offsets), axis=0)
        weights = self.weights[np.minimum(rated, last), np.minimum(listed, last)] * (np.maximum(rated, listed) <= last)
        return weights * users.like_weights()[:, None]


class Ease(Model):
    Settings = EaseSettings
    settings: EaseSettings

    def fit(self, fitting: Fitting) -> Fitted:
        l2, items = self.settings.l2 or self._best_l2(fitting), self.settings.max_items
        weights = {which: {"weights": _solve(data, l2, items)} for which, data in fitting.datasets.items()}
        return Fitted(weights, {"chosen": {"l2": l2, "items": len(weights["selected"]["weights"])}})

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return EaseScorer(weights["weights"])

    def _best_l2(self, fitting: Fitting) -> float:
        """Climb `L2_GRID` from 100 until both neighbours have a lower validation NDCG@20."""
        found: dict[int, float] = {}
        best, places = L2_GRID.index(100), range(len(L2_GRID))
        while untried := [place for place in (best, best + 1, best - 1) if place in places and place not in found]:
            weights = _solve(fitting.datasets["selected"], L2_GRID[untried[0]], self.settings.max_items)
            found[untried[0]] = fitting.accuracy([EaseScorer(weights)])[0]
            best = max(found, key=found.__getitem__)
        return L2_GRID[best]


def _solve(data: Dataset, l2: float, max_items: int) -> np.ndarray:
    plain = ItemItemSettings(
        max_items=min(max_items, data.graph.info.rated_items), l2=l2, count_l2=0, user_power=0, item_power=0
    )
    return next(data.map(_solve_here, [plain], data.graph, data.with_validation))


def _solve_here(settings: ItemItemSettings, graph: GraphStore, with_validation: bool) -> np.ndarray:
    return solve(graph.likes(with_validation), graph.info.items, settings)
