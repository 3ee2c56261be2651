"""Parquet files, also in `key=value` folders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mccr_dist.errors import InputError
from mccr_dist.ratings.formats.base import Cells, Source
from mccr_dist.ratings.text import Span
from mccr_dist.store import Location

_BATCH_ROWS = 1 << 19
_SAMPLE_ROWS = 4096


@contextmanager
def _opened(location: Location) -> Iterator[pq.ParquetFile]:
    with location.open() as file:
        try:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise InputError(f"{location} is not a complete Parquet file ({error}). Write or copy it again.") from error


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


@dataclass(frozen=True)
class Parquet(Source):
    """The file's own columns come first in `names`, then the keys of its folders."""

    format = "parquet"
    types: tuple[pa.DataType, ...]
    folder_values: tuple[str | None, ...]
    groups: tuple[tuple[int, int], ...]  # the rows and bytes of each row group

    @classmethod
    def sniff(cls, location: Location) -> "Parquet":
        with _opened(location) as file:
            schema = _flat(pa.Table.from_batches([], file.schema_arrow)).schema
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        folders = dict(part.split("=", 1) for part in location.uri.split("/")[:-1] if "=" in part)
        folders = {key: value for key, value in folders.items() if key not in schema.names}
        return cls(
            location,
            (*schema.names, *folders),
            tuple(schema.types),
            tuple(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for value in folders.values()),
            tuple((group.num_rows, group.total_byte_size) for group in groups),
        )

    def stored_type(self, index: int) -> pa.DataType:
        kind = self.types[index] if index < len(self.types) else pa.string()
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def sample(self) -> Cells:
        """Folder keys are left out, so that they are never taken for criteria."""
        wanted = range(len(self.types))
        return next(self._read(Span(), wanted, _SAMPLE_ROWS), Cells.of_rows(wanted, [], [], []))

    def cut(self, size: int, piece_bytes: int) -> list[Span]:
        spans, start, first_row, rows, held = [], 0, 1, 0, 0
        for end, (group_rows, group_bytes) in enumerate(self.groups, 1):
            rows += group_rows
            held += max(group_bytes, 32 * group_rows)  # well-packed rows still take their time
            if held >= piece_bytes or end == len(self.groups):
                spans.append(Span(start, end, first_row))
                start, first_row, held = end, rows + 1, 0
        return spans

    def read(self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = ()) -> Iterator[Cells]:
        return self._read(span, wanted, _BATCH_ROWS)

    def _read(self, span: Span, wanted: Sequence[int], batch_rows: int) -> Iterator[Cells]:
        own, row = len(self.types), span.line
        groups = range(len(self.groups))[span.start : span.end]
        if not groups:
            return
        with _opened(self.location) as file:
            names = [self.names[index] for index in wanted if index < own]
            if repeated := [name for name in names if self.names.count(name) > 1]:
                raise InputError(f"{self.location} has two columns named {repeated[0]!r}. Rename one.")
            for batch in file.iter_batches(batch_rows, groups, names, use_threads=False):
                table, count = _flat(pa.table(batch)), batch.num_rows
                columns = {
                    index: table[self.names[index]].chunk(0)
                    if index < own
                    else pa.repeat(pa.scalar(self.folder_values[index - own], pa.string()), count)
                    for index in wanted
                }
                yield Cells(columns, np.arange(row, row + count))
                row += count

    def describe(self) -> dict[str, Any]:
        return {"format": self.format, "compression": None, "encoding": None}
