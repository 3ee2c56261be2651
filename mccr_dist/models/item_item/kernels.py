"""Scoring with the item-item weights on a CPU. The weights come as the arrays of a CSR matrix."""

from typing import Any

import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from mccr_dist.jit import AHEAD, cached_fast_jit, cached_jit, prefetch


@intrinsic
def _lowest_bit(typing_context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, values: builder.cttz(values[0], cgutils.true_bit)


@cached_jit
def product(
    offsets: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Likes times weights as CSR with sorted columns, in a fraction of the time that SciPy's product and sort take."""
    size, count, most = len(starts) - 1, 0, terms.sum()
    sums, touched = np.zeros(size, np.float32), np.zeros(size // 64 + 1, np.int64)
    scores, found, ends = np.empty(most + 1, np.float32), np.empty(most + 1, np.int32), np.zeros(len(offsets), np.int32)
    for user in range(len(offsets) - 1):
        few = terms[user] < size // 2  # else it is quicker to look at every sum than to note where they are
        for entry in range(offsets[user], offsets[user + 1]):
            item, value = items[entry], values[entry]
            if item < size:
                for place in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
                    sums[np.uint32(columns[place])] += value * weights[place]
                for place in range(np.uint64(starts[item]), np.uint64(starts[item + 1] if few else 0)):
                    touched[np.uint32(columns[place] >> 6)] |= 1 << (columns[place] & 63)
        for group in range(len(touched) if few else 0):
            word = touched[group]
            touched[group] = 0
            while word:
                column = np.uint64(64 * group + _lowest_bit(word))
                scores[np.uint64(count)], found[np.uint64(count)] = sums[column], column
                count += sums[column] != 0
                sums[column], word = 0, word & (word - 1)
        for other in range(np.uint64(0), np.uint64(0 if few else size)):
            scores[np.uint64(count)], found[np.uint64(count)] = sums[other], other
            count += sums[other] != 0
            sums[other] = 0
        ends[user + 1] = count
    return scores[:count], found[:count], ends


@cached_jit
def credit(
    offsets: np.ndarray,
    rated: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    listed: np.ndarray,
) -> np.ndarray:
    """[ratings, n]: what each rating adds to each of its user's listed items."""
    size, n = len(starts) - 1, listed.shape[1]
    found, places = np.zeros((len(rated), n), np.float32), np.full(size, n, np.int32)
    for user in range(len(listed)):
        for place, item in enumerate(listed[user]):
            if 0 <= item < size:
                places[item] = place
        for rating in range(offsets[user], offsets[user + 1]):
            liked, value, own = rated[rating], values[rating], found[rating]
            if value != 0 and liked < size:
                for entry in range(np.uint64(starts[liked]), np.uint64(starts[liked + 1])):
                    place = places[np.uint32(columns[entry])]
                    if place < n:
                        own[place] += value * weights[entry]
        for item in listed[user]:
            if 0 <= item < size:
                places[item] = n
    return found


@cached_fast_jit
def dots(starts: np.ndarray, columns: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """For each entry, that of its row's vector and its column's."""
    found = np.empty(len(columns), np.float32)
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            prefetch(vectors, columns[min(entry + AHEAD, len(columns) - 1)])
            other, total = np.uint32(columns[entry]), np.float32(0)
            for j in range(vectors.shape[1]):
                total += vectors[row, j] * vectors[other, j]
            found[entry] = total
    return found


@cached_fast_jit
def standardised(offsets: np.ndarray, values: np.ndarray, items: int) -> np.ndarray:
    """Each row's values over their root mean square, as if the row had so many `items`."""
    found = np.empty_like(values)
    for row in range(len(offsets) - 1):
        first, last, total = np.uint64(offsets[row]), np.uint64(offsets[row + 1]), np.float32(0)
        for entry in range(first, last):
            total += values[entry] * values[entry]
        scale = np.float32(1 / np.sqrt(total / items) if total > 1e-24 * items else 0)
        for entry in range(first, last):
            found[entry] = values[entry] * scale
    return found
