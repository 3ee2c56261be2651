"""Formats whose every record names its own fields: JSON, Python-dict lines, SNAP blocks and product feeds."""

import ast
import json
import re
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np

from mccr_dist.errors import InputError
from mccr_dist.ratings import limits, vocabulary
from mccr_dist.ratings.formats.base import SAMPLE_BYTES, Cells, TextSource
from mccr_dist.ratings.text import Block, Span

_TOO_DEEP = f"nested deeper than the limit of {limits.NESTING}"
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_PYTHON_STRING = re.compile(r"""('(?:[^'\\]++|\\.?)*+(?:'|$)|"(?:[^"\\]++|\\.?)*+(?:"|$))""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class BrokenRecord(Exception):
    """The message is the reason for the rejects file."""


@dataclass(frozen=True)
class Records(TextSource):
    """The columns are the fields of the first records, with nested ones named `outer.inner`."""

    keeps_lists: bool = False

    @abstractmethod
    def fields(self, record: str) -> dict[str, Any]:
        """The fields of one record that is not blank."""

    def with_names(self, named: Sequence[str]) -> Self:
        """Learn the columns from the first block. Those that the job has `named` are looked for further on."""
        names: dict[str, None] = {}
        missing = set(map(vocabulary.criterion_name, named))
        for block in islice(self.blocks(Span(), SAMPLE_BYTES), limits.SEARCH_BYTES // SAMPLE_BYTES):
            for _, record in block.texts():
                try:
                    names.update(dict.fromkeys(self.stripped_fields(record)))
                except BrokenRecord:
                    continue
            if len(names) > limits.COLUMNS:
                raise InputError(f"{self.location} has more than the limit of {limits.COLUMNS:,} fields. Export fewer.")
            missing -= set(map(vocabulary.criterion_name, names))
            if (names and not missing) or (not names and len(block.lines) > limits.TITLE_ROWS):
                break
        return replace(self, names=tuple(names), has_rows=bool(names))

    def stripped_fields(self, record: str) -> dict[str, Any]:
        record = record.strip(" \t\r\n\ufeff\x1a")
        return self.fields(record) if record else {}

    def parse(self, block: Block, wanted: Sequence[int], repetitive: Sequence[int]) -> Cells:
        keys, known = [self.names[index] for index in wanted], set(self.names)
        rows, lines, broken = [], [], []
        late: dict[str, int] = {}
        for line, record in block.texts():
            try:
                if not (fields := self.stripped_fields(record)):
                    continue
                row = [fields.get(key) for key in keys]
                rows.append([cell if type(cell) is str and cell.isascii() else cell_text(cell) for cell in row])
            except BrokenRecord as error:
                broken.append((line, str(error)))
                continue
            lines.append(line)
            if not known.issuperset(fields) and len(late) < 5:
                late |= {key: line for key in fields.keys() - known if _may_be_a_rating(key, fields[key])}
        advice = "first appears late in $file and is not read. "
        advice += "If it is a rating, name it in input.columns.overall or input.criteria."
        notes = [(late[key], f"The field {key!a} {advice}") for key in sorted(late)[:5]]
        return replace(Cells.of_rows(wanted, rows, lines, broken), warnings=notes)


def _may_be_a_rating(key: str, cell: Any) -> bool:
    is_number = isinstance(cell, int | float) or (isinstance(cell, str) and cell.replace(".", "", 1).isdigit())
    return is_number and not vocabulary.why_not_a_criterion(key)


def cell_text(cell: Any) -> str | None:
    if cell is None:
        return None
    try:
        text = cell.decode("utf-8", "replace") if isinstance(cell, bytes) else str(cell)
    except ValueError:
        raise BrokenRecord("a number has thousands of digits") from None
    return _SURROGATE.sub("\ufffd", text)


def _flatten(value: Any, keeps_lists: bool) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BrokenRecord("not a set of named fields")
    if _SCALARS.issuperset(map(type, value.values())) and len(value) < 200 and _are_tidy(tuple(value)):
        return value
    return {name: cell for name, cell in _leaves(value, "", 1) if keeps_lists or type(cell) in _SCALARS}


@lru_cache(maxsize=16)
def _are_tidy(keys: tuple[Any, ...]) -> bool:
    return all(key == _name(key) for key in keys)


def _name(key: Any) -> str:
    return (key if type(key) is str and key.isascii() else cell_text(key) or "").strip()


def _leaves(node: Any, prefix: str, depth: int) -> list[tuple[str, Any]]:
    """The named values below a dict. A list is one value, and its depth counts."""
    if depth > limits.NESTING:
        raise BrokenRecord(_TOO_DEEP)
    found = []
    for key, child in node.items() if isinstance(node, dict) else (("", child) for child in node):
        if type(child) in _SCALARS:
            found.append((prefix + _name(key), child))
        elif isinstance(child, dict | list | tuple):
            found += _leaves(child, f"{prefix}{_name(key)[:200]}.", depth + 1)
    return found if isinstance(node, dict) else [(prefix[:-1], list(node))]


@dataclass(frozen=True)
class JsonLines(Records):
    format = "jsonl"
    # Numbers stay as they are spelled, because they may be ids.
    _decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)

    def fields(self, record: str) -> dict[str, Any]:
        try:
            return _flatten(self._decoder.decode(record), self.keeps_lists)
        except RecursionError:
            raise BrokenRecord(_TOO_DEEP) from None
        except ValueError:
            raise BrokenRecord("not valid JSON") from None


@dataclass(frozen=True)
class JsonArray(JsonLines):
    """An array of records, which may all be on one line. Each record is read with the bracket or comma before it."""

    format = "json"
    by_line = False
    _gap = re.compile(r"\s*+(?:,|(?:\]\s*+)?\[)\s*+")

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        letters, ends = data.decode("latin-1"), [0]
        with suppress(ValueError, RecursionError):
            while (gap := self._gap.match(letters, ends[-1])) and (
                end := self._decoder.raw_decode(letters, gap.end())[1]
            ) < len(letters):
                ends.append(end)
        rest = letters[ends[-1] :]
        if rest.strip("[, \t\r\n\x1a") != "]" if final else len(rest) > limits.RECORD_BYTES:
            raise InputError(
                f"The JSON array in {self.location} is damaged, cut short or has a record longer than the limit of "
                f"{limits.RECORD_BYTES >> 20} MiB, at {rest.strip()[:60]!a}. Write or copy it again."
            )
        return np.array(ends[1:], np.int64), True

    def fields(self, record: str) -> dict[str, Any]:
        return super().fields(self._gap.sub("", record, 1))


def parse_literal(text: str) -> Any:
    """`ast.literal_eval`, but several times as fast for what is JSON once its strings are respelled."""
    parts = _PYTHON_STRING.split(text)
    parts[1::2] = [
        json.dumps(ast.literal_eval(part), ensure_ascii=False)
        if "\\" in part or '"' in part[1:-1]
        else f'"{part[1:-1]}"'
        for part in parts[1::2]
    ]
    try:
        return json.loads("".join(parts))
    except ValueError:
        return ast.literal_eval(text)


@dataclass(frozen=True)
class PythonDicts(Records):
    """One `repr` of a dict a line. It is parsed as a literal and never run."""

    format = "python-dicts"

    def fields(self, record: str) -> dict[str, Any]:
        try:
            with warnings.catch_warnings(action="ignore"):  # of unknown escapes and odd numbers
                return _flatten(parse_literal(record), self.keeps_lists)
        except (RecursionError, MemoryError):
            raise BrokenRecord(_TOO_DEEP) from None
        except (SyntaxError, ValueError, TypeError, OverflowError) as error:
            raise BrokenRecord(_TOO_DEEP if "nested" in str(error) else "not a Python dict") from None


@dataclass(frozen=True)
class Snap(Records):
    """`key: value` lines, with an empty line after each record."""

    format = "snap"
    _gap = re.compile(rb"\n(?:[ \t\r]*+\n)++")
    _field = re.compile(r"^[ \t]*+([A-Za-z_][\w/.-]{0,80}+)[ \t]*+:(.*)", re.MULTILINE)

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        # Empty lines at the start of a block make a record of their own, so that the next has its true line.
        ends = [gap.end() - 1 for gap in self._gap.finditer(b"\n" + data)]
        if final and data and ends[-1:] != [len(data)]:
            ends.append(len(data))
        return np.array(ends, np.int64), True

    def fields(self, record: str) -> dict[str, Any]:
        pairs = self._field.findall(record)
        if not pairs:
            raise BrokenRecord("not `key: value` lines")
        # Later lines of a review's text may look like fields; the first of a name counts.
        fields = {key: value.strip() for key, value in pairs}
        if len(fields) == len(pairs):
            return fields
        if any(key == pairs[0][0] for key, _ in pairs[1:]):
            raise BrokenRecord("a key is repeated, so an empty line may be missing")
        return fields | {key: value.strip() for key, value in reversed(pairs)}


@dataclass(frozen=True)
class Feed(Records):
    """A product feed in RSS or Atom. Each item is parsed alone, so no entity that the file declares is expanded."""

    format = "xml"
    by_line = False

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        ends = [found.end() for found in re.finditer(rb"</(?:item|entry)>", data)]
        if final and not re.search(rb"</(?:rss|feed)>", data[ends[-1] if ends else 0 :]):
            raise InputError(f"The feed {self.location} is cut short. Write or copy it again.")
        return np.array(ends, np.int64), True

    def fields(self, record: str) -> dict[str, Any]:
        start = re.search(r"<(?:item|entry)[\s>]", record)
        try:  # without prefixes such as g:, which are declared outside the item
            item = ElementTree.fromstring(re.sub(r"<(/?)\w+:", r"<\1", record[start.start() if start else 0 :]))
        except ElementTree.ParseError:
            raise BrokenRecord("not valid XML") from None
        found: dict[str, dict[str, None]] = {}
        for field in item:
            found.setdefault(field.tag, {})[(field.text or "").strip()] = None
        return {name: list(texts) if len(texts) > 1 else next(iter(texts)) for name, texts in found.items()}
