"""The item-item weights: EASE, with weights against heavy users and popular items, and without its inversion.

Divide each item's likes by the root of its ridge penalty, and let A be their Gram matrix. EASE's weights are then
those of A / (1 + A). That is nearly a straight line over all but A's largest eigenvalues, so it is taken as a multiple
of A, corrected along their eigenvectors. Each item's row of A needs only its own fans, and so rows are fitted apart.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import in_view
from mccr_dist.jit import cached_fast_jit

RANK = 128
CORRECTED_ITEMS = 1 << 17
"""The eigenvectors span this many of the most rated items; rarer ones have next to no part in them."""
MOST_LIKES = 1 << 26
"""A task reads shards until it has this many ratings. Their users stand for all."""
MOST_WEIGHTS = 1 << 25
TASK_RATINGS = 1 << 20
MOST_TASKS = 64
# Counts well below this are mostly chance, so the damping of popular items hardly tells them apart.
RARE_COUNT = 20
HALF_LIFE = 8
"""The windows over which the weight of a pair of likes halves."""
_LEAST_LIVELY = 1000
# A user with more likes than this counts, for each item, with an evenly spaced sample of them.
_LONGEST_HISTORY = 4096


@dataclass(frozen=True)
class Likes:
    """`scaled` [users, covered] has the Gram matrix A of the covered `items`. `penalties` and `counts` are theirs."""

    scaled: scipy.sparse.csr_matrix
    penalties: np.ndarray
    counts: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, liked: scipy.sparse.csr_matrix, items: np.ndarray, settings: ItemItemSettings) -> "Likes":
        """From weighted likes [users, all items]."""
        sizes, squares = np.diff(liked.indptr), liked.data.astype(np.float64) ** 2
        weights = np.repeat(np.maximum(sizes, 1) ** -settings.user_power, sizes)
        weights *= squares.sum() / (weights @ squares or 1)
        counts, diagonal = (np.bincount(liked.indices, one, liked.shape[1]) for one in (squares, weights * squares))
        penalties = settings.l2 + settings.count_l2 * diagonal
        values = (liked.data * np.sqrt(weights / penalties[liked.indices])).astype(np.float32)
        scaled = scipy.sparse.csr_matrix((values, liked.indices, liked.indptr), liked.shape)
        return cls(scaled[:, items], penalties[items], counts[items], items)

    @classmethod
    def read(cls, snapshot: Snapshot, settings: ItemItemSettings) -> "Likes":
        graph, parts = snapshot.graph, []
        for shard in map(graph.shard, range(_shards_read(graph))):
            liked = snapshot.visible(history := snapshot.history(shard)) & in_view(shard.masks, 0)
            weights = snapshot.weights(history, liked, 2 * HALF_LIFE)  # a pair's weight is a product of two
            parts.append(shard.liked(snapshot.with_validation, graph.info.items, weights))
        return cls.of(scipy.sparse.vstack(parts, "csr"), covered_items(snapshot, settings), settings)


def covered_items(snapshot: Snapshot, settings: ItemItemSettings) -> np.ndarray:
    """The items most rated of late, as rising indices. Where ratings age, those with two fresh ratings' worth."""
    recent = snapshot.decayed(HALF_LIFE)
    count = min(np.count_nonzero(snapshot.degrees[:, -1]), settings.max_items or len(recent))
    if snapshot.clock.dated:
        count = min(count, max(np.count_nonzero(recent >= 2), _LEAST_LIVELY))
    return np.sort(np.argsort(-recent, kind="stable")[:count])


@dataclass(frozen=True)
class Correction:
    """A / (1 + A) is about `slope` x A - `vectors` diag(`amounts`) `vectors`'."""

    slope: float
    vectors: np.ndarray
    amounts: np.ndarray

    @classmethod
    def of(cls, likes: Likes) -> "Correction":
        """By subspace iteration from a fixed random start."""
        scaled = likes.scaled[:, :CORRECTED_ITEMS]
        blocks = [scaled[start : start + (1 << 16)] for start in range(0, scaled.shape[0], 1 << 16)]

        def times_gram(vectors: np.ndarray) -> np.ndarray:
            return sum((block.T @ (block @ vectors) for block in blocks), np.zeros_like(vectors))

        size = scaled.shape[1]
        basis = np.random.default_rng(0).standard_normal((size, min(RANK, size)), np.float32)
        for _ in range(2):
            basis = scipy.linalg.qr(times_gram(basis), mode="economic", overwrite_a=True, check_finite=False)[0]
        # Nystrom's approximation gets one more power out of the last product.
        image = times_gram(basis := np.ascontiguousarray(basis)) + 1e-5 * basis
        values, turn = np.linalg.eigh((basis.T @ image).astype(np.float64))
        factor = image @ (turn / np.sqrt(np.maximum(values, 1e-5))).astype(np.float32)
        values, turn = np.linalg.eigh((factor.T @ factor).astype(np.float64))
        values = np.maximum(values, 1e-5)
        slope = 1 / (1 + 1.5 * values[0])  # between the chord and the tangent at the least eigenvalue found
        vectors = factor @ (turn / np.sqrt(values)).astype(np.float32)
        return cls(float(slope), vectors, (slope * values - values / (1 + values)).astype(np.float32))


def task_count(graph: GraphStore) -> int:
    return min(math.ceil(sum(graph.info.shard_ratings[: _shards_read(graph)]) / TASK_RATINGS), MOST_TASKS)


def fit_rows(
    likes: Likes, correction: Correction, settings: ItemItemSettings, part: int = 0, parts: int = 1
) -> scipy.sparse.csr_matrix:
    """The weights [covered, covered], in every `parts`-th row from `part`. The parts add up to the whole."""
    scaled, fans = likes.scaled, likes.scaled.T.tocsr()
    lengths = _row_lengths(np.diff(fans.indptr), settings.neighbours)
    lengths[np.arange(len(lengths)) % parts != part] = 0
    own = correction.slope * np.bincount(scaled.indices, scaled.data**2, len(lengths))
    own[: len(correction.vectors)] -= correction.vectors**2 @ correction.amounts
    roots = np.sqrt(likes.penalties)
    gains = roots * (likes.counts + RARE_COUNT) ** -settings.item_power / np.maximum(1 - own, 1e-3)
    by_item, by_user = (fans.indptr, fans.indices, fans.data), (scaled.indptr, scaled.indices, scaled.data)
    low_rank = np.float32(correction.slope), correction.vectors, correction.amounts
    found = scipy.sparse.csr_matrix(_rows(lengths, by_item, by_user, *low_rank, gains.astype("f4")), (len(own),) * 2)
    found.data /= np.repeat(roots, np.diff(found.indptr)).astype(np.float32)
    return found


def _shards_read(graph: GraphStore) -> int:
    return max(int(np.searchsorted(np.cumsum(graph.info.shard_ratings), MOST_LIKES, side="right")), 1)


def _row_lengths(fans: np.ndarray, neighbours: int) -> np.ndarray:
    """Up to `neighbours` each. Where that would pass `MOST_WEIGHTS`, rare items keep fewer, by their fans."""
    per_fan = float(neighbours)
    while (lengths := np.minimum(fans * per_fan, min(neighbours, len(fans))).astype(np.int64)).sum() > MOST_WEIGHTS:
        per_fan *= 0.9
    return lengths


@cached_fast_jit
def _rows(
    lengths: np.ndarray,
    by_item: tuple[np.ndarray, np.ndarray, np.ndarray],
    by_user: tuple[np.ndarray, np.ndarray, np.ndarray],
    slope: np.float32,
    vectors: np.ndarray,
    amounts: np.ndarray,
    gains: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As CSR. A row's candidates are its largest entries of A, and it keeps those that are largest once corrected."""
    (fan_starts, fans, fan_values), (starts, items, values) = by_item, by_user
    size, count = len(lengths), 0
    sums, met, own = np.zeros(size, np.float32), np.empty(size + 1, np.int32), np.empty(len(amounts), np.float32)
    weights, columns = np.empty(lengths.sum(), np.float32), np.empty(lengths.sum(), np.int32)
    ends = np.zeros(size + 1, np.int32)
    for item in range(size):
        if lengths[item]:
            found, sums[item] = 0, 1
            for fan in range(fan_starts[item], fan_starts[item + 1]):
                first, last = starts[fans[fan]], starts[fans[fan] + 1]
                stride = (last - first - 1) // _LONGEST_HISTORY + 1
                value = fan_values[fan] * np.float32(stride)
                for entry in range(first + item % stride, last, stride):
                    other = np.uint32(items[np.uint64(entry)])
                    met[np.uint64(found)] = other
                    found += sums[other] == 0
                    sums[other] += value * values[np.uint64(entry)] + np.float32(1e-30)
            others = met[:found]
            others = others[_largest(sums[others] * gains[others], 2 * lengths[item])]
            scores = slope * sums[others]
            if item < len(vectors):
                own[:] = vectors[item] * amounts
                for place, other in enumerate(others):
                    if other < len(vectors):
                        total, vector = np.float32(0), vectors[other]
                        for j in range(len(own)):
                            total += own[j] * vector[j]
                        scores[place] -= total
            scores *= gains[others]
            for place in _largest(np.abs(scores), lengths[item]):
                weights[count], columns[count] = scores[place], others[place]
                count += 1
            sums[met[:found]], sums[item] = 0, 0
        ends[item + 1] = count
    return weights[:count], columns[:count], ends


@cached_fast_jit
def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest of some values that are not negative, to within 1%.

    The leading bits of such floats order them, so one histogram finds the cut.
    """
    if len(values) <= count:
        return np.arange(len(values))
    keys = values.view(np.int32) >> 16
    depths, histogram = np.minimum(keys.max() - keys, 2047), np.zeros(2048, np.int32)
    for depth in depths:
        histogram[np.uint32(depth)] += 1
    cut, room = 0, count
    while histogram[cut] < room:
        room -= histogram[cut]
        cut += 1
    places, taken = np.empty(count + 1, np.int64), 0
    for place, depth in enumerate(depths):
        places[np.uint64(taken)] = place
        taken += (depth < cut) | ((depth == cut) & (room > 0))
        room -= depth == cut
    return places[:count]
