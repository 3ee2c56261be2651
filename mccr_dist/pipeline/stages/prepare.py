"""The prepare stage: from the pinned input files to graph shards."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns, ratings
from mccr_dist.config.data import Threshold
from mccr_dist.data import splits, views
from mccr_dist.data.shards import GraphInfo
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Notice, RowsRead
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.reading import Reading
from mccr_dist.pipeline.stage import PREPARE
from mccr_dist.pipeline.stages import prepare_tasks as tasks
from mccr_dist.pipeline.stages.prepare_tasks import COUNT, ShardCounts
from mccr_dist.store.formats import write_manifest

SHARD_RATINGS = 400_000
# Every shard has rows in every staged file, and reads far more of each than it needs once the shards are many.
# Past this number, the rows are first gathered by spans of shards.
REGROUP_SHARDS = 256
SPAN_SHARDS = 32


def shard_count(rows: int) -> int:
    """A power of two up to 32, and then four steps to each doubling, so that shards stay nearly full."""
    needed = max(-(-rows // SHARD_RATINGS), 2)
    power = 1 << (needed - 1).bit_length()
    step = power if power <= 32 else power // 8
    return -(-needed // step) * step


@dataclass(frozen=True)
class _Counted:
    """All shards' cleaned rows. `shards` leaves their items out, which can be many."""

    items: pa.Table
    shards: list[ShardCounts]

    @classmethod
    def of(cls, results: Iterable[ShardCounts]) -> "_Counted":
        items: list[pa.Table] = []
        shards = []
        for result in results:
            items = [*items, result.items] if len(items) < 16 else [tasks.merge_item_counts([*items, result.items])]
            shards.append(ShardCounts(**vars(result) | {"items": result.items.schema.empty_table()}))
        return cls(tasks.merge_item_counts(items), shards)

    @property
    def ratings(self) -> int:
        return pc.sum(self.items[COUNT]).as_py() or 0


def prepare(context: Context) -> None:
    started, reading = time.perf_counter(), context.reading
    assert reading is not None
    job, run, engine = context.job, context.run, context.engine
    run.remove(PREPARE.files, "scratch/")
    run.remove(PREPARE.files, "rejected/")
    counted, scales, summary = _read_and_clean(context, reading)
    pruned, turn = _apply_minimum_counts(context, counted)
    shards = range(len(counted.shards))

    sketches = [shard.times for shard in pruned.shards]
    cut_time = splits.cut_time(sketches, job.split.share) if job.split.kind == "time" else 0
    ids = pruned.items[columns.ITEM].combine_chunks()
    splitter = splits.Splitter(job.split, job.split_seed, ids, pruned.items[COUNT].to_numpy(), cut_time)
    histograms = {view: Counter[float]() for view, rule in reading.thresholds.items() if rule == "median"}
    counts = np.zeros(len(ids), np.int64)
    for part, found in engine.map(tasks.count_training, shards, run, turn, splitter, list(histograms)):
        counts[pc.index_in(part[columns.ITEM], ids).to_numpy()] += part[COUNT].to_numpy()
        histograms = {view: histogram + found[view] for view, histogram in histograms.items()}
    items = _named(pruned.items.take(np.argsort(-counts, kind="stable")), reading.names)
    cuts = {view: _cut(rule, scales[view], histograms.get(view)) for view, rule in reading.thresholds.items()}

    overall = scales[columns.OVERALL]
    shared = (run, turn, splitter, items[columns.ITEM].combine_chunks(), cuts, overall.high - overall.low)
    degrees = np.zeros((2, len(items), len(cuts) + 1), np.int32)
    users, roles, distribution = [], [], np.zeros(len(cuts) - 1)
    for written in engine.map(tasks.write_shard, shards, *shared):
        degrees[:, written.items] += written.degrees
        distribution += written.distribution_sum
        users.append(written.users)
        roles.append(written.roles)
    _require_likes(degrees[:, :, 0].sum(1), cuts[columns.OVERALL])
    context.graph.write_items(items, *degrees)

    summary |= {
        "below_minimum": counted.ratings - pruned.ratings,
        "ratings": pruned.ratings,
        "users": sum(users),
        "items": len(items),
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
        seconds=time.perf_counter() - started,
    )
    write_manifest(context.graph.manifest, asdict(info))


def _read_and_clean(context: Context, reading: Reading) -> tuple[_Counted, dict[str, ratings.Scale], dict[str, Any]]:
    job, run, plan = context.job, context.run, reading.plan
    tally, reasons, staged = ratings.Tally(), Counter[str](), []
    for piece in context.engine.map(tasks.stage_piece, list(enumerate(plan.pieces)), run, plan, reading.given):
        tally, reasons = tally + piece.tally, reasons + piece.reasons
        staged += piece.staged
    scales = ratings.resolve_scales(plan, tally)
    shards = job.graph.shards or shard_count(tally.rows)
    if shards > REGROUP_SHARDS:
        spans = [range(first, min(first + SPAN_SHARDS, shards)) for first in range(0, shards, SPAN_SHARDS)]
        staged = [file for files in context.engine.map(tasks.regroup, spans, run, staged, shards) for file in files]
    counted = _Counted.of(context.engine.map(tasks.clean_shard, range(shards), run, plan, scales, staged, shards))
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
        "rows": tally.rows,
        "rejected": reasons.total(),
        "reasons": dict(reasons.most_common()),
        "duplicates": duplicates,
        "dropped": sum(shard.dropped for shard in counted.shards),
        "warnings": ratings.reading_warnings(plan, tally, scales) + ([placeholder] if placeholder else []),
    }
    return counted, scales, summary


def _apply_minimum_counts(context: Context, counted: _Counted) -> tuple[_Counted, int]:
    """Drop rare items and users in turns, until a turn drops nothing."""
    split, turn, settled = context.job.split, 0, False
    while max(split.min_user_ratings, split.min_item_ratings) > 1 and not settled:
        turn += 1
        items = counted.items.filter(pc.field(COUNT) >= split.min_item_ratings)[columns.ITEM].combine_chunks()
        shared = (context.run, turn, items, split.min_user_ratings)
        pruned = _Counted.of(context.engine.map(tasks.prune_shard, range(len(counted.shards)), *shared))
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
