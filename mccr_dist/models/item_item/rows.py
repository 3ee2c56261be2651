"""Rows of the item-item weights: by Numba on a CPU, and by torch on a GPU.

A row's candidates are its largest entries of A, twice as many as it may keep. It keeps those that are largest once
they are corrected.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from mccr_dist.jit import cached_fast_jit, prefetch
from mccr_dist.models.item_item.correction import Correction
from mccr_dist.models.item_item.likes import LONGEST_HISTORY, Csr, Likes

_BLOCK_TERMS = 1 << 24
_BLOCK_PAIRS = 1 << 19

Found = tuple[np.ndarray, np.ndarray, np.ndarray]
"""How many weights each row has, and their columns and values."""


def rows_by_numba(rows: range, likes: Likes, correction: Correction, gains: Tensor) -> Found:
    """The corrected entries of A, each times the `gains` of its column."""
    arrays = (one.numpy() for one in (likes.lengths, likes.terms, correction.vectors, correction.amounts, gains))
    by_item, by_user = likes.by_item.arrays(), likes.by_user.arrays()
    return _rows(rows.start, rows.stop, by_item, by_user, np.float32(correction.slope), *arrays)


def rows_by_torch(rows: range, likes: Likes, correction: Correction, gains: Tensor) -> Found:
    """The same on the device of `gains`, for one block of rows at a time."""
    device, corrected = gains.device, len(correction.vectors) - 1
    by_item, by_user, lengths = likes.by_item.to(device), likes.by_user.to(device), likes.lengths.to(device)
    vectors, amounts = correction.vectors.to(device), correction.amounts.to(device)
    blocks = np.cumsum(likes.terms.numpy()[rows.start : rows.stop]) // _BLOCK_TERMS
    starts, found = rows.start + np.flatnonzero(np.diff(blocks, prepend=-1)), []
    for first, last in itertools.pairwise([*starts.tolist(), rows.stop]):
        row, column, sums = _entries(first, last, by_item, by_user)
        chosen = _largest_of_rows(row, sums * gains[column], 2 * lengths)
        row, column, sums = row[chosen], column[chosen], sums[chosen]
        pairs = zip(*(one.clamp(max=corrected).split(_BLOCK_PAIRS) for one in (row, column)), strict=True)
        low_rank = torch.cat([(vectors[own] * vectors[other]) @ amounts for own, other in pairs])
        scores = (correction.slope * sums - low_rank) * gains[column]
        kept = _largest_of_rows(row, scores.abs(), lengths)
        sizes = torch.bincount(row[kept] - first, minlength=last - first)
        found.append([one.cpu().numpy() for one in (sizes.int(), column[kept].int(), scores[kept])])
    counts, columns, weights = map(np.concatenate, zip(*found, strict=True))
    return counts, columns, weights


def _entries(first: int, last: int, by_item: Csr, by_user: Csr) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, columns and values of some rows of A, without its diagonal."""
    offsets, size = by_item.offsets[first : last + 1].long(), len(by_item.offsets) - 1
    item, theirs = first + torch.repeat_interleave(offsets.diff()), slice(int(offsets[0]), int(offsets[-1]))
    fans = by_item.columns[theirs].long()
    starts, stops = by_user.offsets[fans].long(), by_user.offsets[fans + 1].long()
    strides = (stops - starts - 1) // LONGEST_HISTORY + 1
    starts = starts + item % strides
    counts = (stops - starts + strides - 1) // strides
    fan = torch.repeat_interleave(counts)
    entry = (starts - (counts.cumsum(0) - counts) * strides)[fan]
    entry += torch.arange(len(fan), device=fan.device) * strides[fan]
    pairs, places = torch.unique(item[fan] * size + by_user.columns[entry], return_inverse=True)
    terms = (by_item.values[theirs] * strides)[fan] * by_user.values[entry]
    row, column, sums = pairs // size, pairs % size, terms.new_zeros(len(pairs)).index_add_(0, places, terms)
    apart = row != column
    return row[apart], column[apart], sums[apart]


def _largest_of_rows(row: Tensor, values: Tensor, counts: Tensor) -> Tensor:
    """The places of each row's `counts[row]` largest values, by row. The bits of floats that are not negative order
    them, so one sort does it."""
    order = torch.argsort((row << 31) - values.view(torch.int32), stable=True)
    row = row[order]
    return order[torch.arange(len(row), device=row.device) - torch.searchsorted(row, row) < counts[row]]


@cached_fast_jit
def _rows(
    first: int,
    last: int,
    by_item: tuple[np.ndarray, np.ndarray, np.ndarray],
    by_user: tuple[np.ndarray, np.ndarray, np.ndarray],
    slope: np.float32,
    lengths: np.ndarray,
    terms: np.ndarray,
    vectors: np.ndarray,
    amounts: np.ndarray,
    gains: np.ndarray,
) -> Found:
    size, count, most = len(lengths), 0, 0
    for item in range(first, last):
        most += min(lengths[item], terms[item])
    sizes, columns, weights = np.zeros(last - first, np.int32), np.empty(most, np.int32), np.empty(most, np.float32)
    sums, noted, scores = np.zeros(size, np.float32), np.empty(size, np.float32), np.zeros(size + 3, np.float32)
    met, others, places = np.empty(size, np.uint32), np.empty(size + 1, np.uint32), np.empty(size + 1, np.uint32)
    keys, own = np.empty(size, np.int16), np.empty(len(amounts), np.float32)
    for item in range(first, last):
        if not lengths[item]:
            continue
        few = terms[item] < size // 2  # else it is quicker to look at every sum than to note where they are
        found = _add_row(item, by_item, by_user, few, sums, met)
        if few:
            for place in range(found):  # a column that is met again finds 0
                other = met[place]
                noted[place], keys[place], sums[other] = sums[other], _key(sums[other] * gains[other]), 0
        else:
            for place in range(size):
                noted[place], keys[place], sums[place] = sums[place], _key(sums[place] * gains[place]), 0
        candidates = _largest(keys[: found if few else size], 2 * lengths[item], others)
        for place in range(candidates):
            scores[place] = slope * noted[others[place]]
            others[place] = met[others[place]] if few else others[place]
        if item < len(vectors) - 1:
            for j in range(len(own)):
                own[j] = vectors[item, j] * amounts[j]
            _subtract_dots(own, vectors, others[:candidates], scores)
        for place in range(candidates):
            scores[place] *= gains[others[place]]
            keys[place] = _key(abs(scores[place]))
        sizes[item - first] = _largest(keys[:candidates], lengths[item], places)
        for place in range(sizes[item - first]):
            weights[np.uint64(count)], columns[np.uint64(count)] = scores[places[place]], others[places[place]]
            count += 1
    return sizes, columns[:count], weights[:count]


@cached_fast_jit
def _add_row(
    item: int,
    by_item: tuple[np.ndarray, np.ndarray, np.ndarray],
    by_user: tuple[np.ndarray, np.ndarray, np.ndarray],
    noting: bool,
    sums: np.ndarray,
    met: np.ndarray,
) -> int:
    """Add a row of A, without its diagonal, to `sums`. If `noting`, list each term's column in `met` and count them."""
    (fan_starts, fans, fan_values), (starts, items, values) = by_item, by_user
    found = 0
    for fan in range(fan_starts[item], fan_starts[item + 1]):
        coming = starts[fans[min(fan + 2, len(fans) - 1)]]
        prefetch(items, coming)
        prefetch(values, coming)
        first, last, value = starts[fans[fan]], starts[fans[fan] + 1], fan_values[fan]
        if last - first > LONGEST_HISTORY:
            stride = (last - first - 1) // LONGEST_HISTORY + 1
            for sampled in range(first + item % stride, last, stride):
                sums[items[sampled]] += np.float32(stride) * value * values[sampled]
                met[found] = items[sampled]
                found += noting
        else:
            for entry in range(np.uint64(first), np.uint64(last)):
                sums[np.uint32(items[entry])] += value * values[entry]
            for entry in range(np.uint64(first), np.uint64(last if noting else first)):
                met[np.uint64(found)] = items[entry]
                found += 1
    sums[item] = 0
    return found


@cached_fast_jit
def _subtract_dots(own: np.ndarray, vectors: np.ndarray, others: np.ndarray, scores: np.ndarray) -> None:
    """Four at a time, so that their waits for memory overlap. `scores` has room for three more than the `others`."""
    last, zeros = len(others) - 1, np.uint32(len(vectors) - 1)
    for place in range(0, len(others), 4):
        for coming in range(min(place + 8, len(others)), min(place + 12, len(others))):
            prefetch(vectors, min(others[coming], zeros))
        a, b = min(others[place], zeros), min(others[min(place + 1, last)], zeros)
        c, d = min(others[min(place + 2, last)], zeros), min(others[min(place + 3, last)], zeros)
        dot_a = dot_b = dot_c = dot_d = np.float32(0)
        for j in range(len(own)):
            dot_a += own[j] * vectors[a, j]
            dot_b += own[j] * vectors[b, j]
            dot_c += own[j] * vectors[c, j]
            dot_d += own[j] * vectors[d, j]
        scores[place] -= dot_a
        scores[place + 1] -= dot_b
        scores[place + 2] -= dot_c
        scores[place + 3] -= dot_d


@cached_fast_jit
def _key(value: float) -> np.int16:
    """The leading bits of a float that is not negative. They order such floats to within 1%."""
    return np.int16(np.float32(value).view(np.int32) >> 16)


@cached_fast_jit
def _largest(keys: np.ndarray, count: int, places: np.ndarray) -> int:
    """Write the places of the `count` largest keys above 0, and return how many there are.

    Bisection finds the cut. Its passes vectorise, and so take less time than the one pass of a histogram.
    """
    cut, above = 1, 0
    if len(keys) > count:
        beyond = 1 << 15
        while cut + 1 < beyond:
            middle, reach = np.int16((cut + beyond) // 2), 0
            for start in range(0, len(keys), 1 << 14):  # so that a count fits the same lanes as a key
                some = np.int16(0)
                for place in range(np.uint64(start), np.uint64(min(start + (1 << 14), len(keys)))):
                    some = np.int16(some + (keys[place] >= middle))
                reach += int(some)
            if reach >= count:
                cut = int(middle)
            else:
                beyond, above = int(middle), reach
    found = 0
    for place in range(len(keys)):
        places[np.uint64(found)] = place
        found += keys[place] >= cut
    taken, room = 0, count - above
    for entry in range(found if found > count else 0):
        tied = keys[places[entry]] == cut
        places[np.uint64(taken)] = places[entry]
        taken += (not tied) | (room > 0)
        room -= tied
    return min(found, count)
