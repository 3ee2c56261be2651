"""MCCR's settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mccr_dist.models.settings import ViewSettings


class MccrSettings(ViewSettings):
    """The model. Each model has its own keys; these are MCCR's."""

    layers: int | None = Field(default=None, ge=1, le=8)  # type: ignore[assignment]
    """Rounds of message passing. By default 2; or 1 with `time`, where a second round overfits."""
    adjustment: Literal["backdoor", "none"] = "backdoor"
    """Weight criterion scores by the back-door factor."""
    gamma: float = Field(default=1, ge=0)
    """The exponent of the criterion distribution in that factor."""
    user_vectors: bool = False
    """Learn a free vector per user. Without, a user is made of their items, and users and items take turns to
    aggregate."""
    local_vectors: bool = False
    """Learn a vector per node and view, and send those as messages. Without, a node sends its global vector in every
    view, and all views take one sparse product."""
    item_criteria: bool = False
    """Items aggregate the criterion views too, not only the overall one."""
    dislikes: bool = False
    """Add a view of the ratings that were not liked overall."""
    aggregator: Literal["graph", "mlp"] = "graph"
    """`mlp` feeds a node its own vector in place of its neighbours'."""
    transform: bool = False
    """Apply the weight matrix and the ReLUs of equations 6 and 7."""
    attention: Literal["softmax", "mean"] = "softmax"
    """How the criterion views are weighted."""
    gates: bool = True
    """Scale each criterion view by a learned vector."""
    user_length: float | None = Field(default=None, gt=0)
    """Scale every user's final vector to this length; null leaves it."""
    centre: bool = True
    """Subtract the mean item vector, so that the sum over a heavy user's items does not drown in what all share."""
    item_gain: float = Field(default=0.5, gt=0)
    """Multiplies what an item hears from its users, against its own vector."""
    normalisation: Literal["symmetric", "mean"] = "symmetric"
    """Divide a message by the root of both ends' degrees, or take the mean over the neighbours."""
    popularity_power: float = Field(default=0.25, ge=0, le=1)
    """Under `symmetric`, the power of the item's degree in a message to a user, in place of the root."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.local_vectors and not self.item_criteria:
            raise ValueError("local_vectors needs item_criteria: true")
        if self.aggregator == "mlp" and not (self.user_vectors and self.transform):
            raise ValueError("aggregator: mlp needs user_vectors: true and transform: true")
        return self
