"""The prepare stage: from the pinned input files to graph shards."""

import time
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns, ratings
from mccr_dist.config.data import Threshold
from mccr_dist.data import splits, views
from mccr_dist.data.catalogue import categories_of
from mccr_dist.data.events import EventRules
from mccr_dist.data.item_timeline import ItemState, Timeline
from mccr_dist.data.newcomers import Intake, pushed_items
from mccr_dist.data.shards import GraphInfo
from mccr_dist.data.timeline import Clock
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Notice, RowsRead
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.reading import Reading, catalogue_of
from mccr_dist.pipeline.stage import PREPARE
from mccr_dist.pipeline.stages import prepare_tasks as tasks
from mccr_dist.pipeline.stages.prepare_events import kinds_with_views
from mccr_dist.pipeline.stages.prepare_tasks import COUNT, Counted
from mccr_dist.pipeline.stages.prepare_times import LEAST_RETURNING_SHARE, TimePlan, went_by_time
from mccr_dist.ratings.catalogue.keys import unpadded
from mccr_dist.store.formats import write_manifest

SHARD_RATINGS = 400_000
# Every shard has rows in every staged file, and reads far more of each than it needs once the shards are many.
# Past this number, the rows are first gathered by spans of shards.
REGROUP_SHARDS = 256
SPAN_SHARDS = 32
MOST_SUMS = 64
BLOCK_RATINGS = 1_000_000
"""A block of the timeline has about this many ratings."""


def shard_count(rows: int) -> int:
    """A power of two up to 32, and then four steps to each doubling, so that shards stay nearly full."""
    needed = max(-(-rows // SHARD_RATINGS), 2)
    power = 1 << (needed - 1).bit_length()
    step = power if power <= 32 else power // 8
    return -(-needed // step) * step


def _spans(shards: int) -> list[list[int]]:
    """The shards of each task that returns figures by item. There is a limit to what the driver then adds up."""
    return [span.tolist() for span in np.array_split(range(shards), min(shards, MOST_SUMS))]


def prepare(context: Context) -> None:
    started, reading = time.perf_counter(), context.reading
    assert reading is not None
    run, engine = context.run, context.engine
    run.remove(PREPARE.files, "scratch/")
    run.remove(PREPARE.files, "rejected/")
    latest = int(time.time()) + splits.CLOCK_SLACK_SECONDS
    counted, scales, summary = _read_and_clean(context, reading, latest)
    kinds = kinds_with_views(context, counted, summary)
    pruned, turn = _apply_minimum_counts(context, counted, latest)
    shards = range(len(counted.shards))

    split = _split(context, reading, pruned, turn, latest)
    splitter, histograms, ends = split.splitter, split.histograms, split.ends
    items = _named(pruned.items.take(split.order), reading.names)
    rated = len(items)
    items, catalogued = _with_catalogue(context, items, counted.items[columns.ITEM], reading, summary["warnings"])
    cuts = {view: _cut(rule, scales[view], histograms.get(view)) for view, rule in reading.thresholds.items()}

    firsts = _block_starts(split.counts, len(items))
    shared = (run, turn, splitter, items[columns.ITEM].combine_chunks(), cuts, scales[columns.OVERALL], ends)
    rules = EventRules.of(context.job, kinds)
    written = list(engine.scan(tasks.write_shard, shards, *shared, len(firsts) - 1, rules))
    users, roles = [one.users for one in written], [one.roles for one in written]
    distribution = np.sum([one.distribution_sum for one in written], axis=0)
    degrees, uncounted = _write_timeline(context, written, split, firsts, len(cuts))
    _require_likes(degrees[:, :, 0].sum(1), cuts[columns.OVERALL])
    context.graph.write_items(items, *degrees)
    summary["warnings"] += split.warnings
    if rules.keep_out is not None and ends is None:
        summary["warnings"].append("without a split by time, a user's own items are ranked by their counts alone")

    summary |= {
        "split": splitter.settings.kind,
        "times": split.times,
        "import_hours": [*map(int, splitter.imports)],
        "pushed_items": pushed_items(items, uncounted),
        "below_minimum": counted.ratings - pruned.ratings,
        "ratings": pruned.ratings,
        "users": sum(users),
        "items": rated,
        **dict(zip(("training", "validation", "unused"), np.sum(roles, axis=0).tolist(), strict=True)),
        "views": {
            view: {"low": scales[view].low, "high": scales[view].high, "threshold": cut, "liked": int(liked)}
            for (view, cut), liked in zip(cuts.items(), degrees[1].sum(0), strict=False)
        },
    }
    _announce(context, summary)
    run.remove(PREPARE.files, "scratch/")
    info = GraphInfo(
        views=list(cuts),
        items=len(items),
        shard_users=users,
        shard_ratings=np.sum(roles, axis=1).tolist(),
        user_type=str(reading.plan.user_type),
        item_type=str(reading.plan.item_type),
        mean_distribution=(distribution / sum(users)).tolist(),
        summary=summary,
        shard_judges=[one.judges for one in written],
        timed=ends is not None,
        valued=True,
        kinds=kinds,
        unrated_items=len(items) - rated,
        **catalogued,
        seconds=time.perf_counter() - started,
    )
    write_manifest(context.graph.manifest, asdict(info))


@dataclass(frozen=True)
class _Split:
    """A split of a settled kind. `ends` are None unless it goes by time.

    `order` puts the items in the order of their indices, and `counts` are then their training ratings.
    """

    splitter: splits.Splitter
    order: np.ndarray
    counts: np.ndarray
    histograms: dict[str, Counter[float]]
    ends: np.ndarray | None
    times: dict[str, Any] | None
    warnings: list[str]


def _split(context: Context, reading: Reading, counted: Counted, turn: int, latest: int, obstacle: str = "") -> _Split:
    """`auto` goes by time, unless there is an `obstacle`."""
    settings, ids = context.job.split, counted.items[columns.ITEM].combine_chunks()
    timed_before = went_by_time(context.run, context.refreshes)
    plan = TimePlan.of([shard.times for shard in counted.shards], settings, settled=bool(timed_before))
    if plan and context.refreshes and timed_before is False:
        obstacle = plan.obstacle or "the model that is refreshed was trained without them"
    obstacle, ends, warnings = obstacle or (plan and plan.obstacle) or "", None, []
    kind = settings.kind if settings.kind != "auto" else "time" if plan and not obstacle else "random"
    if plan and kind == "time":
        ends, warnings = None if obstacle else plan.ends, plan.warnings
    if obstacle and settings.kind in ("auto", "time"):
        warnings.append(f"the times cannot be learned from, since {obstacle}; the split is of kind {kind}")
    resolved, cut = settings.model_copy(update={"kind": kind}), plan.cut if plan else 0
    counts, imports = counted.items[COUNT].to_numpy(), plan.imports if plan and kind == "time" else ()
    splitter = splits.Splitter(resolved, context.job.split_seed, ids, counts, latest, cut, imports)

    histograms = {view: Counter[float]() for view, rule in reading.thresholds.items() if rule == "median"}
    sums = np.zeros((len(ids), 4))
    shared = (context.run, turn, splitter, list(histograms), ends)
    for part, found in context.engine.scan(tasks.count_training, _spans(len(counted.shards)), *shared):
        sums += part
        histograms = {view: histogram + found[view] for view, histogram in histograms.items()}
    training, validation, returning, recent = sums.T
    few_return = returning[training > 0].sum() < LEAST_RETURNING_SHARE * validation.sum()
    if ends is not None and few_return and not timed_before:
        obstacle = "hardly any of the newest ratings are of a user and an item that were seen before"
        return _split(context, reading, counted, turn, latest, obstacle)
    times = plan.summary if plan else None
    order = np.argsort(-recent, kind="stable")
    return _Split(splitter, order, training[order], histograms, ends, times, warnings)


def _block_starts(counts: np.ndarray, items: int) -> np.ndarray:
    """[blocks + 1]: ranges of the items that are about equal work. An item is as much as some ratings."""
    work = np.cumsum(counts + 20 * (counts > 0))
    cuts = np.linspace(0, work[-1], int(work[-1] // BLOCK_RATINGS) + 2)[1:-1]
    return np.unique([0, *np.searchsorted(work, cuts), items])


def _write_timeline(
    context: Context, written: list[tasks.ShardWritten], split: _Split, firsts: np.ndarray, view_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Turn the shards' ratings around, into blocks of items.

    Returns the degrees at the validation cut and now, and how many of each item's recent ratings were not counted.
    """
    elapsed = np.append(0, np.cumsum(np.sum([one.periods for one in written], axis=0))).astype(float)
    clock, sampled = Clock(np.arange(2), elapsed, 1), 0
    if split.ends is not None:
        cut = int(np.searchsorted(split.ends, split.splitter.cut_time, "right"))
        clock, sampled = Clock(split.ends, elapsed, cut), max(int(np.count_nonzero(split.counts)), 1)
    changes = [one.changes for one in written if one.changes]
    intake = Intake.of(clock, np.sum([one.newcomers for one in written], axis=0))
    shared = (context.run, [one.staged for one in written], changes, firsts, view_count, clock, sampled, intake)
    blocks = context.engine.map(tasks.write_block, range(len(firsts) - 1), *shared)
    *states, degrees, uncounted = zip(*blocks, strict=True)
    at_cut, now = (ItemState.joined([*parts]) for parts in states)
    if sampled:
        Timeline(context.graph.folder, int(firsts[-1])).write(clock, firsts, at_cut, now)
    return np.concatenate(degrees, axis=1), np.concatenate(uncounted)


def _read_and_clean(
    context: Context, reading: Reading, latest: int
) -> tuple[Counted, dict[str, ratings.Scale], dict[str, Any]]:
    job, run, plan = context.job, context.run, reading.plan
    tally, reasons, staged = ratings.Tally(), Counter[str](), []
    pieces = list(enumerate(plan.pieces))
    for piece in context.engine.scan(tasks.stage_piece, pieces, run, plan, reading.given, job.split.before):
        tally, reasons = tally + piece.tally, reasons + piece.reasons
        staged += piece.staged
    scales = ratings.resolve_scales(plan, tally)
    shards = job.graph.shards or shard_count(tally.rows)
    if shards > REGROUP_SHARDS:
        spans = [range(first, min(first + SPAN_SHARDS, shards)) for first in range(0, shards, SPAN_SHARDS)]
        staged = [file for files in context.engine.scan(tasks.regroup, spans, run, staged, shards) for file in files]
    shared = (run, plan, scales, staged, shards, latest)
    counted = Counted.of(context.engine.scan(tasks.count_span, _spans(shards), tasks.clean_shard, *shared))
    reasons = sum((shard.reasons for shard in counted.shards), reasons)
    duplicates = sum(shard.duplicates for shard in counted.shards)
    context.emit(RowsRead(tally.rows, reasons.total(), duplicates))
    try:
        ratings.check_rejects(tally.rows, reasons.total(), reasons, job.input)
    except InputError as error:
        raise InputError(f"{error} The rows are listed in {run / 'rejected'}.") from None

    count, user = max(shard.heaviest for shard in counted.shards)
    placeholder = ratings.placeholder_warning(
        user, count, counted.ratings, sum(shard.users for shard in counted.shards)
    )
    summary = {
        "source": plan.describe(),
        "time_spelling": asdict(plan.files[0].times),
        "rows": tally.rows,
        "rejected": reasons.total(),
        "reasons": dict(reasons.most_common()),
        "duplicates": duplicates,
        "dropped": sum(shard.dropped for shard in counted.shards),
        "warnings": ratings.reading_warnings(plan, tally, scales) + ([placeholder] if placeholder else []),
    }
    return counted, scales, summary


def _apply_minimum_counts(context: Context, counted: Counted, latest: int) -> tuple[Counted, int]:
    """Drop rare items and users in turns, until a turn drops nothing."""
    split, turn, settled = context.job.split, 0, False
    while max(split.min_user_ratings, split.min_item_ratings) > 1 and not settled:
        turn += 1
        items = counted.items.filter(pc.field(COUNT) >= split.min_item_ratings)[columns.ITEM].combine_chunks()
        shared = (context.run, turn, items, split.min_user_ratings, latest)
        spans = _spans(len(counted.shards))
        pruned = Counted.of(context.engine.scan(tasks.count_span, spans, tasks.prune_shard, *shared))
        settled, counted = pruned.ratings == counted.ratings, pruned
    if not counted.ratings:
        raise InputError(
            "No rating is left after cleaning. Lower split.min_user_ratings and split.min_item_ratings, "
            "or check input.drop_users and input.drop_items."
        )
    return counted, turn


def _cut(rule: Threshold, scale: ratings.Scale, histogram: Counter[float] | None) -> views.Cut:
    if rule == "median":
        return views.cut_above_median(histogram or Counter())
    return scale.threshold if rule == "middle" else rule


def _named(items: pa.Table, names: pa.Table | None) -> pa.Table:
    found = items[columns.ITEM_NAME] if columns.ITEM_NAME in items.column_names else pa.nulls(len(items), pa.string())
    if names is not None:
        found = pc.coalesce(names[columns.ITEM_NAME].take(pc.index_in(items[columns.ITEM], names[columns.ITEM])), found)
    return pa.table({columns.ITEM: items[columns.ITEM], columns.ITEM_NAME: found})


def _with_catalogue(
    context: Context, rated: pa.Table, ever_rated: pa.ChunkedArray, reading: Reading, warnings: list[str]
) -> tuple[pa.Table, dict[str, Any]]:
    """Store the catalogue. Returns the rated items followed by those that only it has, and the categories' sizes.

    An item that was `ever_rated` and then dropped is left out, or it could be listed as new for a user who rated it.
    """
    if reading.catalogue is None:
        return rated, {}
    found = catalogue_of(context.job, reading, rated[columns.ITEM].combine_chunks())
    catalogue, lacking = found.table, len(rated) - found.covered
    context.emit(Notice(f"the catalogue has {found.covered / len(rated):.1%} of the rated items in {found.item!r}"))
    warnings += found.warnings
    if lacking:
        warnings.append(f"{lacking:,} of the {len(rated):,} rated items are not in the catalogue")
    dropped = pa.array(context.job.input.drop_items, pa.string())
    known = pc.is_in(unpadded(catalogue[columns.ITEM]), unpadded(pa.chunked_array([*ever_rated.chunks, dropped])))
    unrated = catalogue.select(rated.column_names).filter(pc.invert(known)).sort_by(columns.ITEM)
    items = _named(pa.concat_tables([rated, unrated.cast(rated.schema)]), catalogue)
    aligned = catalogue.take(pc.index_in(items[columns.ITEM], catalogue[columns.ITEM]))
    names, of_items = categories_of(aligned, context.job.items.categories)
    context.graph.write_catalogue(aligned, names, of_items)
    return items, {"categories": len(names), "categories_per_item": of_items.shape[1]}


def _require_likes(likes: np.ndarray, cut: views.Cut) -> None:
    if not likes[1]:
        raise InputError(f"No rating is liked: none reaches {cut} overall. Lower graph.thresholds.overall.")
    if not likes[0]:
        raise InputError("The split leaves no liked rating to train on. Lower split.share, or give more ratings.")


def _announce(context: Context, summary: dict[str, Any]) -> None:
    counts = ("ratings", "users", "items", "validation", "duplicates", "rejected")
    context.emit(Notice(", ".join(f"{summary[name]:,} {name}" for name in counts)))
    for name, view in summary["views"].items():
        scale = f"{view['low']:g} to {view['high']:g}"
        context.emit(Notice(f"{name}: {scale}, liked from {view['threshold']}: {view['liked']:,} likes"))
    for warning in summary["warnings"]:
        context.warn(warning)
