"""The sections that decide what is learned: `model`, `loss` and `item_item`. Defaults are the `tuned` preset."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mccr_dist.config.base import Section


class ModelSettings(Section):
    """The encoder and its scores. The keys from `user_vectors` on apply to `mccr` only."""

    encoder: Literal["mccr", "mf", "lightgcn", "lightgcn-mc", "ngcf", "cpa-lgc"] = "mccr"
    """MCCR, or one of its comparators."""
    dim: int = Field(default=128, ge=1, le=4096)
    """The size of an embedding."""
    layers: int = Field(default=2, ge=1, le=8)
    """Rounds of message passing (`mf` has none)."""
    init: float | Literal["xavier"] = 0.05
    """The standard deviation of new embeddings, or Xavier's."""
    item_bias: bool = True
    """Learn a bias per item and view. Under `loss.kind: cpr` there is none."""
    bias_prior: float = Field(default=0.7, ge=0)
    """An item's bias starts at this times the log of its likes, which small steps would be slow to learn."""
    negative_slope: float = Field(default=1, gt=0, le=1)
    """The slope of the LeakyReLU on scores; 1 leaves them as they are."""
    criteria: bool = True
    """Use the criterion views. Off, the model sees the overall view alone."""
    adjustment: Literal["backdoor", "none"] = "backdoor"
    """Weight criterion scores by the back-door factor."""
    gamma: float = Field(default=1, ge=0)
    """The exponent of the criterion distribution in that factor."""
    rating_weights: float = 0
    """Weight an edge by exp(this x how far its overall rating is above the user's mean, as a share of the scale)."""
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
        if self.encoder != "mccr" and self.dislikes:
            raise ValueError("dislikes needs encoder: mccr")
        if self.local_vectors and not self.item_criteria:
            raise ValueError("local_vectors needs item_criteria: true")
        if self.aggregator == "mlp" and not (self.user_vectors and self.transform):
            raise ValueError("aggregator: mlp needs user_vectors: true and transform: true")
        if self.init != "xavier" and self.init <= 0:
            raise ValueError("init must be above 0, or xavier")
        return self


class LossSettings(Section):
    """What training minimises."""

    kind: Literal["softmax", "bpr", "cpr"] = "softmax"
    """The loss on the overall view. The criterion views use CPR with `cpr`, and otherwise BPR."""
    negatives: int = Field(default=512, ge=1)
    """Draws of the negatives that a group of users shares, for `softmax`."""
    negative_users: int | None = Field(default=256, ge=1)
    """The most users in such a group; null for a whole micro-batch."""
    user_power: float = Field(default=0.5, ge=0, le=1)
    """A target is weighted by its user's count to minus this power."""
    criteria_weight: float = Field(default=0.1, ge=0)
    """eta, the weight of the criterion losses."""
    criteria_targets: int | None = Field(default=2048, ge=1)
    """The most targets of a micro-batch that each criterion loss uses; null for all."""
    contrastive_weight: float = Field(default=0, ge=0)
    """lambda1, the weight of the contrastive loss."""
    temperature: float = Field(default=0.2, gt=0)
    """tau, in the contrastive loss."""
    l2: float = Field(default=0, ge=0)
    """lambda2, the weight of the sum of all squared parameters."""
    row_l2: float = Field(default=0.5, ge=0)
    """The weight of the mean squared length of each embedding table's rows."""
    cpr_pair_share: float = Field(default=0.75, ge=0, le=1)
    """The share of CPR tuples with two pairs; the rest have three."""
    cpr_beta: float = Field(default=3, ge=1)
    """Dynamic sampling: draw this many times the tuples and keep the hardest. 1 turns it off."""
    popularity: Literal["none", "ipw", "pda"] = "none"
    """Inverse propensity weighting, or popularity as a training factor (PDA)."""
    pda_power: float = Field(default=0.2, ge=0)
    """The exponent of PDA's popularity factor."""

    @model_validator(mode="after")
    def _corrections_fit(self) -> Self:
        if self.popularity == "pda" and self.kind != "bpr":
            raise ValueError("popularity: pda needs kind: bpr")
        if self.popularity == "ipw" and self.kind == "cpr":
            raise ValueError("popularity: ipw needs kind: bpr or softmax; CPR cancels popularity by itself")
        return self


class ItemItemSettings(Section):
    """The linear item-item signal that is blended with the model's scores."""

    enabled: bool = True
    """Fit and blend the signal."""
    weight: float | None = Field(default=None, ge=0)
    """Its weight against the model, both standardised per user. By default it is chosen on validation."""
    max_items: int = Field(default=12_000, ge=1)
    """It covers this many of the most rated items. Fitting holds 4 x this squared bytes."""
    neighbours: int = Field(default=300, ge=1)
    """How many weights are kept per item."""
    l2: float = Field(default=100, gt=0)
    """The ridge penalty."""
    count_l2: float = Field(default=3, ge=0)
    """A further penalty per item, times its count."""
    user_power: float = Field(default=0.5, ge=0, le=1)
    """A user counts by their number of ratings to minus this power."""
    item_power: float = Field(default=0.1, ge=0, le=1)
    """An item's score is divided by its count plus 20, to this power."""
    max_drift: float = Field(default=0.05, ge=0, le=1)
    """A warm start keeps the published signal until the likes have changed by this share since it was fitted.
    0 fits it every time."""
