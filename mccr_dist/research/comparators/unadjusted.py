"""MCCR without its back-door adjustment, on which other adjustments are built."""

from typing import Literal

from mccr_dist.models.graph_model import GraphModel
from mccr_dist.models.mccr.settings import MccrSettings


class UnadjustedSettings(MccrSettings):
    adjustment: Literal["none"] = "none"
    """The comparator's own adjustment takes the place of MCCR's."""
    user_vectors: Literal[True] = True
    """The paper's architecture, with a free vector per user."""


class Unadjusted(GraphModel):
    Settings = UnadjustedSettings
    settings: UnadjustedSettings

    @property
    def scores_criteria(self) -> bool:
        return self.settings.criteria
