"""Predicted ratings, for the overall and every criterion at once.

In each column's standard deviations, a rating is an item's effect, plus a user's, plus a match of factors that all
columns share. A node's effects are shrunk together, by their covariance, so a column with few ratings borrows from the
others. Only the items' side is stored: a user's is worked out from their ratings, so new users need no training.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.jit import cached_fast_jit
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch

FACTORS = 8
SWEEPS = 8
FEW_SWEEPS = 3
"""For a fit that has no factors, or that starts from another."""
FACTOR_RIDGE = 14.0
HALF_LIFE = 6
"""The windows over which a rating's weight in an effect halves, since users' standards and items both drift."""
# The baseline shrinks each effect by itself, as if it had this many more ratings at the mean.
BASELINE_RIDGE = 5.0


@dataclass(eq=False)
class RatingModel(Scorer):
    """Its raw scores are in standard deviations from each column's mean, and `link` gives the column's own scale.

    Attributes:
        scale: [4, views]: each column's mean, standard deviation, lowest and highest value.
        effects, factors: The items', [items, views] and [items, FACTORS].
        user_prior, noise, item_prior: [views, views], the covariances of the users' effects, of what is left
            unexplained, and of the items' effects. Only fitting reads the last, so a stored model may lack it.
    """

    scale: np.ndarray
    effects: np.ndarray
    factors: np.ndarray
    user_prior: np.ndarray
    noise: np.ndarray
    item_prior: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        effects, factors = self._users(users)
        own = np.column_stack([factors[users.rows] * self.loadings[view], effects[users.rows, view]])
        items = np.column_stack([self.factors, np.ones(len(self.factors))])
        return Scores(*(torch.tensor(array, dtype=torch.float32) for array in (own, items, self.effects[:, view])))

    def link(self, raw: Tensor, view: int = 0) -> Tensor:
        mean, deviation, low, high = self.scale[:, view].tolist()
        return (mean + deviation * raw).clamp(low, high)

    def predict(self, batch: UserBatch, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """[views, pairs] on each column's own scale, for users by their row in the batch's shard."""
        effects, factors = self._users(batch)
        match = np.einsum("ij,ij->i", factors[users], self.factors[items])[:, None] * self.loadings
        mean, deviation, low, high = self.scale
        return np.clip(mean + deviation * (effects[users] + self.effects[items] + match), low, high).T

    def _users(self, users: UserBatch) -> tuple[np.ndarray, np.ndarray]:
        if self not in users.memo:
            users.memo[self] = self.fit_users(_Ratings.of(users.snapshot, users.shard, self.scale))[:2]
        return users.memo[self]

    @property
    def loadings(self) -> np.ndarray:
        """How strongly the match shows in each column, by how that column's residual goes with the others'."""
        shared = np.maximum(self.noise.mean(1), 1e-9)
        return shared / shared.max()

    def fit_users(self, ratings: "_Ratings") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A shard's users' effects and factors, and the sum of the effects' second moments."""
        residual = ratings.less(ratings.values, ratings.item, self.effects)
        effects, moments = _shrink(*ratings.totals(ratings.user, ratings.users, residual), self.user_prior, self.noise)
        target = ratings.shared(ratings.less(residual, ratings.user, effects), self.loadings)
        equations = _normal_equations(ratings.user, ratings.item, self.factors, target, len(effects))
        return effects, _solve(equations), moments


@dataclass(frozen=True)
class _Ratings:
    """A shard's visible ratings in standard deviations, with 0 wherever one is not `known`."""

    user: np.ndarray
    item: np.ndarray
    values: np.ndarray
    known: np.ndarray
    recency: np.ndarray
    users: int

    @classmethod
    def of(cls, snapshot: Snapshot, shard: Shard, scale: np.ndarray) -> "_Ratings":
        assert shard.values is not None
        visible = snapshot.visible(history := snapshot.history(shard))
        mean, deviation = scale[:2].astype(np.float32)
        values, user = (
            (shard.values.compress(visible, axis=0) - mean) / np.where(deviation > 0, deviation, 1),
            shard.user[visible],
        )
        known = (~np.isnan(values)).astype(np.float32)
        recency = snapshot.weights(history, visible, HALF_LIFE)
        return cls(user, shard.item[visible], np.where(known, values, 0), known, recency, shard.users)

    def totals(self, nodes: np.ndarray, count: int, residual: np.ndarray) -> np.ndarray:
        """For each node and column: the weighted sum of the residuals, the sum of the weights, and the count."""
        return _totals(nodes, count, residual, self.known, self.recency)

    def less(self, residual: np.ndarray, nodes: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """`residual` less the effects of each rating's node, and 0 where the rating is not known."""
        return (residual - effects.take(nodes, axis=0)) * self.known

    def shared(self, residual: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """The match that best explains each rating's residuals."""
        loadings = loadings.astype(np.float32)
        return residual @ loadings / np.maximum(self.known @ loadings**2, 0.25)


def fit_ratings(
    graph: GraphStore,
    with_validation: bool,
    run: Callable[..., Iterator[Any]],
    baseline: bool = False,
    start: RatingModel | None = None,
) -> RatingModel:
    """Alternating least squares. In each sweep, `run` has every shard fit its users and sum what they say of the items.

    The `baseline` is a mean and two effects for each column by itself. `start` was fitted to most of the same ratings.
    """
    views, shards = len(graph.info.views), range(graph.info.shards)
    count, first, second = np.sum(list(run(_moments, shards, graph, with_validation)), axis=0)
    mean, limits = first / np.maximum(count, 1), graph.info.summary["views"].values()
    deviation = np.sqrt(np.maximum(second / np.maximum(count, 1) - mean**2, 0))
    deviation[deviation < 1e-6 * np.abs(mean)] = 0
    scale = np.array([mean, deviation, [one["low"] for one in limits], [one["high"] for one in limits]])
    width = 0 if baseline or not deviation.any() else FACTORS
    factors = np.random.default_rng(0).normal(0, 0.2, (graph.info.items, width)).astype(np.float32)
    prior, effects = np.eye(views) / BASELINE_RIDGE, np.zeros((len(factors), views), np.float32)
    model = RatingModel(scale, effects, factors, prior, np.eye(views), prior)
    rated = graph.item_degrees(with_validation)[:, -1] > 0
    sweeps = SWEEPS if width else FEW_SWEEPS
    if start is not None and start.factors.shape == factors.shape:
        model, sweeps = replace(start, scale=scale), FEW_SWEEPS
    for _ in range(sweeps * deviation.any()):
        totals, equations, (user_moments, squares, pairs) = _added(
            run(_sweep, shards, graph, with_validation, model), model
        )
        effects, item_moments = _shrink(*totals, model.item_prior, model.noise)
        item_moments -= np.count_nonzero(~rated) * model.item_prior
        model = replace(model, effects=effects, factors=_solve(equations))
        if not baseline:
            model = replace(model, item_prior=_covariance(item_moments / max(np.count_nonzero(rated), 1)))
            user_prior, noise = user_moments / graph.info.users, squares / np.maximum(pairs, 1)
            model = replace(model, user_prior=_covariance(user_prior), noise=_covariance(noise))
    return model


def _moments(index: int, graph: GraphStore, with_validation: bool) -> tuple[np.ndarray, ...]:
    shard = graph.shard(index)
    assert shard.values is not None
    values = shard.values[shard.visible(with_validation)].astype(np.float64)
    return np.count_nonzero(~np.isnan(values), axis=0), np.nansum(values, 0), np.nansum(values**2, 0)


def _sweep(index: int, graph: GraphStore, with_validation: bool, model: RatingModel) -> tuple[np.ndarray, ...]:
    """The items that a shard has rated, their totals and equations, and its sums of squares over the columns."""
    ratings, loadings = (
        _Ratings.of(Snapshot(graph, with_validation), graph.shard(index), model.scale),
        model.loadings.astype("f4"),
    )
    effects, factors, moments = model.fit_users(ratings)
    match = np.einsum("ij,ij->i", factors.take(ratings.user, axis=0), model.factors.take(ratings.item, axis=0))
    unexplained = ratings.less(ratings.values, ratings.user, effects)
    rated = np.bincount(ratings.item) > 0
    items, places = np.flatnonzero(rated), np.cumsum(rated, dtype=np.int32).take(ratings.item) - 1
    residual = ratings.less(unexplained, ratings.item, model.effects)
    equations = _normal_equations(places, ratings.user, factors, ratings.shared(residual, loadings), len(items))
    totals = ratings.totals(places, len(items), unexplained - match[:, None] @ loadings[None])
    return items, totals, equations, np.array([moments, residual.T @ residual, ratings.known.T @ ratings.known])


def _added(sweeps: Iterator[tuple[np.ndarray, ...]], model: RatingModel) -> tuple[np.ndarray, ...]:
    """The shards' sums added up, for all items."""
    (count, views), width = model.effects.shape, model.factors.shape[1]
    totals, equations = np.zeros((3, count, views), np.float32), np.zeros((count, width, width + 1), np.float32)
    squares = np.zeros((3, views, views))
    for items, own_totals, own_equations, own_squares in sweeps:
        totals[:, items] += own_totals
        equations[items] += own_equations
        squares += own_squares
    return totals, equations, squares


@cached_fast_jit
def _totals(nodes: np.ndarray, count: int, residual: np.ndarray, known: np.ndarray, recency: np.ndarray) -> np.ndarray:
    totals = np.zeros((3, count, known.shape[1]), np.float32)
    for rating, node in enumerate(nodes):
        for view in range(known.shape[1]):
            weight = known[rating, view] * recency[rating]
            totals[0, node, view] += weight * residual[rating, view]
            totals[1, node, view] += weight
            totals[2, node, view] += known[rating, view]
    return totals


@cached_fast_jit
def _shrink(
    sums: np.ndarray, weights: np.ndarray, counts: np.ndarray, prior: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes' posterior means under a normal prior, and the sum of their posterior second moments."""
    views = len(prior)
    effects, moments, system = np.zeros(sums.shape, np.float32), len(sums) * prior, np.empty((views, 2 * views))
    for node in range(len(sums)):
        for i in range(views):
            for j in range(views):
                system[i, j] = prior[i, j] + noise[i, j] / max(counts[node, i], counts[node, j], 1e-6)
                system[i, views + j] = prior[i, j]
            system[i, i] += 1e6 * (counts[node, i] < 1)  # an unrated column says nothing
        _eliminate(system)  # which leaves the transposed gains on the right
        for j in range(views):
            observed = sums[node, j] / max(weights[node, j], 1e-9)
            for i in range(views):
                effects[node, i] += system[j, views + i] * observed
        for i in range(views):
            for j in range(views):
                moments[i, j] += effects[node, i] * effects[node, j]
                for k in range(views):
                    moments[i, j] -= system[k, views + i] * prior[k, j]
    return effects, moments


def _covariance(estimate: np.ndarray) -> np.ndarray:
    """The nearest matrix that can be inverted. Missing ratings and constant columns may leave one that cannot."""
    values, vectors = np.linalg.eigh((estimate + estimate.T) / 2)
    return (vectors * np.maximum(values, 1e-4)) @ vectors.T


@cached_fast_jit
def _solve(equations: np.ndarray) -> np.ndarray:
    count, width, _ = equations.shape
    factors, system = np.empty((count, width), np.float32), np.empty((width, width + 1))
    for node in range(count):
        for i in range(width):
            for j in range(width + 1):
                system[i, j] = equations[node, i, j] + FACTOR_RIDGE * (i == j)
        _eliminate(system)
        for i in range(width):
            factors[node, i] = system[i, width]
    return factors


@cached_fast_jit
def _eliminate(system: np.ndarray) -> None:
    """Solve [A | B] in place of B, for a positive definite A. On so few rows, a call to LAPACK is far slower."""
    rows, columns = system.shape
    for pivot in range(rows):
        scale = 1 / system[pivot, pivot]
        for j in range(pivot + 1, columns):
            system[pivot, np.uint64(j)] *= scale
        for i in range(rows):
            if i != pivot:
                factor = system[i, pivot]
                for j in range(pivot + 1, columns):
                    system[i, np.uint64(j)] -= factor * system[pivot, np.uint64(j)]


@cached_fast_jit
def _normal_equations(
    nodes: np.ndarray, others: np.ndarray, vectors: np.ndarray, target: np.ndarray, count: int
) -> np.ndarray:
    """[count, width, width + 1]: for each node, the sums of v v' and of v x target over its ratings."""
    width = vectors.shape[1]
    equations = np.zeros((count, width, width + 1), np.float32)
    for rating in range(len(nodes)):
        own, vector = equations[nodes[rating]], vectors[others[rating]]
        for row in range(width):
            for column in range(width):
                own[row, column] += vector[row] * vector[column]
            own[row, width] += vector[row] * target[rating]
    return equations
