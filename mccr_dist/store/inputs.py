"""Finding the input files, and noticing when one has changed."""

import glob
from dataclasses import dataclass, replace
from typing import Any

import fsspec

from mccr_dist.errors import InputError
from mccr_dist.store.location import Location


@dataclass(frozen=True)
class SourceFile:
    """An input file as it was when listed. `stamp` is its ETag or modification time."""

    location: Location
    size: int
    stamp: str


def list_inputs(location: Location) -> list[SourceFile]:
    """The files that a path, folder or glob names, sorted.

    Below a folder, names that start with `.` or `_` (such as `_SUCCESS`) are passed over, as Parquet readers do.
    """
    found = location.call(_find)
    if not found:
        if location.is_s3:
            location.call(_require_bucket)
        raise InputError(f"No input file was found at {location}. Give a file, a folder or a glob that exists.")
    scheme = "" if location.is_local else location.uri.partition("://")[0] + "://"
    return [
        SourceFile(replace(location, uri=scheme + path), info["size"], str(info.get("ETag") or info.get("mtime", "")))
        for path, info in sorted(found.items())
    ]


def _require_bucket(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """s3fs answers for a missing bucket as it does for a missing key; a plain listing tells them apart."""
    bucket, _, key = path.partition("/")
    fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)


def _find(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, dict[str, Any]]:
    try:
        roots = {path: fs.info(path)}
    except FileNotFoundError:
        roots = fs.glob(path, detail=True) if glob.has_magic(path) else {}
    files = {}
    for root, info in roots.items():
        if info["type"] != "directory":
            files[root] = info
            continue
        for name, child in fs.find(root, detail=True).items():
            if not name.endswith("/") and not any(part[:1] in (".", "_") for part in name[len(root) :].split("/")):
                files[name] = fs.info(name) if child.get("islink") else child
    return files
