"""The default model, which docs/model.md describes. A comparator takes MCCR's place in the same recipe."""

from dataclasses import replace

from mccr_dist.models.base import Dataset, Model
from mccr_dist.models.dislikes import away_from_dislikes
from mccr_dist.models.item_item.blending import RESHAPING, beside_model, reshaped
from mccr_dist.models.item_item.component import ItemItemModel
from mccr_dist.models.predicted_ratings import PredictedRatings
from mccr_dist.models.recipe import Blend, Recipe
from mccr_dist.models.repeats.component import Repeats, among_new_items
from mccr_dist.models.trending import Trending, TrendingSettings
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import Scores, UserBatch, combine

DISLIKES = 1.5
DATED_BLENDS = [
    {"model": own, "item_item": weight, "dislikes": DISLIKES} for own in (0.7, 0.35, 1.0) for weight in (0.5, 0, 1, 2)
]
UNDATED_BLENDS = [{"model": 1.0, "item_item": weight} for weight in (0.75, 0, 0.3, 2)]
REPEAT_ODDS = (0.4, 2.5)
RESHAPED_BLENDS = [
    *({"model": 1.0, "item_item": weight, "sharpening": 1.7} for weight in (0.5, 0.3)),
    {"model": 1.0, "item_item": 2, "flattening": 0.5},
]


class Default(Recipe):
    @property
    def by_time(self) -> bool:
        return getattr(self.job.model, "time", False)

    def components(self) -> dict[str, Model]:
        """Trending adds to no score. It makes the list of a user of whom the model knows nothing."""
        components = {"model": self.model, "ratings": PredictedRatings(None), "trending": Trending(TrendingSettings())}
        if "item_item" in self.model.sections:
            components["item_item"] = ItemItemModel(self.job.item_item, self.by_time)
            if self.job.keep_out is not None:
                components["repeats"] = Repeats(None)
        return components

    def parts(self, ranker: Ranker, users: UserBatch) -> dict[str, Scores]:
        taste = ranker.model.score(users, ranker.view)
        parts = {"model": taste.times(ranker.weights["model"])}
        if ranker.weights.get("dislikes") and not ranker.view:
            away = users.latest((away_from_dislikes, ranker.model), lambda: away_from_dislikes(users, taste))
            parts["dislikes"] = away.times(ranker.weights["dislikes"])
        if (exposure := ranker.exposure(users)) is not None:
            parts["exposure"] = exposure
        if ranker.weights["item_item"] and not ranker.view:
            parts["item_item"] = beside_model(ranker, users, taste)
        if "repeats" in ranker.others:
            parts["repeats"] = among_new_items(ranker, users, combine(*parts.values()))
        if (satisfaction := ranker.predicted_satisfaction(users)) is not None:
            parts["satisfaction"] = satisfaction
        return parts

    def blends(self, data: Dataset, earlier: Blend, kept: set[str]) -> list[Blend]:
        blends = self._blends_of_new_items(data, earlier, kept)
        if "repeats" not in self.components():
            return blends
        blends = [{"repeats": 1.0} | blend for blend in blends]
        choosing = data.snapshot.clock.dated and "item_item" not in kept
        return blends + [blends[0] | {"repeats": odds} for odds in REPEAT_ODDS if choosing]

    def _blends_of_new_items(self, data: Dataset, earlier: Blend, kept: set[str]) -> list[Blend]:
        if "item_item" not in self.model.sections:
            return [{"model": 1.0, "item_item": 0}]
        blends = DATED_BLENDS if self.by_time and data.snapshot.clock.dated else UNDATED_BLENDS + RESHAPED_BLENDS
        blends = [earlier] if "item_item" in kept else blends
        if (given := self.job.item_item.weight if self.job.item_item.enabled else 0) is None:
            return blends
        fixed = {blend["model"]: blend | {"item_item": given} for blend in blends}
        return [{name: weight for name, weight in blend.items() if name not in RESHAPING} for blend in fixed.values()]

    def blended(self, ranker: Ranker, blend: Blend, data: Dataset) -> Ranker:
        return reshaped(replace(ranker, weights=blend), data)
