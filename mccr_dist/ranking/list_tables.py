"""Lists as the Arrow tables that are published."""

import numpy as np
import pyarrow as pa

from mccr_dist import columns
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.ranking.ranker import Lists, Ranker
from mccr_dist.ranking.reasons import KINDS, because, kinds
from mccr_dist.ranking.scorer import Scores, UserBatch
from mccr_dist.store.id_types import from_text, id_type


def typed_ids(ids: pa.Array, kind: str) -> pa.Array:
    """Ids back in the type that they were read in."""
    return from_text(ids, id_type(kind))


def item_ids(graph: GraphStore) -> pa.Array:
    if item_ids not in graph.memo:
        graph.memo[item_ids] = typed_ids(graph.items[columns.ITEM].combine_chunks(), graph.info.item_type)
    return graph.memo[item_ids]


def list_table(ranker: Ranker, users: UserBatch, ids: pa.Array, lists: Lists) -> pa.Table:
    """A row per listed item; `ids` are the users' own.

    A criterion's scores are null in a fallback list, and where the model knows nothing of the user's taste in it.
    """
    graph, (rows, places) = users.graph, np.nonzero(lists.items >= 0)
    fallback, listed, items = lists.fallback[rows], lists.items[rows, places], item_ids(graph)
    sources = np.where(False if lists.new is None else lists.new[rows, places], 2, fallback)
    if users.shard.marks is not None:
        sources[_had(users, lists.items)[rows, places]] = 3
    table = {
        columns.USER: ids.take(rows),
        columns.ITEM: items.take(listed),
        columns.RANK: pa.array(places + 1, pa.int32()),
        columns.SCORE: pa.array(lists.scores[rows, places]),
        columns.SOURCE: pa.array(
            [columns.FROM_MODEL, columns.FROM_FALLBACK, columns.FROM_SLOT, columns.FROM_REPEAT]
        ).take(sources),
    }
    scores = ranker.criterion_scores(users[~lists.fallback], lists.items[~lists.fallback])
    for index, criterion in enumerate(graph.info.criteria):
        values = np.zeros(lists.items.shape, np.float32)
        values[~lists.fallback] = scores[index] if len(scores) else 0
        table[columns.criterion_score(criterion)] = pa.array(
            values[rows, places], mask=(np.count_nonzero(values, axis=1) == 0)[rows]
        )
    if not graph.info.valued:  # the lists of an earlier release's run keep their columns
        return pa.table(table)
    table[columns.ITEM_NAME] = graph.items[columns.ITEM_NAME].take(listed)
    for view, values in zip(graph.info.views, ranker.predictions(users, lists.items), strict=False):
        table[columns.predicted(view)] = pa.array(values[rows, places])
    named = because(ranker, users, lists)
    table[columns.BECAUSE] = items.take(pa.array(found := named[rows, places], mask=found < 0))
    table[columns.REASON] = pa.array(KINDS).take(kinds(users, lists, named)[rows, places])
    return pa.table(table)


def _had(users: UserBatch, items: np.ndarray) -> np.ndarray:
    """Marks those of each user's `items` [users, n] that have been a hit for them before."""
    if _had not in users.memo:
        hits = users.shard.visible(users.with_validation) & users.shard.hits()
        users.memo[_had] = users.shard.matrix(hits, users.graph.info.items)
    return Scores.plain(users, sparse=users.memo[_had][users.rows]).at(items).numpy() > 0


def personal_table(ranker: Ranker, users: UserBatch, ids: pa.Array, n: int) -> tuple[pa.Table, Lists]:
    """`ids` are those of the whole shard, as strings. Each block's reasons reuse the scores of its lists."""
    tables, parts, everyone = [], [], np.arange(len(users))
    for block in [*ranker.blocks(everyone, users)] or [everyone]:
        some = users[block]
        parts.append(ranker.lists(some, n))
        tables.append(list_table(ranker, some, typed_ids(ids.take(some.rows), users.graph.info.user_type), parts[-1]))
    return pa.concat_tables(tables), Lists.joined(parts)


def nobody(graph: GraphStore) -> UserBatch:
    """One user who has rated nothing."""
    return UserBatch.of(graph, 0, True, Shard.unrated(1, len(graph.info.criteria)))


def fallback_table(graph: GraphStore, ranker: Ranker, n: int) -> pa.Table:
    """The list of a user who has rated nothing, with a null id."""
    user = nobody(graph)
    return list_table(ranker, user, pa.nulls(1, id_type(graph.info.user_type)), ranker.lists(user, n))
