"""The recommend stage: every user's list from the final model, a Parquet file per shard."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.bias import criterion_classes, most_listed
from mccr_dist.evaluation.checks import list_faults
from mccr_dist.evaluation.checks.accuracy import FIGURE
from mccr_dist.evaluation.tally import ListTally
from mccr_dist.evaluation.validation import measure
from mccr_dist.models.rankers import list_ranker, spread_out, with_dials
from mccr_dist.monitoring.events import UsersScored
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.filters import Filters, filters_of
from mccr_dist.pipeline.stage import RECOMMEND
from mccr_dist.pipeline.stages.similar import write_similar
from mccr_dist.ranking.list_tables import fallback_table, personal_table
from mccr_dist.ranking.ranker import Lists, Ranker
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.store.forgotten import ERASED, Forgotten
from mccr_dist.store.formats import write_arrays, write_lists, write_manifest, write_table
from mccr_dist.store.lists import for_unknown_users, part_name
from mccr_dist.store.runs import RunFolder

# Enough to tell a broken final model from a sound one, at a small part of the stage's cost.
_FINAL_USERS = 2000


@dataclass(frozen=True)
class _Written:
    size: int
    counts: Counter[str]
    faults: Counter[str]
    tally: ListTally
    attention: np.ndarray | None


def recommend(context: Context) -> None:
    """The main list's manifest is written last, and names the others."""
    started = time.perf_counter()
    job, run, data = context.job, context.run, context.dataset("final")
    filters = filters_of(job)  # only now, since the files may have been edited while the model trained
    ranker, manifests = with_dials(context.ranker("final"), data, job.lists), dict[str | None, Any]()
    for folder in ("topn/", "lists/", "similar/"):
        run.remove(RECOMMEND.files, folder)
    for name, given in filters.items():
        allowed = given.candidates(context.graph)
        ruled = list_ranker(ranker, data, job.for_list(name), allowed)
        crowding = {} if ruled.crowding is None else {"crowding": ruled.crowding}
        write_arrays(run.list_file(name, "candidates.safetensors"), {"items": allowed} | crowding)
        writing = partial(_write_list, context, name, ruled, given)
        if name is None:
            manifests[name], final = context.engine.together(writing, partial(_measure_final, context, ranker))
        else:
            manifests[name] = writing()
        if name:
            write_manifest(run.list_folder(name) / "_manifest.json", manifests[name])
    if job.similar.top_n:
        write_similar(context, ruled, job.similar.top_n)
    main = manifests.pop(None) | {"final": final, "similar": bool(job.similar.top_n)}
    named = {name: {key: value for key, value in one.items() if key != "files"} for name, one in manifests.items()}
    write_manifest(run / "topn/_manifest.json", main | {"named": named, "seconds": time.perf_counter() - started})


def _write_list(context: Context, name: str | None, ranker: Ranker, given: Filters) -> dict[str, Any]:
    """Returns its manifest."""
    job, run, graph = context.job.for_list(name), context.run, context.graph
    filters = given.without(Forgotten.read(run.output))
    wanted, unknown = filters.audience(graph, job.lists.unknown_users)
    fallback = fallback_table(graph, ranker, job.top_n)
    write_table(run.list_file(name, "fallback.parquet"), fallback)

    total = graph.info.users - _erased(run, graph) if wanted is None else len(wanted) + len(unknown)
    files, counts, faults = {}, Counter[str](), Counter[str]()
    tally: ListTally | None = None
    attention = np.zeros(0)
    shared = (run, graph, name, ranker, job.top_n, wanted, unknown, fallback)
    for index, written in enumerate(context.engine.map(_write_shard, context.shards, *shared)):
        files[part_name(index)] = written.size
        counts, faults = counts + written.counts, faults + written.faults
        tally = written.tally if tally is None else tally + written.tally
        if written.attention is not None:
            attention = attention + written.attention if len(attention) else written.attention
        if name is None:
            context.emit(UsersScored(counts["users"], counts["fallback"], total))
    assert tally is not None
    if counts["users"] != total:
        faults["missing users"] = total - counts["users"]

    lists, where = job.lists, f"list {name}: " if name else ""
    if counts["short"] and (lists.require or lists.max_per):
        context.warn(f"{where}the rules leave too few items, so {counts['short']:,} lists are shorter than {job.top_n}")
    if empty := max(lists.new_item_slots * (total - len(unknown)) - counts["new_items"], 0):
        context.warn(f"{where}there are too few new items, so {empty:,} of their places went to other items")

    ratings, criteria = graph.item_degrees(True)[:, -1], graph.info.criteria
    return {
        "files": files,
        "top_n": job.top_n,
        **{key: counts[key] for key in ("users", "rows", "fallback", "without_items", "short", "new_items")},
        "everyone": wanted is None,
        "unknown_users": 0 if filters.users is None or wanted is None else len(filters.users) - len(wanted),
        "filters": given.digests(),
        "listable": len(ranker.candidates),
        "denied": filters.denied(graph),
        "faults": dict(faults),
        "exposure": tally.figures(ratings),
        "most_listed": most_listed(tally.top_ten, int(tally.lists), graph),
        **tally.bias_metrics(ratings, criteria),
        "attention": dict(zip(criteria, (attention / graph.info.users).tolist(), strict=False)),
        "criterion_factors": dict(zip(criteria, ranker.model.criterion_factors.tolist(), strict=False)),
    }


def _measure_final(context: Context, ranker: Ranker) -> dict[str, Any]:
    """The very ranker that makes the lists, given the training rows of some users and asked for the validation rows."""
    ranker = spread_out(ranker, context.dataset("final"), context.job.lists.spread)
    rankers = {"model": ranker}
    if ranker.weights.get("item_item") and not ranker.view:
        rankers["without_item_item"] = ranker.without("item_item")
    tallies = measure(rankers, context.graph, context.engine.map, min(context.job.evaluation.max_users, _FINAL_USERS))
    return {"users": tallies["model"].users, "systems": {name: {FIGURE: one.ndcg} for name, one in tallies.items()}}


def _erased(run: RunFolder, graph: GraphStore) -> int:
    return pc.sum(pc.equal(graph.all_user_ids(), ERASED)).as_py() if (run / "erased.json").exists() else 0


def _write_shard(
    index: int,
    run: RunFolder,
    graph: GraphStore,
    name: str | None,
    ranker: Ranker,
    n: int,
    wanted: pa.Array | None,
    unknown: pa.Array,
    fallback: pa.Table,
) -> _Written:
    ids, users = graph.user_ids(index), UserBatch.of(graph, index, with_validation=True)
    if (chosen := pc.not_equal(ids, ERASED) if wanted is None else pc.is_in(ids, wanted)).false_count:
        users = users[np.flatnonzero(chosen.to_numpy(zero_copy_only=False))]
    table, lists = personal_table(ranker, users, ids, n)
    unknown = unknown.filter(shard_of(hash_ids(unknown), graph.info.shards) == index)
    table = pa.concat_tables([table, for_unknown_users(fallback, unknown)])
    location = run.list_folder(name) / part_name(index)
    write_lists(location, table)

    classes = users.snapshot.once(criterion_classes, lambda: criterion_classes(users.snapshot.degrees))
    return _Written(
        location.size(),
        Counter(
            users=len(users) + len(unknown),
            rows=len(table),
            fallback=int(lists.fallback.sum()) + len(unknown),
            without_items=int((lists.items < 0).all(1).sum()),
            short=int(((lists.items >= 0).sum(1) < n).sum()),
            new_items=0 if lists.new is None else int(lists.new.sum()),
        ),
        _faults(ranker, lists, users, n),
        ListTally.of(lists.items, users.liked, classes),
        ranker.model.attention(users),
    )


def _faults(ranker: Ranker, lists: Lists, users: UserBatch, n: int) -> Counter[str]:
    """A cap may rightly leave a list short, and only a place for new items may hold an unrated one."""
    listable = ranker.candidates if ranker.new_items is None else np.union1d(ranker.candidates, ranker.new_items.pool)
    faults = list_faults(lists.scores, lists.items, users.rated, listable, n)
    if ranker.caps is not None:
        faults.update({"exceeded caps": int(ranker.caps.broken(lists.items).sum())})
        del faults["short lists"]
    elif ranker.new_items is not None:
        unrated = len(ranker.candidates) - users.rated[:, ranker.candidates].getnnz(axis=1)
        faults["short lists"] = int(((lists.items >= 0).sum(1) < np.minimum(unrated, n)).sum())
    return +faults
