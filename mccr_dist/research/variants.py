"""Variants of a job, by name or by settings."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from mccr_dist.config.loading import merge, parse_overrides
from mccr_dist.config.presets import PRESETS
from mccr_dist.errors import InputError
from mccr_dist.models.registry import MODELS, model_class

_ALONE = {"item_item.enabled": False}

# A comparator stands alone: blended with the item-item signal, all would score much the same.
LOSSES: dict[str, dict[str, Any]] = {
    "bpr": {"loss.kind": "bpr", "loss.popularity": "none", **_ALONE},
    "cpr": {"loss.kind": "cpr", "loss.popularity": "none", "model.item_bias": False, **_ALONE},
    "ipw": {"loss.kind": "bpr", "loss.popularity": "ipw", **_ALONE},
    "dr": {"loss.kind": "bpr", "loss.popularity": "dr", **_ALONE},
    "pda": {"loss.kind": "bpr", "loss.popularity": "pda", **_ALONE},
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-criteria": {"model.criteria": False, "lists.fuse_weight": 0},
    "mlp": {"model.aggregator": "mlp", "model.user_vectors": True, "model.transform": True},
    "mean-attention": {"model.attention": "mean"},
    "no-contrastive": {"loss.contrastive_weight": 0},
    "no-adjustment": {"model.adjustment": "none"},
    "no-item-item": _ALONE,
}
NAMED = {name: {"preset": name} for name in PRESETS} | LOSSES | ABLATIONS

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def variant_settings(variant: str) -> dict[str, Any]:
    """The settings that a text such as `paper,no-adjustment,model.dim=32` stands for, later over earlier."""
    return merge(*(_part(part.strip()) for part in _COMMA_OUTSIDE_BRACKETS.split(variant)))


def _part(part: str) -> Mapping[str, Any]:
    if "=" in part:
        return parse_overrides([part])
    if part in MODELS:
        return {"model.encoder": part, **dict(model_class(part).variant), **_ALONE}
    if part not in NAMED:
        names = [*NAMED, *MODELS]
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(part, names, 1))
        raise InputError(f"Unknown variant {part!r}.{hint} Give key=value, or one of {', '.join(names)}.")
    return NAMED[part]
