"""From scorers to lists. This is the one place where the parts of the final score are put together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, combine

BLOCK_USERS = 2048
BLOCK_CELLS = 1 << 25
RARE_COUNT = 20
"""Counts well below this are mostly chance, so what damps popular items hardly tells them apart."""


@dataclass(frozen=True)
class Lists:
    """[users, n] scores and item indices, the latter -1 past the end of a short list; and who got the fallback."""

    scores: np.ndarray
    items: np.ndarray
    fallback: np.ndarray


@dataclass(frozen=True)
class Ranker:
    """Makes lists.

    Attributes:
        model: The fitted model's scorer.
        fallback: The scorer for users of whom the model knows nothing.
        candidates: The items that may be listed, as rising indices.
        view: The view to rank by; 0 is the overall one.
        fuse_weight: The weight of the mean criterion score, beside the overall one.
        item_item: The item-item model, whose scores are blended into the overall view.
        item_item_weight: Its weight.
        model_weight: The weight of the model's own scores.
        popularity: The weight of exposure. A model that has learned none is taken to hold the log of an item's count.
        ratings: The predicted ratings, in standard deviations, with a view for each column.
        satisfaction: The weight of each view's predicted rating; none by default.
        purpose: Each view's share in what the lists are for, and so in how they are measured.
    """

    model: Scorer
    fallback: Scorer
    candidates: np.ndarray
    view: int = 0
    fuse_weight: float = 0
    item_item: Scorer | None = None
    item_item_weight: float = 0
    model_weight: float = 1
    popularity: float = 1
    ratings: Scorer | None = None
    satisfaction: tuple[float, ...] = ()
    purpose: tuple[float, ...] = ()

    def lists(self, users: UserBatch, n: int) -> Lists:
        """Block by block, so that users x items is never held."""
        n = min(n, len(self.candidates))
        scores, items = np.empty((len(users), n), np.float32), np.empty((len(users), n), np.int64)
        fallback = np.diff((users.rated if self.model.timed else users.liked).indptr) == 0
        others = users[fallback]
        scores[fallback], items[fallback] = self.fallback.score(others).top(n, others.rated, self.candidates)
        served = np.flatnonzero(~fallback)
        head = max(self.model.head_size, self.item_item.head_size if self.item_item else 1)
        size = max(min(BLOCK_USERS, BLOCK_CELLS // (users.rated.shape[1] if self.fuse_weight else head)), 1)
        for start in range(0, len(served), size):
            block = served[start : start + size]
            scores[block], items[block] = self._personal(users[block], n)
        return Lists(scores, items, fallback)

    def parts(self, users: UserBatch) -> dict[str, Scores]:
        """The weighted parts of the raw score, by name: `model`, `item_item`, `exposure` and `satisfaction`."""
        own = self.model.score(users, self.view)
        parts = {"model": own.times(self.model_weight)}
        counts = None
        if self.model.exposure is not None:
            parts["exposure"] = self.model.exposure.score(users).times(self.popularity)
        elif self.popularity != 1:
            counts = torch.from_numpy(users.graph.item_degrees(users.with_validation)[:, -1] + RARE_COUNT).float()
            parts["exposure"] = Scores.plain(users, (self.popularity - 1) * (counts / RARE_COUNT).log())
        if self.item_item is not None and self.item_item_weight and not self.view:
            parts["item_item"] = self._blended(self.item_item, users, own, counts)
        if self.ratings is not None and any(self.satisfaction):
            weights = enumerate(self.satisfaction)
            parts["satisfaction"] = combine(*(self.ratings.score(users, k).times(one) for k, one in weights if one))
        return parts

    def score(self, users: UserBatch) -> Scores:
        """The raw scores that the lists are ranked by."""
        return combine(*self.parts(users).values())

    def criterion_scores(self, users: UserBatch, lists: Lists) -> np.ndarray:
        """[criteria, users, n] for the listed items."""
        return _listed(self.model, range(1, len(self.model.criterion_factors) + 1), users, lists.items)

    def predictions(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        """[views, users, n] for each user's items [users, n]; no views where the run has no predicted ratings."""
        return _listed(
            self.ratings or self.model, range(len(users.graph.info.views) * bool(self.ratings)), users, items
        )

    def _blended(self, item_item: Scorer, users: UserBatch, own: Scores, counts: Tensor | None) -> Scores:
        """Each user's item-item scores are standardised, and then either brought to the spread of the model's or,
        beside exposure, taken as evidence that multiplies an item's odds."""
        found = item_item.score(users.by_recency() if self.model.timed else users)
        head = found.head
        assert head is not None
        if counts is not None:
            head.mul_(counts[: head.shape[1]] ** (self.popularity - 1))
        rms = (torch.einsum("ij,ij->i", head, head) / head.shape[1]).sqrt()
        standard = torch.where(rms > 1e-12, 1 / rms, 0)
        if self.model.timed:
            head.mul_(standard[:, None] / 2).clamp_(min=0).log1p_().mul_(self.item_item_weight)
        else:
            head.mul_((standard * self._spread(own, users, head.shape[1]).cpu() * self.item_item_weight)[:, None])
        return found

    def _personal(self, users: UserBatch, n: int) -> tuple[np.ndarray, np.ndarray]:
        if not self.fuse_weight:
            scores, items = self.score(users).top(n, users.rated, self.candidates)
            return self.model.link(torch.from_numpy(scores), self.view).numpy(), items
        # A sum of links is no dot product, so this block is scored densely.
        fused, count = self.model.link(self.score(users).dense()), len(self.model.criterion_factors)
        for view in range(1, count + 1):
            fused.add_(self.model.link(self.model.score(users, view).dense(), view), alpha=self.fuse_weight / count)
        return Scores(fused[:, :0], fused.new_zeros(fused.shape[1], 0), head=fused).top(n, users.rated, self.candidates)

    def _spread(self, scores: Scores, users: UserBatch, head: int) -> Tensor:
        """Each user's standard deviation over the first items, filtered or not, so that a filter reorders nothing."""
        vectors, items = scores.factors()
        if (key := (self.model, "covariance")) not in users.memo:
            centred = items[:head] - items[:head].mean(0)
            users.memo[key] = centred.T @ centred / head
        return ((vectors @ users.memo[key]) * vectors).sum(1).clamp(min=1e-12).sqrt()


def _listed(scorer: Scorer, views: range, users: UserBatch, items: np.ndarray) -> np.ndarray:
    found = [scorer.link(scorer.score(users, view).at(items), view).cpu().numpy() for view in views]
    return np.array(found, np.float32).reshape(len(views), *items.shape)
