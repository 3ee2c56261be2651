"""The sections that decide how lists are made and measured: `lists` and `evaluation`."""

from typing import Literal

from pydantic import Field

from mccr_dist.config.base import Section

UnknownUsers = Literal["fallback", "skip", "error"]
DIALS = ("rank_by", "fuse_weight")
"""The keys of `lists` that decide the order of the items, and so bear on the evaluation too."""


class ListSettings(Section):
    """Who gets a list, from which items, in what order."""

    rank_by: str = "overall"
    """`overall`, or a criterion's name for lists such as "best for aroma"."""
    fuse_weight: float = Field(default=0, ge=0)
    """w in the fused ranking: the overall score + w x the mean criterion score."""
    allow_items: str | None = None
    """A file of the only items that may be listed."""
    deny_items: str | None = None
    """A file of items that are never listed."""
    users: str | None = None
    """A file of the users to score; by default everyone with a rating."""
    unknown_users: UnknownUsers = "fallback"
    """What a user in that file who has no rating gets: the popularity list, no list, or exit code 2."""


class EvaluationSettings(Section):
    """The final figures on the validation rows."""

    max_users: int = Field(default=20_000, ge=1)
    """The most validation users that are scored, chosen by hash."""
