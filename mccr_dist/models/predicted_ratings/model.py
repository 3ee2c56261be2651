"""Predicting ratings with a fitted model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mccr_dist.models.predicted_ratings import cpu
from mccr_dist.models.predicted_ratings.arrays import Parameters, Ratings
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch


@dataclass(eq=False)
class RatingModel(Parameters, Scorer):
    """Its raw scores are in standard deviations from each column's mean, and `link` gives the column's own scale."""

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        """The items' tensors are the same objects on every call."""
        effects, factors = self._users(users, users.rows)
        own = np.column_stack([factors * self.loadings[view], effects[:, view]]).astype(np.float32)
        return Scores(torch.from_numpy(own), self._items, self._offsets[view])

    def link(self, raw: Tensor, view: int = 0) -> Tensor:
        mean, deviation, low, high = self.scale[:, view].tolist()
        return (mean + deviation * raw).clamp(low, high)

    def listed(self, users: UserBatch, views: range, items: np.ndarray) -> np.ndarray:
        """For one user, all views at once take less time than one in torch."""
        if len(users) != 1:
            return super().listed(users, views, items)
        return self.predict(users, users.rows, np.maximum(items[0], 0))[views, None].astype(np.float32)

    def predict(self, batch: UserBatch, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """[views, pairs] on each column's own scale, for users by their row in the batch's shard."""
        return self.predicted(*self._users(batch, users), items)

    def predicted(self, effects: np.ndarray, factors: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The same, from the effects and factors of each pair's user."""
        match = np.einsum("ij,ij->i", factors, self.factors[items])[:, None] * self.loadings
        mean, deviation, low, high = self.scale
        return np.clip(mean + deviation * (effects + self.effects[items] + match), low, high).T

    def fit_users(self, ratings: Ratings) -> tuple[np.ndarray, np.ndarray]:
        """Some users' effects and factors, in a time that follows their ratings alone."""
        return cpu.fit_users(ratings, self)

    def _users(self, batch: UserBatch, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A user of the batch's shard is fitted when first asked for."""
        if self not in batch.memo:
            sides = (np.empty((batch.shard.users, one.shape[1]), np.float32) for one in (self.effects, self.factors))
            batch.memo[self] = np.zeros(batch.shard.users, bool), *sides
        fitted, effects, factors = batch.memo[self]
        if len(new := np.unique(rows[~fitted[rows]])):
            some = None if len(new) == len(fitted) else new
            effects[new], factors[new] = self.fit_users(Ratings.of(batch.snapshot, batch.shard, some))
            fitted[new] = True
        return effects[rows], factors[rows]

    @cached_property
    def _items(self) -> Tensor:
        return torch.from_numpy(np.pad(self.factors.astype(np.float32), ((0, 0), (0, 1)), constant_values=1))

    @cached_property
    def _offsets(self) -> tuple[Tensor, ...]:
        return torch.from_numpy(np.array(self.effects.T, np.float32, order="C")).unbind()
