"""Lists as the Arrow tables that are published."""

import numpy as np
import pyarrow as pa
import scipy.sparse

from mccr_dist import columns
from mccr_dist.graph.shards import GraphStore
from mccr_dist.ranking.ranker import Audience, Lists, Ranker


def typed_ids(ids: pa.Array, kind: str) -> pa.Array:
    """Ids back in the type that they were read in."""
    return ids.cast(pa.type_for_alias(kind))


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


def personal_table(
    graph: GraphStore, ranker: Ranker, audience: Audience, ids: pa.Array, n: int
) -> tuple[pa.Table, Lists]:
    """`ids` are those of the whole shard, as strings."""
    lists = ranker.lists(audience, n)
    users = typed_ids(ids.take(audience.rows), graph.info.user_type)
    return list_table(graph, users, lists, ranker.criterion_scores(audience, lists)), lists


def fallback_table(graph: GraphStore, ranker: Ranker, n: int) -> pa.Table:
    """The list of a user who has rated nothing, with a null id."""
    scores, items = ranker.popular(scipy.sparse.csr_matrix((1, graph.info.items), dtype=np.float32), n)
    nobody = pa.nulls(1, pa.type_for_alias(graph.info.user_type))
    return list_table(graph, nobody, Lists(scores, items, np.ones(1, bool)), None)
