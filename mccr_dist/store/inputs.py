"""Finding the input files, and noticing when one has changed."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import fsspec
from fsspec.utils import glob_translate

from mccr_dist.errors import InputError
from mccr_dist.store import delta
from mccr_dist.store.location import Location

_Entries = dict[Location, dict[str, Any]]
_OTHER_TABLES = {
    "Apache Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "Apache Hudi": re.compile(r"(.*)/\.hoodie(/|$)"),
}


@dataclass(frozen=True)
class SourceFile:
    """An input file as it was when listed. `stamp` is its ETag or modification time."""

    location: Location
    size: int
    stamp: str


def list_inputs(location: Location) -> list[SourceFile]:
    """The files that a path, folder or glob names, sorted.

    Below a folder, names that start with `.` or `_` (such as `_SUCCESS`) are passed over, as Parquet readers do.
    A Delta table gives the data files of its latest version, and the commit that made it.
    """
    found = _find(location)
    if not found:
        if location.is_s3:
            location.call(_require_bucket)
        raise InputError(f"No input file was found at {location}. Give a file, a folder or a glob that exists.")
    return [
        SourceFile(file, info["size"], str(info.get("ETag") or info.get("mtime", "")))
        for file, info in sorted(found.items(), key=lambda entry: entry[0].uri)
    ]


def _require_bucket(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """s3fs answers for a missing bucket as it does for a missing key; a plain listing tells them apart."""
    bucket, _, key = path.partition("/")
    fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1)


def _find(location: Location) -> _Entries:
    try:
        roots = {location: location.call(lambda fs, path: fs.info(path))}
    except FileNotFoundError:
        roots = _glob(location) if glob.has_magic(location.uri) else {}
    files: _Entries = {}
    seen = set(roots)
    for root, listed in roots.items():
        if (info := _followed(root, listed))["type"] != "directory":
            files[root] = info
        else:
            seen.update(tree := _tree(root, enter_markers=False))
            for file, child in tree.items():
                if child["type"] != "directory" and not any(map(_is_marker, file.uri[len(root.uri) :].split("/"))):
                    files[file] = _followed(file, child)
    for file, info in files.items():
        if info["type"] not in ("file", "directory"):
            raise InputError(f"{file} is a pipe, socket or device, and the input is read twice. Save it to a file.")
    if location in files:  # one file is read as it is named, also inside a table
        return files
    return _as_tables(files, {entry.uri for entry in seen | _surroundings(roots, files)}, roots, location)


def _surroundings(roots: _Entries, files: _Entries) -> set[Location]:
    """What lies beside the Parquet files, where a glob or a partition folder names only a part of a table."""
    tops = {
        replace(file, uri=re.sub(r"(/data)?(/[^/]*=[^/]*)*/[^/]*$", "", file.uri) or "/")
        for file in files
        if file.uri.endswith(".parquet")
    }
    searched = tuple(f"{root}/" for root in roots if root not in files)
    found: set[Location] = set()
    for top in (top for top in tops if not f"{top}/".startswith(searched)):
        with suppress(InputError):  # the rights may end at the partition
            found.update(_children(top))
            found.update(_children(top / "metadata") if top / "metadata" in found else ())
    return found


def _as_tables(files: _Entries, seen: set[str], roots: _Entries, location: Location) -> _Entries:
    """Leave out the files that a Delta table has removed, and refuse the kinds of table that cannot be read."""
    tables = {found[1] for uri in seen if (found := re.match(rf"(.*)/{delta.LOG}(/|$)", uri))}
    tables = {table for table in tables if not _is_hidden(table, roots)}
    for kind, pattern in _OTHER_TABLES.items():
        for found in filter(None, map(pattern.match, seen)):
            if found[1] not in tables and not _is_hidden(found[1], roots):
                raise InputError(
                    f"{found[1]} is an {kind} table, whose files may hold deleted and outdated rows. "
                    "Export its current rows as Parquet, or as a Delta table."
                )
    for table in (replace(location, uri=uri) for uri in sorted(tables)):
        commit, live = delta.latest_version(table)
        inside = {file: files.pop(file) for file in list(files) if file.uri.startswith(f"{table}/")}
        folders = tuple(f"{root}/" for root in roots)
        for file in [commit, *live]:
            if file in inside:
                files[file] = inside[file]
            elif file == commit or file.uri.startswith(folders) or f"{table}/".startswith(folders):
                try:
                    files[file] = file.call(lambda fs, path: fs.info(path))
                except FileNotFoundError:
                    raise InputError(f"The Delta table {table} lacks its file {file}. Restore it.") from None
    return files


def _is_hidden(folder: str, roots: _Entries) -> bool:
    below = (folder[len(root.uri) :] for root in roots if folder.startswith(f"{root}/"))
    return any(_is_marker(name) for path in below for name in path.split("/"))


def _glob(pattern: Location) -> _Entries:
    """fsspec's own glob passes over a folder that it fails to list, and so would lose ratings without a word."""
    parts = pattern.uri.split("/")
    if any("**" in part and part != "**" for part in parts):
        raise InputError(f"The glob {pattern} has ** inside a name. Put it between slashes, as in ratings/**/*.csv.")
    first = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    found: _Entries = {replace(pattern, uri="/".join(parts[:first]) or "/"): {"type": "directory"}}
    for part in parts[first:]:
        folders = [folder for folder, info in found.items() if info["type"] == "directory"]
        if part == "**":
            whole = re.compile(glob_translate(pattern.uri))
            below = (entry for folder in folders for entry in _tree(folder, enter_markers=True).items())
            return {file: info for file, info in below if whole.match(file.uri)}
        listed = (entry for folder in folders for entry in _children(folder).items())
        found = {file: info for file, info in listed if fnmatchcase(file.name, part)}
    return found


def _tree(folder: Location, enter_markers: bool) -> _Entries:
    if not folder.is_local:  # one flat listing, which fails as a whole
        return _located(folder, folder.call(lambda fs, path: fs.find(path, withdirs=True, detail=True)).values())
    found = _children(folder)
    for child, info in list(found.items()):
        if info["type"] == "directory" and (enter_markers or not _is_marker(child.name)):
            found |= _tree(child, enter_markers)
    return found


def _children(folder: Location) -> _Entries:
    try:
        return _located(folder, folder.call(lambda fs, path: fs.ls(path, detail=True)))
    except FileNotFoundError:
        return {}
    except InputError:
        if folder.is_local and (_is_marker(folder.name) or folder.name == "lost+found"):
            return {}  # a volume's own folders are often closed, and hold no ratings
        raise


def _located(folder: Location, listing: Iterable[dict[str, Any]]) -> _Entries:
    """A folder's listing without the folder itself, and without the empty `name/` objects that stand for folders."""
    scheme = "" if folder.is_local else folder.uri.partition("://")[0] + "://"
    kept = (info for info in listing if info["type"] == "directory" or not info["name"].endswith("/"))
    entries = {replace(folder, uri=scheme + info["name"].rstrip("/")): info for info in kept}
    entries.pop(folder, None)
    return entries


def _followed(file: Location, info: dict[str, Any]) -> dict[str, Any]:
    try:
        return file.call(lambda fs, path: fs.info(path)) if info.get("islink") else info
    except FileNotFoundError:
        raise _dangling(file) from None


def _dangling(link: Location) -> InputError:
    return InputError(f"{link} is a link to a file that does not exist. Restore that file, or remove the link.")


def _is_marker(name: str) -> bool:
    return name.startswith((".", "_"))
