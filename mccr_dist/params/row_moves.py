"""Copying and adding chosen rows of large tables: in torch on a GPU, and in one pass on a CPU."""

import numpy as np
import torch
from torch import Tensor

from mccr_dist.jit import AHEAD, cached_fast_jit, prefetch


def copy_rows(target: Tensor, places: Tensor, source: Tensor, taken: Tensor, less: Tensor) -> None:
    """`target[places] = source[taken] - less`."""
    if target.is_cuda:
        target.index_copy_(0, places, source.index_select(0, taken).sub_(less))
    else:
        _copy_rows(*(one.detach().numpy() for one in (target, places, source, taken, less)))


def add_rows(target: Tensor, places: Tensor, source: Tensor, taken: Tensor, scale: float) -> Tensor:
    """Add `scale * source[taken]` to the `places`, which may be repeated. Returns the sum [d] of `source[taken]`."""
    if target.is_cuda:
        rows = source.index_select(0, taken)
        target.index_add_(0, places, rows, alpha=scale)
        return rows.sum(0)
    arrays = (one.numpy() for one in (target, places, source.contiguous(), taken))
    return torch.from_numpy(_add_rows(*arrays, np.float32(scale)))


@cached_fast_jit
def _copy_rows(target: np.ndarray, places: np.ndarray, source: np.ndarray, taken: np.ndarray, less: np.ndarray) -> None:
    for index in range(len(places)):
        prefetch(source, taken[min(index + AHEAD, len(taken) - 1)])
        place, row = np.uint64(places[index]), np.uint64(taken[index])
        for j in range(len(less)):
            target[place, j] = source[row, j] - less[j]


@cached_fast_jit
def _add_rows(
    target: np.ndarray, places: np.ndarray, source: np.ndarray, taken: np.ndarray, scale: float
) -> np.ndarray:
    total = np.zeros(source.shape[1])
    for index in range(len(places)):
        prefetch(target, places[min(index + AHEAD, len(places) - 1)])
        place, row = np.uint64(places[index]), np.uint64(taken[index])
        for j in range(len(total)):
            target[place, j] += scale * source[row, j]
        for j in range(len(total)):
            total[j] += source[row, j]
    return total.astype(np.float32)
