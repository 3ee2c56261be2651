"""The sections that decide what is published and kept: `checks` and `retention`."""

from pydantic import Field

from mccr_dist.config.base import Section


class CheckSettings(Section):
    """What must hold before a run is published. `--force` overrides them; null turns one off."""

    valid_lists: bool = True
    """Every user has a whole list, with no rated or repeated item."""
    min_users: int = Field(default=200, ge=1)
    """The two accuracy checks need this many validation users."""
    min_popularity_ratio: float | None = Field(default=1, ge=0)
    """NDCG@20 is at least this times popularity's."""
    max_accuracy_drop: float | None = Field(default=0.15, ge=0, le=1)
    """NDCG@20 is at most this share below the published run's, where that has the same preset and kind of split."""
    max_input_shrink: float | None = Field(default=0.2, ge=0, le=1)
    """The ratings are at most this share fewer than the published run's."""


class RetentionSettings(Section):
    """What is removed after publishing."""

    keep_runs: int | None = Field(default=10, ge=1)
    """How many of the newest runs stay; null for all. The published run, the one before it and runs in progress
    always stay."""
