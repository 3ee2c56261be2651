"""The same list for everyone: the most liked items."""

from mccr_dist.models.base import Dataset, Fitted, Fitting, Model
from mccr_dist.ranking.scorer import OffsetScorer, Scorer
from mccr_dist.store.formats import Arrays


class Popularity(Model):
    def fit(self, fitting: Fitting) -> Fitted:
        return Fitted({which: {} for which in fitting.datasets})

    def scorer(self, weights: Arrays, data: Dataset) -> Scorer:
        return OffsetScorer(data.graph.item_degrees(data.with_validation)[:, 0])
