"""Hit rate, recall and NDCG, with binary gain, over the whole catalogue."""

import numpy as np
import scipy.sparse

NAMES = ("hr", "recall", "ndcg")


def contains(matrix: scipy.sparse.csr_matrix, lists: np.ndarray) -> np.ndarray:
    """For lists [users, n] of item indices, -1 where empty, whether each place is an entry of the user's row."""
    width = np.int64(matrix.shape[1])
    entries = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)) * width + matrix.indices
    entries = np.append(np.sort(entries), np.iinfo(np.int64).max)
    listed = np.arange(len(lists))[:, None] * width + lists
    return (entries[np.searchsorted(entries, listed)] == listed) & (lists >= 0)


def accuracy_sums(lists: np.ndarray, truth: scipy.sparse.csr_matrix, cutoff: int) -> np.ndarray:
    """The number of users, then the sums of `NAMES` over them. Each must like something in `truth`."""
    hits = contains(truth, lists[:, :cutoff])
    wanted, found = np.diff(truth.indptr), hits.sum(1)
    gains = 1 / np.log2(np.arange(cutoff) + 2)
    ideal = np.cumsum(gains)[np.minimum(wanted, cutoff) - 1]
    ndcg = hits @ gains[: hits.shape[1]] / ideal
    return np.array([len(lists), np.count_nonzero(found), (found / wanted).sum(), ndcg.sum()])
