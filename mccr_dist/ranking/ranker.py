"""From embeddings to lists: the blend, the criterion scores of equation 5, the filters and the fallback."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.model.encoder import Embeddings
from mccr_dist.ranking.item_item import ItemItem
from mccr_dist.ranking.topn import top_n
from mccr_dist.ranking.vectors import item_vectors, user_vectors

BLOCK_USERS = 2048
BLOCK_CELLS = 1 << 25


@dataclass(frozen=True)
class Lists:
    """[users, n] scores and item indices, the latter -1 past the end of a short list; and who got the fallback."""

    scores: np.ndarray
    items: np.ndarray
    fallback: np.ndarray


@dataclass(frozen=True)
class Audience:
    """Some users of a shard: their `rows` in its embeddings, and what each liked and rated [users, items]."""

    embeddings: Embeddings
    rows: np.ndarray
    liked: scipy.sparse.csr_matrix
    rated: scipy.sparse.csr_matrix

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Audience":
        return Audience(self.embeddings, self.rows[chosen], self.liked[chosen], self.rated[chosen])


@dataclass(frozen=True)
class Ranker:
    """Ranks the `candidates` (rising item indices) by view `view`.

    `factors` are equation 5's, one per criterion that the model scores, and `likes` is each item's popularity.
    """

    items: Embeddings
    candidates: np.ndarray
    likes: np.ndarray
    factors: np.ndarray
    slope: float
    view: int = 0
    fuse_weight: float = 0
    signal: ItemItem | None = None
    signal_weight: float = 0

    def lists(self, audience: Audience, n: int) -> Lists:
        """Block by block, so that users x items is never held."""
        n = min(n, len(self.candidates))
        scores, items = np.empty((len(audience), n), np.float32), np.empty((len(audience), n), np.int64)
        fallback = np.diff(audience.liked.indptr) == 0
        scores[fallback], items[fallback] = self.popular(audience.rated[fallback], n)
        served = np.flatnonzero(~fallback)
        dense = len(self.candidates) if self.fuse_weight else self.signal.head if self.signal else 1
        size = max(min(BLOCK_USERS, BLOCK_CELLS // max(dense, 1)), 1)
        for start in range(0, len(served), size):
            block = served[start : start + size]
            scores[block], items[block] = self._personal(audience[block], n)
        return Lists(scores, items, fallback)

    def popular(self, rated: scipy.sparse.csr_matrix, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The most liked candidates that each user has not rated, scored by their likes."""
        likes = torch.from_numpy(self.likes[self.candidates]).float()[:, None]
        return self._top(torch.ones(rated.shape[0], 1), likes, n, rated, None)

    def criterion_scores(self, audience: Audience, lists: Lists) -> np.ndarray:
        """[criteria, users, n] for the listed items."""
        scores = np.empty((len(self.factors), *lists.items.shape), np.float32)
        size = max((1 << 12) // max(lists.items.shape[1], 1), 1)
        for start in range(0, len(audience) if len(self.factors) else 0, size):
            block = slice(start, start + size)
            rows, listed = self._tensor(audience.rows[block]), self._tensor(lists.items[block]).clamp(min=0)
            vectors = None
            for view in range(1, len(self.factors) + 1):
                if vectors is None or self.items.criteria:
                    vectors = self.items.vectors(view, listed)
                raw = (audience.embeddings.vectors(view, rows)[:, None] @ vectors.mT)[:, 0]
                if self.items.bias is not None:
                    raw += self._offsets[view][listed]
                scores[view - 1, block] = self._adjusted(raw, view).cpu().numpy()
        return scores

    def _personal(self, audience: Audience, n: int) -> tuple[np.ndarray, np.ndarray]:
        users, catalogue = self._users(audience, self.view), self._catalogues[self.view]
        boost = self._boost(audience, users)
        if self.fuse_weight:  # the sum of LeakyReLUs is no dot product, so this block is scored densely
            fused = users @ catalogue.T
            if boost is not None:
                fused[:, : boost.shape[1]] += boost
            fused = self._adjusted(fused, 0)
            for view in range(1, len(self.factors) + 1):
                raw = self._users(audience, view) @ self._catalogues[view].T
                fused.add_(self._adjusted(raw, view), alpha=self.fuse_weight / len(self.factors))
            return self._top(users[:, :1] * 0, catalogue[:, :1], n, audience.rated, fused)
        scores, items = self._top(users, catalogue, n, audience.rated, boost)
        return self._adjusted(torch.from_numpy(scores), self.view).numpy(), items

    def _boost(self, audience: Audience, users: Tensor) -> Tensor | None:
        """The signal, scaled to `signal_weight` times the spread of each user's own scores."""
        if self.signal is None or not self.signal_weight or self.view:
            return None
        spread = ((users @ self._covariance) * users).sum(1).clamp(min=1e-12).sqrt().cpu().numpy()
        boost = self.signal.standard_scores(audience.liked, spread * np.float32(self.signal_weight))
        return self._tensor(boost[:, self.candidates[self.candidates < self.signal.head]] if self._filtered else boost)

    def _top(
        self, users: Tensor, catalogue: Tensor, n: int, rated: scipy.sparse.csr_matrix, boost: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray]:
        exclude = rated[:, self.candidates] if self._filtered else rated
        scores, places = top_n(users, catalogue, n, exclude, boost=boost)
        return scores.cpu().numpy(), np.append(self.candidates, -1)[places.cpu().numpy()]

    def _adjusted(self, raw: Tensor, view: int) -> Tensor:
        scores = functional.leaky_relu(raw, self.slope)
        return scores * float(self.factors[view - 1]) if view else scores

    def _users(self, audience: Audience, view: int) -> Tensor:
        return user_vectors(audience.embeddings, self.items, view, self._tensor(audience.rows))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.items.overall.device)

    @property
    def _filtered(self) -> bool:
        return len(self.candidates) < len(self.likes)

    @cached_property
    def _catalogues(self) -> dict[int, Tensor]:
        views = range(len(self.factors) + 1) if self.fuse_weight else [self.view]
        chosen = self._tensor(self.candidates) if self._filtered else slice(None)
        return {view: item_vectors(self.items, view)[chosen] for view in views}

    @cached_property
    def _offsets(self) -> list[Tensor]:
        return [bias for view in range(len(self.factors) + 1) if (bias := self.items.offsets(view)) is not None]

    @cached_property
    def _covariance(self) -> Tensor:
        """Of the items that the signal covers, filtered or not, so that a filter leaves the others' order alone."""
        assert self.signal is not None
        vectors = item_vectors(self.items)[: self.signal.head]
        vectors = vectors - vectors.mean(0)
        return vectors.T @ vectors / len(vectors)
