"""Distributed trainer and nightly Top-N job for multi-criteria ratings."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from mccr_dist.errors import HeldBack, InputError, MccrError
from mccr_dist.moved import MovedModules

if TYPE_CHECKING:
    from mccr_dist.api import backtest, compare, outcomes, refresh, run, run_stage, tune
    from mccr_dist.operations.forgetting import forget
    from mccr_dist.recommender import Recommender

__all__ = [
    "HeldBack",
    "InputError",
    "MccrError",
    "Recommender",
    "backtest",
    "compare",
    "forget",
    "outcomes",
    "refresh",
    "run",
    "run_stage",
    "tune",
]

sys.meta_path.insert(0, MovedModules())

# Imported when first used, so that a command loads only what it needs.
_MODULES = dict.fromkeys(__all__, "api") | {"Recommender": "recommender", "forget": "operations.forgetting"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
