"""The records and cells of delimited text, as the csv module reads them."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mccr_dist.ratings import limits

csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_BYTES))


@dataclass(frozen=True)
class Dialect:
    """`width` is the number of cells in a row, or 0 where it is not yet known."""

    delimiter: str = ","
    quoted: bool = True
    width: int = 0

    @property
    def mark(self) -> str:
        """The parsers take one character, so a longer delimiter is replaced by the unit separator."""
        return self.delimiter if len(self.delimiter) == 1 else "\x1f"

    def cells(self, record: str) -> list[str] | None:
        """The trimmed cells of one record; None where a quote is not closed."""
        if not (self.quoted and '"' in record):
            return [cell.strip() for cell in record.split(self.delimiter)]
        cells = self._record([record.replace(self.delimiter, self.mark)], 0)[0]
        return cells and [cell.replace(self.mark, self.delimiter).strip() for cell in cells]

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        """The ends of the whole records, and whether all are as RFC 4180 has them.

        A line that starts no valid record stands alone, so a quote that is never closed spoils no other row.
        """
        letters = data.decode("latin-1").replace(self.delimiter, self.mark)
        lines = letters.replace("\r\n", "\n").replace("\r", " ").split("\n")[:-1]
        last_lines, at, regular = [], 0, True
        while at < len(lines):
            height = 1
            if self.quoted and '"' in lines[at]:
                cells, height, standard = self._record(lines, at)
                if cells is None:
                    if at + height == len(lines) and not final and len(data) - newlines[at] < limits.RECORD_BYTES:
                        break  # the closing quote may be in the next block
                    height = 1
                regular &= standard
            at += height
            last_lines.append(at - 1)
        return newlines[last_lines], regular

    def _record(self, lines: Sequence[str], at: int) -> tuple[list[str] | None, int, bool]:
        """The cells of the record that starts at a line, the lines that were read, and whether it is standard."""
        readings, reach = [], 1
        for respell in (str, _unescaped, self._requoted):
            rest = map(respell, map(lines.__getitem__, range(at, len(lines))))
            reader = csv.reader(rest, delimiter=self.mark, skipinitialspace=self.mark != " ", strict=True)
            with suppress(csv.Error):
                readings.append((cells := next(reader), reader.line_num, respell is str))
                if self.width in (0, len(cells)):
                    return readings[-1]
            reach = max(reach, reader.line_num)
        return readings[0] if readings else (None, reach, False)

    def _requoted(self, line: str) -> str:
        """With the text or spaces after a closing quote moved inside it."""
        mark = re.escape(self.mark)
        cell = rf'((?:^|{mark}) *"(?:[^"]|"")*+|(?=" +(?:{mark}|\r?$)))"([^{mark}\r\n]*)'
        return re.sub(cell, lambda found: found[1] + found[2].replace('"', '""') + '"', line)


def _unescaped(line: str) -> str:
    r"""With Spark's `\"` as `""`."""
    return re.sub(r'(?<!\\)((?:\\\\)*+)\\"', r'\1""', line)
