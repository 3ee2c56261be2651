"""Reading the settings that an earlier release stored.

A stored job names every setting of its day, so a changed default never reaches it. A setting that comes later is
annotated with `Earlier`, and one that goes needs an entry here. The test of the format-1 fixture fails until it has.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from mccr_dist.config.base import Earlier
from mccr_dist.config.job import Job
from mccr_dist.config.loading import merge


def _added(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section:
        marks = type(section).model_fields[name].metadata
        yield from ((prefix + name, mark.value) for mark in marks if isinstance(mark, Earlier))
        if isinstance(value, BaseModel):
            yield from _added(value, f"{prefix}{name}.")


ADDED = dict(_added(Job()))
"""By dotted key, the value that behaves as the releases before the setting did."""
_SINCE_THE_FIRST_RELEASE = [
    ("split.kind", "random", "auto"),
    ("model.layers", 2, None),
    ("item_item.max_items", 12_000, None),
    ("item_item.item_power", 0.1, 0.3),
    ("train.learning_rate", 0.02, 0.025),
    ("train.min_steps", 60, 20),
    ("train.validate_every", 15, None),
    ("train.refit_share", 1, None),
    # Those of the paper preset.
    ("model.layers", 4, 2),
    ("loss.criteria_weight", 0.6, 1),
    ("loss.contrastive_weight", 0.8, None),
    ("loss.temperature", 0.2, 0.3),
    ("loss.l2", 1e-5, None),
    ("train.learning_rate", 1e-3, 3e-3),
    ("train.validate_every", 100, 20),
]
CHANGED_DEFAULTS: dict[str, Sequence[tuple[str, Any, Any]]] = {
    "train.shard_above": _SINCE_THE_FIRST_RELEASE,
    "lists.spread": [("train.refit_share", 0.25, None), ("lists.popularity", 1, 0.95)],
}
"""Dotted keys, each with its earlier default and today's, under a key that came with the change: a stored job that
lacks that one was written under the earlier defaults."""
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
