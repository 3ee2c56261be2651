"""Iceberg tables, read from their folders with no catalog service: the files of one version, and what each holds."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mccr_dist.errors import InputError, MccrError
from mccr_dist.store.location import Location
from mccr_dist.store.tables import Member, located, missing_extra

LOG = "metadata"
VERSION = re.compile(rf"(.*)/{LOG}/v?(\d+)[^/]*\.metadata\.json(\.gz)?")


def latest_version(root: Location) -> tuple[Location, list[Location]]:
    """The metadata file with the highest number, and its data files."""
    numbered: dict[int, list[Location]] = {}
    for file in (root / LOG / name for name in (root / LOG).children()):
        if found := VERSION.fullmatch(file.uri):
            numbered.setdefault(int(found[2]), []).append(file)
    # A commit that lost a race leaves a second last file, and a table that was made again a second first one.
    for rivals in (numbered[max(numbered)], numbered.get(0, [])):
        if len(rivals) > 1:
            raise InputError(
                f"The Iceberg table {root} has both {rivals[0].name} and {rivals[1].name}, so only its catalog knows "
                f"its current version. Give the file in {root / LOG} that the catalog names."
            )
    return numbered[max(numbered)][0], files_of(root, numbered[max(numbered)][0])


def files_of(root: Location, version: Location) -> list[Location]:
    """The data files of a version, in the order of their commits."""
    with _opened(root, version) as table:
        snapshot = table.current_snapshot()
        manifests = snapshot.manifests(table.io)[::-1] if snapshot else []  # the newest is listed first
        entries = [entry for one in manifests if one.content == 0 for entry in one.fetch_manifest_entry(table.io)]
        entries.sort(key=lambda entry: entry.sequence_number or 0)
        return [table.io.located(entry.data_file.file_path) for entry in entries]


def members(root: Location, version: Location) -> dict[str, Member]:
    """The data files of a version, by their URIs."""
    with _opened(root, version) as table:
        from pyiceberg.io.pyarrow import _read_all_delete_files

        schema, specs, tasks = table.schema(), table.specs(), list(table.scan().plan_files())
        ids = {number: schema.find_column_name(number) for number in schema.field_ids}
        # Files that were added to the table as they were have no field ids.
        names = {name: name for name in ids.values()}
        names |= {name: ids.get(one.field_id, "") for one in table.name_mapping() or () for name in one.names}
        deletes, found = _read_all_delete_files(table.io, tasks), {}
        for file in (task.file for task in tasks):
            if file.file_format != "PARQUET":
                raise InputError(f"The Iceberg table {root} has {file.file_format.name} files. Export it as Parquet.")
            partition = {
                ids[key.source_id]: None
                if file.partition[at] is None
                else key.transform.to_human_string(schema.find_type(key.source_id), file.partition[at])
                for at, key in enumerate(specs[file.spec_id].fields)
                if str(key.transform) == "identity" and key.source_id in ids
            }
            rows = [part.to_numpy() for part in deletes.get(file.file_path, ())]
            member = Member(partition, np.concatenate(rows) if rows else None, names, ids)
            found[table.io.located(file.file_path).uri] = member
        return found


class _Input:
    """A file as `pyiceberg` reads it."""

    def __init__(self, file: Location) -> None:
        self.file, self.location = file, file.uri

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self.file.read_bytes())


class _Files:
    """Has `pyiceberg` read as everything else does, with the same credentials and retries."""

    def __init__(self, root: Location, written_at: str) -> None:
        self.root, self.prefix = root, f"{written_at.rstrip('/')}/"

    def located(self, path: str) -> Location:
        """Paths are absolute, so those of a table that was copied or mounted elsewhere move with it."""
        return located(self.root, path.removeprefix(self.prefix))

    def new_input(self, path: str) -> _Input:
        return _Input(self.located(path))


@contextmanager
def _opened(root: Location, version: Location) -> Iterator[Any]:
    try:
        from pyiceberg.catalog.noop import NoopCatalog
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import StaticTable
    except ImportError as error:
        raise missing_extra(root, "Iceberg") from error
    try:
        source: Any = _Input(version)
        metadata = FromInputFile.table_metadata(source)
        files: Any = _Files(root, metadata.location)
        yield StaticTable((root.name,), metadata, version.uri, files, NoopCatalog(root.name))
    except (MccrError, MemoryError):
        raise
    except Exception as error:  # its JSON, Avro and Parquet readers each have errors of their own
        said = " ".join(str(error).split())[:300]
        raise InputError(f"The Iceberg table {root} cannot be read ({said}). Restore it, or export it.") from error
