"""Deciding from the start of each file how all of it will be read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import OVERALL
from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import limits, vocabulary
from mccr_dist.ratings.formats import Cells, Source, open_source
from mccr_dist.ratings.roles import Roles, find_roles, header_score
from mccr_dist.ratings.text import Span
from mccr_dist.ratings.times import day_comes_first, parse_times
from mccr_dist.ratings.values import is_text, parse_ids, usual_denominator
from mccr_dist.store import SourceFile

PIECE_BYTES = 64 << 20

# `order` is the file's index above these bits and the row's position in them, so it also says where a row came from.
POSITION_BITS = 40

_ROUNDED_ID = r"^[0-9][.,][0-9]+[eE]\+[0-9]+$"


@dataclass(frozen=True)
class FilePlan:
    source: Source
    roles: Roles
    day_first: bool | None = None

    @property
    def views(self) -> dict[str, int]:
        """The column of each view that this file has."""
        return ({} if self.roles.overall is None else {OVERALL: self.roles.overall}) | self.roles.criteria


@dataclass(frozen=True)
class Piece:
    """A part of one file that can be read on its own."""

    file: int
    span: Span


@dataclass(frozen=True)
class ReadPlan:
    settings: InputSettings
    files: list[FilePlan]
    pieces: list[Piece]
    views: list[str]
    user_type: pa.DataType
    item_type: pa.DataType
    needs_time: bool
    denominators: dict[str, float]
    warnings: list[str]

    @property
    def has_time(self) -> bool:
        return any(file.roles.time is not None for file in self.files)

    @property
    def has_item_names(self) -> bool:
        return any(file.roles.item_name is not None for file in self.files)

    @property
    def has_ratings(self) -> bool:
        return self.files[0].roles.overall is not None

    @property
    def layout(self) -> str | None:
        """The well-known data set whose criteria these are."""
        if self.denominators and set(self.views) >= vocabulary.BEER:
            return "RateBeer"
        return next((name for name, criteria in vocabulary.LAYOUTS.items() if criteria <= set(self.views)), None)

    def describe(self) -> dict[str, Any]:
        """How the first file is read, for JSON."""
        source, roles = self.files[0].source, self.files[0].roles
        indexes = {role: getattr(roles, role) for role in ("user", "item", "overall", "time", "item_name")}
        criteria = {
            view: file.source.names[at] for file in self.files[::-1] for view, at in file.roles.criteria.items()
        }
        return source.describe() | {
            "layout": self.layout,
            "files": len(self.files),
            "columns": {role: None if index is None else source.names[index] for role, index in indexes.items()},
            "criteria": {view: criteria[view] for view in self.views[1:]},
            "ignored": {source.names[at] or f"column_{at + 1}": reason for at, reason in roles.ignored.items()},
        }


def plan_read(
    files: Sequence[SourceFile], settings: InputSettings, *, needs_time: bool = False, piece_bytes: int = PIECE_BYTES
) -> ReadPlan:
    """Recognise each file and cut the large ones. What can be known to be wrong this early raises InputError."""
    planned: list[FilePlan] = []
    sizes: list[int] = []
    empty: list[str] = []
    by_names: dict[tuple[str, ...], Roles] = {}
    denominators: dict[str, float] = {}
    for file in files:
        source = open_source(file.location, settings, partial(header_score, settings))
        if not source.names or not (len((sample := source.sample()).lines) or sample.broken):
            empty.append(file.location.name)
            continue
        if source.names not in by_names:
            by_names[source.names] = find_roles(source, sample, settings, needs_time)
        one = _plan_file(source, by_names[source.names], sample)
        for view, index in one.views.items():
            if index in sample.columns and (found := usual_denominator(sample.columns[index])):
                denominators.setdefault(view, found)
        planned.append(one)
        sizes.append(file.size)
    if not planned:
        where = files[0].location if len(files) == 1 else settings.uri or "the input"
        raise InputError(f"There are no rows in {where}. Give a file that holds ratings.")

    views = [OVERALL, *dict.fromkeys(view for one in planned for view in one.roles.criteria)]
    planned = [_with_criteria(one, views) for one in planned]
    _check_views(planned, views, settings)
    if len(shown := {one.day_first for one in planned} - {None}) == 1:
        planned = [replace(one, day_first=True in shown) for one in planned]
    if needs_time:
        _check_times(planned[0], planned[0].source.sample(), settings)
    skipped = [f"{len(empty)} of the files, such as {empty[0]}, have no rows."] if empty else []
    return ReadPlan(
        settings,
        planned,
        [Piece(at, span) for at, one in enumerate(planned) for span in one.source.cut(sizes[at], piece_bytes)],
        views,
        _common_type([one.source.stored_type(one.roles.user) for one in planned]),
        _common_type([one.source.stored_type(one.roles.item) for one in planned]),
        needs_time,
        denominators,
        _warnings(planned, views) + skipped,
    )


def _plan_file(source: Source, roles: Roles, sample: Cells) -> FilePlan:
    for index in sorted({roles.user, roles.item} & sample.columns.keys()):
        ids = parse_ids(sample.columns[index], source.names[index])
        if len(mangled := ids.filter(pc.match_substring_regex(ids, _ROUNDED_ID))):
            warning = (
                f"Ids in {source.names[index]!r} look like {mangled[0].as_py()}, as if a spreadsheet had rounded them. "
                "They are used as they are; export the column as text if digits were lost."
            )
            roles = replace(roles, warnings=(*roles.warnings, warning))
    return FilePlan(
        source, roles, day_comes_first(sample.columns[roles.time]) if roles.time in sample.columns else None
    )


def ambiguous_date(cell: str, source: Source, position: int, use: str) -> InputError:
    return InputError(
        f"The date {cell!r} on line {position:,} of {source.location} could have the day or the month first, and "
        f"{use}. Set input.date_format, for example to '%d/%m/%Y' or '%m/%d/%Y'."
    )


def _check_times(file: FilePlan, sample: Cells, settings: InputSettings) -> None:
    if (column := sample.columns.get(-1 if file.roles.time is None else file.roles.time)) is None:
        return
    times = parse_times(column, settings.date_format, file.day_first)
    if len(times.ambiguous):
        row = int(times.ambiguous[0])
        raise ambiguous_date(column[row].as_py(), file.source, sample.lines[row], "this job uses the time")
    if len(times.unreadable) == len(column) > 0:
        raise InputError(
            f"The times in {file.source.location}, such as {str(column[0])[:80]!r}, cannot be read. "
            "Set input.date_format to their spelling, or input.columns.time to another column."
        )


def _with_criteria(file: FilePlan, views: list[str]) -> FilePlan:
    """A column that is a criterion in one file is one in all, whatever its first rows look like there."""
    names = {vocabulary.criterion_name(file.source.names[index]): index for index in file.roles.ignored}
    more = {view: names[view] for view in views[1:] if view in names and view not in file.roles.criteria}
    ignored = {index: reason for index, reason in file.roles.ignored.items() if index not in more.values()}
    return replace(file, roles=replace(file.roles, criteria=file.roles.criteria | more, ignored=ignored))


def _check_views(files: list[FilePlan], views: list[str], settings: InputSettings) -> None:
    if len(views) - 1 > limits.CRITERIA:
        raise InputError(
            f"The input has {len(views) - 1} criteria, and the limit is {limits.CRITERIA}. "
            "List those to use in input.criteria."
        )
    if unknown := sorted(settings.scales.keys() - set(views)):
        raise InputError(
            f"input.scales names {unknown[0]!r}, but the ratings are {', '.join(views)}. Use one of those."
        )
    rated = {file.roles.overall is not None: file.source.location for file in files}
    if len(rated) > 1:
        raise InputError(
            f"{rated[True]} has an overall rating and {rated[False]} has none. Give only files of the same kind."
        )


def _common_type(kinds: list[pa.DataType]) -> pa.DataType:
    if len(set(kinds)) == 1 and not is_text(kinds[0]) and not pa.types.is_null(kinds[0]):
        return kinds[0]
    return pa.int64() if all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in kinds) else pa.string()


def _warnings(files: list[FilePlan], views: list[str]) -> list[str]:
    found = list(dict.fromkeys(warning for file in files for warning in file.roles.warnings))
    if files[0].roles.overall is None:
        found.append(
            "There is no overall rating, so every row counts as a like. If there is, set input.columns.overall."
        )
    for view in views[1:]:
        if lacking := [file.source.location.name for file in files if view not in file.views]:
            found.append(f"{len(lacking)} of the files, such as {lacking[0]}, have no {view}; it is not rated there.")
    source, roles = files[0].source, files[0].roles
    if empty := [source.names[at] for at, reason in roles.ignored.items() if reason.startswith("empty")]:
        found.append(f"{', '.join(empty[:10])}: empty in the first rows and not read. List criteria in input.criteria.")
    return found
