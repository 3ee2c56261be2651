"""Finding the delimiter and the header row of a delimited file."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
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
    readings = {mark: _rows(head, mark, settings.quoted) for mark in settings.delimiter or _DELIMITERS}

    def named(row: _Row) -> int:
        return 0 if settings.header is False else score(row.cells[: limits.COLUMNS])

    def merit(mark: str) -> tuple[bool, int, bool, int, int]:
        width, count = _usual_width(readings[mark])
        best = max((named(row) for row in readings[mark][: limits.TITLE_ROWS + 1] if len(row.cells) > 1), default=0)
        return width > 1 and mark != " ", best, width > 1, count, -_DELIMITERS.find(mark)

    delimiter = max(readings, key=merit)
    rows = readings[delimiter]
    if not rows:
        return Delimited(text.location, (), text, encoding)
    width = _usual_width(rows)[0]
    first = max(rows[: limits.TITLE_ROWS + 1], key=lambda row: (named(row), len(row.cells) == width))
    has_header = settings.header
    if has_header is None:
        by_position = isinstance(settings.columns.user, int) and isinstance(settings.columns.item, int)
        has_header = (
            named(first) > 1 or _looks_like_names(first, rows, by_position) or (named(first) > 0 and not by_position)
        )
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
    lines = head.split(b"\n", 50 * _ROWS)[:-1]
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


def _looks_like_names(first: _Row, rows: list[_Row], by_position: bool) -> bool:
    """A header holds no numbers. Where the columns are given by position, it must also stand above some."""
    if any(_NUMBER.fullmatch(cell) for cell in first.cells):
        return False
    below = [row.cells for row in rows if row.line > first.line and len(row.cells) == len(first.cells)]
    columns = zip(first.cells, *below, strict=True)
    return not by_position or any(name and cells and all(map(_NUMBER.fullmatch, cells)) for name, *cells in columns)
