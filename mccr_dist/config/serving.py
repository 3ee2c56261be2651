"""The sections that decide how lists are made and measured: `lists`, `similar` and `evaluation`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from mccr_dist.columns import OVERALL
from mccr_dist.config.base import Earlier, Section, without_nulls

Cell = bool | int | float | str
UnknownUsers = Literal["fallback", "skip", "error"]
DIALS = ("popularity", "satisfaction", "spread", "rank_by", "criteria_weights", "criterion_score", "fuse_weight")
"""The keys of `lists` that decide the order of the items, and so bear on the evaluation too."""


class ListSettings(Section):
    """Who gets a list, from which items, in what order."""

    popularity: Annotated[float, Earlier(1)] = Field(default=1, ge=0, le=10)
    """The weight of [exposure](model.md#exposure). 1 predicts what users will do, and 0 ranks by taste alone."""
    satisfaction: Annotated[float, Earlier(0)] = Field(default=0, ge=0, le=100)
    """The weight of the [predicted rating](model.md), for lists of what users will enjoy. Try 1 to 3. A list by
    criteria takes 0 to mean its usual weight."""
    spread: Annotated[float, Earlier(0)] = Field(default=0, ge=0, le=1)
    """How strongly an item that is in many lists [gives way](lists.md#the-dials) to others. Try 0.5."""
    rank_by: str = "overall"
    """Whose predicted rating counts: `overall`, or a criterion's name for lists such as "best for aroma"."""
    criteria_weights: Annotated[dict[str, NonNegativeFloat], Earlier({})] = Field(default_factory=dict)
    """Several columns' predicted ratings in place of `rank_by`, as in `{aroma: 2, taste: 1}`."""
    criterion_score: Annotated[Literal["predicted", "backdoor"], Earlier("backdoor")] = "predicted"
    """What `rank_by` goes by: the predicted rating, or the criterion's back-door score alone, as in the paper."""
    fuse_weight: float = Field(default=0, ge=0)
    """w in the fused ranking: the overall score + w x the mean criterion score."""
    require: Annotated[dict[str, Cell | list[Cell]], Earlier({})] = Field(default_factory=dict)
    """Only items with these values in the catalogue are listed, as in `{in_stock: true, style: [IPA, Stout]}`."""
    max_per: Annotated[dict[str, PositiveInt], Earlier({})] = Field(default_factory=dict)
    """The most items of a list that share a value of a catalogue column, as in `{brewery: 3}`."""
    new_item_slots: Annotated[int, Earlier(0)] = Field(default=0, ge=0)
    """Places in each list for items with few or no ratings."""
    repeats: Annotated[bool, Earlier(False)] = False
    """A list may hold what its user already has; see [repeats](events.md#repeats). It holds for all lists of a job."""
    allow_items: str | None = None
    """A file of the only items that may be listed."""
    deny_items: str | None = None
    """A file of items that are never listed."""
    users: str | None = None
    """A file of the users to score; by default everyone with a rating."""
    unknown_users: UnknownUsers = "fallback"
    """What a user in that file who has no rating gets: the fallback list, no list, or exit code 2."""

    _maps = field_validator("criteria_weights", "require", "max_per", mode="before")(without_nulls)

    @model_validator(mode="after")
    def _one_purpose(self) -> Self:
        if self.criteria_weights and self.rank_by != OVERALL:
            raise ValueError("give either rank_by or criteria_weights")
        if self.criteria_weights and not any(self.criteria_weights.values()):
            raise ValueError("criteria_weights needs a weight above 0")
        return self

    def mix(self, views: list[str]) -> list[float]:
        """Each view's share in what the list is for."""
        weights = self.criteria_weights or {self.rank_by: 1}
        return [weights.get(view, 0) / sum(weights.values()) for view in views]


class SimilarSettings(Section):
    """Similar items, for every item."""

    top_n: Annotated[int | None, Earlier(None)] = Field(default=None, ge=1)
    """How many similar items each item gets; null for none."""


class EvaluationSettings(Section):
    """The final figures on the validation rows."""

    max_users: int = Field(default=20_000, ge=1)
    """The most validation users that are scored, chosen by hash."""
