"""The file formats, recognised by content and never by name."""

import re

from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import limits
from mccr_dist.ratings.formats.base import SAMPLE_BYTES, Cells, Source
from mccr_dist.ratings.formats.header import HeaderScore, sniff_delimited
from mccr_dist.ratings.formats.parquet import Parquet
from mccr_dist.ratings.formats.records import JsonLines, PythonDicts, Records, Snap
from mccr_dist.ratings.text import UTF8, Text, decode, is_utf8, read_head, sniff_text
from mccr_dist.store import Location

__all__ = ["Cells", "Source", "open_source"]

_RECORDS: dict[str, type[Records]] = {"jsonl": JsonLines, "python-dicts": PythonDicts, "snap": Snap}
_LINE_STARTS = {
    "jsonl": re.compile(r'\{\s*"'),
    "python-dicts": re.compile(r"\{\s*[ub]?'"),
    "snap": re.compile(r"[A-Za-z_][\w/.-]* ?:(\s|$)"),
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"SQLite format": "a SQLite database. Export the ratings as CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def open_source(location: Location, settings: InputSettings, score: HeaderScore) -> Source:
    """Recognise one file from its start. An empty file has no names."""
    with location.open() as file:
        magic = file.read(32)
    if settings.format == "parquet" or (settings.format is None and magic.startswith(b"PAR1")):
        return Parquet.sniff(location)
    for mark, what in _OTHER_FILES.items():
        if magic.startswith(mark):
            raise InputError(f"{location} is {what}.")
    text = sniff_text(location, magic, settings.encoding)
    head = _whole_lines(text, settings)
    encoding = text.encoding or (UTF8 if is_utf8(head) else "latin-1")
    kind = settings.format or _recognise(head)
    if kind == "csv":
        return sniff_delimited(text, encoding, head, settings, score)
    criteria = settings.criteria.values() if isinstance(settings.criteria, dict) else settings.criteria or ()
    source = _RECORDS[kind](location, (), text, encoding).with_names([c for c in criteria if isinstance(c, str)])
    if not source.names and head.strip(b"{} \t\r\n"):
        raise InputError(
            f"No record at the start of {location} can be read as {kind}. Check the file and input.format."
        )
    return source


def _whole_lines(text: Text, settings: InputSettings) -> bytes:
    """The start of the file, if it is text of a kind that can be read."""
    size = SAMPLE_BYTES
    head = read_head(text, size)
    if head.startswith(b"PAR1") and text.compression:
        raise InputError(f"{text.location} is a Parquet file inside {text.compression}. Unpack it first.")
    if head[257:262] == b"ustar":
        raise InputError(f"{text.location} is a tar archive. Unpack it, and give the ratings file in it.")
    if len(_CONTROL.findall(head[:4096])) > max(2, len(head[:4096]) // 20):
        raise InputError(
            f"{text.location} is neither Parquet nor text. Give CSV, JSON Lines or Parquet, or set input.encoding."
        )
    if settings.format is None and re.match(rb'\s*(\[\s*[\[{\]]|\{\s*\n\s*")', head):
        raise InputError(
            f"{text.location} is one JSON document, not JSON Lines. Write a rating a line, as `jq -c '.[]'` does."
        )
    if settings.format is None and re.match(rb"\s*<(!doctype|html|\?xml)", head, re.IGNORECASE):
        raise InputError(f"{text.location} is a web page or XML. Download the ratings again, as CSV or JSON Lines.")
    if len(head) >= size - 3 and head.count(b"\n") < 3:
        size = limits.RECORD_BYTES + 4
        head = read_head(text, size)
    if len(head) < size - 3:
        return head + b"\n"
    if b"\n" not in head:
        raise InputError(
            f"The first line of {text.location} is longer than the limit of {limits.RECORD_BYTES >> 20} MiB. "
            "Give a file with one rating a line."
        )
    return head[: head.rfind(b"\n") + 1]


def _recognise(head: bytes) -> str:
    lines = [line for line in map(str.strip, decode(head).split("\n", 400)[:400]) if line]
    counts = {kind: sum(bool(start.match(line)) for line in lines) for kind, start in _LINE_STARTS.items()}
    kind = max(counts, key=counts.__getitem__)
    return kind if 2 * counts[kind] > len(lines) else "csv"
