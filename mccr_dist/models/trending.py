"""The same list for everyone: the items that were liked most of late."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pydantic import Field

from mccr_dist.config.model import ModelSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model, Source
from mccr_dist.ranking.scorer import OffsetScorer, Scorer, Scores, UserBatch
from mccr_dist.store.formats import Arrays

HALF_LIVES = (1.0, 0.5, 2.0, 0.25, 4.0, 0.125, 8.0, 16.0, 64.0)
"""In windows. Of equally good ones, the first is taken."""


class TrendingSettings(ModelSettings):
    half_life: float | None = Field(default=None, gt=0)
    """The windows over which a like's weight halves. By default it is chosen on validation."""


@dataclass(eq=False)
class TrendingScorer(Scorer):
    snapshot: Snapshot
    half_life: float
    _likes: dict[int, np.ndarray] = field(default_factory=dict)

    def likes(self, view: int = 0) -> np.ndarray:
        """Each item's likes in a view, weighted by age."""
        if view not in self._likes:
            self._likes[view] = self.snapshot.decayed(self.half_life, view)
        return self._likes[view]

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        return Scores.plain(users, torch.tensor(self.likes(view), dtype=torch.float32))


class Trending(Model):
    Settings = TrendingSettings
    settings: TrendingSettings

    def fit(self, fitting: Fitting) -> Fitted:
        half_life = self.settings.half_life or _best_half_life(fitting)
        weights = {which: {"half_life": np.array([half_life])} for which in fitting.datasets}
        return Fitted(weights, {"chosen": {"half_life": half_life}})

    def keeps(self, source: Source, fitting: Fitting) -> dict[str, Any]:
        """The half-life is chosen only at a cold start."""
        return {}

    def carried_over(self, weights: Arrays, source: GraphStore, graph: GraphStore, seed: int) -> Arrays:
        return weights

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return TrendingScorer(data.snapshot, float(weights["half_life"][0]))


def _best_half_life(fitting: Fitting) -> float:
    snapshot = fitting.datasets["selected"].snapshot
    if not snapshot.clock.dated:
        return HALF_LIVES[0]
    return HALF_LIVES[int(np.argmax(fitting.accuracy([OffsetScorer(snapshot.decayed(one, 0)) for one in HALF_LIVES])))]
