"""The tasks of the prepare stage. Rows pass between them through the run's scratch folder; only counts are returned."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mccr_dist import columns
from mccr_dist.data import splits, views
from mccr_dist.data.events import EventRules
from mccr_dist.data.features import History
from mccr_dist.data.ids import encode, hash_ids, shard_of
from mccr_dist.data.item_timeline import POINTS, SAMPLE_ITEMS, Block, ItemState, Timeline
from mccr_dist.data.newcomers import Intake, by_newcomers
from mccr_dist.data.pairs import Rows, standing
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.splits import GIVEN, TRAINING, UNUSED, USER_HASH, VALIDATION, Splitter
from mccr_dist.data.timeline import Clock
from mccr_dist.ratings import Piece, ReadPlan, Scale, Tally, clean, count_reasons, read_piece
from mccr_dist.ratings.kinds import KindCounts, is_event
from mccr_dist.store.formats import read_table, write_table
from mccr_dist.store.runs import RunFolder

COUNT, _ITEM = "count", "item"
RATINGS, EVENTS = "ratings", "events"
# How often a rating's weight halves from the newest to the oldest, when items are put in order.
_HALVINGS = 5
_GROUP_ROWS = 1 << 14
# A third of the time of Parquet's defaults, to write and to read, for files that are little larger.
_SCRATCH = {"use_dictionary": False, "compression": "lz4", "write_statistics": False}


@dataclass(frozen=True)
class Staged:
    """A scratch file sorted by a key, with the first and last key of each row group."""

    name: str
    bounds: np.ndarray


@dataclass(frozen=True)
class PieceRead:
    tally: Tally
    reasons: Counter[str]
    staged: list[Staged]


def stage_piece(
    numbered: tuple[int, Piece], run: RunFolder, plan: ReadPlan, given: set[str], before: int | None
) -> PieceRead:
    """Read a piece of the input. `given` names the files that hold validation ratings."""
    number, piece = numbered
    is_given = plan.files[piece.file].source.location.uri in given
    tally, reasons, staged = Tally(), Counter[str](), []
    for index, batch in enumerate(read_piece(plan, piece)):
        tally += batch.tally
        reasons += _keep_rejects(run, f"{number:05}-{index:05}", batch.rejects)
        table = batch.table.append_column(USER_HASH, pa.array(hash_ids(batch.table[columns.USER])))
        table = table.append_column(GIVEN, pa.array(np.full(len(table), is_given)))
        if before is not None:
            table = table.filter(pc.fill_null(pc.less(table[columns.TIME], before), True))
        staged.append(_stage(run, f"scratch/read-{number:05}-{index:05}.parquet", table))
    return PieceRead(tally, reasons, staged)


def regroup(span: range, run: RunFolder, staged: list[Staged], shards: int) -> list[Staged]:
    """Gather the rows of a span of shards, into a file for each."""
    table = _gather(run, staged, span, shards)
    owners = shard_of(table[USER_HASH].to_numpy(), shards)
    return [_stage(run, f"scratch/shard-{index:05}.parquet", table.filter(owners == index)) for index in span]


def _stage(run: RunFolder, name: str, table: pa.Table, key: str = USER_HASH, group_rows: int = 0) -> Staged:
    table, group_rows = table.take(np.argsort(table[key].to_numpy())), group_rows or _GROUP_ROWS
    write_table(run / name, table, row_group_size=group_rows, **_SCRATCH)
    starts = np.arange(0, len(table), group_rows)
    ends = np.minimum(starts + group_rows, len(table)) - 1
    return Staged(name, table[key].to_numpy()[np.stack([starts, ends])])


def _gather(run: RunFolder, staged: list[Staged], span: range, shards: int) -> pa.Table:
    """The rows of some shards."""
    return _read_staged(run, staged, USER_HASH, span, lambda hashes: shard_of(hashes, shards))


def _read_staged(
    run: RunFolder, staged: list[Staged], key: str, span: range, owner_of: Callable[[np.ndarray], np.ndarray]
) -> pa.Table:
    """The rows whose key's owner is in the span. The first file is always opened, for its columns."""
    parts: list[pa.Table] = []
    for file in staged:
        first, last = owner_of(file.bounds)
        groups = np.flatnonzero((first < span.stop) & (span.start <= last)).tolist()
        if groups or not parts:
            with (run / file.name).open() as stream:
                table = pq.ParquetFile(stream, pre_buffer=False).read_row_groups(groups, use_threads=False)
            owners = owner_of(table[key].to_numpy())
            parts.append(table.filter((span.start <= owners) & (owners < span.stop)))
    return pa.concat_tables(parts)


@dataclass(frozen=True)
class ShardCounts:
    """A shard's cleaned rows: its `items` with their counts and names, and the user with the most ratings."""

    items: pa.Table
    users: int
    heaviest: tuple[int, str]
    times: splits.TimeSketch
    duplicates: int = 0
    dropped: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    kinds: KindCounts = field(default_factory=KindCounts)


@dataclass(frozen=True)
class Counted:
    """Some shards' cleaned rows. `shards` leaves their items out, which can be many."""

    items: pa.Table
    shards: list[ShardCounts]

    @classmethod
    def of(cls, parts: Iterable["Counted"]) -> "Counted":
        items, shards = list[pa.Table](), list[ShardCounts]()
        for part in parts:
            items = [*items, part.items] if len(items) < 16 else [merge_item_counts([*items, part.items])]
            shards += part.shards
        return cls(items[0] if len(items) == 1 else merge_item_counts(items), shards)

    @property
    def ratings(self) -> int:
        return pc.sum(self.items[COUNT]).as_py() or 0


def count_span(span: list[int], task: Callable[..., ShardCounts], *shared: Any) -> Counted:
    """Run `clean_shard` or `prune_shard` on some shards, and add up their items."""
    found = (task(index, *shared) for index in span)
    return Counted.of(Counted(one.items, [replace(one, items=one.items.schema.empty_table())]) for one in found)


def clean_shard(
    index: int, run: RunFolder, plan: ReadPlan, scales: dict[str, Scale], staged: list[Staged], shards: int, latest: int
) -> ShardCounts:
    cleaned = clean(_gather(run, staged, range(index, index + 1), shards), plan, scales)
    write_table(run / _rows_name(index, 0), cleaned.history, **_SCRATCH)
    reasons = _keep_rejects(run, f"{index:05}", cleaned.rejects)
    kinds = KindCounts.of(cleaned.history)
    return ShardCounts(*_count(cleaned.history, latest), cleaned.duplicates, cleaned.dropped, reasons, kinds)


def prune_shard(index: int, run: RunFolder, turn: int, items: pa.Array, least: int, latest: int) -> ShardCounts:
    """Keep the rows of these items, and of the users who then still have `least`."""
    table = read_table(run / _rows_name(index, turn - 1))
    table = table.filter(pc.is_in(table[columns.ITEM], items))
    _, users = encode(table[columns.USER])
    table = table.filter(np.bincount(users, _is_first(table))[users] >= least)
    write_table(run / _rows_name(index, turn), table, **_SCRATCH)
    return ShardCounts(*_count(table, latest))


def count_training(
    span: list[int], run: RunFolder, turn: int, splitter: Splitter, median_views: list[str], ends: np.ndarray | None
) -> tuple[np.ndarray, dict[str, Counter[float]]]:
    """Some shards' `_training_counts`, added up for all the items."""
    sums, histograms = np.zeros((len(splitter.items), 4)), {view: Counter[float]() for view in median_views}
    for index in span:
        items, part, found = _training_counts(index, run, turn, splitter, median_views, ends)
        sums[items] += part
        histograms = {view: histogram + found[view] for view, histogram in histograms.items()}
    return sums, histograms


def _training_counts(
    index: int, run: RunFolder, turn: int, splitter: Splitter, median_views: list[str], ends: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, dict[str, Counter[float]]]:
    """A shard's items, their sums [items, 4], and the training values of the views that are cut at their median.

    The sums are of the training rows, the validation rows, those of them whose user has trained, and the training
    rows by recency.
    """
    table = read_table(run / _rows_name(index, turn))
    roles, (ids, users) = splitter.roles(table), encode(table[columns.USER])
    first = _is_first(table)
    training, validation = first & (roles == TRAINING), first & (roles == VALIDATION)
    returning = validation & (np.bincount(users[training], minlength=len(ids))[users] > 0)
    recent = training.astype(float)
    if ends is not None:
        recent *= np.exp2(np.searchsorted(ends, splitter.times(table)) / len(ends) * _HALVINGS)
    items, places = np.unique(pc.index_in(table[columns.ITEM], splitter.items).to_numpy(), return_inverse=True)
    sums = [np.bincount(places, weights, len(items)) for weights in (training, validation, returning, recent)]
    table = table.filter(standing(roles == TRAINING, ~first))
    histograms = {
        view: Counter({row["values"]: row["counts"] for row in pc.value_counts(table[view].drop_null()).to_pylist()})
        for view in median_views
    }
    return items, np.stack(sums, axis=1), histograms


@dataclass(frozen=True)
class ShardWritten:
    """`staged` holds the shard's ratings in the order of their items, and `periods` counts them by period.

    `newcomers` counts those whose account had no past.
    """

    users: int
    roles: np.ndarray
    distribution_sum: np.ndarray
    staged: Staged
    periods: np.ndarray
    judges: int
    newcomers: np.ndarray
    changes: Staged | None


def write_shard(
    index: int,
    run: RunFolder,
    turn: int,
    splitter: Splitter,
    items: pa.Array,
    cuts: dict[str, views.Cut],
    overall: Scale,
    ends: np.ndarray | None,
    blocks: int,
    rules: EventRules,
) -> ShardWritten:
    table = read_table(run / _rows_name(index, turn))
    ids, codes = encode(table[columns.USER])
    by_hash = pc.sort_indices(pa.table({"a": hash_ids(ids), "b": ids}), [("a", "ascending"), ("b", "ascending")])
    user = np.argsort(by_hash.to_numpy()).astype(np.int32)[codes]
    item = pc.index_in(table[columns.ITEM], items).to_numpy().astype(np.int32)
    order = np.argsort(user.astype(np.int64) << 32 | item, stable=columns.LATER in table.column_names)
    user, item, role = user[order], item[order], splitter.roles(table)[order]

    values, marks = [table[view].to_numpy()[order] for view in cuts], rules.marks(table)
    dated = table[columns.TIME].null_count < len(table) or ends is not None
    time = splitter.times(table)[order] if dated else None
    span, timed = overall.high - overall.low or 1, ends is not None
    weighted = columns.WEIGHT in table.column_names and columns.WEIGHT not in cuts
    weight = table[columns.WEIGHT].to_numpy()[order] if weighted else None
    shard = Rows(user, item, role, time, values, weight, None if marks is None else marks[order]).shard(
        len(ids), [*cuts.values()], span, timed, marked=not rules.are_plain
    )
    user, item, role = shard.user, shard.item, shard.role
    period = (role == VALIDATION).astype(np.int16)
    if ends is not None:
        history = History(shard, Clock(ends, np.zeros(0), 0))
        shard, period = replace(shard, period=history.period, place=history.place), history.period
    GraphStore(run / "graph").write_shard(index, shard, ids.take(by_hash))

    used = np.flatnonzero(role != UNUSED)
    first = shard.at_first
    points = _points(first.values, overall)
    rows = pa.table({_ITEM: item, "period": period, "masks": first.masks, "points": points}).take(used)
    new = np.zeros(len(used), bool) if ends is None else by_newcomers(user[used], period[used], len(ends))
    rows = rows.append_column("new", pa.array(new))
    staged = _stage(run, f"scratch/items-{index:05}.parquet", rows, _ITEM, max(len(rows) // blocks, _GROUP_ROWS // 16))
    roles = np.bincount(role, minlength=3)[[TRAINING, VALIDATION, UNUSED]]
    periods = np.bincount(period[used], minlength=2 if ends is None else len(ends))
    changes = _stage_changes(run, index, shard, overall, ends)
    judges = np.count_nonzero(shard.truth(len(items)).getnnz(axis=1))
    newcomers = np.bincount(period[used[new]], minlength=len(periods))
    return ShardWritten(
        len(ids), roles, shard.distribution.sum(0, dtype=np.float64), staged, periods, int(judges), newcomers, changes
    )


def _points(values: np.ndarray | None, overall: Scale) -> np.ndarray:
    assert values is not None
    shares = (values[:, 0] - overall.low) / (overall.high - overall.low or 1)
    return np.rint(POINTS * np.nan_to_num(shares, nan=0.5)).astype(np.int8)


def _stage_changes(run: RunFolder, index: int, shard: Shard, overall: Scale, ends: np.ndarray | None) -> Staged | None:
    """The later rows that change what their pair adds to the timeline, with its masks before and after."""
    if shard.later_masks is None:
        return None
    pair, before, points = shard.later_pair, shard.later_masks, _points(shard.later_values, overall)
    last = np.append(pair[1:] != pair[:-1], True)
    after = np.where(last, shard.masks[pair], np.roll(before, -1))
    gained = np.where(last, _points(shard.values, overall)[pair], np.roll(points, -1)) - points
    period = shard.later_role == VALIDATION if ends is None else Clock(ends, np.zeros(0), 0).period_of(shard.later_time)
    rows = {_ITEM: shard.item[pair], "period": period.astype(np.int16), "before": before, "after": after}
    changed = (shard.role[pair] != UNUSED) & ((before != after) | (gained != 0))
    table = pa.table(rows | {"points": gained}).filter(changed)
    return _stage(run, f"scratch/changes-{index:05}.parquet", table, _ITEM) if len(table) else None


def _read_changes(run: RunFolder, changes: list[Staged], span: range, view_count: int) -> list[np.ndarray]:
    """As rows for `Block.of`, which add likes or take them back, and add no rating."""
    rows = _read_staged(run, changes, _ITEM, span, lambda items: items)
    item, period, before, after, points = (column.to_numpy() for column in rows.columns)
    counts = np.zeros((len(item), view_count + 1), np.int8)
    for view in range(view_count):
        counts[:, view] = views.in_view(after, view).astype(np.int8) - views.in_view(before, view)
    return [item - span.start, period, counts, points]


def write_block(
    index: int,
    run: RunFolder,
    staged: list[Staged],
    changes: list[Staged],
    firsts: np.ndarray,
    view_count: int,
    clock: Clock,
    sampled: int,
    intake: Intake,
) -> tuple[ItemState, ItemState, np.ndarray, np.ndarray]:
    """Write a block of the timeline, which leaves out any rush of newcomers.

    Returns its items' states at the validation cut and now, their degrees [2, items, views + 1] at those moments,
    and how many of their ratings in the last two windows were left out.

    `sampled` is the number of items that training draws among. Ratings without times have a `clock` that tells only
    the validation rows from the others, and no timeline to write.
    """
    first, stop = firsts[index : index + 2].tolist()
    rows = _read_staged(run, staged, _ITEM, range(first, stop), lambda items: items)
    item, period, masks, points, new = (column.to_numpy() for column in rows.columns)
    item, size, early = item - first, stop - first, period < clock.cut
    degrees = [views.degrees(item[some], masks[some], size, view_count) for some in (early, slice(None))]
    rushed = np.zeros(len(item), bool)
    if sampled:
        rushed = intake.in_a_rush(item, period, new, points.astype(np.int64) << 12 | masks.view(np.int64) & 0xFFF)
    uncounted = np.bincount(item[rushed][clock.ages(len(clock.ends))[period[rushed]] < 2], minlength=size)
    item, period, masks, points = (column[~rushed] for column in (item, period, masks, points))
    counts = np.column_stack([*(views.in_view(masks, view) for view in range(view_count)), np.ones(len(item), bool)])
    entries = [item, period, counts, points]
    if changes:
        more = _read_changes(run, changes, range(first, stop), view_count)
        for own, some in zip(degrees, (more[1] < clock.cut, np.ones(len(more[1]), bool)), strict=True):
            np.add.at(own, more[0][some], more[2][some])
        entries = [np.concatenate(both) for both in zip(entries, more, strict=True)]
    block = Block.of(clock, size, *entries)
    if changes:  # some may be of ratings that were left out
        block.counts.clip(0, block.counts[:, -1:], out=block.counts)
    if sampled:
        block = block.with_samples(clock, sampled, index) if sampled > SAMPLE_ITEMS else block
        Timeline(run / "graph", int(firsts[-1])).write_block(index, block)
    at_cut, now = (block.state(clock, clock.now(with_validation)) for with_validation in (False, True))
    return at_cut, now, np.stack(degrees), uncounted


def merge_item_counts(tables: list[pa.Table]) -> pa.Table:
    """Add up the counts, sorted by id. Of an item's names, the first in sorted order stands."""
    table = pa.concat_tables(tables)
    names = [(columns.ITEM_NAME, "min")] if columns.ITEM_NAME in table.column_names else []
    sums = [(name, "sum") for name in (COUNT, RATINGS, EVENTS) if name in table.column_names]
    merged = table.group_by(columns.ITEM).aggregate([*sums, *names])
    renamed = merged.rename_columns([name.removesuffix("_sum").removesuffix("_min") for name in merged.column_names])
    return renamed.select(table.column_names).sort_by(columns.ITEM)


def _item_counts(table: pa.Table) -> pa.Table:
    kept = [name for name in (columns.ITEM, columns.ITEM_NAME) if name in table.column_names]
    counts = table.select(kept).append_column(COUNT, pa.array(_is_first(table).astype(np.int64)))
    if columns.KIND in table.column_names:
        for name, rows in ((RATINGS, table[columns.RATED]), (EVENTS, is_event(table))):
            counts = counts.append_column(name, rows.cast(pa.int64()))
    return merge_item_counts([counts])


def _is_first(table: pa.Table) -> np.ndarray:
    later = splits.later_rows(table)
    return np.ones(len(table), bool) if later is None else ~later


def _count(table: pa.Table, latest: int) -> tuple[pa.Table, int, tuple[int, str], splits.TimeSketch]:
    ids, users = encode(table[columns.USER])
    counts = np.bincount(users, _is_first(table))
    heaviest = (int(counts.max()), ids[int(counts.argmax())].as_py()) if len(ids) else (0, "")
    return _item_counts(table), len(ids), heaviest, splits.TimeSketch.of(table, latest)


def _rows_name(index: int, turn: int) -> str:
    return f"scratch/clean-{turn:03}-{index:05}.parquet"


def _keep_rejects(run: RunFolder, label: str, rejects: pa.Table) -> Counter[str]:
    if len(rejects):
        write_table(run / f"rejected/part-{label}.parquet", rejects)
    return count_reasons(rejects)
