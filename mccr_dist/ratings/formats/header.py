"""Finding the delimiter and the header row of a delimited file."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import limits
from mccr_dist.ratings.formats.delimited import Delimited, split_cells
from mccr_dist.ratings.formats.quoting import split_one_by_one
from mccr_dist.ratings.text import Text, decode

# How many of the needed columns a row names.
HeaderScore = Callable[[Sequence[str]], int]

_DELIMITERS = ",\t;| "
_NUMBER = re.compile(r"[-+]?\d+([.,/]\d+)?")
_ROWS = 4 * limits.TITLE_ROWS


@dataclass(frozen=True)
class _Row:
    line: int
    next_line: int
    cells: list[str]
    quotes: int


def sniff_delimited(text: Text, encoding: str, head: bytes, settings: InputSettings, score: HeaderScore) -> Delimited:
    """The reading under which a row names the most columns, or else under which the most rows are equally wide."""

    def named(row: _Row) -> int:
        wordy = [cell for cell in row.cells[: limits.COLUMNS] if not _NUMBER.fullmatch(cell)]
        return 0 if settings.header is False else score(wordy)

    readings: dict[str, list[_Row]] = {}
    for mark in settings.delimiter or _DELIMITERS:
        rows = readings[mark] = _rows(head, mark, settings.quoted)
        if rows and named(rows[0]) > 1 and len(rows[0].cells) == _usual_width(rows)[0]:
            readings = {mark: rows}
            break

    def merit(mark: str) -> tuple[bool, int, bool, int, bool]:
        width, count = _usual_width(readings[mark])
        best = max((named(row) for row in readings[mark][: limits.TITLE_ROWS + 1] if len(row.cells) > 1), default=0)
        return width > 1 and mark != " ", best, width > 1, count, mark == "\t"

    delimiter = max(readings, key=merit) if len(readings) > 1 else mark
    rows = readings[delimiter]
    if not rows:
        if re.search(rb"\w", head):
            raise InputError(
                f"No row at the start of {text.location} can be read. Check input.format and input.quoted."
            )
        return Delimited(text.location, (), text, encoding)
    width = _usual_width(rows)[0]
    first = max(_possible_headers(rows, width), key=lambda row: (named(row), len(row.cells) == width))
    by_position = isinstance(settings.columns.user, int) and isinstance(settings.columns.item, int)
    has_header = _is_header(first, rows, named(first), by_position) if settings.header is None else settings.header
    if max(len(first.cells), width) > limits.COLUMNS:
        raise InputError(f"{text.location} has more than the limit of {limits.COLUMNS:,} columns. Export fewer.")
    if has_header:
        names, line = tuple(first.cells), first.next_line
        below = [row.cells for row in rows if row.line >= line]
        # R's write.table names no column for the row labels that it writes first.
        if width == len(names) + 1 and all(cells[0] == str(n) and cells[-1] for n, cells in enumerate(below, 1)):
            names = ("", *names)
    else:
        names, line = tuple(f"column_{n}" for n in range(1, width + 1)), 1
    quotes_all_text = has_header and settings.quoted and first.quotes >= 2 * len(first.cells)
    return Delimited(
        text.location, names, text, encoding, delimiter, settings.quoted, has_header, line, quotes_all_text
    )


def _rows(head: bytes, delimiter: str, quoted: bool) -> list[_Row]:
    lines = head.split(b"\n", 5 * _ROWS)[:-1]
    records = [line + b"\n" for line in lines]
    if quoted:
        data = b"".join(records)
        ends = split_one_by_one(data, True, delimiter).tolist()
        records = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    rows: list[_Row] = []
    line = 1
    for record in records:
        cells = split_cells(decode(record), delimiter, quoted)
        next_line = line + record.count(b"\n")
        if cells and any(cells):
            rows.append(_Row(line, next_line, cells, record.count(b'"')))
        if len(rows) == _ROWS:
            break
        line = next_line
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _possible_headers(rows: list[_Row], width: int) -> Iterator[_Row]:
    """The rows down to the first that looks like data, which must never be passed over as a title."""
    for row in rows[: limits.TITLE_ROWS + 1]:
        yield row
        filled = [cell for cell in row.cells if cell]
        if len(row.cells) == width and len(filled) >= min(3, width) and any(map(_NUMBER.fullmatch, filled)):
            return


def _is_header(first: _Row, rows: list[_Row], named: int, by_position: bool) -> bool:
    """A header has known names or no numbers. With columns given by position, unknown names must head some numbers."""
    if any(_NUMBER.fullmatch(cell) for cell in first.cells):
        return named > 0 and not by_position
    if named > 1 or not by_position:
        return True
    below = [row.cells for row in rows if row.line > first.line and len(row.cells) == len(first.cells)]
    columns = zip(first.cells, *below, strict=True)
    return any(name and cells and all(map(_NUMBER.fullmatch, cells)) for name, *cells in columns)
