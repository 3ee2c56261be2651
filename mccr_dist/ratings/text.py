"""From stored bytes to blocks of whole records in UTF-8."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xopen import xopen

from mccr_dist.errors import InputError, MccrError
from mccr_dist.ratings import limits
from mccr_dist.store import Location

BLOCK_BYTES = 4 << 20
UTF8 = "utf-8"
_COMPRESSIONS = {"IGzipFile": "gzip", "GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "xz", "ZstdFile": "zstd"}


@dataclass(frozen=True)
class Text:
    """How a text file is stored. An `encoding` of None is UTF-8 or Latin-1."""

    compression: str | None = None
    encoding: str | None = None
    old_mac_lines: bool = False


@dataclass(frozen=True)
class Span:
    """A run of whole records: bytes of a text file, or row groups of a Parquet file. `line` numbers the first."""

    start: int = 0
    end: int | None = None
    line: int = 1


@dataclass(frozen=True)
class Block:
    """Whole records as bytes, the line on which each starts, and whether they suit the format's fast parser."""

    records: pa.Array
    lines: np.ndarray
    regular: bool

    def texts(self, rows: Any = slice(None)) -> Iterator[tuple[int, str]]:
        records = self.records[rows] if isinstance(rows, slice) else self.records.take(rows)
        return zip(self.lines[rows].tolist(), map(decode, records.to_pylist()), strict=True)


# Given data that starts with a record, the offsets after its newlines, and whether the file ends with it: the offsets
# after its whole records, and whether they are regular.
Splitter = Callable[[bytes, np.ndarray, bool], tuple[np.ndarray, bool]]


def decode(data: bytes) -> str:
    """Valid UTF-8 is never changed, and any other byte is Windows-1252, so it does not matter how a file is cut."""
    return data.decode(UTF8, "mccr-windows-1252")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("mccr-windows-1252", _as_windows_1252)


def is_utf8(data: bytes) -> bool:
    try:
        records_of(data, np.array([0, len(data)])).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def records_of(data: bytes, bounds: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def line_ends(data: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1


@contextmanager
def _opened(location: Location, text: Text, start: int = 0) -> Iterator[tuple[Callable[[int], bytes], str | None]]:
    """A function that reads so many bytes or characters, and the file's compression."""
    file: Any
    with location.open() as file:
        file.raw.name = ""  # or xopen would go by the name, and not by the content
        file.seek(start)
        stream: Any = file if start else xopen(file, "rb", threads=0)
        compression = _COMPRESSIONS.get(type(getattr(stream, "raw", stream)).__name__)
        letters: Any = text.encoding and io.TextIOWrapper(stream, text.encoding, newline="")

        def read(size: int) -> bytes:
            try:
                data = letters.read(size).encode() if letters else stream.read(size)
                return data.replace(b"\r", b"\n") if text.old_mac_lines else data
            except UnicodeError as error:
                problem = f"is not {text.encoding} text ({error}). Set input.encoding to the one that it has."
            except Exception as error:  # each codec has errors of its own
                if not compression or isinstance(error, MccrError | MemoryError):
                    raise
                problem = f"is a damaged or incomplete {compression} file ({error}). Copy it again."
            raise InputError(f"{location} {problem}")

        yield read, compression


def read_head(location: Location, text: Text, size: int) -> tuple[bytes, str | None]:
    """The start of a file, and its compression."""
    with _opened(location, text) as (read, compression):
        return read(size).removeprefix(codecs.BOM_UTF8), compression


def text_of(head: bytes, compression: str | None, encoding: str | None) -> Text:
    encoding = encoding or (None if (found := json.detect_encoding(head[:4])).startswith(UTF8) else found)
    return Text(compression, encoding, b"\r" in head and b"\n" not in head)


def read_blocks(
    location: Location, text: Text, span: Span, split: Splitter, size: int, by_line: bool = True
) -> Iterator[tuple[Block, Span]]:
    """The records of a span, a block at a time, each with the span after it. They are numbered `by_line` or in turn."""
    offset, line, final = span.start, span.line, False
    with _opened(location, text, span.start) as (read, _):
        data = b"" if offset else read(min(3, span.end or 3))
        if data.startswith(codecs.BOM_UTF8):
            offset, data = 3, data[3:]
        while not final:
            wanted = max(size, len(data))
            more = read(wanted if span.end is None else max(0, min(wanted, span.end - offset - len(data))))
            final = len(more) < wanted
            data += more + b"\n" * final
            # Empty lines at the end wait for the next record, and so count towards its length.
            filled = data[: data.find(b"\n", len(data.rstrip())) + 1 or None]
            ends, regular = split(filled, newlines := line_ends(filled), final)
            bounds = np.append(0, ends)
            in_turn = len(ends) == len(newlines) or not by_line
            lines = line + (np.arange(len(bounds)) if in_turn else np.searchsorted(newlines, bounds, "right"))
            # A splitter may hold back a record's worth of data while it looks for a closing quote.
            if (too_long := np.append(np.diff(bounds), (len(data) - bounds[-1]) // 2) > limits.RECORD_BYTES).any():
                raise InputError(
                    f"The record or run of empty lines at {'line' if by_line else 'record'} "
                    f"{lines[too_long.argmax()]:,} of {location} is longer than the limit of "
                    f"{limits.RECORD_BYTES >> 20} MiB. Remove it, or check input.format."
                )
            if len(ends):
                offset, line = offset + int(ends[-1]), int(lines[-1])
                yield Block(records_of(data, bounds), lines[:-1], regular), Span(offset, span.end, line)
                data = data[ends[-1] :]
