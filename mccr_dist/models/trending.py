"""The same list for everyone: the items that were liked most of late."""

import numpy as np
from pydantic import Field

from mccr_dist.config.model import ModelSettings
from mccr_dist.models.base import Dataset, Fitted, Fitting, Model
from mccr_dist.ranking.scorer import OffsetScorer, Scorer
from mccr_dist.store.formats import Arrays

HALF_LIVES = (1.0, 0.5, 2.0, 0.25, 4.0, 0.125, 8.0, 16.0, 64.0)
"""In windows. Of equally good ones, the first is taken."""


class TrendingSettings(ModelSettings):
    half_life: float | None = Field(default=None, gt=0)
    """The windows over which a like's weight halves. By default it is chosen on validation."""


def recent_likes(data: Dataset, half_life: float, view: int = 0) -> np.ndarray:
    """Each item's likes in a view, weighted by age; on a graph that is not split by time, all alike."""
    graph = data.graph
    if not graph.info.timed:
        return graph.item_degrees(data.with_validation)[:, view]
    now = graph.timeline.now(data.with_validation)
    return graph.timeline.decayed(now, graph.info.items, np.array([half_life]), view)[:, 0]


def best_half_life(fitting: Fitting) -> float:
    data = fitting.datasets["selected"]
    return HALF_LIVES[int(np.argmax(fitting.accuracy([OffsetScorer(recent_likes(data, one)) for one in HALF_LIVES])))]


class Trending(Model):
    Settings = TrendingSettings
    settings: TrendingSettings

    def fit(self, fitting: Fitting) -> Fitted:
        half_life = self.settings.half_life or best_half_life(fitting)
        weights = {which: {"half_life": np.array([half_life])} for which in fitting.datasets}
        return Fitted(weights, {"chosen": {"half_life": half_life}})

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return OffsetScorer(recent_likes(data, float(weights["half_life"][0])))
