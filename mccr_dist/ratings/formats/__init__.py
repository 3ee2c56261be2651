"""The file formats, recognised by content and never by name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mccr_dist.config.input import NO_COLUMN, InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import limits
from mccr_dist.ratings.formats.base import POSITION_BITS, SAMPLE_BYTES, Cells, Source
from mccr_dist.ratings.formats.delimited import Delimited
from mccr_dist.ratings.formats.dialect import Dialect
from mccr_dist.ratings.formats.header import HeaderScore, continues, sniff_delimited
from mccr_dist.ratings.formats.parquet import Parquet
from mccr_dist.ratings.formats.records import Feed, JsonArray, JsonLines, PythonDicts, Records, Snap
from mccr_dist.ratings.text import UTF8, Text, decode, is_utf8, read_head, text_of
from mccr_dist.store import Location, SourceFile
from mccr_dist.store.inputs import data_files

__all__ = ["POSITION_BITS", "Cells", "Source", "open_sources"]

_RECORDS: dict[str, type[Records]] = {"json": JsonArray, "jsonl": JsonLines, "python-dicts": PythonDicts, "snap": Snap}
_RECORDS["xml"] = Feed
_DOCUMENTS = {"json": rb"\s*\[\s*[{\]]", "xml": rb"(?s)\s*(<[?!][^>]*>\s*)*+<(rss|feed)\b"}
_LINE_STARTS = {"jsonl": r'\{\s*"', "python-dicts": r"\{\s*[ub]?'", "snap": r"[A-Za-z_][\w/.-]* ?:(\s|$)"}
_OTHER_FILES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"SQLite format": "a SQLite database. Export the ratings as CSV",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?s).{257}ustar": "a tar archive. Unpack it, and give the ratings file in it",
}
_OTHER_TEXT = {
    rb'\s*(\[\s*\[|\{\s*\n\s*")': "one JSON document, but no array of records. Write one, as `jq .FIELD` does",
    rb"\s*(```|//|#).*\n\s*\[\s*\{": "a JSON array below a comment or a code fence. Remove all that is not JSON",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML. Download or export it as CSV, TSV or JSON Lines",
}


def open_sources(
    files: Sequence[SourceFile], settings: InputSettings, score: HeaderScore
) -> Iterator[tuple[Source, int]]:
    """Recognise each file from its start, and give its size. An empty file has no names."""
    earlier: Source | None = None
    for file, member in data_files(files):
        head, compression = read_head(file.location, Text(), SAMPLE_BYTES)
        if member or settings.format == "parquet" or (settings.format is None and head.startswith(b"PAR1")):
            if compression:
                raise InputError(f"{file.location} is a Parquet file inside {compression}. Unpack it first.")
            yield Parquet.sniff(file.location, member), file.size
        else:
            source = _open_text(
                file.location, text_of(head, compression, settings.encoding), head, settings, score, earlier
            )
            earlier = source if source.has_rows else earlier
            yield source, file.size


def _open_text(
    location: Location, text: Text, head: bytes, settings: InputSettings, score: HeaderScore, earlier: Source | None
) -> Source:
    _refuse(location, head, _OTHER_FILES)
    if text != Text(text.compression):
        head = read_head(location, text, SAMPLE_BYTES)[0]
    control = re.findall(rb"[\x00-\x08\x0e-\x19]", head[:4096])
    if len(control) > max(2, len(head[:4096]) // 20) and (b"\0" in control or len(set(control)) > 3):  # Hive uses three
        raise InputError(f"{location} is neither Parquet nor text. Give CSV, JSON or Parquet, or set input.encoding.")
    kind: str = settings.format or next((one for one, start in _DOCUMENTS.items() if re.match(start, head)), "")
    _refuse(location, head, {} if kind else _OTHER_TEXT)
    head = head if kind in _DOCUMENTS else _whole_lines(location, text, head)
    encoding = text.encoding or (UTF8 if is_utf8(head) else "latin-1")
    if isinstance(earlier, Delimited) and not kind and earlier.dialect.width > 1 and continues(earlier, head, settings):
        return replace(earlier, location=location, text=text, encoding=encoding)
    if (kind := kind or _recognise(head, score)) == "csv":
        found = sniff_delimited(Delimited(location, (), text, encoding, Dialect()), head, settings, score)
        is_empty = len(head) < SAMPLE_BYTES // 2 and not head.split(b"\n", found.first_line - 1)[-1].strip()
        return replace(found, has_rows=False) if is_empty else found
    criteria = settings.criteria.values() if isinstance(settings.criteria, dict) else settings.criteria or ()
    named = [one for one in (*criteria, *dict(settings.columns).values()) if isinstance(one, str) and one != NO_COLUMN]
    source = _RECORDS[kind](location, (), text, encoding).with_names(named)
    if not source.names and head.strip(b"[]{} \t\r\n"):
        raise InputError(
            f"No record at the start of {location} can be read as {kind}. Check the file and input.format."
            + " If one field holds all the records, write them as an array, as `jq .FIELD` does." * (kind == "jsonl")
        )
    return source


def _refuse(location: Location, head: bytes, kinds: dict[bytes, str]) -> None:
    for pattern, what in kinds.items():
        if re.match(pattern, head):
            raise InputError(f"{location} is {what}.")


def _whole_lines(location: Location, text: Text, head: bytes) -> bytes:
    size = SAMPLE_BYTES
    if len(head) >= size - 3 and head.strip().count(b"\n") < 3:
        head = read_head(location, text, size := limits.RECORD_BYTES + 4)[0]
    if len(head) < size - 3:
        return head + b"\n"
    if b"\n" not in head.lstrip():
        raise InputError(
            f"The first line of {location}, with any empty lines before it, is longer than the limit of "
            f"{limits.RECORD_BYTES >> 20} MiB. Give a file with one rating a line."
        )
    return head[: head.rfind(b"\n") + 1]


def _recognise(head: bytes, score: HeaderScore) -> str:
    """The format that most lines have. The `Label: text` lines of a quoted review name no user and no item."""
    lines = [line for line in (decode(line[:200]).strip() for line in head.split(b"\n", 400)[:400]) if line]
    for kind, start in _LINE_STARTS.items():
        found = list(filter(re.compile(start).match, lines))
        if 2 * len(found) > len(lines) and (
            kind != "snap" or found[0] == lines[0] or score([line.partition(":")[0] for line in found]) > 1
        ):
            return kind
    return "csv"
