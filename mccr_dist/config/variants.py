"""Variants of a job, by name or by settings, and a job as its differences from its preset."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from mccr_dist.config.job import Job
from mccr_dist.config.loading import build_job, merge, parse_overrides
from mccr_dist.config.presets import PRESETS
from mccr_dist.errors import InputError

_ALONE = {"item_item.enabled": False}
# MCCR's penalty would flatten LightGCN's vectors, which are means over the layers, so each encoder brings its own.
_PENALTIES = {"mf": 0.2, "lightgcn": 0.02, "lightgcn-mc": 0.02, "ngcf": 1.0, "cpa-lgc": 0.2}

# A comparator stands alone: blended with the item-item signal, all would score much the same.
COMPARATORS: dict[str, dict[str, Any]] = {
    "mccr": {"model.encoder": "mccr", **_ALONE},
    **{
        name: {"model.encoder": name, "model.dislikes": False, "loss.row_l2": penalty, **_ALONE}
        for name, penalty in _PENALTIES.items()
    },
    "bpr": {"loss.kind": "bpr", "loss.popularity": "none", **_ALONE},
    "cpr": {"loss.kind": "cpr", "loss.popularity": "none", "model.item_bias": False, **_ALONE},
    "ipw": {"loss.kind": "bpr", "loss.popularity": "ipw", **_ALONE},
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
NAMED = {name: {"preset": name} for name in PRESETS} | COMPARATORS | ABLATIONS

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def variant_settings(variant: str) -> dict[str, Any]:
    """The settings that a text such as `paper,no-adjustment,model.dim=32` stands for, later over earlier."""
    return merge(*(_part(part.strip()) for part in _COMMA_OUTSIDE_BRACKETS.split(variant)))


def _part(part: str) -> Mapping[str, Any]:
    if "=" in part:
        return parse_overrides([part])
    if part not in NAMED:
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(part, NAMED, 1))
        raise InputError(f"Unknown variant {part!r}.{hint} Give key=value, or one of {', '.join(NAMED)}.")
    return NAMED[part]


def short_settings(job: Job) -> dict[str, Any]:
    """The least job file that loads as this job, naming its preset."""
    settings = _differences(job.model_dump(mode="json"), build_job({"preset": job.preset}).model_dump(mode="json"))
    if list(settings.get("input", ())) == ["uri"]:
        settings["input"] = job.input.uri
    return {key: settings[key] for key in ("input", "output") if key in settings} | {"preset": job.preset} | settings


def _differences(settings: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _differences(value, base[key]) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in settings.items()
        if key not in base or value != base[key]
    }
