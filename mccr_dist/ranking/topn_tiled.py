"""Top-N in plain torch, one tile of scores at a time: the path for accelerators."""

import numpy as np
import torch

INDEX_BITS = 0xFFFF_FFFF


def tiled_top_n(
    users: torch.Tensor,
    items: torch.Tensor,
    n: int,
    offsets: np.ndarray,
    excluded: np.ndarray,
    boost: torch.Tensor,
    *,
    tile: tuple[int, int] = (1024, 16384),
) -> tuple[torch.Tensor, torch.Tensor]:
    """`top_n` on checked input, with 0 < n <= I. `offsets` and `excluded` are the CSR arrays of the exclusions."""
    height, width = tile
    lists = []
    for first in range(0, len(users), height):
        rows = slice(first, first + height)
        bounds = offsets[first : first + height + 1]
        owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        pairs = np.stack([owners, excluded[bounds[0] : bounds[-1]]])
        lists.append(_best_keys(users[rows], items, n, pairs, boost[rows], width))
    return _unpack(torch.cat(lists))


def _best_keys(
    users: torch.Tensor, items: torch.Tensor, n: int, excluded_pairs: np.ndarray, boost: torch.Tensor, width: int
) -> torch.Tensor:
    # Sorted by item on the host, each tile's exclusions are a slice, and the loop never waits for the device.
    excluded_pairs = excluded_pairs[:, np.argsort(excluded_pairs[1])]
    owners, excluded = torch.from_numpy(excluded_pairs).to(users.device)
    best = users.new_empty((len(users), 0), dtype=torch.int64)
    for first in range(0, len(items), width):
        with torch.autocast(users.device.type, enabled=False):
            scores = users @ items[first : first + width].T
        extra = boost[:, first : first + width]
        scores[:, : extra.shape[1]] += extra
        low, high = np.searchsorted(excluded_pairs[1], [first, first + width])
        scores[owners[low:high], excluded[low:high] - first] = -torch.inf
        keys = torch.cat([best, _pack(scores, first)], dim=1)
        best = keys.topk(min(n, keys.shape[1])).values
    return best


def _pack(scores: torch.Tensor, first_item: int) -> torch.Tensor:
    """One int64 per score that orders by score and then by lower index, since `topk` breaks ties as it likes."""
    indices = torch.arange(first_item, first_item + scores.shape[1], device=scores.device)
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    return _flip_negatives(bits).long() << 32 | (INDEX_BITS - indices)


def _unpack(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scores = _flip_negatives((keys >> 32).int()).view(torch.float32)
    indices = INDEX_BITS - (keys & INDEX_BITS)
    return scores, indices.masked_fill(scores == -torch.inf, -1)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    """Map the bits of floats to integers in the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)
