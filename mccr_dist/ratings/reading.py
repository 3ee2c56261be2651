"""Reading one piece into batches with the project's own columns."""

import html
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import Template

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, ITEM_NAME, KIND, ORDER, OVERALL, RATING, TIME, USER, WEIGHT
from mccr_dist.ratings.formats import POSITION_BITS, Cells
from mccr_dist.ratings.plan import Piece, ReadPlan, ambiguous_date
from mccr_dist.ratings.rejects import rejects_table
from mccr_dist.ratings.tally import Tally, histogram
from mccr_dist.ratings.times import FAR_FUTURE, UNKNOWN, parse_times
from mccr_dist.ratings.values import NULLS, parse_values
from mccr_dist.store.id_types import parse_ids

# A date whose day and month cannot be told apart, as it is spelled. It may never matter, so `clean` decides.
# The space keeps the name apart from every criterion's.
AMBIGUOUS_DATE = "ambiguous date"

_BATCH_ROWS = 1 << 19
_BATCH_BLOCKS = 32  # bounds the memory where rows are long


@dataclass(frozen=True)
class Batch:
    table: pa.Table
    rejects: pa.Table
    tally: Tally


def read_piece(plan: ReadPlan, piece: Piece) -> Iterator[Batch]:
    """The piece's rows in file order, in bounded memory. All batches of a plan have the same schema."""
    file = plan.files[piece.file]
    roles = file.roles
    indexes = (roles.user, roles.item, roles.time, roles.item_name, roles.event, roles.count, *file.views.values())
    more = [one.source for one in plan.files[piece.file + 1 : piece.file + piece.files]]
    wanted = list(dict.fromkeys(index for index in indexes if index is not None))
    held: list[Batch] = []
    for cells in file.source.read(piece.span, wanted, list(file.views.values()), more):
        held.append(_Converter(plan, piece.file, cells).batch())
        if sum(batch.tally.rows for batch in held) >= _BATCH_ROWS or len(held) >= _BATCH_BLOCKS:
            yield join_batches(held)
            held = []
    if held:
        yield join_batches(held)


def join_batches(batches: Sequence[Batch]) -> Batch:
    return Batch(
        pa.concat_tables(batch.table for batch in batches),
        pa.concat_tables(batch.rejects for batch in batches),
        sum((batch.tally for batch in batches), Tally()),
    )


def with_nulls(values: np.ndarray, missing: np.ndarray) -> pa.Array:
    validity = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])


class _Converter:
    """Interprets the cells of one block, noting the first fault of each row."""

    def __init__(self, plan: ReadPlan, first: int, cells: Cells) -> None:
        self.plan, self.file, self.cells = plan, plan.files[first], cells
        self.base, self.count = first << POSITION_BITS, len(cells.lines)
        self.warnings: set[str] = set()
        self.notes: Counter[str] = Counter()
        self.faults: dict[int, str] = {}
        self.denominators: dict[str, np.ndarray] = {}

    def batch(self) -> Batch:
        roles, lines = self.file.roles, self.cells.lines
        columns = {USER: self._ids(roles.user, "user"), ITEM: self._ids(roles.item, "item")}
        values = {view: self._values(view) for view in self.plan.views}
        columns[ORDER] = pa.array(lines + self.base)
        columns[TIME], ambiguous = self._times()
        if self.plan.has_item_names:
            columns[ITEM_NAME] = self._names()
        columns |= {view: with_nulls(numbers, np.isnan(numbers)) for view, numbers in values.items()}
        if self.plan.has_kinds:
            columns[KIND] = self._kinds()
        if self.plan.has_weights:
            columns[WEIGHT] = pa.array(weights := self._weights())
            # A row that is left out needs no item, which a page view or a search does not have.
            self.faults = {row: reason for row, reason in self.faults.items() if weights[row]}
        if self.plan.has_time:
            columns[AMBIGUOUS_DATE] = ambiguous

        table = pa.table(columns)
        keep: np.ndarray | slice = slice(None)
        if self.faults:
            keep = np.ones(self.count, bool)
            keep[list(self.faults)] = False
            table = table.filter(keep)
        rejected = sorted(self.cells.broken + [(int(lines[row]), reason) for row, reason in self.faults.items()])
        for position, text in self.cells.warnings:
            source, line = self.plan.origin(self.base + position)
            self.warnings.add(Template(text).safe_substitute(file=source.location.name, line=f"{line:,}"))
        tally = Tally(
            self.count + len(self.cells.broken),
            {view: histogram(numbers[keep]) for view, numbers in values.items()},
            {view: histogram(found[keep][found[keep] > 0]) for view, found in self.denominators.items()},
            +self.notes,
            frozenset(self.warnings),
            len(rejected),
        )
        return Batch(table, rejects_table(self.plan, [(self.base + at, why) for at, why in rejected]), tally)

    def _text(self, index: int) -> pa.Array:
        return parse_ids(self.cells.columns[index], self.file.source.names[index])

    def _reject(self, rows: np.ndarray, cause: str, column: pa.Array | None = None) -> None:
        for row in rows.tolist():
            self.faults.setdefault(row, cause if column is None else f"{cause}: {str(column[row])[:60]!r}")

    def _ids(self, index: int, role: str) -> pa.Array:
        ids = self._text(index)
        self._reject(np.flatnonzero(pc.binary_length(ids).to_numpy() == 0), f"no {role} id")
        if (found := pc.is_in(ids, pa.array(NULLS))).true_count:
            self.warnings |= {
                f"The {role} id {one!r} is read as an id. If it marks a missing one, list it in input.drop_{role}s."
                for one in pc.unique(ids.filter(found)).to_pylist()
                if one not in getattr(self.plan.settings, f"drop_{role}s")
            }
        self.notes[f"whole {role}s"] = pc.ascii_is_decimal(ids).true_count
        pointed = ids.filter(pc.ends_with(ids, "0"))
        self.notes[f"float {role}s"] = pc.match_substring_regex(pointed, r"^\d+\.0+$").true_count
        return ids

    def _kinds(self) -> pa.Array:
        """In lower case, and null where a row names none."""
        otherwise = pa.scalar(self.file.kind, pa.string())
        if self.file.roles.event is None:
            return pa.repeat(otherwise, self.count)
        kinds = pc.utf8_lower(self._text(self.file.roles.event))
        return pc.if_else(pc.equal(kinds, ""), otherwise, kinds)

    def _weights(self) -> np.ndarray:
        """The weight of each row's event type, times its count."""
        roles, listed, weights = self.file.roles, self.plan.settings.event_weights, np.ones(self.count, np.float32)
        known = {kind.casefold(): weight for kind, weight in listed.items()}
        known.setdefault("", known.get(self.file.kind or RATING, 1))
        if listed and roles.event is not None:
            coded = self._text(roles.event).dictionary_encode()
            kinds = [kind.casefold() for kind in coded.dictionary.to_pylist()]
            weights *= np.array([known.get(kind, 1) for kind in kinds], np.float32)[coded.indices.to_numpy()]
            unlisted = sorted(set(kinds) - known.keys())[:20]
            self.warnings |= {
                f"The event {kind[:60]!r} is not in input.event_weights, and weighs 1." for kind in unlisted
            }
        elif listed:
            weights *= known[""]
        if roles.count is not None:
            parsed = parse_values(column := self.cells.columns[roles.count], ())
            self._reject(
                np.union1d(parsed.unreadable, np.flatnonzero(parsed.values < 0)),
                "the count is not a number from 0 up",
                column,
            )
            weights *= np.nan_to_num(parsed.values, nan=1)
        return weights

    def _values(self, view: str) -> np.ndarray:
        if (index := self.file.views.get(view)) is None:
            return np.full(self.count, 1 if view == OVERALL and not self.plan.has_ratings else np.nan, np.float32)
        column = self.cells.columns[index]
        parsed = parse_values(column, self.plan.settings.not_rated)
        self._reject(parsed.unreadable, f"{view} is not a number", column)
        if parsed.denominators is not None:
            self.denominators[view] = parsed.denominators
            if usual := self.plan.denominators.get(view):
                other = np.flatnonzero((parsed.denominators > 0) & (parsed.denominators != usual))
                self._reject(other, f"{view} is not a fraction of {usual:g}", column)
        return parsed.values

    def _times(self) -> tuple[pa.Array, pa.Array]:
        ambiguous = pa.nulls(self.count, pa.string())
        if self.file.roles.time is None:
            return pa.nulls(self.count, pa.int64()), ambiguous
        column = self.cells.columns[self.file.roles.time]
        times = parse_times(column, self.file.times)
        self.warnings |= times.warnings
        self.notes["far times"] = int(np.count_nonzero(times.seconds >= FAR_FUTURE))
        self.notes["small times"] = int(np.count_nonzero((times.seconds >= 0) & (times.seconds < 365 * 86_400)))
        self.notes["ambiguous times"] = len(times.ambiguous)
        if self.plan.needs_time:
            self._reject(times.unreadable, "the time cannot be read", column)
        else:
            self.notes["unreadable times"] = len(times.unreadable)
        if len(times.ambiguous):
            if self.plan.needs_time:
                row = int(times.ambiguous[0])
                origin = self.plan.origin(self.base + self.cells.lines[row])
                raise ambiguous_date(column[row].as_py(), *origin, "this job uses the time")
            marked = np.zeros(self.count, bool)
            marked[times.ambiguous] = True
            ambiguous = pc.if_else(marked, column.cast(pa.string()), None)
        return with_nulls(np.ascontiguousarray(times.seconds), times.seconds == UNKNOWN), ambiguous

    def _names(self) -> pa.Array:
        if (index := self.file.roles.item_name) is None:
            return pa.nulls(self.count, pa.string())
        names = self._text(index)
        if self.file.source.format in ("snap", "python-dicts"):  # scraped from web pages, entities and all
            names = pa.array([html.unescape(name[:1000]) for name in names.to_pylist()], pa.string())
        empty = pc.binary_length(names).to_numpy() == 0
        return pc.if_else(empty, None, names) if empty.any() else names
