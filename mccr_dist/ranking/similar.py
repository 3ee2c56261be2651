"""Similar items: those that the model's vectors put near an item, and that its fans like too."""

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch
from torch.nn import functional

from mccr_dist import columns
from mccr_dist.columns import SIMILAR_ITEM
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError
from mccr_dist.ranking.list_tables import item_ids
from mccr_dist.ranking.ranker import BLOCK_USERS, Ranker
from mccr_dist.ranking.scorer import Scores

ITEM_ITEM_WEIGHT = 0.5


def similar_table(graph: GraphStore, ranker: Ranker, items: np.ndarray, n: int) -> pa.Table:
    """For each of `items`, the `n` candidates with the highest cosine, plus up to a half for the item-item weight.

    Raises:
        InputError: The model has no item vectors.
    """
    if (vectors := ranker.model.item_vectors) is None:
        raise InputError("Similar items need a model with item vectors, such as mccr.")
    if (known := graph.memo.get(similar_table)) is None or known[0] is not vectors:
        known = graph.memo[similar_table] = vectors, functional.normalize(vectors).cpu()
    vectors, ids, tables = known[1], item_ids(graph), []
    for block in np.array_split(items, len(items) // BLOCK_USERS + 1):
        itself = scipy.sparse.csr_matrix(
            (np.ones(len(block), "f4"), block, np.arange(len(block) + 1)), (len(block), len(ids))
        )
        weights = ranker.others["item_item"].neighbours(block) if "item_item" in ranker.others else None
        if weights is not None:
            weights.resize(itself.shape)
            largest = np.maximum(weights.max(axis=1).toarray()[:, 0], 1e-12)
            weights.data = weights.data.clip(0) * np.repeat(ITEM_ITEM_WEIGHT / largest, np.diff(weights.indptr))
        scores, found = Scores(vectors[torch.tensor(block)], vectors, sparse=weights).top(n, itself, ranker.candidates)
        rows, places = np.nonzero(found >= 0)
        table = {columns.ITEM: ids.take(block[rows]), SIMILAR_ITEM: ids.take(found[rows, places])}
        tables.append(
            pa.table(table | {columns.RANK: (places + 1).astype(np.int32), columns.SCORE: scores[rows, places]})
        )
    return pa.concat_tables(tables)
