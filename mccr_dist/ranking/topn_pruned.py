"""Exact Top-N on a CPU that skips the items whose upper bound cannot enter a list.

Take the users' mean vector out, and scale each dimension so that users and items spread alike in it. A score is then
the item's `base`, which is the mean user's score, plus a dot product that is at most the product of two lengths.
Three ever tighter bounds are tried before a score is worked out: that of a block of items with about the same base and
length, that of the item, and one that takes the users' main directions exactly and bounds only the rest.
The ideas are those of LEMP (Teflioudi et al., SIGMOD 2015) and FEXIPRO (Li et al., SIGMOD 2017).
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from mccr_dist.jit import cached_fast_jit, prefetch

DIRECTIONS = 15
BLOCK = 32
LEAST_USERS = 96
"""Working out the bounds costs about as much as scoring a third of this many users in full."""
LEAST_ITEMS, ITEMS_PER_PLACE = 2048, 600
"""Among fewer items, in all or for each place of a list, the full product is sooner done."""
MOST_SCORED = 0.2
"""Where a larger share of the items has to be scored, the full product is sooner done."""
_PROBED_USERS = 16
_FIRST_BLOCKS = 4
# Room for rounding, as a share of the terms that a bound is made of.
_SLACK = 1e-4


class _Items(NamedTuple):
    """`base`, `length` and `main` [items, DIRECTIONS + 1] are by item; `main` ends with the length of the rest.

    `order` has the candidates block by block, with their `ordered` bases and lengths, and `blocks` their largest.
    """

    vectors: np.ndarray
    offset: np.ndarray
    base: np.ndarray
    length: np.ndarray
    main: np.ndarray
    order: np.ndarray
    ordered: np.ndarray
    blocks: np.ndarray


def pruned_top_n(
    users: Tensor,
    items: Tensor,
    n: int,
    exclude: scipy.sparse.csr_matrix,
    offset: Tensor | None,
    additions: scipy.sparse.csr_matrix | None,
    candidates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `top_n` among the `candidates`; None where pruning would not pay, or a value is not finite."""
    if len(users) < LEAST_USERS or len(candidates) < max(LEAST_ITEMS, ITEMS_PER_PLACE * n) or not n:
        return None
    additions = scipy.sparse.csr_matrix(exclude.shape, dtype=np.float32) if additions is None else additions
    offset = items.new_zeros(len(items)) if offset is None else offset
    bounds = _bounds(users.detach().contiguous(), items.detach().contiguous(), offset.detach().contiguous(), candidates)
    if bounds is None or not np.isfinite(additions.data.sum()):
        return None
    scores, found = np.empty((len(users), n), np.float32), np.empty((len(users), n), np.int64)
    barred, added = (
        (one.indptr.astype(np.int64), one.indices.astype("i4", copy=False)) for one in (exclude, additions)
    )
    values = additions.data.astype(np.float32, copy=False)

    def rank(rows: np.ndarray) -> int:
        return _rank(rows, *bounds[0], tuple(bounds[1]), *barred, *added, values, scores, found)

    probed, rest = np.split(
        np.argsort(np.arange(len(users)) % (len(users) // _PROBED_USERS), stable=True), [_PROBED_USERS]
    )
    if rank(probed) > MOST_SCORED * len(probed) * len(candidates):
        return None
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        list((pool.map if threads > 1 else map)(rank, np.array_split(np.sort(rest), 4 * threads - 3)))
    return scores, found


def _bounds(
    users: Tensor, items: Tensor, offset: Tensor, candidates: np.ndarray
) -> tuple[tuple[np.ndarray, ...], _Items] | None:
    """The users' vectors, lengths and `main` parts, and the items' side."""
    mean = users.mean(0)
    some = items[:: len(items) // 2048 + 1]
    scale = (((users - mean).square().mean(0) + 1e-12) / (some.square().mean(0) + 1e-12)) ** 0.25
    own = (users - mean) / scale
    if not own.isfinite().all():
        return None
    spread = own[:: len(own) // 512 + 1]
    directions = torch.linalg.eigh(spread.T @ spread)[1][:, -DIRECTIONS:]
    directions = torch.nn.functional.pad(directions, (0, DIRECTIONS + 1 - directions.shape[1]))
    user_main, along = (own @ directions).numpy(), directions * scale[:, None]
    user_length = _lengths(own.numpy(), np.ones(len(scale), np.float32), user_main)

    along[:, -1] = mean
    main = (items @ along).numpy()
    base = main[:, -1] + offset.numpy()
    length = _lengths(items.numpy(), scale.square().numpy(), main)
    base += _SLACK * (np.abs(offset.numpy()) + length * float((mean / scale).norm()))
    if not np.isfinite(base.sum()):
        return None
    order, ordered, blocks = _blocks(base, length, candidates, float(np.median(user_length)))
    if len(candidates) < len(base):
        base = np.where(np.bincount(candidates, minlength=len(base)) > 0, base, np.float32(-np.inf))
    sides = _Items(items.numpy(), offset.numpy(), base, length, main, order, ordered, blocks)
    return (users.numpy(), user_length, user_main), sides


def _blocks(
    base: np.ndarray, length: np.ndarray, candidates: np.ndarray, usual: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Items of about one length are put in the order of their bases, and the blocks in that of a usual user's bound.

    The last block is filled up with its last item.
    """
    bases, lengths = base.take(candidates), length.take(candidates)
    levels = ((bases - bases.min()) * (2**20 / max(float(np.ptp(bases)), 1e-20))).astype(np.int64)
    keys = np.sort((lengths.view(np.int32).astype(np.int64) >> 20 << 21 | levels) << 31 | candidates)
    order = np.pad(keys & 0x7FFF_FFFF, (0, -len(keys) % BLOCK), "edge").astype(np.int32).reshape(-1, BLOCK)
    ordered = np.stack([base.take(order), length.take(order)])
    largest = ordered.max(2)
    turns = np.argsort(-(largest[0] + usual / 4 * largest[1]))
    return order.take(turns, axis=0), ordered.take(turns, axis=1), largest.take(turns, axis=1)


@cached_fast_jit
def _lengths(vectors: np.ndarray, squared_scale: np.ndarray, main: np.ndarray) -> np.ndarray:
    """The scaled vectors' lengths. That of what their `main` parts leave is put in those parts' last column."""
    lengths = np.empty(len(vectors), np.float32)
    for row in range(len(vectors)):
        whole = taken = np.float32(0)
        for j in range(vectors.shape[1]):
            whole += vectors[row, j] * vectors[row, j] * squared_scale[j]
        for j in range(DIRECTIONS):
            taken += main[row, j] * main[row, j]
        lengths[row] = np.sqrt(whole) * (1 + _SLACK)
        main[row, DIRECTIONS] = np.sqrt(np.maximum(whole - taken, 0) + _SLACK * whole)
    return lengths


@cached_fast_jit
def _rank(
    rows: np.ndarray,
    users: np.ndarray,
    user_length: np.ndarray,
    user_main: np.ndarray,
    items: tuple[np.ndarray, ...],
    barred_starts: np.ndarray,
    barred: np.ndarray,
    added_starts: np.ndarray,
    added_items: np.ndarray,
    added: np.ndarray,
    scores: np.ndarray,
    found: np.ndarray,
) -> int:
    """Fill in some `rows` of `scores` and `found`, and return how many scores were worked out.

    The first blocks and then the items with additions set a high bar early. `extra` holds a user's additions, and
    minus infinity for an item that is barred or has had its turn.
    """
    vectors, offset, base, length, main, order, ordered, blocks = items
    extra, seen = np.zeros(len(vectors), np.float32), np.empty(len(vectors) + BLOCK, np.int32)
    waiting, scored = np.empty(BLOCK + 1, np.int32), 0
    for user in rows:
        best, listed, own, own_main, reach = scores[user], found[user], users[user], user_main[user], user_length[user]
        best[:], listed[:] = -np.inf, -1
        first, last, visited = added_starts[user], added_starts[user + 1], 0
        for entry in range(first, last):
            extra[np.uint32(added_items[entry])] += added[entry]
        for entry in range(barred_starts[user], barred_starts[user + 1]):
            if barred[entry] < len(extra):
                extra[barred[entry]] = -np.inf
        entry, block = first, 0
        while block < len(order) or entry < last:
            count, bar = 0, max(best[0], np.float32(-3e38))
            if entry < last and block >= min(_FIRST_BLOCKS, len(order)):
                for place in range(entry, min(entry + BLOCK, last)):
                    item = np.uint32(added_items[place])
                    waiting[np.uint64(count)] = item
                    count += base[item] + reach * length[item] + extra[item] >= bar
                entry += BLOCK
            else:
                if blocks[0, block] + reach * blocks[1, block] >= bar:
                    for place in range(BLOCK):
                        waiting[np.uint64(count)] = order[block, place]
                        count += ordered[0, block, place] + reach * ordered[1, block, place] >= bar
                block += 1
            if not count:
                continue
            passed = 0
            for place in range(count):
                item = np.uint32(waiting[place])
                bound = base[item] + extra[item]
                for j in range(DIRECTIONS + 1):
                    bound += own_main[j] * main[item, j]
                waiting[np.uint64(passed)] = item
                passed += bound >= bar
            for place in range(passed):
                prefetch(vectors, waiting[place])
            for place in range(passed):
                item, product = np.uint32(waiting[place]), np.float32(0)
                if extra[item] > -np.inf:
                    for j in range(len(own)):
                        product += own[j] * vectors[item, j]
                    score = product + (offset[item] + extra[item])
                    if score > best[0] or (score == best[0] and item < listed[0]):
                        _sink(best, listed, len(best), score, np.int64(item))
                    extra[item], seen[visited] = -np.inf, item
                    visited += 1
        for size in range(len(best) - 1, 0, -1):
            score, other = best[size], listed[size]
            best[size], listed[size] = best[0], listed[0]
            _sink(best, listed, size, score, other)
        scored += visited
        for item in seen[:visited]:
            extra[item] = 0
        for entry in range(first, last):
            extra[np.uint32(added_items[entry])] = 0
        for entry in range(barred_starts[user], barred_starts[user + 1]):
            if barred[entry] < len(extra):
                extra[barred[entry]] = 0
    return scored


@cached_fast_jit
def _sink(best: np.ndarray, listed: np.ndarray, size: int, score: np.float32, item: np.int64) -> None:
    """Put an item in place of the root of a heap of `size`, whose root is its worst. Ties go to the lower index."""
    parent, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        child += (best[other] < best[child]) | ((best[other] == best[child]) & (listed[other] > listed[child]))
        if score < best[child] or (score == best[child] and item >= listed[child]):
            break
        best[parent], listed[parent] = best[child], listed[child]
        parent, child = child, 2 * child + 1
    best[parent], listed[parent] = score, item
