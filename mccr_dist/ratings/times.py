"""From cells to Unix seconds. A time without a zone is UTC."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from mccr_dist.ratings.values import BLANKS, decoded, distinct_texts, is_text

UNKNOWN = np.iinfo(np.int64).min
_UNREADABLE = UNKNOWN + 1
_AMBIGUOUS = UNKNOWN + 2

_NUMBER = r"^-?[0-9]{1,19}(\.[0-9]*)?([eE]\+?[0-9]{1,2})?$"
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_DEFAULTS = datetime(1904, 1, 1), datetime(1908, 1, 1)


@dataclass(frozen=True)
class Times:
    """`seconds` is UNKNOWN where the cell is blank, and in the rows listed as unreadable or ambiguous."""

    seconds: np.ndarray
    unreadable: np.ndarray
    ambiguous: np.ndarray


def day_comes_first(column: pa.Array) -> bool | None:
    """What dates such as 25/12/2020 show about the order of day and month; None where they do not, or disagree."""
    texts = distinct_texts(column)
    dates = [found for cell in (texts[0].to_pylist() if texts else ()) if (found := _DAY_AND_MONTH.search(cell[:80]))]
    dates = [date for date in dates if not date.string[: date.start()][-1:].isdigit()]
    day_first, month_first = (any(int(date[part]) > 12 for date in dates) for part in (1, 3))
    return None if day_first == month_first else day_first


def parse_times(column: pa.Array, date_format: str | None, day_first: bool | None) -> Times:
    """Each cell is read on its own merits, so the result does not depend on its neighbours."""
    column = decoded(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        seconds = _from_timestamps(column)
    elif is_text(column.type) or (date_format and pa.types.is_integer(column.type)):
        seconds = _from_text(column.cast(pa.string()), date_format, day_first)
    else:
        try:
            seconds = _from_numbers(column)
        except pa.ArrowException:
            seconds = np.full(len(column), _UNREADABLE)
    odd = np.flatnonzero(seconds <= _AMBIGUOUS)
    marks = seconds[odd]
    if len(odd):
        seconds = np.where(seconds <= _AMBIGUOUS, UNKNOWN, seconds)
    return Times(seconds, odd[marks == _UNREADABLE], odd[marks == _AMBIGUOUS])


def _from_timestamps(column: pa.Array) -> np.ndarray:
    kind = pa.timestamp("s", getattr(column.type, "tz", None))
    return column.cast(kind, safe=False).cast(pa.int64()).fill_null(UNKNOWN).to_numpy()


def _from_numbers(column: pa.Array) -> np.ndarray:
    """Seconds, or by their size milli-, micro- or nanoseconds, or a date such as 20201225."""
    if pa.types.is_integer(column.type) and not column.null_count and len(column):
        whole = column.to_numpy()
        if whole.min() > 30_000_000 and whole.max() < 10**11:
            return whole.astype(np.int64, copy=False)
    numbers = np.array(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    for _ in range(3):
        numbers[np.abs(numbers) >= 1e11] /= 1000
    seconds = np.floor(np.where(np.abs(numbers) < 1e11, numbers, 0)).astype(np.int64)
    dates = np.flatnonzero((seconds >= 19_000_101) & (seconds <= 21_001_231))
    if len(dates):
        days = _from_timestamps(pc.strptime(pa.array(seconds[dates]).cast(pa.string()), "%Y%m%d", "s", True))
        seconds[dates] = np.where(days == UNKNOWN, seconds[dates], days)
    seconds[np.abs(numbers) >= 1e11] = _UNREADABLE
    seconds[np.isnan(numbers)] = UNKNOWN
    return seconds


def _from_text(column: pa.Array, date_format: str | None, day_first: bool | None) -> np.ndarray:
    if not date_format:
        # A cast that fails is slow, so the first cell chooses which to try.
        for kind in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                column[:1].cast(kind)
                return (_from_numbers if kind == pa.int64() else _from_timestamps)(column.cast(kind))
    coded = pc.utf8_trim_whitespace(column.fill_null("")).dictionary_encode()
    cells = coded.dictionary
    seconds = np.empty(len(cells), np.int64)
    numeric = pc.match_substring_regex(cells, _NUMBER).to_numpy(zero_copy_only=False) & (not date_format)
    seconds[numeric] = _from_numbers(cells.filter(numeric).cast(pa.float64()))
    seconds[~numeric] = [_parse_cell(cell, date_format, day_first) for cell in cells.filter(~numeric).to_pylist()]
    return seconds[coded.indices.to_numpy()]


_CLOCK = re.compile(r"(.*\d),? ([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?")


def _parse_cell(cell: str, date_format: str | None, day_first: bool | None) -> int:
    if cell.lower() in BLANKS:
        return UNKNOWN
    if len(cell) > 80:
        return _UNREADABLE
    # There are few distinct days but many distinct times, and a day is slow to parse.
    if not date_format and (found := _CLOCK.fullmatch(cell)):
        day = _parse_date(found[1], None, day_first)
        return day if day <= _AMBIGUOUS else day + 3600 * int(found[2]) + 60 * int(found[3]) + int(found[4] or 0)
    return _parse_date(cell, date_format, day_first)


@lru_cache(maxsize=1 << 16)
def _parse_date(cell: str, date_format: str | None, day_first: bool | None) -> int:
    try:
        if date_format:
            return _seconds(datetime.strptime(cell, date_format))
        with suppress(ValueError):
            return _seconds(datetime.fromisoformat(cell))
        found = _DAY_AND_MONTH.search(cell)
        either = found is not None and not cell[: found.start()][-1:].isdigit()
        if (
            found
            and either
            and day_first is None
            and int(found[1]) != int(found[3])
            and max(int(found[1]), int(found[3])) <= 12
        ):
            return _AMBIGUOUS
        with warnings.catch_warnings(action="ignore"):  # of unknown zone names, which are read as UTC
            one, other = (parser.parse(cell, default=day, dayfirst=either and bool(day_first)) for day in _DEFAULTS)
        return _seconds(one) if one == other else _UNREADABLE  # they differ where the cell has no year
    except (ValueError, ArithmeticError, re.error):
        return _UNREADABLE


def _seconds(moment: datetime) -> int:
    return int((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
