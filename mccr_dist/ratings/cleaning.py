"""Applying the scales, and putting the rows of each user and item in order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, KIND, LATER, ORDER, OVERALL, RATED, TIME, USER, WEIGHT
from mccr_dist.ratings.plan import ReadPlan, ambiguous_date
from mccr_dist.ratings.reading import AMBIGUOUS_DATE, with_nulls
from mccr_dist.ratings.rejects import rejects_table
from mccr_dist.ratings.scales import Scale
from mccr_dist.ratings.tally import PRECISION
from mccr_dist.ratings.times import FAR_FUTURE, UNKNOWN, Spelling, parse_times


@dataclass(frozen=True)
class Cleaned:
    """Every row that came in is in `table` or `rejects`, or is counted as a duplicate or as dropped.

    `table` has each pair once, as it stands now. `history` has its earlier rows too: a pair's rows follow one another
    in order of time, each with the pair's values and weight up to then, and all but the first are marked `LATER`.
    Where no pair is repeated it has no such column.
    """

    history: pa.Table
    rejects: pa.Table
    duplicates: int
    dropped: int

    @cached_property
    def table(self) -> pa.Table:
        table = self.history
        if LATER in table.column_names:
            table = table.filter(np.append(~table[LATER].to_numpy()[1:], True)).sort_by(ORDER)
        return table.drop_columns([name for name in (LATER, RATED, KIND) if name in table.column_names])


def clean(table: pa.Table, plan: ReadPlan, scales: dict[str, Scale]) -> Cleaned:
    """Clean all the rows of some users. What becomes of them does not depend on their order.

    Where the plan has weights, a pair's is log2(1 + the sum over its rows), and a row of weight 0 is dropped.
    """
    keep = np.ones(table.num_rows, bool)
    for column, ids in ((USER, plan.settings.drop_users), (ITEM, plan.settings.drop_items)):
        if ids:
            keep &= ~pc.is_in(table[column], pa.array(ids)).to_numpy()
    if plan.has_weights:
        keep &= table[WEIGHT].to_numpy() > 0
    dropped = table.num_rows - int(np.count_nonzero(keep))

    faults: list[tuple[int, str]] = []
    if scales[OVERALL].source == "counts":
        table = _with(table, OVERALL, pc.if_else(pc.greater(table[OVERALL], 0), pa.scalar(1, pa.float32()), None))
    for view in plan.views:
        table = _apply_scale(table, view, scales[view], keep, faults)
    rejects = rejects_table(plan, sorted(faults))

    if plan.has_kinds:
        rated = pc.and_(table[OVERALL].is_valid(), pc.or_(table[KIND].is_null(), plan.has_ratings))
        table = table.append_column(RATED, rated)
    table = table if keep.all() else table.filter(keep)
    pairs = _codes(table[USER]) << 32 | _codes(table[ITEM])
    ordered = np.sort(pairs)
    later = np.append(False, ordered[1:] == ordered[:-1])[: len(pairs)]
    if later.any():
        table = _carried_forward(table.take(_in_order(table, pairs, plan)), later, plan.views)
    if plan.has_weights:
        totals = _running_sums(table[WEIGHT].to_numpy(), later)
        table = _with(table, WEIGHT, pa.array(np.log1p(totals) / np.log(2), pa.float32()))
    table = _without_copies(table, later) if later.any() else table
    if (pc.max(table[TIME]).as_py() or 0) >= FAR_FUTURE:
        table = _with(table, TIME, pc.if_else(pc.less(table[TIME], FAR_FUTURE), table[TIME], None))
    table = table.drop_columns([AMBIGUOUS_DATE] if AMBIGUOUS_DATE in table.column_names else [])
    return Cleaned(table, rejects, int(np.count_nonzero(later)), dropped)


def _carried_forward(table: pa.Table, later: np.ndarray, views: list[str]) -> pa.Table:
    """A row with an overall rating replaces all of its pair's values. Any other row replaces only those that it has."""
    rated = table[OVERALL].is_valid()
    anew, rows = ~later | rated.to_numpy(), np.arange(len(later))
    for view in () if anew.all() else views:
        sources = np.maximum.accumulate(rows * (anew | table[view].is_valid().to_numpy()))
        table = _with(table, view, table[view].take(sources))
    table = table if RATED in table.column_names else table.append_column(RATED, rated)
    return table.append_column(LATER, pa.array(later))


def _without_copies(table: pa.Table, later: np.ndarray) -> pa.Table:
    """Of a pair's rows of one kind at one time only the last stays, so that a row that came twice is no repeat."""
    alike = later[1:] & pc.equal(table[TIME][1:], table[TIME][:-1]).fill_null(False).to_numpy()
    for name in {RATED, KIND}.intersection(table.column_names):
        alike &= pc.equal(table[name][1:], table[name][:-1]).fill_null(True).to_numpy()
    kept, pairs = ~np.append(alike, False), np.cumsum(~later)
    return _with(table.filter(kept), LATER, pa.array(np.diff(pairs[kept], prepend=0) == 0))


def _running_sums(weights: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Within each pair, in steps that double, so that no sum depends on another pair's."""
    rows, sums, step = np.arange(len(later)), weights.astype(np.float64), 1
    before = rows - np.maximum.accumulate(rows * ~later)
    while len(rows := rows[before[rows] >= step]):
        sums[rows] += sums[rows - step]
        step *= 2
    return sums


def _with(table: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


def _apply_scale(table: pa.Table, view: str, scale: Scale, keep: np.ndarray, faults: list[tuple[int, str]]) -> pa.Table:
    """Turn markers into nulls. Rows with a wild value leave `keep` and join `faults`."""
    low, high = scale.low - abs(scale.low) * PRECISION, scale.high + abs(scale.high) * PRECISION
    cause = f"{view} is outside {scale.low:g} to {scale.high:g}"
    chunks, start = [], 0
    for chunk in table[view].chunks:
        values = chunk.to_numpy(zero_copy_only=False)
        outside = (values < low) | (values > high)
        if outside.any():
            wild = np.flatnonzero(outside & ~np.isin(values, scale.markers) & keep[start : start + len(chunk)])
            for row in wild.tolist():
                faults.append((table[ORDER][start + row].as_py(), f"{cause}: {values[row]:g}"))
            keep[start + wild] = False
            chunk = with_nulls(values, outside | np.isnan(values))
        chunks.append(chunk)
        start += len(chunk)
    return _with(table, view, pa.chunked_array(chunks, pa.float32()))


def _codes(ids: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(chunk.indices for chunk in ids.dictionary_encode().chunks)])


def _in_order(table: pa.Table, pairs: np.ndarray, plan: ReadPlan) -> np.ndarray:
    """The rows by pair, time and place in the input. A date that can be read in two ways must not change the last."""
    order, time = table[ORDER].to_numpy(), table[TIME].fill_null(UNKNOWN).to_numpy()
    if AMBIGUOUS_DATE not in table.column_names or table[AMBIGUOUS_DATE].null_count == len(table):
        return np.lexsort((order, time, pairs))

    dates = table[AMBIGUOUS_DATE].combine_chunks()
    unclear = dates.is_valid().to_numpy(zero_copy_only=False)
    one, other = (
        np.lexsort((order, np.where(unclear, parse_times(dates, Spelling(None, day_first)).seconds, time), pairs))
        for day_first in (True, False)
    )
    last = np.append(np.diff(pairs[one]) != 0, True)
    if len(disputed := np.flatnonzero(unclear & np.isin(pairs, pairs[one[last & (one != other)]]))):
        row = int(disputed[order[disputed].argmin()])
        use = "that decides which of a user's ratings of one item is the latest"
        raise ambiguous_date(dates[row].as_py(), *plan.origin(order[row]), use)
    return one
