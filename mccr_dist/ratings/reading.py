"""Reading one piece into batches with the project's own columns."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, ITEM_NAME, ORDER, OVERALL, TIME, USER
from mccr_dist.ratings.formats import Cells
from mccr_dist.ratings.plan import POSITION_BITS, FilePlan, Piece, ReadPlan, ambiguous_date
from mccr_dist.ratings.rejects import rejects_table
from mccr_dist.ratings.tally import Tally, histogram
from mccr_dist.ratings.times import UNKNOWN, parse_times
from mccr_dist.ratings.values import parse_ids, parse_values

# A date whose day and month cannot be told apart, as it is spelled. It may never matter, so `clean` decides.
# The space keeps the name apart from every criterion's.
AMBIGUOUS_DATE = "ambiguous date"

_NULL_LIKE = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]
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
    indexes = (roles.user, roles.item, roles.time, roles.item_name, *file.views.values())
    wanted = list(dict.fromkeys(index for index in indexes if index is not None))
    held: list[Batch] = []
    for cells in file.source.read(piece.span, wanted, list(file.views.values())):
        held.append(_Converter(plan, file, cells).batch(piece.file))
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

    def __init__(self, plan: ReadPlan, file: FilePlan, cells: Cells) -> None:
        self.plan, self.file, self.cells = plan, file, cells
        self.count = len(cells.lines)
        self.warnings = cells.warnings
        self.faults: dict[int, str] = {}
        self.denominators: dict[str, np.ndarray] = {}
        self.unknown_times = np.empty(0, np.int64)

    def batch(self, file_index: int) -> Batch:
        roles, lines = self.file.roles, self.cells.lines
        columns = {USER: self._ids(roles.user, "user"), ITEM: self._ids(roles.item, "item")}
        values = {view: self._values(view) for view in self.plan.views}
        columns[ORDER] = pa.array(lines + (file_index << POSITION_BITS))
        columns[TIME], ambiguous = self._times()
        if self.plan.has_item_names:
            columns[ITEM_NAME] = self._names()
        columns |= {view: with_nulls(numbers, np.isnan(numbers)) for view, numbers in values.items()}
        if self.plan.has_time:
            columns[AMBIGUOUS_DATE] = ambiguous

        table = pa.table(columns)
        keep: np.ndarray | slice = slice(None)
        if self.faults:
            keep = np.ones(self.count, bool)
            keep[list(self.faults)] = False
            table = table.filter(keep)
        rejected = sorted(self.cells.broken + [(int(lines[row]), reason) for row, reason in self.faults.items()])
        tally = Tally(
            self.count + len(self.cells.broken),
            {view: histogram(numbers[keep]) for view, numbers in values.items()},
            {view: histogram(found[keep][found[keep] > 0]) for view, found in self.denominators.items()},
            len(self.unknown_times),
            self.warnings,
            len(rejected),
        )
        source = str(self.file.source.location)
        return Batch(table, rejects_table([(source, line, reason) for line, reason in rejected]), tally)

    def _reject(self, rows: np.ndarray, cause: str, column: pa.Array | None = None) -> None:
        for row in rows.tolist():
            self.faults.setdefault(row, cause if column is None else f"{cause}: {str(column[row])[:60]!r}")

    def _ids(self, index: int, role: str) -> pa.Array:
        ids = parse_ids(self.cells.columns[index], self.file.source.names[index])
        self._reject(np.flatnonzero(pc.binary_length(ids).to_numpy() == 0), f"no {role} id")
        if (found := pc.is_in(ids, pa.array(_NULL_LIKE))).true_count:
            self.warnings |= {
                f"The {role} id {one!r} is read as an id. If it marks a missing one, list it in input.drop_{role}s."
                for one in pc.unique(ids.filter(found)).to_pylist()
                if one not in getattr(self.plan.settings, f"drop_{role}s")
            }
        return ids

    def _values(self, view: str) -> np.ndarray:
        if (index := self.file.views.get(view)) is None:
            return np.full(self.count, 1 if view == OVERALL else np.nan, np.float32)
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
        times = parse_times(column, self.plan.settings.date_format, self.file.day_first)
        if self.plan.needs_time:
            self._reject(times.unreadable, "the time cannot be read", column)
        else:
            self.unknown_times = times.unreadable
        if len(times.ambiguous):
            if self.plan.needs_time:
                row = int(times.ambiguous[0])
                raise ambiguous_date(
                    column[row].as_py(), self.file.source, self.cells.lines[row], "this job uses the time"
                )
            marked = np.zeros(self.count, bool)
            marked[times.ambiguous] = True
            ambiguous = pc.if_else(marked, column.cast(pa.string()), None)
        return with_nulls(np.ascontiguousarray(times.seconds), times.seconds == UNKNOWN), ambiguous

    def _names(self) -> pa.Array:
        if (index := self.file.roles.item_name) is None:
            return pa.nulls(self.count, pa.string())
        names = parse_ids(self.cells.columns[index], self.file.source.names[index])
        if self.file.source.format in ("snap", "python-dicts"):  # scraped from web pages, entities and all
            names = pa.array([html.unescape(name[:1000]) for name in names.to_pylist()], pa.string())
        empty = pc.binary_length(names).to_numpy() == 0
        return pc.if_else(empty, None, names) if empty.any() else names
