"""What has changed since the published run: the settings, the ids, the ratings and the lists.

Users, ratings and lists are compared on the first shards, which are a random sample of the users.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.config.effects import changed_keys, under
from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.views import in_view
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.evaluation.checks import Metrics
from mccr_dist.pipeline.run_state import OPERATIONAL, gather_metrics
from mccr_dist.store.forgotten import ERASED
from mccr_dist.store.formats import read_arrays, read_table
from mccr_dist.store.id_types import as_text
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.lists import part_name
from mccr_dist.store.runs import RunFolder

T = TypeVar("T")
_SAMPLED_SHARDS = 2
# What a shard may record of a rating itself, whatever the thresholds and the split.
_RECORDED = ("values", "time")


@dataclass(frozen=True)
class Comparison:
    """The published run's metrics, and the `comparison` and `lists.change` sections of the new run's."""

    previous: Metrics | None = None
    inputs: Metrics | None = None
    lists: Metrics | None = None


def compare_runs(before: RunFolder, run: RunFolder, job: Job, warn: Callable[[str], None]) -> Comparison:
    """Damage to the published run is a warning, and costs only the figures that need the damaged file.

    Holding a run back for it would keep the damaged run published.
    """

    def published(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (DamagedFile, InputError, KeyError, TypeError) as error:
            warn(f"the published run {before.id} cannot be compared with in full: {error}")
            return None

    started = datetime.fromisoformat((run.record() or {})["started"]).timestamp()
    inputs: Metrics = {"against": before.id, "started": started}
    changed = published(lambda: changed_keys(stored_job(before), job)) or {}
    inputs["settings"] = [key for key in changed if not under(key, (*OPERATIONAL, "input.uri"))]
    old, new = GraphStore(before / "graph"), GraphStore(run / "graph")
    shards = max(new.info.shards, published(lambda: old.info.shards) or 0)
    sample, change = _Sample.of(new, shards), None
    if earlier := published(lambda: _Sample.of(old, shards)):
        inputs |= _overlaps(earlier, sample)
    if (listed := published(lambda: _listed(before, shards))) is not None:
        change = _list_change(listed, _listed(run, shards))
    previous = published(lambda: _metrics(before))
    return Comparison(previous, inputs, change and {"against": before.id, **change})


def _metrics(run: RunFolder) -> Metrics:
    metrics: Metrics = {}
    with suppress(DamagedFile):
        metrics = run.metrics() or {}
    if not {"input", "validation", "lists"} <= metrics.keys():
        metrics = gather_metrics(stored_job(run), run)
    if not {"input", "validation"} <= metrics.keys():
        raise DamagedFile("its figures are lost")
    if "denied" not in metrics.get("lists", {}):  # the first release did not count them
        with suppress(DamagedFile, InputError, KeyError):
            lists, listable = stored_job(run).lists, len(read_arrays(run / "candidates.safetensors")["items"])
            denied = 0 if lists.allow_items else metrics["input"]["items"] - listable
            metrics["lists"] |= {"listable": listable, "denied": denied}
    return metrics


def _covering(graph: GraphStore, shards: int) -> range:
    """A graph's shards that hold the users who fall into the first few of `shards`."""
    return range(min(-(-_SAMPLED_SHARDS * graph.info.shards // shards), graph.info.shards))


@dataclass(frozen=True)
class _Sample:
    """Some users' ids and all items' ids; and for each rating, its places among them and what is `recorded` of it."""

    users: pa.Array
    items: pa.Array
    user: np.ndarray
    item: np.ndarray
    recorded: dict[str, np.ndarray]
    views: list[str]

    @classmethod
    def of(cls, graph: GraphStore, shards: int) -> "_Sample":
        ids, parts = list[pa.Array](), list[dict[str, np.ndarray]]()
        for index in _covering(graph, shards):
            shard, names = graph.shard(index), graph.user_ids(index)
            kept = (shard_of(hash_ids(names), shards) < _SAMPLED_SHARDS) & (np.asarray(names) != ERASED)
            user = (np.cumsum(kept) - 1 + sum(map(len, ids)))[shard.user]
            arrays = {"user": user, "item": shard.item, "liked": in_view(shard.masks, 0)}
            arrays |= {name: found for name in _RECORDED if (found := getattr(shard, name, None)) is not None}
            parts.append({name: array[kept[shard.user]] for name, array in arrays.items()})
            ids.append(names.filter(kept))
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        items = graph.items[columns.ITEM].combine_chunks()[: graph.info.rated_items]
        return cls(pa.concat_arrays(ids), items, joined.pop("user"), joined.pop("item"), joined, graph.info.views)


def _overlaps(old: _Sample, new: _Sample) -> Metrics:
    users, items = (
        pc.index_in(mine, theirs).fill_null(-1).to_numpy()
        for mine, theirs in ((old.users, new.users), (old.items, new.items))
    )
    known = np.flatnonzero((users[old.user] >= 0) & (items[old.item] >= 0))
    pairs = users[old.user[known]].astype(np.int64) << 32 | items[old.item[known]]
    _, then, now = np.intersect1d(pairs, new.user.astype(np.int64) << 32 | new.item, True, return_indices=True)
    changes = _changes(old, new, known[then], now)
    return {
        "users": {"before": len(old.users), "now": len(new.users), "both": int((users >= 0).sum())},
        "items": {"before": len(old.items), "now": len(new.items), "both": int((items >= 0).sum())},
        "ratings": {"before": len(old.user), "now": len(new.user), "both": len(now), **changes},
    }


def _changes(old: _Sample, new: _Sample, then: np.ndarray, now: np.ndarray) -> dict[str, int]:
    """Of the ratings that both have, how many were `renewed` since, as by a repeated event; and how many of the
    others were `edited`. The overall like stands in for values that were not stored."""
    shared = old.recorded.keys() & new.recorded.keys()
    differs, renewed = np.zeros((2, len(now)), bool)
    for name in shared - {"liked" if "values" in shared and old.views == new.views else "values"}:
        before, after = old.recorded[name][then], new.recorded[name][now]
        unequal = (before != after) & ~(np.isnan(before) & np.isnan(after))
        differs |= unequal.any(axis=tuple(range(1, unequal.ndim)))
        if name == "time" and len(now):
            renewed = unequal & (after >= old.recorded[name].max())
    return {"edited": int((differs & ~renewed).sum()), "renewed": int(renewed.sum())}


def _listed(run: RunFolder, shards: int) -> pa.Table:
    parts = (run / f"topn/{part_name(index)}" for index in _covering(GraphStore(run / "graph"), shards))
    table = pa.concat_tables(read_table(part, [columns.USER, columns.ITEM, columns.RANK]) for part in parts)
    ids = {name: as_text(table[name]) for name in (columns.USER, columns.ITEM)}
    return pa.table(ids | {columns.RANK: table[columns.RANK]})


def _list_change(old: pa.Table, new: pa.Table) -> dict[str, Any] | None:
    """The share of listed items that are new, for the users who have a list in both, as far as the old lists went."""
    new = new.filter(pc.is_in(new[columns.USER], old[columns.USER].unique()))
    if not len(new):
        return None
    new = new.filter(pc.less_equal(new[columns.RANK], pc.max(old[columns.RANK])))
    fresh = new.join(old, [columns.USER, columns.ITEM], join_type="left anti")
    return {"users": len(new[columns.USER].unique()), "new_share": len(fresh) / len(new)}
