"""The item-item weights: EASE, with weights against heavy users and popular items, and without its inversion.

Divide each item's likes by the root of its ridge penalty, and let A be their Gram matrix. EASE's weights are then
those of A / (1 + A). That is nearly a straight line over all but A's largest eigenvalues, so it is taken as a multiple
of A, corrected along their eigenvectors.

Each shard is read once. The engine then keeps the likes for tasks that share no sums: a product with A is split by
the columns of the basis, and the weights by their rows.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.models.base import Dataset
from mccr_dist.models.item_item.correction import Correction, first_basis, orthonormal, times_gram
from mccr_dist.models.item_item.likes import Csr, Likes, covered_items, weighted_likes
from mccr_dist.models.item_item.rows import rows_by_numba, rows_by_torch
from mccr_dist.models.item_item.scorer import ItemItem

MOST_LIKES = 1 << 26
"""Shards are read until they have this many ratings. Their users stand for all."""
PRODUCTS = 3
PRODUCT_TASK_RATINGS, MOST_PRODUCT_TASKS = 1 << 22, 8
ROW_TASK_RATINGS, MOST_ROW_TASKS = 1 << 19, 64
# Counts well below this are mostly chance, so the damping of popular items hardly tells them apart.
RARE_COUNT = 20
# Choosing and correcting one weight takes as long as adding up this many terms.
_TERMS_PER_WEIGHT = 100

_Rows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Some items, how many weights each has, and the items and values of those weights."""


def fit_item_item(snapshots: Sequence[Snapshot], settings: ItemItemSettings, data: Dataset) -> list[ItemItem]:
    """A model for each snapshot of the graph of `data`, all in the same rounds of tasks."""
    totals = np.cumsum(data.graph.info.shard_ratings)
    shards = max(int(np.searchsorted(totals, MOST_LIKES, side="right")), 1)
    read = list(data.keep(_read, range(shards), snapshots))
    likes = list(data.keep(_gathered, range(len(snapshots)), snapshots, read, settings))
    del read
    return fit_weights(likes, int(totals[shards - 1]), settings, data)


def fit_weights(likes: list[Likes], ratings: int, settings: ItemItemSettings, data: Dataset) -> list[ItemItem]:
    """The number of `ratings` behind the likes sets the number of tasks. Only the engine's tasks read the likes."""
    device, each = torch.device(data.device), range(len(likes))
    parts = min(1 << (math.ceil(ratings / PRODUCT_TASK_RATINGS) - 1).bit_length(), MOST_PRODUCT_TASKS)
    found = list(data.keep(_first_basis, each, likes))
    for step in [_next_basis] * (PRODUCTS - 1) + [_correction]:
        images = list(data.keep(_image, [*itertools.product(each, range(parts))], parts, likes, found, device))
        found = list(data.keep(step, each, likes, found, [images[one * parts :][:parts] for one in each], device))

    parts = min(math.ceil(ratings / ROW_TASK_RATINGS), MOST_ROW_TASKS)
    rows = data.map(_rows, [*itertools.product(each, range(parts))], parts, likes, found, settings, device)
    return [_joined(itertools.islice(rows, parts)) for _ in each]


def _read(index: int, snapshots: Sequence[Snapshot]) -> list[Csr]:
    shard = snapshots[0].graph.shard(index)
    return [Csr.of(weighted_likes(snapshot, shard)) for snapshot in snapshots]


def _gathered(one: int, snapshots: Sequence[Snapshot], read: list[list[Csr]], settings: ItemItemSettings) -> Likes:
    snapshot = snapshots[one]
    liked = scipy.sparse.vstack([shard[one].matrix(snapshot.graph.info.items) for shard in read], "csr")
    return Likes.of(liked, covered_items(snapshot, settings), settings)


def _first_basis(one: int, likes: list[Likes]) -> Tensor:
    return first_basis(len(likes[one].items))


def _image(task: tuple[int, int], parts: int, likes: list[Likes], bases: list[Tensor], device: torch.device) -> Tensor:
    one, part = task
    columns = bases[one].tensor_split(parts, 1)[part]
    return times_gram(likes[one], columns.to(device)) if columns.shape[1] else columns


def _next_basis(one: int, _: list[Likes], __: list[Tensor], images: list[list[Tensor]], device: torch.device) -> Tensor:
    return orthonormal(_side_by_side(images[one], device))


def _correction(
    one: int, likes: list[Likes], bases: list[Tensor], images: list[list[Tensor]], device: torch.device
) -> Correction:
    return Correction.of(likes[one], bases[one].to(device), _side_by_side(images[one], device))


def _side_by_side(parts: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([part.to(device) for part in parts], 1)


def _rows(
    task: tuple[int, int],
    parts: int,
    all_likes: list[Likes],
    corrections: list[Correction],
    settings: ItemItemSettings,
    device: torch.device,
) -> _Rows:
    """One of `parts` runs of rows, which take about as long as each other."""
    (one, part), likes = task, all_likes[task[0]]
    terms, items, roots = likes.terms.numpy(), likes.items.numpy(), likes.penalties.sqrt()
    work = np.cumsum(1 + terms + _TERMS_PER_WEIGHT * np.minimum(likes.lengths.numpy(), terms))
    first, last = np.searchsorted(work, work[-1] * np.array([part, part + 1]) // parts, side="right").tolist()
    gains = roots * (likes.counts + RARE_COUNT) ** -settings.item_power
    gains /= (1 - corrections[one].diagonal).clamp(min=1e-3)
    if first == last:
        return items[:0], items[:0], items[:0], np.zeros(0, np.float32)
    kernel = rows_by_numba if device.type == "cpu" else rows_by_torch
    sizes, columns, weights = kernel(range(first, last), likes, corrections[one], gains.to(device))
    return items[first:last], sizes, items.take(columns), weights / np.repeat(roots.numpy()[first:last], sizes)


def _joined(parts: Iterable[_Rows]) -> ItemItem:
    items, sizes, columns, weights = map(np.concatenate, zip(*parts, strict=True))
    size = items[-1] + 1
    offsets = np.zeros(size + 1, np.int32)
    offsets[items + 1] = sizes
    offsets = np.cumsum(offsets, dtype=np.int32)
    return ItemItem(scipy.sparse.csr_matrix((weights, columns, offsets), (size, size)), len(items))
