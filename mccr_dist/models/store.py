"""A run's stored models."""

from dataclasses import asdict, dataclass
from typing import Any

from mccr_dist.config.loading import known_settings
from mccr_dist.config.stored import upgraded
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError
from mccr_dist.models.base import Model, Which
from mccr_dist.models.rating_prediction import RatingModel
from mccr_dist.models.registry import model_of, model_settings
from mccr_dist.params.service import ParameterService
from mccr_dist.ranking.item_item import ItemItem
from mccr_dist.store.formats import Arrays, from_stored, read_arrays, read_manifest, write_arrays, write_manifest
from mccr_dist.store.runs import RunFolder

PREFIXES: dict[Which, str] = {"selected": "best/", "final": "average/"}
"""Where a checkpoint holds each model."""


@dataclass(frozen=True)
class ModelInfo:
    """The manifest. `files` maps names to SHA-256, and `version` is the checkpoint that holds both models."""

    settings: dict[str, Any]
    files: dict[str, str]
    version: int
    item_item_weight: float
    training: dict[str, Any]
    seconds: float
    model_weight: float = 1
    trending_half_life: float = 1

    @property
    def model(self) -> Model:
        return model_of(model_settings(known_settings(upgraded({"model": self.settings}))["model"]))


@dataclass(frozen=True)
class ModelStore:
    run: RunFolder

    @property
    def graph(self) -> GraphStore:
        return GraphStore(self.run / "graph")

    def info(self) -> ModelInfo:
        content = read_manifest(self.run / "model/manifest.json")
        if content is None:
            raise InputError(f"Run {self.run.id} has no model. Run `mccr train` first.")
        return from_stored(ModelInfo, content)

    def commit(self, info: ModelInfo) -> None:
        write_manifest(self.run / "model/manifest.json", asdict(info))

    def write(self, name: str, arrays: Arrays) -> dict[str, str]:
        """Returns the manifest's entry."""
        return {name: write_arrays(self.run / f"model/{name}.safetensors", arrays)}

    def read(self, name: str, info: ModelInfo) -> Arrays:
        return read_arrays(self.run / f"model/{name}.safetensors", info.files[name])

    def weights(self, which: Which, info: ModelInfo, service: ParameterService | None = None) -> Arrays:
        """From the parameter service while it holds the version, else from storage."""
        held = service and service.pull_held(info.version, PREFIXES[which])
        return held.arrays if held else self.read(which, info)

    def ratings(self, which: Which, info: ModelInfo) -> RatingModel | None:
        name = f"ratings-{which}"
        return from_stored(RatingModel, self.read(name, info)) if name in info.files else None

    def item_item(self, which: Which, info: ModelInfo) -> ItemItem | None:
        name = f"item-item-{which}"
        return ItemItem.of(self.read(name, info)) if name in info.files else None
