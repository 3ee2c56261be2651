"""Which column holds what: as the job says, else by name, else by what the first rows look like."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from mccr_dist.config.input import NO_COLUMN, Column, InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import vocabulary
from mccr_dist.ratings.formats import Cells, Source
from mccr_dist.ratings.values import parse_values

_WHAT = {"user": "user", "item": "item", "overall": "overall rating", "time": "time", "item_name": "item name"}


@dataclass(frozen=True)
class Roles:
    """Indexes into a source's names. `ignored` says why each other column is not a criterion."""

    user: int
    item: int
    overall: int | None
    time: int | None
    item_name: int | None
    criteria: dict[str, int]
    ignored: dict[int, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def header_score(settings: InputSettings, cells: Sequence[str]) -> int:
    """How many of the user, the item and the overall rating a row names."""
    chosen = {role: getattr(settings.columns, role) for role in ("user", "item", "overall")}
    return sum(
        bool(_matches(column, cells) if isinstance(column, str) else vocabulary.candidates(role, cells))
        for role, column in chosen.items()
    )


def find_roles(source: Source, sample: Cells, settings: InputSettings, needs_time: bool) -> Roles:
    given = {role: column for role, column in settings.columns if column is not None}
    found = {
        role: None
        if column == NO_COLUMN and not _matches(NO_COLUMN, source.names)
        else _locate(source, column, f"columns.{role}")
        for role, column in given.items()
    }
    criteria = _chosen_criteria(source, settings)
    for role in _WHAT:
        if role not in found:
            taken = {*found.values(), *criteria.values()}
            if role == "time":
                taken |= _clock_columns(source, sample)
            must_be_sure = needs_time if role == "time" else role != "item_name"
            found[role] = _recognise(source, role, taken, must_be_sure)
    user, item = found["user"], found["item"]
    if user is None or item is None:
        raise _missing(source, "user" if user is None else "item")
    if needs_time and found["time"] is None:
        raise _missing(source, "time", "This job uses the time of each rating, but no")
    used = [index for role, index in found.items() if index is not None and role != "item_name"] + [*criteria.values()]
    if twice := [index for index in used if used.count(index) > 1]:
        raise InputError(f"The column {source.names[twice[0]]!r} is given two roles in input. Give it one.")

    others = [index for index in range(len(source.names)) if index not in used and index != found["item_name"]]
    reasons = {index: _why_not(source.names[index], sample, index, user, item) for index in others}
    rated = [index for index, reason in reasons.items() if reason is None]
    warnings = []
    if found["overall"] is None and "overall" not in given and rated:
        if len(rated) > 1:
            raise InputError(
                f"The overall rating in {source.location} could be {_listed(source, rated, ' or ')}. "
                "Set input.columns.overall to one of them, or to none to count every row as a like."
            )
        warnings.append(
            f"{_listed(source, rated)} is the only column of ratings, so it is taken as the overall one. "
            "If it is not, set input.columns.overall."
        )
        found["overall"] = rated.pop()
    if settings.criteria is None:
        criteria = _named(source, rated)
    else:
        reasons |= dict.fromkeys(rated, "not in input.criteria")
    ignored = {index: reason for index, reason in reasons.items() if reason}
    if settings.criteria is None:
        warnings += [
            f"{_listed(source, [index])} is not read, because it is named like {reason}, but it holds small numbers. "
            "If it is a criterion, list the criteria in input.criteria."
            for index, reason in ignored.items()
            if _may_be_misjudged(source.names[index], reason, sample.columns.get(index))
        ]
    return Roles(user, item, found["overall"], found["time"], found["item_name"], criteria, ignored, tuple(warnings))


def _matches(column: str, names: Sequence[str]) -> list[int]:
    """The columns of that name: exactly, else in any letter case, else as `inspect` would shorten it."""
    for form in (str, vocabulary.words, vocabulary.criterion_name):
        if found := [index for index, name in enumerate(names) if name and form(name) == form(column)]:
            return found
    return []


def _locate(source: Source, column: Column, setting: str) -> int:
    found = _matches(column, source.names) if isinstance(column, str) else range(len(source.names))[column - 1 : column]
    if len(found) > 1:
        raise InputError(
            f"{source.location} has {len(found)} columns named {column!r}. Set input.{setting} by position."
        )
    if not found:
        raise InputError(
            f"input.{setting} asks for the column {column!r}, but {source.location} has {_listed(source)}. "
            "Give one of those names, or a position from 1."
        )
    return found[0]


def _chosen_criteria(source: Source, settings: InputSettings) -> dict[str, int]:
    if not isinstance(settings.criteria, dict):
        return _named(source, [_locate(source, column, "criteria") for column in settings.criteria or ()])
    if odd := [name for name in settings.criteria if not name.replace("-", "_").isidentifier()]:
        raise InputError(f"The criterion name {odd[0]!r} in input.criteria may hold only letters, digits, _ and -.")
    return {vocabulary.unreserved(name): _locate(source, at, "criteria") for name, at in settings.criteria.items()}


def _named(source: Source, indexes: Sequence[int]) -> dict[str, int]:
    criteria: dict[str, int] = {}
    for index in indexes:
        name = vocabulary.criterion_name(source.names[index])
        if name in criteria:
            raise InputError(
                f"The columns {_listed(source, [criteria[name], index])} of {source.location} would both be the "
                f"criterion {name}. Name each in input.criteria, as in {{{name}: {index + 1}}}."
            )
        criteria[name] = index
    return criteria


def _recognise(source: Source, role: str, taken: set[int | None], must_be_sure: bool) -> int | None:
    names = ["" if index in taken else name for index, name in enumerate(source.names)]
    found = vocabulary.candidates(role, names)
    if len(found) > 1 and must_be_sure:
        raise InputError(
            f"The {_WHAT[role]} in {source.location} could be {_listed(source, found, ' or ')}. "
            f"Set input.columns.{role} to one of them, by name or by position from 1."
        )
    return found[0] if found else None


def _clock_columns(source: Source, sample: Cells) -> set[int]:
    """A `time` column of hours and minutes, which says less than the `date` beside it."""
    return {
        index
        for index in vocabulary.candidates("time", source.names)
        if len(column := sample.columns.get(index, ())) and re.match(r"\d\d?:\d\d(?!.*\d{4})", str(column[0])[:80])
    }


def _may_be_misjudged(name: str, reason: str, column: pa.Array | None) -> bool:
    """People also rate the price, and the waiting time."""
    if column is None or not (reason == "a price" or vocabulary.words(name)[-1:] == ("time",)):
        return False
    values = set(parse_values(column, ()).values.tolist())
    return len(values & set(range(1, 6))) > 2 and all(value != value or value in range(-1, 11) for value in values)


def _missing(source: Source, role: str, start: str = "No") -> InputError:
    if source.describe().get("header", True):
        return InputError(
            f"{start} {role} column was recognised in {source.location}, which has {_listed(source)}. "
            f"Set input.columns.{role} to its name, or to its position from 1."
        )
    return InputError(
        f"{start} {role} column was recognised in {source.location}, which seems to have no header row. "
        "Give positions from 1, as in --set 'input.columns={user: 1, item: 2, overall: 3, time: 4}'."
    )


def _listed(source: Source, indexes: Sequence[int] | None = None, joint: str = ", ") -> str:
    indexes = range(len(source.names)) if indexes is None else indexes
    return joint.join([repr(source.names[index][:60]) for index in indexes[:40]] + ["..."] * (len(indexes) > 40))


def _why_not(name: str, sample: Cells, index: int, user: int, item: int) -> str | None:
    """Why a column is not one of ratings; None if it is."""
    if index not in sample.columns:
        return "a folder name"
    if reason := vocabulary.why_not_a_criterion(name):
        return reason
    column = sample.columns[index]
    known = vocabulary.criterion_name(name) in vocabulary.CRITERIA
    parsed = parse_values(column, ())
    numbers = parsed.values[~np.isnan(parsed.values)]
    if len(parsed.unreadable) > len(numbers) * (1 if known else 0.25):
        return "not numbers"
    if known:
        return None
    if not len(numbers):
        return "empty in the first rows"
    if {str(cell).lower() for cell in column[:100].drop_null().to_pylist()} & {"true", "false", "yes", "no"}:
        return "true or false"
    if np.mean(np.abs(numbers) > 100) > 0.1:
        return "numbers above 100"
    if len(numbers) > 10 and (np.diff(numbers) == 1).all():
        return "an index"
    for owner, at in (("user", user), ("item", item)):
        if at in sample.columns and _is_fixed_per_id(sample.columns[at], parsed.values):
            return f"the same in all rows of each {owner}"
    return None


def _is_fixed_per_id(ids: pa.Array, values: np.ndarray) -> bool:
    rated = [(str(one), value) for one, value in zip(ids.to_pylist(), values.tolist(), strict=True) if value == value]
    by_id = dict(rated)
    return len(rated) - len(by_id) >= 50 and len(set(by_id.values())) > 2 and len(set(rated)) == len(by_id)
