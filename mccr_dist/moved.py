"""Modules that a release had under another name can still be imported by it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "experiments": "research",
    "models.comparators": "research.comparators",
    "models.cpa_lgc": "research.comparators.cpa_lgc",
    "models.ease": "research.comparators.ease",
    "models.lightgcn": "research.comparators.lightgcn",
    "models.ngcf": "research.comparators.ngcf",
    "models.rating_prediction": "models.predicted_ratings.model",
    "pipeline.forgetting": "operations.forgetting",
    "pipeline.serving": "serving.model",
}
"""The old names of what a program may subclass or be handed, with today's. A package's modules move with it."""


class MovedModules:
    """An import hook that gives the very same module for both names."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"{__package__}.{old}."):
                return ModuleSpec(name, self, loader_state=name.replace(old, new, 1))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
