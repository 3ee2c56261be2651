"""The three kinds of stored file: versioned JSON, safetensors and Parquet. Nothing is a pickle."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.store.location import Location

FORMAT = 1
T = TypeVar("T")
Arrays = dict[str, np.ndarray]


def write_manifest(location: Location, content: Mapping[str, Any]) -> None:
    location.write_json({"format": FORMAT, **content})


def read_manifest(location: Location) -> dict[str, Any] | None:
    """A versioned JSON file without its version, or None where there is none."""
    try:
        return checked_manifest(location.read_json(), location)
    except FileNotFoundError:
        return None


def checked_manifest(content: Any, location: Location) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DamagedFile(f"{location} was not written by mccr-dist: it has no format version. Move it away.")
    if (version := content.pop("format")) > FORMAT:
        raise InputError(f"{location} has format {version}, and this release reads up to {FORMAT}. Upgrade mccr-dist.")
    return content


def from_stored(kind: type[T], content: Mapping[str, Any]) -> T:
    """A dataclass from stored keys, less those that it does not have, which a later release may have added."""
    return kind(**{name: value for name, value in content.items() if name in inspect.signature(kind).parameters})


def write_arrays(location: Location, arrays: Mapping[str, np.ndarray]) -> str:
    """Write safetensors, and return their SHA-256."""
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    data = safetensors.numpy.save(contiguous, {"format": str(FORMAT)})
    location.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def read_arrays(location: Location, sha256: str | None = None) -> Arrays:
    data = _read(location)
    if sha256 and hashlib.sha256(data).hexdigest() != sha256:
        raise DamagedFile(f"{location} fails its checksum. Restore it, or start a new run.")
    try:
        return safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{location} cannot be read ({error}). Restore it, or start a new run.") from error


def write_table(location: Location, table: pa.Table, **options: Any) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({"mccr.format": str(FORMAT)}), sink, **options)
    location.write_bytes(sink.getvalue().to_pybytes())


def read_table(location: Location, columns: list[str] | None = None) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(_read(location))).read(columns).replace_schema_metadata()
    except pa.ArrowInvalid as error:
        raise DamagedFile(f"{location} cannot be read ({error}). Restore it, or start a new run.") from error


def _read(location: Location) -> bytes:
    try:
        return location.read_bytes()
    except FileNotFoundError as error:
        raise DamagedFile(f"{location} is missing. Restore it, or start a new run.") from error
