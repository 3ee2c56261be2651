"""From stored bytes to blocks of whole records in UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mccr_dist.errors import InputError
from mccr_dist.ratings import limits
from mccr_dist.store import Location

BLOCK_BYTES = 4 << 20
UTF8 = "utf-8"

_COMPRESSIONS: dict[str, tuple[tuple[bytes, ...], Callable[[Any], Any]]] = {
    "gzip": ((b"\x1f\x8b",), gzip.open),
    "bz2": (tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY", b"\x17rE")), bz2.open),
    "zstd": ((b"\x28\xb5\x2f\xfd",), lambda file: pa.CompressedInputStream(file, "zstd")),
    "xz": ((b"\xfd7zXZ\x00",), lzma.open),
}

# Bytes that are not UTF-8 are Latin-1 as Windows writes it. Deciding byte by byte makes the result independent of
# where in a file the first accent comes.
_WESTERN = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]
_AS_LATIN1 = "mccr-latin-1"


def _as_latin1(error: Any) -> tuple[str, int]:
    return _WESTERN[error.object[error.start]], error.start + 1


codecs.register_error(_AS_LATIN1, _as_latin1)


@dataclass(frozen=True)
class Text:
    """How a text file is stored. An `encoding` of None is UTF-8 with any other bytes read as Latin-1."""

    location: Location
    compression: str | None = None
    encoding: str | None = None
    old_mac_lines: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether reading can start at any record's byte offset."""
        return not (self.compression or self.encoding or self.old_mac_lines)


@dataclass(frozen=True)
class Span:
    """A run of whole records: bytes of a text file, or row groups of a Parquet file. `line` numbers the first."""

    start: int = 0
    end: int | None = None
    line: int = 1


@dataclass(frozen=True)
class Block:
    """Whole records. Record i is `data[bounds[i] : bounds[i + 1]]`, and starts on line `lines[i]`."""

    data: bytes
    bounds: np.ndarray
    lines: np.ndarray
    next_line: int
    regular: bool

    def record(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]]

    def texts(self) -> Iterator[tuple[int, str]]:
        bounds = self.bounds.tolist()
        for line, start, end in zip(self.lines.tolist(), bounds, bounds[1:], strict=False):
            yield line, decode(self.data[start:end])


# Given data that starts with a record, the offsets after its newlines, and whether the file ends with it: the offsets
# after its whole records, and whether they are regular enough for the format's fast parser.
Splitter = Callable[[bytes, np.ndarray, bool], tuple[np.ndarray, bool]]


def decode(data: bytes) -> str:
    return data.decode(UTF8, _AS_LATIN1)


def is_utf8(data: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def sniff_text(location: Location, magic: bytes, encoding: str | None) -> Text:
    """Find the compression, the encoding and the line ends from the first bytes."""
    compression = next((name for name, (marks, _) in _COMPRESSIONS.items() if magic.startswith(marks)), None)
    with _opened(Text(location, compression)) as read:
        head = read(1 << 16)
    if encoding is None and not (found := json.detect_encoding(head[:4])).startswith(UTF8):
        encoding = found
    return Text(location, compression, encoding, b"\r" in head and b"\n" not in head)


@contextmanager
def _opened(text: Text, start: int = 0) -> Iterator[Callable[[int], bytes]]:
    with text.location.open() as file:
        file.seek(start)
        stream = _COMPRESSIONS[text.compression][1](file) if text.compression else file
        try:
            if text.encoding or text.old_mac_lines:
                errors = "strict" if text.encoding else _AS_LATIN1
                reader = io.TextIOWrapper(stream, text.encoding or UTF8, errors, None if text.old_mac_lines else "")
                yield lambda size: reader.read(size).encode()
            else:
                yield stream.read
        except UnicodeError as error:
            raise InputError(
                f"{text.location} is not {text.encoding} text ({error}). Set input.encoding to the one that it has."
            ) from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if not text.compression:
                raise
            raise InputError(
                f"{text.location} is a damaged or incomplete {text.compression} file ({error}). Copy it again."
            ) from error


def read_head(text: Text, size: int) -> bytes:
    with _opened(text) as read:
        return read(size).removeprefix(codecs.BOM_UTF8)


def read_blocks(text: Text, span: Span, split: Splitter, block_bytes: int) -> Iterator[tuple[Block, Span]]:
    """The records of a span, a block at a time, each with the span of what follows it."""
    offset, line, data, final = span.start, span.line, b"", False
    with _opened(text, span.start) as read:
        if offset == 0 and (data := read(min(3, span.end or 3))).startswith(codecs.BOM_UTF8):
            offset, data = 3, data[3:]
        while not final:
            wanted = max(block_bytes, len(data))
            more = read(wanted if span.end is None else max(0, min(wanted, span.end - offset - len(data))))
            final = not more
            data += more or (b"\n" if data and not data.endswith(b"\n") else b"")
            newlines = np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1
            ends, regular = split(data, newlines, final)
            bounds = np.append(0, ends)
            one_line_each = len(ends) == len(newlines)
            lines = line + (np.arange(len(bounds)) if one_line_each else np.searchsorted(newlines, bounds, "right"))
            # A splitter may hold back a record's worth of data while it looks for a closing quote.
            too_long = np.append(np.diff(bounds), (len(data) - bounds[-1]) // 2) > limits.RECORD_BYTES
            if too_long.any():
                raise InputError(
                    f"The record on line {lines[too_long.argmax()]:,} of {text.location} is longer than the limit of "
                    f"{limits.RECORD_BYTES >> 20} MiB. Remove it, or check input.format."
                )
            if len(ends):
                used, line = int(bounds[-1]), int(lines[-1])
                offset += used
                yield Block(data, bounds, lines[:-1], line, regular), Span(offset, span.end, line)
                data = data[used:]
