"""Lists as the Arrow tables that are published."""

import numpy as np
import pyarrow as pa

from mccr_dist import columns
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.ranking.ranker import Lists, Ranker
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.store.id_types import from_text, id_type


def typed_ids(ids: pa.Array, kind: str) -> pa.Array:
    """Ids back in the type that they were read in."""
    return from_text(ids, id_type(kind))


def list_table(graph: GraphStore, users: pa.Array, lists: Lists, criterion_scores: np.ndarray | None) -> pa.Table:
    """A row per listed item. Criterion scores are null in a fallback list, and where the model has none."""
    rows, places = np.nonzero(lists.items >= 0)
    fallback = lists.fallback[rows]
    items = typed_ids(graph.items[columns.ITEM].combine_chunks(), graph.info.item_type)
    table = {
        columns.USER: users.take(rows),
        columns.ITEM: items.take(lists.items[rows, places]),
        columns.RANK: pa.array(places + 1, pa.int32()),
        columns.SCORE: pa.array(lists.scores[rows, places]),
        columns.SOURCE: pa.array([columns.FROM_MODEL, columns.FROM_FALLBACK]).take(fallback.astype(np.int8)),
    }
    for index, criterion in enumerate(graph.info.criteria):
        table[columns.criterion_score(criterion)] = (
            pa.nulls(len(rows), pa.float32())
            if criterion_scores is None or not len(criterion_scores)
            else pa.array(criterion_scores[index][rows, places], mask=fallback)
        )
    return pa.table(table)


def personal_table(ranker: Ranker, users: UserBatch, ids: pa.Array, n: int) -> tuple[pa.Table, Lists]:
    """`ids` are those of the whole shard, as strings."""
    lists = ranker.lists(users, n)
    listed = typed_ids(ids.take(users.rows), users.graph.info.user_type)
    return list_table(users.graph, listed, lists, ranker.criterion_scores(users, lists)), lists


def fallback_table(graph: GraphStore, ranker: Ranker, n: int) -> pa.Table:
    """The list of a user who has rated nothing, with a null id."""
    nobody = UserBatch.of(graph, 0, True, Shard.unrated(1, len(graph.info.criteria)))
    return list_table(graph, pa.nulls(1, id_type(graph.info.user_type)), ranker.lists(nobody, n), None)
