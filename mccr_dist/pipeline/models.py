"""A run's stored models, and carrying one over to another run's users and items."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config.model import ModelSettings
from mccr_dist.config.stored import upgraded
from mccr_dist.errors import InputError
from mccr_dist.graph.shards import GraphInfo, GraphStore
from mccr_dist.model.build import blank_encoder, new_encoder, trained_encoder
from mccr_dist.model.encoder import Encoder, Sizes
from mccr_dist.params.service import ParameterService
from mccr_dist.ranking.item_item import ItemItem
from mccr_dist.store.formats import Arrays, read_arrays, read_manifest, write_arrays, write_manifest
from mccr_dist.store.runs import RunFolder

Which = Literal["selected", "final"]
"""`selected` has never seen a validation row; `final` was refitted with them, and makes the lists."""
BOTH: tuple[Which, Which] = ("selected", "final")
PREFIXES: dict[Which, str] = {"selected": "best/", "final": "average/"}


def sizes_of(info: GraphInfo) -> Sizes:
    return Sizes(info.users, info.items, len(info.criteria))


@dataclass(frozen=True)
class ModelInfo:
    """The manifest. `files` maps names to SHA-256, and `version` is the checkpoint that holds both models."""

    settings: dict[str, Any]
    files: dict[str, str]
    version: int
    item_item_weight: float
    training: dict[str, Any]
    seconds: float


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
        return ModelInfo(**content | {"settings": upgraded({"model": content["settings"]})["model"]})

    def commit(self, info: ModelInfo) -> None:
        write_manifest(self.run / "model/manifest.json", asdict(info))

    def write(self, name: str, arrays: Arrays) -> dict[str, str]:
        """Returns the manifest's entry."""
        return {name: write_arrays(self.run / f"model/{name}.safetensors", arrays)}

    def encoder(self, which: Which, info: ModelInfo, service: ParameterService | None = None) -> Encoder:
        """From the parameter service while it holds the version, else from storage."""
        held = service and service.pull_held(info.version, PREFIXES[which])
        weights = held.arrays if held else self._read(which, info)
        return trained_encoder(ModelSettings(**info.settings), sizes_of(self.graph.info), weights)

    def signal(self, which: Which, info: ModelInfo) -> ItemItem | None:
        name = f"item-item-{which}"
        return ItemItem(**self._read(name, info)) if name in info.files else None

    def _read(self, name: str, info: ModelInfo) -> Arrays:
        return read_arrays(self.run / f"model/{name}.safetensors", info.files[name])


def misfit(source: ModelStore, graph: GraphStore, settings: ModelSettings) -> str | None:
    """Why a stored model cannot be carried over to this graph and these settings; None where it can."""
    old = source.graph.info
    if old.views != graph.info.views:
        return f"its criteria are {old.criteria}, and now they are {graph.info.criteria}"

    def shapes(of: ModelSettings) -> tuple[Any, ...]:
        encoder = blank_encoder(of, sizes_of(old))
        return of.encoder, {name: tensor.shape for name, tensor in encoder.state_dict().items()}

    return (
        None if shapes(ModelSettings(**source.info().settings)) == shapes(settings) else "its model has another shape"
    )


def carried_over(source: ModelStore, which: Which, graph: GraphStore, settings: ModelSettings, seed: int) -> Encoder:
    """A stored model with its rows matched to this graph by id.

    A new node starts near zero, so that its neighbours speak for it, and a new item with the rarest items' bias.
    """
    old = source.encoder(which, source.info()).state_dict()
    encoder = new_encoder(settings, sizes_of(graph.info), seed)
    rows = {"item": matches(graph.items[columns.ITEM], source.graph.items[columns.ITEM])}
    if any(name.startswith("tables.user") for name in old):
        rows["user"] = matches(_all_users(graph), _all_users(source.graph))
    for name, tensor in encoder.state_dict().items():
        values, stored = tensor.numpy(), old[name].numpy()
        if not name.startswith("tables."):
            values[:] = stored
            continue
        found = rows[name.removeprefix("tables.").partition("_")[0]]
        values[:] = stored[-max(len(stored) // 10, 1) :].mean(0) if name.endswith("_bias") else values * 0.1
        values[found >= 0] = stored[found[found >= 0]]
    return encoder


def signal_carried_over(signal: ItemItem, source: GraphStore, graph: GraphStore, most_items: int) -> ItemItem:
    """The signal by this graph's item indices. What falls outside its head is dropped."""
    head = min(graph.info.items, most_items)
    places = matches(source.items[columns.ITEM][: signal.head], graph.items[columns.ITEM][:head])
    moved = ItemItem(*(np.zeros((head, array.shape[1]), array.dtype) for array in (signal.columns, signal.weights)))
    kept = places >= 0
    targets = places[signal.columns[kept]]
    moved.columns[places[kept]] = np.maximum(targets, 0)
    moved.weights[places[kept]] = signal.weights[kept] * (targets >= 0)
    return moved


def matches(ids: pa.ChunkedArray, among: pa.ChunkedArray) -> np.ndarray:
    """Each id's place among the others, or -1."""
    return pc.index_in(ids, among).fill_null(-1).to_numpy()


def _all_users(graph: GraphStore) -> pa.ChunkedArray:
    return pa.chunked_array([graph.user_ids(index) for index in range(graph.info.shards)])
