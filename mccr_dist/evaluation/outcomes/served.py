"""The log of which user got which list and when, joined with what they liked afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, TIME, USER
from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError
from mccr_dist.evaluation.outcomes.ab_test import Arm
from mccr_dist.evaluation.outcomes.exports import read_export
from mccr_dist.evaluation.outcomes.last_time import last_time
from mccr_dist.evaluation.outcomes.likes import NewLikes, Span, user_figures
from mccr_dist.evaluation.outcomes.scores import list_lengths, system_name
from mccr_dist.ratings.times import UNKNOWN, Spelling, parse_times
from mccr_dist.store import Location, publishing
from mccr_dist.store.formats import read_manifest, read_table
from mccr_dist.store.id_types import as_text
from mccr_dist.store.runs import RunFolder, all_runs

LIST, RUN = "list", "run"
_OTHER_NAMES = {LIST: ("list_name", "arm"), TIME: ("timestamp", "served_at")}
_FIX = f"Give Parquet or CSV with the columns {USER}, {LIST} and {TIME}, and if you have it {RUN}."


def read_served(location: Location, spelling: Spelling) -> pa.Table:
    """The user, the list, the time in Unix seconds, and the run or null."""

    def take(table: pa.Table) -> pa.Table:
        def column(name: str) -> pa.Array:
            found = [one for one in (name, *_OTHER_NAMES.get(name, ())) if one in table.column_names]
            return table[found[0] if found else name].combine_chunks()

        times = parse_times(column(TIME), Spelling()).seconds
        times = np.where(times == UNKNOWN, parse_times(column(TIME), spelling).seconds, times)
        texts = {name: as_text(column(name)).fill_null("") for name in (USER, LIST)}
        if len(faulty := np.flatnonzero((times == UNKNOWN) | pc.equal(texts[USER], "").to_numpy(False))):
            raise InputError(f"Row {faulty[0] + 1:,} of a file of {location} has no user or no readable time. {_FIX}")
        runs = as_text(column(RUN)) if RUN in table.column_names else pa.nulls(len(table), pa.string())
        return pa.table(texts | {TIME: times, RUN: pc.if_else(pc.equal(runs, ""), None, runs)})

    served = read_export(location, (USER, LIST, RUN, *_OTHER_NAMES[LIST]), take, _FIX)
    if not len(served):
        raise InputError(f"{location} has no rows. {_FIX}")
    return served


def with_runs(served: pd.DataFrame, output: Location) -> pd.DataFrame:
    """The rows whose run the output still has. A row that names none gets the run that was published at its time.

    Where none had been published by then, as when past nights are replayed, it gets the last run whose ratings had
    ended by then.
    """
    runs, published = [run for run in all_runs(output) if run.lists_manifest()], {}
    for run in runs:
        pointer = publishing.read_pointer(output) if run == publishing.published(output) else None
        if pointer := pointer or read_manifest(run / "published.json"):
            published[run] = datetime.fromisoformat(pointer["published"]).timestamp() // 1
    served = served.assign(**{RUN: served[RUN].fillna(_latest(served[TIME], published))})
    if served[RUN].isna().any():
        ends = {run: last_time(GraphStore(run / "graph")) or 0 for run in published}
        served[RUN] = served[RUN].fillna(_latest(served[TIME], ends))
    return served[served[RUN].isin([run.id for run in runs])]


def _latest(times: pd.Series, starts: dict[RunFolder, Any]) -> pd.Series:
    runs = sorted(starts, key=starts.__getitem__)
    names = np.array([None, *(run.id for run in runs)], object)
    return pd.Series(names[np.searchsorted([starts[run] for run in runs], times, "right")], times.index)


@dataclass(frozen=True)
class _Source:
    """A run that was served, and the names of its lists by those of their arms."""

    run: RunFolder
    span: Span
    lists: dict[str, str | None]


def sum_arms(
    served: pd.DataFrame, output: Location, now: GraphStore, tasks: Callable[..., Iterator[Any]]
) -> dict[str, Arm]:
    """Each user must be in one arm. Each shard of `now` is one of the `tasks`, and gets its own users' rows."""
    sources = []
    for name, rows in served.groupby(RUN):
        run = RunFolder(output, str(name))
        lists = {system_name(one): one for one in list_lengths(run)}
        if unknown := set(rows[LIST].unique()) - lists.keys():
            raise InputError(f"Run {run.id} has no list {min(unknown)[:80]!r}. It has {', '.join(lists)}.")
        sources.append(_Source(run, Span.of(GraphStore(run / "graph"), now, int(rows[TIME].min())), lists))
    sizes = served.groupby(LIST)[USER].nunique()
    shards = served.groupby(shard_of(hash_ids(pa.array(served[USER], pa.string())), now.info.shards))
    sums = np.asarray(sum(tasks(_sum_shard, list(shards), sources, list(sizes.index)))).tolist()
    return {
        name: Arm(int(users), int(active), int(hits), ndcg, squares)
        for (name, users), (active, hits, ndcg, squares) in zip(sizes.items(), sums, strict=True)
    }


def _sum_shard(part: tuple[int, pd.DataFrame], sources: Sequence[_Source], arms: list[str]) -> np.ndarray:
    """[arms, 4]: the sums of an `Arm`."""
    index, served = part[0], part[1].sort_values(TIME, kind="stable")
    likes = pd.concat([_ranked_likes(source, int(index), served) for source in sources])
    sums = np.zeros((len(arms), 4))
    for arm, rows in likes.groupby(LIST):
        codes, users = pd.factorize(rows[USER])
        hits, _, ndcg = user_figures(codes, rows["rank"].to_numpy(), len(users)).T
        sums[arms.index(arm)] = len(users), hits.sum(), ndcg.sum(), ndcg @ ndcg
    return sums


def _ranked_likes(source: _Source, index: int, served: pd.DataFrame) -> pd.DataFrame:
    """The likes before which a list of this run was the last that their user was served, with their ranks in it."""
    likes = NewLikes.of(source.span, index)
    rows = pa.table({USER: likes.ids.take(likes.user), TIME: likes.time}).to_pandas().reset_index()
    rows = pd.merge_asof(rows.sort_values(TIME), served, on=TIME, by=USER)
    rows = rows[rows[RUN] == source.run.id].assign(rank=np.inf)
    for arm, theirs in rows.groupby(LIST):
        ranks, listed = likes.ranks_in_list(source.run, name := source.lists[arm])
        fallback = as_text(read_table(source.run.list_file(name, "fallback.parquet"), [ITEM])[ITEM])
        unlisted = likes.ranks_in_order(pc.index_in(fallback, source.span.then.items[ITEM]).to_numpy())
        rows.loc[theirs.index, "rank"] = np.where(listed[likes.user], ranks, unlisted)[theirs["index"]]
    return rows[[USER, LIST, "rank"]]
