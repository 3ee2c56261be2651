"""Scoring with the item-item weights."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from mccr_dist.jit import cached_fast_jit, cached_jit
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch
from mccr_dist.store.formats import Arrays


@dataclass(eq=False)
class ItemItem(Scorer):
    """A like of item i adds row i of `weights` [size, size], which reach as far as the last covered item.

    `covered` is the number of items that it was fitted on. With `by_time`, a user's later likes weigh more.
    """

    weights: scipy.sparse.csr_matrix
    covered: int
    by_time: bool = False

    @classmethod
    def of(cls, stored: Arrays, by_time: bool = False) -> "ItemItem":
        """The first release stored no offsets, but rows of one length. Without `covered`, every row is."""
        columns, weights = stored["columns"], stored["weights"]
        offsets = stored["offsets"] if "offsets" in stored else np.arange(len(columns) + 1) * columns.shape[1]
        matrix = scipy.sparse.csr_matrix((weights.ravel(), columns.ravel(), offsets), (len(offsets) - 1,) * 2)
        return cls(matrix, int(stored["covered"][0]) if "covered" in stored else len(offsets) - 1, by_time)

    def arrays(self) -> Arrays:
        return dict(zip(("offsets", "columns", "weights"), self._csr, strict=True), covered=np.array([self.covered]))

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        """The same users are often scored several times running, under other dials or for their reasons."""
        liked, (earlier, scores) = self._weighted(users).liked, users.memo.get(self, (None, None))
        if earlier is not None and earlier.shape == liked.shape and not (earlier != liked).nnz:
            return Scores.plain(users, sparse=scores)
        found = _product(liked.indptr, liked.indices, liked.data, *self._csr, self._terms(liked))
        scores = scipy.sparse.csr_matrix(found, liked.shape)
        scores.has_sorted_indices = True
        users.memo[self] = liked, scores
        return Scores.plain(users, sparse=scores)

    def cells(self, users: UserBatch) -> np.ndarray:
        return 2 * self._terms(users.liked)

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        offsets, ratings = users.ratings()
        return _credit(offsets, users.shard.item[ratings], self._weighted(users).like_weights(), *self._csr, items)

    def neighbours(self, items: np.ndarray) -> scipy.sparse.csr_matrix:
        size, starts = self.weights.shape[0], np.arange(len(items) + 1)
        inside = scipy.sparse.csr_matrix((items < size, np.minimum(items, size - 1), starts), (len(items), size), "f4")
        return inside @ self.weights

    def moved(self, places: np.ndarray) -> "ItemItem":
        """The same with item i at index `places[i]`. One whose place is -1 is dropped."""
        places = places[: self.weights.shape[0]]
        staying, size = np.flatnonzero(places >= 0), int(places.max(initial=0)) + 1
        staying = staying[np.argsort(places[staying])]
        rows, sizes = self.weights[staying], np.zeros(size + 1, np.int32)
        sizes[places[staying] + 1] = np.diff(rows.indptr)
        columns = places.take(rows.indices)
        entries = rows.data * (columns >= 0), np.maximum(columns, 0), np.cumsum(sizes)
        weights = scipy.sparse.csr_matrix(entries, (size, size))
        weights.eliminate_zeros()
        return replace(self, weights=weights)

    def sharpened(self, vectors: np.ndarray, sharpness: float) -> "ItemItem":
        """With each pair's weight raised or lowered by the cosine of its items' `vectors`."""
        offsets, columns, weights = self._csr
        weights = weights * np.exp(np.float32(sharpness) * _cosines(offsets, columns, vectors))
        return replace(self, weights=scipy.sparse.csr_matrix((weights, columns, offsets), self.weights.shape))

    @property
    def _csr(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.weights.indptr, self.weights.indices, self.weights.data

    def _weighted(self, users: UserBatch) -> UserBatch:
        return users.by_recency() if self.by_time else users

    def _terms(self, liked: scipy.sparse.csr_matrix) -> np.ndarray:
        """The most items that each user's likes can reach."""
        starts, stops = (self.weights.indptr.take(liked.indices + end, mode="clip") for end in (0, 1))
        return np.diff(np.append(0, np.cumsum(stops - starts, dtype=np.int64))[liked.indptr]).clip(
            max=self.weights.shape[0]
        )


@cached_jit
def _product(
    offsets: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Likes times weights as CSR with sorted columns, in a fraction of the time that SciPy's product and sort take."""
    covered, count, most = len(starts) - 1, 0, terms.sum()
    sums, touched = np.zeros(covered + 64, np.float32), np.zeros(covered // 64 + 1, np.bool_)
    scores, found, ends = np.empty(most + 1, np.float32), np.empty(most + 1, np.int32), np.zeros(len(offsets), np.int32)
    for user in range(len(offsets) - 1):
        few = terms[user] < covered // 8  # else it is quicker to look at every sum than to note where they are
        touched[:] = not few
        for entry in range(offsets[user], offsets[user + 1]):
            item, value = items[entry], values[entry]
            if item < covered:
                for place in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
                    sums[np.uint32(columns[place])] += value * weights[place]
                for place in range(np.uint64(starts[item]), np.uint64(starts[item + 1] if few else 0)):
                    touched[np.uint32(columns[place]) >> 6] = True
        for group in np.flatnonzero(touched):
            for column in range(np.uint64(64 * group), np.uint64(64 * group + 64)):
                scores[np.uint64(count)], found[np.uint64(count)] = sums[column], column
                count += sums[column] != 0
                sums[column] = 0
        ends[user + 1] = count
    return scores[:count], found[:count], ends


@cached_jit
def _credit(
    offsets: np.ndarray,
    rated: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    listed: np.ndarray,
) -> np.ndarray:
    covered = len(starts) - 1
    credit, places = np.zeros((len(rated), listed.shape[1]), np.float32), np.full(covered, -1, np.int32)
    for user in range(len(listed)):
        for place, item in enumerate(listed[user]):
            if 0 <= item < covered:
                places[item] = place
        for rating in range(offsets[user], offsets[user + 1]):
            liked = rated[rating]
            if values[rating] != 0 and liked < covered:
                for entry in range(np.uint64(starts[liked]), np.uint64(starts[liked + 1])):
                    found = places[np.uint32(columns[entry])]
                    if found >= 0:
                        credit[rating, found] += values[rating] * weights[entry]
        for item in listed[user]:
            if 0 <= item < covered:
                places[item] = -1
    return credit


@cached_fast_jit
def _cosines(offsets: np.ndarray, columns: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """For each entry of a CSR matrix, that of its row's vector and its column's."""
    cosines = np.empty(len(columns), np.float32)
    for row in range(len(offsets) - 1):
        own = vectors[row]
        for entry in range(offsets[row], offsets[row + 1]):
            other = vectors[columns[entry]]
            dot = own_square = other_square = np.float32(1e-12)
            for j in range(len(own)):
                dot += own[j] * other[j]
                own_square += own[j] * own[j]
                other_square += other[j] * other[j]
            cosines[entry] = dot / np.sqrt(own_square * other_square)
    return cosines
