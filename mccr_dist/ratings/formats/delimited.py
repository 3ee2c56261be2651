"""CSV, TSV and RecBole's `.inter`."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from mccr_dist.ratings import limits, text
from mccr_dist.ratings.formats.base import Cells, TextSource
from mccr_dist.ratings.formats.quoting import record_pattern, split_quoted
from mccr_dist.ratings.text import Block, Span, decode, is_utf8

_BOM = "\ufeff"
_MOST_THREADS = 4


def split_cells(record: str, delimiter: str, quoted: bool) -> list[str] | None:
    """The trimmed cells of one record; None where its quotes do not pair up."""
    if not (quoted and '"' in record):
        return [cell.strip() for cell in record.split(delimiter)]
    if not record_pattern(delimiter).fullmatch(record.encode()):
        return None
    if csv.field_size_limit() < limits.RECORD_BYTES:
        csv.field_size_limit(limits.RECORD_BYTES)
    try:
        return [
            cell.strip() for cell in next(csv.reader([record], delimiter=delimiter, skipinitialspace=delimiter != " "))
        ]
    except csv.Error:  # a carriage return in the middle of a line
        return None


@dataclass(frozen=True)
class Delimited(TextSource):
    """Arrow parses the regular rows. The few others go one by one through `split_cells`, which has the last word."""

    format = "csv"
    delimiter: str = ","
    quoted: bool = True
    has_header: bool = True
    first_line: int = 1
    quotes_all_text: bool = False  # as R writes; a bare NA is then a missing value, even among ids

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        return split_quoted(data, newlines, final, self.delimiter) if self.quoted else (newlines, True)

    def read(self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = ()) -> Iterator[Cells]:
        """Arrow parses without the interpreter lock, so a few blocks are parsed ahead."""
        threads = min(pa.cpu_count(), _MOST_THREADS)
        ahead: deque[Future[Cells]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for block in self.blocks(span, text.BLOCK_BYTES):
                ahead.append(pool.submit(self.parse, block, wanted, repetitive))
                if len(ahead) > threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def parse(self, block: Block, wanted: Sequence[int], repetitive: Sequence[int]) -> Cells:
        skip = int(np.searchsorted(block.lines, self.first_line))
        block = replace(block, bounds=block.bounds[skip:], lines=block.lines[skip:])
        return replace(self._parse(block, wanted, repetitive), warnings=self._swallowed_rows(block))

    def _swallowed_rows(self, block: Block) -> frozenset[str]:
        """Two stray quotes can make one valid cell of the rows between them."""
        marks, mark = len(self.names) - 1, self.delimiter.encode()
        several_lines = np.diff(block.lines, append=block.next_line) > 1
        for at in np.flatnonzero(several_lines & (marks > 1)).tolist():
            record = block.record(at)
            if record.count(mark) >= 2 * marks and all(line.count(mark) == marks for line in record.splitlines()):
                return frozenset(
                    {
                        f"A quoted cell on line {block.lines[at]:,} of {self.location.name} runs over lines that look "
                        "like rows. If quotes are plain text in this file, set input.quoted to false."
                    }
                )
        return frozenset()

    def _parse(self, block: Block, wanted: Sequence[int], repetitive: Sequence[int]) -> Cells:
        parsed = self._parse_regular(block, wanted, repetitive) if block.regular and len(block.lines) else None
        if parsed is None:
            return self._parse_each(block.texts(), wanted)
        columns, rows = parsed
        if len(rows) == len(block.lines):
            return Cells(columns, block.lines)
        left = np.ones(len(block.lines), bool)
        left[rows] = False
        rest = self._parse_each(
            ((int(block.lines[at]), decode(block.record(at))) for at in np.flatnonzero(left).tolist()), wanted
        )
        if not len(rest.lines):
            return Cells(columns, block.lines[rows], rest.broken)
        lines = np.concatenate([block.lines[rows], rest.lines])
        order = np.argsort(lines, kind="stable")
        merged = {i: pa.concat_arrays([columns[i].cast(pa.string()), rest.columns[i]]).take(order) for i in wanted}
        return Cells(merged, lines[order], rest.broken)

    def _parse_regular(
        self, block: Block, wanted: Sequence[int], repetitive: Sequence[int]
    ) -> tuple[dict[int, pa.Array], np.ndarray] | None:
        """The columns of the rows that need no second look, and which rows those are."""
        data = pa.py_buffer(block.data)[block.bounds[0] : block.bounds[-1]]
        if not is_utf8(block.data):
            data = pa.py_buffer(decode(data.to_pybytes()).encode())
        uneven: list[int] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            uneven.append(row.number - 1)
            return "skip"

        coded = pa.dictionary(pa.int32(), pa.string())
        table = arrow_csv.read_csv(
            data,
            arrow_csv.ReadOptions(
                column_names=[str(i) for i in range(len(self.names))], use_threads=False, block_size=len(data) + 1
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if self.quoted else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                include_columns=[str(i) for i in wanted],
                column_types={str(i): coded if i in repetitive else pa.string() for i in wanted},
                check_utf8=False,
                null_values=["NA"],
                strings_can_be_null=self.quotes_all_text,
                quoted_strings_can_be_null=False,
            ),
        )
        if table.num_rows + len(uneven) != len(block.lines):  # Arrow also ends a row at a lone carriage return
            return None
        rows = np.delete(np.arange(len(block.lines)), uneven)
        columns = {i: _trimmed(table[str(i)]) for i in wanted}
        # An empty row and a repeated header show in any column; two are enough to leave few false alarms.
        doubtful = self._blank_or_name(columns, wanted[0])
        if doubtful.true_count and len(wanted) > 1:
            doubtful = pc.and_(doubtful, self._blank_or_name(columns, wanted[1]))
        if doubtful.true_count:
            keep = pc.invert(doubtful)
            return {i: column.filter(keep) for i, column in columns.items()}, rows[keep.to_numpy(zero_copy_only=False)]
        return columns, rows

    def _blank_or_name(self, columns: dict[int, pa.Array], index: int) -> pa.Array:
        name = self.names[index]
        return pc.is_in(columns[index], pa.array(["", None, name, _BOM + name, f'{_BOM}"{name}"']))

    def _parse_each(self, records: Iterable[tuple[int, str]], wanted: Sequence[int]) -> Cells:
        rows: list[list[str | None]] = []
        lines, broken = [], []
        width = len(self.names)
        for line, record in records:
            cells = split_cells(record.removeprefix(_BOM), self.delimiter, self.quoted)
            if cells is None:
                broken.append((line, "a quote is not closed"))
            elif not any(cells) or cells == ["\x1a"] or (self.has_header and tuple(cells) == self.names):
                continue
            elif len(cells) < width and any(self.names[len(cells) :]):
                broken.append((line, f"too few cells: {len(cells)} of {width}"))
            elif any(cells[width:]):
                broken.append((line, f"too many cells: {len(cells)} for {width} columns"))
            else:
                if self.quotes_all_text and "NA" in cells:
                    marked = split_cells(record.replace('"NA"', '"quoted"'), self.delimiter, self.quoted) or cells
                    cells = ["" if mark == "NA" else cell for cell, mark in zip(cells, marked, strict=False)]
                rows.append([cells[index] if index < len(cells) else "" for index in wanted])
                lines.append(line)
        return Cells.of_rows(wanted, rows, lines, broken)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"delimiter": self.delimiter, "header": self.has_header}


def _trimmed(column: pa.ChunkedArray) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, pc.utf8_trim_whitespace(array.dictionary), safe=False)
    return pc.utf8_trim_whitespace(array) if _may_be_padded(array) else array


def _may_be_padded(cells: pa.Array) -> bool:
    """False where every cell starts and ends with visible ASCII, which is much quicker to tell than to trim."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1)
    if not len(cells) or not bounds[-1]:
        return False
    signed = np.frombuffer(data, np.int8, bounds[-1])
    return min(signed.take(bounds[:-1], mode="clip").min(), signed.take(bounds[1:] - 1, mode="clip").min()) <= ord(" ")
