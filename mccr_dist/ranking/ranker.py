"""From scorers to lists. This is the one place where the parts of the final score are put together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, combine

BLOCK_USERS = 2048
BLOCK_CELLS = 1 << 25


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
        fallback: The scorer for users who like nothing.
        candidates: The items that may be listed, as rising indices.
        view: The view to rank by; 0 is the overall one.
        fuse_weight: The weight of the mean criterion score, beside the overall one.
        item_item: The item-item model, whose scores are blended into the overall view.
        item_item_weight: Its spread for each user, as a multiple of the spread of the model's scores.
    """

    model: Scorer
    fallback: Scorer
    candidates: np.ndarray
    view: int = 0
    fuse_weight: float = 0
    item_item: Scorer | None = None
    item_item_weight: float = 0

    def lists(self, users: UserBatch, n: int) -> Lists:
        """Block by block, so that users x items is never held."""
        n = min(n, len(self.candidates))
        scores, items = np.empty((len(users), n), np.float32), np.empty((len(users), n), np.int64)
        fallback = np.diff(users.liked.indptr) == 0
        others = users[fallback]
        scores[fallback], items[fallback] = self.fallback.score(others).top(n, others.rated, self.candidates)
        served = np.flatnonzero(~fallback)
        head = max(self.model.head_size, self.item_item.head_size if self.item_item else 1)
        size = max(min(BLOCK_USERS, BLOCK_CELLS // (users.rated.shape[1] if self.fuse_weight else head)), 1)
        for start in range(0, len(served), size):
            block = served[start : start + size]
            scores[block], items[block] = self._personal(users[block], n)
        return Lists(scores, items, fallback)

    def score(self, users: UserBatch) -> Scores:
        """The raw scores that the lists are ranked by."""
        own = self.model.score(users, self.view)
        if self.item_item is None or not self.item_item_weight or self.view:
            return own
        blended = self.item_item.score(users)
        assert blended.head is not None
        rms = (torch.einsum("ij,ij->i", blended.head, blended.head) / blended.head.shape[1]).sqrt()
        spread = self._spread(own, users, blended.head.shape[1]).cpu() * self.item_item_weight
        blended.head.mul_(torch.where(rms > 1e-12, spread / rms, 0)[:, None])
        return combine(own, blended)

    def criterion_scores(self, users: UserBatch, lists: Lists) -> np.ndarray:
        """[criteria, users, n] for the listed items."""
        scores = np.empty((len(self.model.criterion_factors), *lists.items.shape), np.float32)
        size = max((1 << 12) // max(lists.items.shape[1], 1), 1)
        for view in range(1, len(scores) + 1):
            found = self.model.score(users, view)
            listed = torch.from_numpy(lists.items).to(found.items.device).clamp(min=0)
            for block in (slice(start, start + size) for start in range(0, len(users), size)):
                raw = (found.users[block, None] @ functional.embedding(listed[block], found.items).mT)[:, 0]
                raw += 0 if found.offset is None else found.offset[listed[block]]
                scores[view - 1, block] = self.model.link(raw, view).cpu().numpy()
        return scores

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
