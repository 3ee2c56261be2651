"""The sections that decide what is published and kept: `checks` and `retention`."""

from pydantic import Field

from mccr_dist.config.base import Section


class CheckSettings(Section):
    """What must hold before a run is published. `--force` overrides them; null turns one off."""

    valid_lists: bool = True
    """There are lists, and every user has a whole one, with no rated or repeated item."""
    min_users: int = Field(default=200, ge=1)
    """The three accuracy checks need this many validation users. With fewer they are skipped, with a warning."""
    min_popularity_ratio: float | None = Field(default=1, ge=0)
    """NDCG@20 is at least this times trending's, or popularity's where there are no times, less the noise."""
    max_accuracy_drop: float | None = Field(default=0.15, ge=0, le=1)
    """NDCG@20 is at most this share below the published run's, beyond the sampling noise, where that has the same
    preset and kind of split. The lists also hold at most this share less of what users have liked lately."""
    min_final_ratio: float | None = Field(default=0.9, ge=0)
    """The final model's NDCG@20 on the validation rows, which it has seen, is at least this times the selected
    model's, less the sampling noise."""
    max_input_shrink: float | None = Field(default=0.2, ge=0, le=1)
    """The ratings, users, items and each kind of event are at most this share fewer than the published run's."""
    max_input_growth: float | None = Field(default=0.5, ge=0)
    """The added ratings that are older than the published run's newest are at most this share of its ratings, or at
    most 500. It is compounded for each night that was held back."""
    min_new_ratings: int | None = Field(default=0, ge=0)
    """At least this many ratings are new since the published run. At 0, an export with none is only a warning."""
    same_columns: bool = True
    """The input has every column and criterion that the published run read."""
    max_scale_change: float | None = Field(default=0.2, ge=0)
    """Neither end of a rating scale has moved by more than this share of the scale."""
    max_like_change: float | None = Field(default=0.1, ge=0, le=1)
    """The share of the ratings that are likes has moved by at most this, overall and on each criterion."""
    max_id_change: float | None = Field(default=0.1, ge=0, le=1)
    """At most this share of the user ids, and of the item ids, has been replaced by others."""
    max_rating_change: float | None = Field(default=0.1, ge=0, le=1)
    """At most this share of the published run's ratings has been replaced by others, or has another value or time."""
    max_time_shift_days: float | None = Field(default=2, ge=0)
    """The ratings still have times, and the newest is at most this many days before the published run's newest, or
    after the run's start."""
    max_fallback_rise: float | None = Field(default=0.1, ge=0, le=1)
    """The share of the users who get the fallback list has risen by at most this."""
    max_list_shrink: float | None = Field(default=0.2, ge=0, le=1)
    """The lists are at most this share fewer, and this share shorter, than the published run's."""
    max_list_turnover: float | None = Field(default=0.75, ge=0, le=1)
    """At most this share of the listed items is new to its user's list, after a day and with the same settings."""
    max_filter_shrink: float | None = Field(default=0.5, ge=0, le=1)
    """The denied items, the items that may be listed, the catalogue's items and the values in a column that a rule
    reads are each at most this share fewer than before."""


class RetentionSettings(Section):
    """What is removed after publishing."""

    keep_runs: int | None = Field(default=10, ge=1)
    """How many of the newest runs stay; null for all. The published run, the one before it and runs in progress
    always stay."""
