"""Reading the settings that an earlier release stored.

A stored job names every setting of its day, so a changed default never reaches it. A setting that comes or goes later
needs an entry here, and the test of the format-1 fixture fails until it has one.
"""

from collections.abc import Mapping
from typing import Any

from mccr_dist.config.loading import merge

ADDED: dict[str, Any] = {"item_item.max_drift": 0, "loss.negative_users": None}
"""By dotted key, the value that behaves as the releases before the setting did."""
REMOVED: set[str] = set()
"""The dotted keys that are no longer read."""


def upgraded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored job, or some of its sections, in today's keys."""
    current = merge(ADDED, settings)
    for key in REMOVED:
        *sections, last = key.split(".")
        section = current
        for name in sections:
            section = section.get(name, {})
        section.pop(last, None)
    return current
