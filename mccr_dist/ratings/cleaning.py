"""Applying the scales, and keeping the latest rating of each pair."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, ORDER, OVERALL, TIME, USER, WEIGHT
from mccr_dist.ratings.plan import ReadPlan, ambiguous_date
from mccr_dist.ratings.reading import AMBIGUOUS_DATE, with_nulls
from mccr_dist.ratings.rejects import rejects_table
from mccr_dist.ratings.scales import Scale
from mccr_dist.ratings.tally import PRECISION
from mccr_dist.ratings.times import FAR_FUTURE, UNKNOWN, Spelling, parse_times


@dataclass(frozen=True)
class Cleaned:
    """Every row that came in is in `table` or `rejects`, or is counted as a duplicate or as dropped."""

    table: pa.Table
    rejects: pa.Table
    duplicates: int
    dropped: int


def clean(table: pa.Table, plan: ReadPlan, scales: dict[str, Scale]) -> Cleaned:
    """Clean all the rows of some users. Which rows stay does not depend on their order, and they stay in it.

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

    pairs = _codes(table[USER]) << 32 | _codes(table[ITEM])
    if plan.has_weights:
        pair = np.unique(pairs, return_inverse=True)[1]
        totals = np.bincount(pair, np.where(keep, table[WEIGHT].to_numpy(), 0))[pair]
        table = _with(table, WEIGHT, pa.array(np.log1p(totals) / np.log(2), pa.float32()))
    outdated = _outdated(table, pairs, keep, plan)
    keep[outdated] = False
    if (pc.max(table[TIME]).as_py() or 0) >= FAR_FUTURE:
        table = _with(table, TIME, pc.if_else(pc.less(table[TIME], FAR_FUTURE), table[TIME], None))
    table = table.drop_columns([AMBIGUOUS_DATE] if AMBIGUOUS_DATE in table.column_names else [])
    return Cleaned(table if keep.all() else table.filter(keep), rejects, len(outdated), dropped)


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


def _outdated(table: pa.Table, pairs: np.ndarray, keep: np.ndarray, plan: ReadPlan) -> np.ndarray:
    """The kept rows for whose pair there is a later one. Only repeated pairs are sorted by time."""
    ordered = np.sort(pairs)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return np.empty(0, np.int64)
    among = pc.is_in(pa.array(pairs), pa.array(repeated)).to_numpy(zero_copy_only=False) & keep
    rows = np.flatnonzero(among)
    extra = [AMBIGUOUS_DATE] if AMBIGUOUS_DATE in table.column_names else []
    repeats = table.select([ORDER, TIME, *extra]).filter(among)
    pairs, order, time = pairs[rows], repeats[ORDER].to_numpy(), repeats[TIME].fill_null(UNKNOWN).to_numpy()
    if not extra or repeats[AMBIGUOUS_DATE].null_count == len(rows):
        return rows[_not_last(pairs, time, order)]

    dates = repeats[AMBIGUOUS_DATE].combine_chunks()
    unclear = dates.is_valid().to_numpy(zero_copy_only=False)
    one, other = (
        _not_last(pairs, np.where(unclear, parse_times(dates, Spelling(None, day_first)).seconds, time), order)
        for day_first in (True, False)
    )
    if len(disputed := np.flatnonzero(unclear & np.isin(pairs, pairs[one != other]))):
        row = int(disputed[order[disputed].argmin()])
        use = "that decides which of a user's ratings of one item is the latest"
        raise ambiguous_date(dates[row].as_py(), *plan.origin(order[row]), use)
    return rows[one]


def _not_last(pairs: np.ndarray, time: np.ndarray, order: np.ndarray) -> np.ndarray:
    ranked = np.lexsort((order, time, pairs))
    earlier = np.zeros(len(pairs), bool)
    earlier[ranked[:-1]] = pairs[ranked[:-1]] == pairs[ranked[1:]]
    return earlier
