"""Top-N for one user on a CPU, as a request asks for. The other kernels pay off only over many users."""

import numpy as np
import scipy.sparse
from torch import Tensor

from mccr_dist.jit import cached_fast_jit


def single_top_n(
    user: Tensor,
    items: Tensor,
    n: int,
    exclude: scipy.sparse.csr_matrix,
    offset: Tensor | None,
    additions: scipy.sparse.csr_matrix | None,
    candidates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `top_n` among the `candidates`, whose vectors alone are read; None where a value is not finite."""
    added = np.zeros(len(items), np.float32) if offset is None else offset.detach().numpy().copy()
    if additions is not None:
        added[additions.indices] += additions.data
    vectors = (one.detach().contiguous().numpy() for one in (user[0], items))
    scores = _scores(*vectors, added, candidates.astype(np.int64, copy=False))
    if not np.isfinite(scores.sum()):
        return None
    barred = np.searchsorted(candidates, exclude.indices)
    scores[barred[np.append(candidates, -1)[barred] == exclude.indices]] = -np.inf
    if not (n := min(n, len(scores))):
        return np.empty((1, 0), np.float32), np.empty((1, 0), np.int64)
    near = np.flatnonzero(scores >= np.partition(scores, -n)[-n])
    best = near[np.argsort(-scores[near], kind="stable")[:n]]
    return scores[best][None], np.where(scores[best] > -np.inf, candidates[best], -1).astype(np.int64)[None]


@cached_fast_jit
def _scores(user: np.ndarray, items: np.ndarray, added: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Every item is summed in the same order, so equal items tie exactly."""
    scores = np.empty(len(candidates), np.float32)
    for place in range(len(candidates)):
        item, total = np.uint64(candidates[place]), np.float32(0)
        for j in range(len(user)):
            total += user[j] * items[item, j]
        scores[place] = total + added[item]
    return scores
