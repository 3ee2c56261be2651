"""The steps of alternating least squares in Numba. `arrays.sums_width` says what a node's sums are."""

import numpy as np
from torch import Tensor

from mccr_dist.jit import AHEAD, cached_fast_jit, prefetch
from mccr_dist.models.ops.lanes import add_scaled
from mccr_dist.models.predicted_ratings.arrays import FACTOR_RIDGE, FACTORS, PAIRS, Parameters, Ratings

_ROW = FACTORS + 1
_Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def fit_users(ratings: Ratings, model: Parameters) -> tuple[np.ndarray, np.ndarray]:
    """The users' effects and factors."""
    return _pass(ratings, model, np.zeros((0, 0), np.float32))[:2]


def sweep(ratings: Ratings, model: Parameters, sums: Tensor) -> np.ndarray:
    """Fit the users, and add what they say of the items to the items' `sums`.

    Returns [2, views, views]: the sums of the second moments of the users' effects and of the residuals.
    """
    _, _, moments, residuals = _pass(ratings, model, sums.numpy())
    return np.array([moments, residuals.T @ residuals])


def fit_items(sums: Tensor, model: Parameters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some items' effects and factors, and the sum of the effects' second moments."""
    return _items(sums.numpy(), np.array([model.item_prior, model.noise], float), model.factors.shape[1])


@cached_fast_jit
def add_moments(values: np.ndarray, moments: np.ndarray, pairs: np.ndarray) -> None:
    """Add each column's count, sum and sum of squares to `moments`, and how often two are both known to `pairs`."""
    views, complete = values.shape[1], 0
    for rating in range(len(values)):
        known = 0
        for view in range(views):
            value = np.float64(values[rating, view])
            if not np.isnan(value):
                moments[0, view] += 1
                moments[1, view] += value
                moments[2, view] += value * value
                known += 1
        complete += known == views
        for i in range(views if known < views else 0):
            for j in range(views):
                pairs[i, j] += not np.isnan(values[rating, i] + values[rating, j])
    for i in range(views):
        for j in range(views):
            pairs[i, j] += complete


def _pass(ratings: Ratings, model: Parameters, sums: np.ndarray) -> _Arrays:
    arrays = tuple(one.numpy() for one in (ratings.offsets, ratings.item, ratings.recency, ratings.values))
    # Numba would compile again for read-only arrays, which is how a Ray task gets them.
    effects, factors = (np.ascontiguousarray(one, np.float32).view() for one in (model.effects, model.factors))
    effects.flags.writeable = factors.flags.writeable = False
    return _users(arrays, model.columns, effects, factors, np.array([model.user_prior, model.noise], float), sums)


@cached_fast_jit
def _users(
    ratings: _Arrays,
    columns: np.ndarray,
    item_effects: np.ndarray,
    item_factors: np.ndarray,
    covariances: np.ndarray,
    sums: np.ndarray,
) -> _Arrays:
    """The users' effects, factors and moments, and each rating's residuals. Empty `sums` are left alone.

    All passes over one user's ratings follow each other, while those ratings and their items are in the cache.
    """
    offsets, items, recency, values = ratings
    users, views, width = len(offsets) - 1, values.shape[1], item_factors.shape[1]
    effects, factors = np.zeros((users, views), np.float32), np.zeros((users, width), np.float32)
    residuals, targets = np.empty(values.shape, np.float32), np.empty(len(items), np.float32)
    own, square = np.empty(3 * views + PAIRS + FACTORS, np.float32), np.empty((FACTORS + 1, FACTORS), np.float32)
    moments, system = np.zeros((views, views)), np.empty((views, 2 * views))
    rows = np.empty((FACTORS, _ROW), np.float32)
    equations = own[3 * views :]
    for user in range(users):
        first, last = np.uint64(offsets[user]), np.uint64(offsets[user + 1])
        for rating in range(first, last):
            prefetch(item_effects, items[rating])
            prefetch(item_factors, items[rating])
        for view in range(views):
            total = weights = count = np.float32(0)
            mean, inverse = columns[0, view], columns[1, view]
            for rating in range(first, last):
                residual = (values[rating, view] - mean) * inverse - item_effects[np.uint32(items[rating]), view]
                residuals[rating, view] = residual
                if not np.isnan(residual):
                    total += recency[rating] * residual
                    weights += recency[rating]
                    count += np.float32(1)
            own[view], own[views + view], own[2 * views + view] = total, weights, count
        _shrink(own, covariances, system, effects[user], moments)

        square[:] = 0
        for rating in range(first, last):
            item, explained, norm = np.uint32(items[rating]), np.float32(0), np.float32(0)
            for view in range(views):
                residual, loading = residuals[rating, view] - effects[user, view], columns[2, view]
                if np.isnan(residual):
                    residual = loading = np.float32(0)
                residuals[rating, view] = residual
                explained += residual * loading
                norm += loading * loading
            targets[rating] = target = explained / max(norm, np.float32(0.25))  # the match that best explains them
            if width:
                for i in range(FACTORS):
                    add_scaled(square, i * FACTORS, item_factors, item * FACTORS, item_factors[item, i], FACTORS)
                add_scaled(square, FACTORS * FACTORS, item_factors, item * FACTORS, target, FACTORS)
        if width:
            for i in range(FACTORS + 1):
                for j in range(min(i + 1, FACTORS)):
                    equations[i * (i + 1) // 2 + j] = square[i, j]
            _solve(equations, rows, factors[user])
            for i in range(FACTORS):
                for j in range(i + 1):
                    equations[i * (i + 1) // 2 + j] = factors[user, i] * factors[user, j]

        for rating in range(first, last if len(sums) else first):
            prefetch(sums, items[np.minimum(np.int64(rating) + AHEAD, len(items) - 1)])
            item, weight, match = np.uint32(items[rating]), recency[rating], np.float32(0)
            if width:
                start = item * sums.shape[1] + 3 * views
                add_scaled(sums, start, own, 3 * views, 1, PAIRS)
                add_scaled(sums, start + PAIRS, factors, user * FACTORS, targets[rating], FACTORS)
                for factor in range(FACTORS):
                    match += factors[user, factor] * item_factors[item, factor]
            for view in range(views):
                if not np.isnan(values[rating, view]):
                    residual = residuals[rating, view] + item_effects[item, view] - match * columns[2, view]
                    sums[item, view] += weight * residual
                    sums[item, np.uint64(views + view)] += weight
                    sums[item, np.uint64(2 * views + view)] += np.float32(1)
    return effects, factors, moments, residuals


@cached_fast_jit
def _items(sums: np.ndarray, covariances: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    views = covariances.shape[1]
    effects, factors = np.zeros((len(sums), views), np.float32), np.zeros((len(sums), width), np.float32)
    moments, system = np.zeros((views, views)), np.empty((views, 2 * views))
    rows = np.empty((FACTORS, _ROW), np.float32)
    for item in range(len(sums)):
        _shrink(sums[item], covariances, system, effects[item], moments)
        if width:
            _solve(sums[item, 3 * views :], rows, factors[item])
    return effects, factors, moments


@cached_fast_jit
def _shrink(
    sums: np.ndarray, covariances: np.ndarray, system: np.ndarray, effects: np.ndarray, moments: np.ndarray
) -> None:
    """Add a node's posterior mean under a normal prior to its `effects`, and its second moment to `moments`.

    `covariances` are those of the prior and of the noise. On so few rows, a call to LAPACK is far slower than this.
    """
    views = len(effects)
    for i in range(views):
        for j in range(views):
            count = max(sums[2 * views + i], sums[2 * views + j], 1e-6)
            system[i, j] = covariances[0, i, j] + covariances[1, i, j] / count
            system[i, views + j] = covariances[0, i, j]
        system[i, i] += 1e6 * (sums[2 * views + i] < 1)  # an unrated column says nothing
    for pivot in range(views):  # elimination, which leaves the transposed gains on the right
        scale, rest = 1 / system[pivot, pivot], range(np.uint64(pivot + 1), np.uint64(2 * views))
        for column in rest:
            system[pivot, column] *= scale
        for i in range(views):
            if i != pivot:
                factor = system[i, pivot]
                for column in rest:
                    system[i, column] -= factor * system[pivot, column]
    for j in range(views):
        observed = sums[j] / max(sums[views + j], 1e-9)
        for i in range(views):
            effects[i] += system[j, views + i] * observed
    for i in range(views):
        for j in range(views):
            moment = covariances[0, i, j] + effects[i] * effects[j]
            for k in range(views):
                moment -= system[k, views + i] * covariances[0, k, j]
            moments[i, j] += moment


@cached_fast_jit
def _solve(equations: np.ndarray, rows: np.ndarray, factors: np.ndarray) -> None:
    """A node's `factors`, by elimination in `rows` [FACTORS, FACTORS + 1]."""
    for i in range(FACTORS):
        for j in range(i + 1):
            rows[i, j] = rows[j, i] = equations[i * (i + 1) // 2 + j]
        rows[i, i] += FACTOR_RIDGE
        rows[i, FACTORS] = equations[PAIRS + i]
    for pivot in range(FACTORS):
        scale = np.float32(-1) / rows[pivot, pivot]
        for i in range(FACTORS):
            if i != pivot:
                add_scaled(rows, i * _ROW, rows, pivot * _ROW, scale * rows[i, pivot], _ROW)
    for i in range(FACTORS):
        factors[i] = rows[i, FACTORS] / rows[i, i]
