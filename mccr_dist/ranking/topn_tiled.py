"""Top-N in plain torch, one tile of scores at a time: the path for accelerators."""

from collections.abc import Iterator

import numpy as np
import torch

INDEX_BITS = 0xFFFF_FFFF


def tiled_top_n(
    users: torch.Tensor,
    items: torch.Tensor,
    n: int,
    exclusions: tuple[np.ndarray, np.ndarray],
    boost: torch.Tensor,
    offset: torch.Tensor,
    additions: tuple[np.ndarray, np.ndarray, np.ndarray],
    *,
    tile: tuple[int, int] = (1024, 16384),
) -> tuple[torch.Tensor, torch.Tensor]:
    """`top_n` on checked input, with 0 < n <= I. The sparse matrices come as their CSR arrays."""
    height, width = tile
    lists = []
    for top in range(0, len(users), height):
        rows = slice(top, top + height)
        barred = _by_tile(*exclusions, None, rows, width, len(items), users.device)
        added = _by_tile(*additions, rows, width, len(items), users.device)
        best = users.new_empty((len(users[rows]), 0), dtype=torch.int64)
        for first, (places, values), (excluded, _) in zip(range(0, len(items), width), added, barred, strict=True):
            with torch.autocast(users.device.type, enabled=False):
                scores = users[rows] @ items[first : first + width].T + offset[first : first + width]
            extra = boost[rows, first : first + width]
            scores[:, : extra.shape[1]] += extra
            scores.index_put_(places, values, accumulate=True)
            scores[excluded] = -torch.inf
            keys = torch.cat([best, _pack(scores, first)], dim=1)
            best = keys.topk(min(n, keys.shape[1])).values
        lists.append(best)
    return _unpack(torch.cat(lists))


def _by_tile(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray | None,
    rows: slice,
    width: int,
    item_count: int,
    device: torch.device,
) -> Iterator[tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]]:
    """Some rows of a CSR matrix as each tile's places and values.

    Once they are sorted, a tile's entries are a slice, and the loop over the tiles never waits for the device.
    """
    bounds = offsets[rows.start : rows.stop + 1]
    entries, counts = slice(bounds[0], bounds[-1]), torch.from_numpy(np.diff(bounds)).to(device)
    items = torch.from_numpy(columns[entries].astype(np.int64)).to(device)
    tiles, order = (items // width).sort(stable=True)
    owners = torch.repeat_interleave(counts, output_size=len(items))
    sizes = torch.bincount(tiles, minlength=-(-item_count // width)).tolist()
    parts = owners, items % width, items if values is None else torch.from_numpy(values[entries]).to(device)
    for users, inside, found in zip(*(one[order].split(sizes) for one in parts), strict=True):
        yield (users, inside), found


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
