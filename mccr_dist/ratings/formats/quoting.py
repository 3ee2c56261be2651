"""Where the records of a delimited file end, given that a quoted cell may hold newlines."""

import re
from functools import cache

import numpy as np

from mccr_dist.ratings import limits

_QUOTE = ord('"')


@cache
def record_pattern(delimiter: str) -> re.Pattern[bytes]:
    """One record. Text may follow a closing quote only where the cell is on one line.

    So a quote that is never closed spoils its own line, and does not swallow the rows up to the next quote.
    """
    d = re.escape(delimiter).encode()
    padding = b"" if delimiter == " " else b" *+"
    quoted = padding + rb'"(?:[^"]++|"")*+"' + padding + rb"(?=" + d + rb"|\r?\n)"
    quoted_then_text = padding + rb'"(?:[^"\n]++|"")*+"[^\n' + d + b"]*+"
    bare = b"(?!" + padding + rb'")[^\n' + d + b"]*+"
    cell = b"(?>" + b"|".join([bare, quoted, quoted_then_text]) + b")"
    return re.compile(cell + b"(?:" + d + cell + rb")*+\r?\n")


def split_quoted(data: bytes, newlines: np.ndarray, final: bool, delimiter: str) -> tuple[np.ndarray, bool]:
    """The ends of the whole records, and whether all their quotes are as RFC 4180 has them."""
    if not len(newlines) or b'"' not in data:
        return newlines, True
    view = np.frombuffer(data, np.uint8)[: newlines[-1]]
    quotes = np.flatnonzero(view == _QUOTE)
    edges = np.zeros(256, bool)
    edges[[ord(delimiter), _QUOTE, ord("\n")]] = True
    after = quotes[1::2] + 1
    after += (view[after] == ord("\r")) & (view.take(after + 1, mode="clip") == ord("\n"))
    # The byte "before" offset 0 is the last of the view, which is a newline.
    if edges[view[quotes[::2] - 1]].all() and edges[view[after]].all():
        ends = newlines[np.searchsorted(quotes, newlines) % 2 == 0]
        bounds = np.concatenate([[0], ends, [len(view)]])
        if np.diff(bounds).max() <= limits.RECORD_BYTES and not (final and len(quotes) % 2):
            return ends, True
    return split_one_by_one(data, final, delimiter), False


def split_one_by_one(data: bytes, final: bool, delimiter: str) -> np.ndarray:
    """The plain version of `split_quoted`, for any data. A line that starts no record is a record of its own."""
    match = record_pattern(delimiter).match
    ends, start = [], 0
    while line_end := data.find(b"\n", start) + 1:
        if data.find(b'"', start, line_end) < 0:
            start = line_end
        elif found := match(data, start, start + limits.RECORD_BYTES):
            start = found.end()
        elif final or len(data) - start >= limits.RECORD_BYTES:
            start = line_end
        else:
            break  # the closing quote may be in the next block
        ends.append(start)
    return np.array(ends, np.int64)
