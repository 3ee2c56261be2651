"""Parquet files, also in `key=value` folders and in Delta and Iceberg tables."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mccr_dist.errors import InputError
from mccr_dist.ratings.formats.base import POSITION_BITS, Cells, Source
from mccr_dist.ratings.text import Span
from mccr_dist.store import Location
from mccr_dist.store.tables import Member

_BATCH_ROWS = 1 << 19
_SAMPLE_ROWS = 4096


@contextmanager
def _opened(location: Location) -> Iterator[pq.ParquetFile]:
    with location.open() as file:
        try:  # as nanoseconds, an INT96 time after 2262 would wrap around
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us")
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise InputError(f"{location} is not a complete Parquet file ({error}). Write or copy it again.") from error


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _flat_fields(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for one in fields:
        yield from _flat_fields(one.flatten()) if pa.types.is_struct(one.type) else [one]


@dataclass(frozen=True)
class Parquet(Source):
    """The columns of `schema` come first in `names`, then the partition keys."""

    format = "parquet"
    schema: pa.Schema
    partition: tuple[str | None, ...] = field(compare=False)
    groups: tuple[tuple[int, int], ...] = field(compare=False)  # the rows and bytes of each row group
    deleted: np.ndarray | None = field(compare=False)

    @classmethod
    def sniff(cls, location: Location, member: Member | None) -> "Parquet":
        with _opened(location) as file:
            schema = pa.schema(_flat_fields(file.schema_arrow))
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        folders = (part.split("=", 1) for part in location.uri.split("/")[:-1] if "=" in part)
        keys = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in folders}
        names = [member.name(stored) for stored in schema] if member else schema.names
        keys = {key: value for key, value in (member.partition if member else keys).items() if key not in names}
        sizes = tuple((group.num_rows, group.total_byte_size) for group in groups)
        deleted, has_rows = member.deleted if member else None, any(rows for rows, _ in sizes)
        return cls(location, (*names, *keys), schema, tuple(keys.values()), sizes, deleted, has_rows=has_rows)

    def stored_type(self, index: int) -> pa.DataType:
        kind = self.schema[index].type if index < len(self.schema) else pa.string()
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def sample(self, more: Sequence[Self] = ()) -> Cells:
        """Partition keys are left out, so that they are never taken for criteria."""
        wanted = range(len(self.schema))
        return next(self._read(Span(), wanted, _SAMPLE_ROWS, more), Cells.of_rows(wanted, [], [], []))

    def cut(self, size: int, piece_bytes: int) -> list[Span]:
        spans, start, first_row, rows, held = [], 0, 1, 0, 0
        for end, (group_rows, group_bytes) in enumerate(self.groups, 1):
            rows += group_rows
            held += max(group_bytes, 32 * group_rows)  # well-packed rows still take their time
            if held >= piece_bytes or end == len(self.groups):
                spans.append(Span(start, end, first_row))
                start, first_row, held = end, rows + 1, 0
        return spans

    def read(
        self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = (), more: Sequence[Self] = ()
    ) -> Iterator[Cells]:
        return self._read(span, wanted, _BATCH_ROWS, more)

    def _read(self, span: Span, wanted: Sequence[int], size: int, more: Sequence[Self]) -> Iterator[Cells]:
        sources, stored = [self, *more], self.schema.names
        names = [stored[index] for index in wanted if index < len(stored)]
        if repeated := [name for name in names if stored.count(name) > 1]:
            raise InputError(f"{self.location} has two columns named {repeated[0]!r}. Rename one.")
        held, count = [], 0
        for index, source in enumerate(sources):
            with _opened(source.location) as file:
                row, groups = span.line, range(len(source.groups))[span.start : span.end]
                for batch in file.iter_batches(size, groups, names, use_threads=False):
                    lines, row = np.arange(row, row + len(batch)), row + len(batch)
                    if source.deleted is not None:
                        kept = ~np.isin(lines - 1, source.deleted)
                        batch, lines = batch.filter(kept), lines[kept]
                    held.append((batch, lines + (index << POSITION_BITS)))
                    if (count := count + len(batch)) >= size // 2:
                        yield self._cells(held, wanted, sources)
                        held, count = [], 0
        if count:
            yield self._cells(held, wanted, sources)

    def _cells(self, held: list[tuple[pa.RecordBatch, np.ndarray]], wanted: Sequence[int], files: list[Self]) -> Cells:
        batches, positions = zip(*held, strict=True)
        table, lines, own = _flat(pa.Table.from_batches(batches)), np.concatenate(positions), len(self.schema)
        columns = {
            index: table[self.schema[index].name].combine_chunks()
            if index < own
            else pa.array([file.partition[index - own] for file in files], pa.string()).take(lines >> POSITION_BITS)
            for index in wanted
        }
        return Cells(columns, lines)
