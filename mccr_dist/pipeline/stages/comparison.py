"""What has changed since the published run: the settings, the ids, the ratings, the catalogue and the lists.

Of the users, the ratings and the lists, only a sample of a bounded size is read.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.config.effects import changed_keys, under
from mccr_dist.data.catalogue import Values
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.evaluation.checks import Metrics
from mccr_dist.evaluation.checks.base import DAY
from mccr_dist.evaluation.checks.demand import Demand
from mccr_dist.evaluation.checks.samples import Listed, Matched, Sample, Span, pair_keys, places
from mccr_dist.pipeline.run_state import OPERATIONAL, gather_metrics
from mccr_dist.store.formats import read_arrays
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.runs import RunFolder, all_runs

T = TypeVar("T")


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

    inputs: Metrics = {"against": before.id, "started": _started(run)}
    changed = published(lambda: changed_keys(stored_job(before), job)) or {}
    inputs["settings"] = [key for key in changed if not under(key, (*OPERATIONAL, "input.uri"))]
    previous, change = published(lambda: _metrics(before)), None
    old, new = GraphStore(before / "graph"), GraphStore(run / "graph")
    span = published(lambda: Span.of(old, new)) or Span.of(new)
    sample = Sample.of(new, span)
    if earlier := published(lambda: Sample.of(old, span)):
        both = Matched.of(earlier.still_wanted(sample, job.input.drop_users, job.input.drop_items), sample)
        inputs |= both.overlaps()
        if previous and (both.old is not earlier or (before / "erased.json").exists()):
            _recount(previous, both, new.info.summary)
        demand = Demand.of(both) if len(both.old.user) and len(sample.user) else None
        for name in (None, *job.named_lists):
            if not (before.list_folder(name) / "_manifest.json").exists():
                continue
            now = both.listed(run, name, span)
            if (then := published(partial(both.listed, before, name, span))) is None:
                continue
            change = change if name else _list_change(then, now)
            if demand and (listable := published(partial(_listable, both, before, run, name))):
                own = inputs.setdefault("named", {}).setdefault(name, {}) if name else inputs
                own["demand"] = demand.met(then, now, listable, job.for_list(name).lists.users is None)
    if job.items.uri:
        inputs["catalogue"] = published(lambda: _catalogues(before, new, job))
    inputs |= published(lambda: _time_since(before, run, inputs.get("ends"))) or {}
    return Comparison(previous, inputs, change and {"against": before.id, **change})


def _started(run: RunFolder) -> float:
    return datetime.fromisoformat((run.record() or {})["started"]).timestamp()


def _time_since(before: RunFolder, run: RunFolder, ends: Metrics | None) -> Metrics:
    """The `exports` that have been tried since the published run, and the `nights` that have passed: by the clock, or
    by the days with new ratings, or without times by the exports."""
    first, last, sizes = _started(before), _started(run), set[int]()
    for other in all_runs(run.output):
        with suppress(DamagedFile, InputError):
            if first < _started(other) <= last:
                sizes.add(sum(GraphStore(other / "graph").info.shard_ratings))
    rated = min((ends["now"] - ends["before"]) / DAY, ends["days"]) if ends else len(sizes)
    return {"exports": max(len(sizes), 1), "nights": max((last - first) / DAY, rated, 1)}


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


def _recount(previous: Metrics, both: Matched, tonight: Metrics) -> None:
    """Take the users who were forgotten, dropped or closed out of the published run's counts, by way of the samples."""
    old, new, counted = both.old.counts(), both.new.counts(), previous["input"]
    if not (old["ratings"] and new["ratings"]):
        return
    left = {name: min(tonight[name] * old[name] / new[name] / counted[name], 1) for name in old}
    for name, share in (*left.items(), ("unused", left["ratings"])):
        counted[name] = round(counted[name] * share)
    for name in counted["views"].keys() & set(both.old.views):
        counted["views"][name]["liked"] = (
            both.old.likes(name) / old["ratings"] * (counted["ratings"] - counted["unused"])
        )
    _recount_kinds(counted.get("kinds", {}), both, tonight.get("kinds", {}))
    main = previous.get("lists", {})
    for lists in (main, *main.get("named", {}).values()):
        for name in lists.keys() & {"users", "rows", "fallback", "without_items"}:
            lists[name] = round(lists[name] * left["users"])
        if "listable" in lists:
            lists["listable"] = round(lists["listable"] * left["items"])


def _recount_kinds(before: Metrics, both: Matched, tonight: Metrics) -> None:
    """The samples only roughly tell one kind's rows from another's, so no kind loses more than all do together."""

    def left(kind: str | None, rows: int) -> int:
        return round(rows * both.old.rows_with(kind) / max(both.new.rows_with(kind), 1))

    then, now = (sum(one["rows"] for one in kinds.values()) for kinds in (before, tonight))
    gone = max(then - left(None, now), 0)
    for kind in before.keys() & tonight.keys():
        rows = before[kind]["rows"]
        before[kind]["rows"] = min(max(left(kind, tonight[kind]["rows"]), rows - gone), rows)


def _listable(both: Matched, before: RunFolder, run: RunFolder, name: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Which of the items that both runs have each may list."""
    marks, shared = np.zeros((2, len(both.items) + 1), bool), np.ones(len(both.items), bool)
    for own, one, sample in zip(marks, (before, run), (both.old, both.new), strict=True):
        allowed = read_arrays(one.list_file(name, "candidates.safetensors"))["items"]
        own[places(sample.items, both.items)[allowed[allowed < len(sample.items)]]] = True
        shared &= places(both.items, sample.items) >= 0
    return marks[0, :-1] & shared, marks[1, :-1] & shared


def _catalogues(before: RunFolder, new: GraphStore, job: Job) -> Metrics | None:
    """How many items each run's catalogue has, and how many have a value in each column that a rule reads."""
    if not stored_job(before).items.uri:
        return None
    tables = GraphStore(before / "graph").catalogue, new.catalogue
    rules = [job.for_list(name).lists for name in (None, *job.named_lists)]
    names = sorted({column for lists in rules for column in (*lists.require, *lists.max_per)})
    return {
        column: {
            when: int(np.count_nonzero(Values.of(table, column).members.getnnz(axis=1)))
            for when, table in zip(("before", "now"), tables, strict=True)
        }
        for column in (columns.ITEM, *names)
        if column in tables[0].column_names
    }


def _list_change(old: Listed, new: Listed) -> dict[str, Any] | None:
    """The share of listed items that are new, for the users who have a list in both, as far as the old lists went."""
    rows = np.isin(new.user, old.user) & (new.rank <= old.rank.max(initial=0))
    if not rows.any():
        return None
    kept = np.isin(pair_keys(new.user[rows], new.item[rows]), pair_keys(old.user, old.item))
    return {"users": len(np.unique(new.user[rows])), "new_share": int((~kept).sum()) / len(kept)}
