"""Delta tables: which files make up one version, and what the log says about each.

A table is listed as the data files of its latest version, together with the commit that made that version. A run pins
that list like any other, so the commit tells every later step which version to ask for.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mccr_dist.errors import InputError, StorageError
from mccr_dist.store.location import Location

LOG = "_delta_log"
_COMMIT = re.compile(rf"(.*)/{LOG}/(\d{{20}})\.json")
_PHYSICAL_NAME = "delta.columnMapping.physicalName"
# The reader features that leave the data files plain Parquet, or that `Member` accounts for.
_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"}
_FEATURES |= {"v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"}


class _Located(Protocol):
    @property
    def location(self) -> Location: ...


File = TypeVar("File", bound=_Located)


@dataclass(frozen=True)
class Member:
    """A data file of a table.

    Attributes:
        partition: The file's value of each partition column.
        deleted: The indexes of the rows that a deletion vector removes, or None.
        names: Under column mapping, each column's name by the one that it is stored under.
    """

    partition: dict[str, str | None]
    deleted: np.ndarray | None
    names: dict[str, str]

    def name(self, stored: str) -> str:
        """The table's name for a stored column; empty if the column was dropped."""
        return self.names.get(stored, "") if self.names else stored


def latest_version(root: Location) -> tuple[Location, list[Location]]:
    """The last commit of a table, and the data files that the table then has."""
    with _opened(root) as table:
        paths = pa.table(table.get_add_actions())["path"].to_pylist()
        return root / f"{LOG}/{table.version():020}.json", [_located(root, path) for path in paths]


def data_files(files: Sequence[File]) -> Iterator[tuple[File, Member | None]]:
    """The listed files without the commits, each with what its table's log says about it, if it is in a table."""
    members: dict[str, Member] = {}
    for file in files:
        if commit := _COMMIT.fullmatch(file.location.uri):
            members |= _members(Location(commit[1], file.location.settings), int(commit[2]))
    return ((file, members.get(file.location.uri)) for file in files if not _COMMIT.fullmatch(file.location.uri))


def _members(root: Location, version: int) -> dict[str, Member]:
    with _opened(root, version) as table:
        actions = pa.table(table.get_add_actions(flatten=True))
        is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
        names = dict(_mapped_names(json.loads(table.schema().to_json()))) if is_mapped else {}
        deleted = {}
        if "deletionVectors" in (table.protocol().reader_features or ()):
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
                for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                    file = _located(root, uri.removeprefix(table.table_uri.rstrip("/") + "/"))
                    deleted[file.uri] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    keys = [name.removeprefix("partition.") for name in actions.column_names if name.startswith("partition.")]
    values = {names.get(key, key): actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    files = [_located(root, path) for path in actions["path"].to_pylist()]
    if strays := deleted.keys() - {file.uri for file in files}:
        raise InputError(f"The Delta table {root} deletes rows of {min(strays)}, which it does not list. Export it.")
    return {
        file.uri: Member({key: column[at] for key, column in values.items()}, deleted.get(file.uri), names)
        for at, file in enumerate(files)
    }


def _mapped_names(struct: dict[str, Any], stored: str = "", shown: str = "") -> Iterator[tuple[str, str]]:
    for field in struct["fields"]:
        pair = stored + field["metadata"].get(_PHYSICAL_NAME, field["name"]), shown + field["name"]
        yield pair
        if isinstance(field["type"], dict) and field["type"]["type"] == "struct":
            yield from _mapped_names(field["type"], f"{pair[0]}.", f"{pair[1]}.")


def _located(root: Location, path: str) -> Location:
    """The log spells a path as a URI, which is absolute in a shallow clone."""
    path = unquote(path)
    return Location.of(path, root.settings) if "://" in path else root / path


@contextmanager
def _opened(root: Location, version: int | None = None) -> Iterator[Any]:
    try:
        import deltalake
    except ImportError as error:
        raise InputError(
            f"{root} is a Delta table, and reading one needs the delta extra: pip install 'mccr-dist[delta]'."
        ) from error
    endpoint = root.settings.endpoint_url or os.environ.get("AWS_ENDPOINT_URL")
    options = {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"} if endpoint and root.is_s3 else None
    try:
        table = deltalake.DeltaTable(root.uri, version, options)
        if unknown := sorted(set(table.protocol().reader_features or ()) - _FEATURES):
            raise InputError(f"The Delta table {root} uses {unknown[0]}, which cannot be read. Export it as Parquet.")
        yield table
    except deltalake.exceptions.DeltaError as error:
        raise InputError(f"The Delta table {root} cannot be read ({error}). Check its {LOG} folder.") from error
    except OSError as error:
        raise StorageError(f"The log of the Delta table {root} cannot be reached ({error}). Try again.") from error
