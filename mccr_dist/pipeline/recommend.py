"""The recommend stage: every user's list from the final model, a Parquet file per shard."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.checks import list_faults
from mccr_dist.evaluation.tally import ListTally
from mccr_dist.graph.hashing import hash_ids, shard_of
from mccr_dist.monitoring.events import UsersScored
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.filters import Filters
from mccr_dist.pipeline.inference import Scorer, load_scorer
from mccr_dist.pipeline.list_tables import fallback_table, personal_table
from mccr_dist.pipeline.models import ModelStore
from mccr_dist.store.formats import write_arrays, write_manifest, write_table
from mccr_dist.store.lists import for_strangers, part_name
from mccr_dist.store.runs import RunFolder

_GROUP_ROWS = 1 << 17


@dataclass(frozen=True)
class _Written:
    size: int
    counts: Counter[str]
    faults: Counter[str]
    tally: ListTally
    attention: np.ndarray | None


def recommend(context: Context, filters: Filters) -> None:
    started = time.perf_counter()
    job, run, graph, models = context.job, context.run, context.graph, ModelStore(context.run)
    candidates = filters.candidates(graph)
    wanted, strangers = filters.audience(graph, job.lists.unknown_users)
    scorer = load_scorer(context.engine, models, "final", models.info(), context.service)
    scorer = scorer.ranking(job.lists, candidates)
    write_arrays(run / "candidates.safetensors", {"items": candidates})
    fallback = fallback_table(graph, scorer.ranker, job.top_n)
    write_table(run / "fallback.parquet", fallback)

    total = graph.info.users if wanted is None else len(wanted) + len(strangers)
    run.remove("topn/")
    files, counts, faults = {}, Counter[str](), Counter[str]()
    tally: ListTally | None = None
    attention = np.zeros(0)
    shared = (run, scorer, job.top_n, wanted, strangers, fallback)
    for index, written in enumerate(context.engine.map(_write_shard, context.shards, *shared)):
        files[part_name(index)] = written.size
        counts, faults = counts + written.counts, faults + written.faults
        tally = written.tally if tally is None else tally + written.tally
        if written.attention is not None:
            attention = attention + written.attention if len(attention) else written.attention
        context.emit(UsersScored(counts["users"], counts["fallback"], total))
    assert tally is not None
    if counts["users"] != total:
        faults["missing users"] = total - counts["users"]

    ratings, criteria = graph.item_degrees(True)[:, -1], graph.info.criteria
    manifest: dict[str, Any] = {
        "files": files,
        "top_n": job.top_n,
        **{name: counts[name] for name in ("users", "rows", "fallback", "without_items")},
        "everyone": wanted is None,
        "unknown_users": 0 if filters.users is None or wanted is None else len(filters.users) - len(wanted),
        "faults": dict(faults),
        "exposure": tally.figures(ratings),
        **tally.leanings(ratings, criteria),
        "attention": dict(zip(criteria, (attention / graph.info.users).tolist(), strict=False)),
        "criterion_factors": dict(zip(criteria, scorer.ranker.factors.tolist(), strict=False)),
        "seconds": time.perf_counter() - started,
    }
    write_manifest(run / "topn/_manifest.json", manifest)


def _write_shard(
    index: int, run: RunFolder, scorer: Scorer, n: int, wanted: pa.Array | None, strangers: pa.Array, fallback: pa.Table
) -> _Written:
    graph = scorer.graph
    ids, (_, audience) = graph.user_ids(index), scorer.audience(index)
    if wanted is not None:
        audience = audience[np.flatnonzero(pc.is_in(ids, wanted).to_numpy(zero_copy_only=False))]
    table, lists = personal_table(graph, scorer.ranker, audience, ids, n)
    strangers = strangers.filter(shard_of(hash_ids(strangers), graph.info.shards) == index)
    table = pa.concat_tables([table, for_strangers(fallback, strangers)])
    location = run / f"topn/{part_name(index)}"
    repeating = [columns.USER, columns.ITEM, columns.RANK, columns.SOURCE]
    write_table(location, table, row_group_size=_GROUP_ROWS, use_dictionary=repeating)

    attention = audience.embeddings.attention
    return _Written(
        location.size(),
        Counter(
            users=len(audience) + len(strangers),
            rows=len(table),
            fallback=int(lists.fallback.sum()) + len(strangers),
            without_items=int((lists.items < 0).all(1).sum()),
        ),
        list_faults(lists.scores, lists.items, audience.rated, scorer.ranker.candidates, n),
        ListTally.of(lists.items, audience.liked, criterion_classes(graph.item_degrees(True))),
        None if attention is None else attention.sum(1).double().cpu().numpy(),
    )
