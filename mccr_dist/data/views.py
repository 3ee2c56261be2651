"""From rating values to views. Bit k of an edge's mask says that it is liked in view k; view 0 is the overall one."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from mccr_dist.jit import cached_jit

Cut = float | Literal["user_mean"]


def in_view(masks: np.ndarray, view: int) -> np.ndarray:
    return masks & np.uint64(1 << view) != 0


def cut_above_median(histogram: Counter[float]) -> float:
    """The least value above the median; or the median itself where none is, so that something is liked."""
    if not histogram:
        return 0.0
    values = np.array(sorted(histogram))
    running = np.cumsum([histogram[value] for value in values])
    return float(values[min(np.searchsorted(running, running[-1] / 2) + 1, len(values) - 1)])


def user_means(
    values: np.ndarray, users: np.ndarray, training: np.ndarray, times: np.ndarray | None = None
) -> np.ndarray:
    """For each row, the mean of its user's training values; its own value where the user has none.

    With `times`, only the values up to the row's own time count.
    """
    known = training & ~np.isnan(values)
    terms = [np.where(known, one, 0) for one in (1, values)]
    if times is None:
        counts, sums = (np.bincount(users, one).take(users) for one in terms)
    else:
        keys = users.astype(np.int64) << 32 | np.unique(times, return_inverse=True)[1]
        order = np.argsort(keys, kind="stable")
        first, end = np.searchsorted(users[order], users), np.searchsorted(keys[order], keys, "right")
        running = (np.append(0, np.cumsum(one[order], dtype=np.float64)) for one in terms)
        counts, sums = (totals[end] - totals[first] for totals in running)
    return np.where(counts > 0, sums / np.maximum(counts, 1), values).astype(np.float32)


def view_masks(
    values: Sequence[np.ndarray],
    cuts: Sequence[Cut],
    users: np.ndarray,
    training: np.ndarray,
    times: np.ndarray | None = None,
) -> np.ndarray:
    """Threshold each column. A missing value (NaN) is no edge. With `times`, no later rating moves a user's mean."""
    masks = np.zeros(len(users), np.uint64)
    for view, (column, cut) in enumerate(zip(values, cuts, strict=True)):
        liked = column >= (user_means(column, users, training, times) if cut == "user_mean" else np.float32(cut))
        masks |= liked.astype(np.uint64) << np.uint64(view)
    return masks


def degrees(nodes: np.ndarray, masks: np.ndarray, count: int, views: int) -> np.ndarray:
    """[count, views + 1]: each node's edges in every view, then all its rated edges."""
    return _degrees(nodes.astype(np.int32, copy=False), masks.view(np.int64), count, views)


@cached_jit
def _degrees(nodes: np.ndarray, masks: np.ndarray, count: int, views: int) -> np.ndarray:
    """The edges of one node that lie together are counted in registers."""
    found, first = np.zeros((count, views + 1), np.int32), 0
    while first < len(nodes):
        last = first + 1
        while last < len(nodes) and nodes[last] == nodes[first]:
            last += 1
        for view in range(views):
            total = 0
            for edge in range(np.uint64(first), np.uint64(last)):
                total += masks[edge] >> view & 1
            found[nodes[first], view] += total
        found[nodes[first], views] += last - first
        first = last
    return found


def criterion_distribution(user_degrees: np.ndarray) -> np.ndarray:
    """Equation 4, [users, criteria]. The ratios are never negative, so its LeakyReLU changes nothing."""
    ratios = user_degrees[:, 1:-1] / np.maximum(user_degrees[:, :1], 1)
    weights = np.exp(ratios - ratios.max(axis=1, keepdims=True, initial=0))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
