"""Similar items: those that an item's fans like too, and that the model's vectors put near it."""

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch
from torch.nn import functional

from mccr_dist import columns
from mccr_dist.columns import SIMILAR_ITEM
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.errors import InputError
from mccr_dist.ranking.co_likes import CoLikes
from mccr_dist.ranking.list_tables import item_ids
from mccr_dist.ranking.ranker import BLOCK_USERS, Ranker
from mccr_dist.ranking.scorer import Scores

VECTOR_WEIGHT = 0.02
CATALOGUE_WEIGHT = 0.5
"""Where the vectors draw on categories, they gain this weight over the square of one more than an item's likes."""


def similar_table(graph: GraphStore, ranker: Ranker, items: np.ndarray, n: int) -> pa.Table:
    """For each of `items`, the `n` candidates with the highest cosine of likes, plus a little for that of vectors.

    Raises:
        InputError: The model has no item vectors.
    """
    if (vectors := ranker.model.item_vectors) is None:
        raise InputError("Similar items need a model with item vectors, such as mccr.")
    if (known := graph.memo.get(similar_table)) is None or known[0] is not vectors:
        known = graph.memo[similar_table] = vectors, functional.normalize(vectors).cpu()
    vectors, ids, tables = known[1], item_ids(graph), []
    now = Snapshot(graph, with_validation=True)
    together = now.once(CoLikes, lambda: CoLikes.of(now))
    for block in together.blocks(items, BLOCK_USERS):
        itself = scipy.sparse.csr_matrix(
            (np.ones(len(block), "f4"), block, np.arange(len(block) + 1)), (len(block), len(ids))
        )
        weights = VECTOR_WEIGHT + CATALOGUE_WEIGHT * bool(graph.info.categories) / (1.0 + now.degrees[block, :1]) ** 2
        own = torch.from_numpy(weights).float() * vectors[torch.tensor(block)]
        alike = Scores(own, vectors, sparse=together.cosines(block))
        scores, found = alike.top(n, itself, ranker.candidates)
        rows, places = np.nonzero(found >= 0)
        table = {columns.ITEM: ids.take(block[rows]), SIMILAR_ITEM: ids.take(found[rows, places])}
        tables.append(
            pa.table(table | {columns.RANK: (places + 1).astype(np.int32), columns.SCORE: scores[rows, places]})
        )
    return pa.concat_tables(tables)
