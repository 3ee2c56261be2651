"""From scorers to lists. This is the one place where the parts of the final score are put together."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.jit import cached_fast_jit
from mccr_dist.ranking.item_item import ItemItem
from mccr_dist.ranking.rules import Caps, NewItems, top_within
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, combine

BLOCK_USERS = 4096
BLOCK_CELLS = 1 << 25
STANDARD_ITEMS = 12_000
"""The two models' scores are brought to one scale as if there were at most this many items."""
# Without times, exposure is this slope times the log of an item's count plus a floor, below which counts are mostly
# chance. A trained model's scores rise about twice as fast as that log.
COUNT_SLOPE = 2
COUNT_FLOOR = 50


@dataclass(frozen=True)
class Lists:
    """[users, n] scores and item indices, the latter -1 past the end of a short list; who got the fallback;
    and which places hold a `new` item, where there are such places."""

    scores: np.ndarray
    items: np.ndarray
    fallback: np.ndarray
    new: np.ndarray | None = None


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
        caps, new_items: The site's rules.
    """

    model: Scorer
    fallback: Scorer
    candidates: np.ndarray
    view: int = 0
    fuse_weight: float = 0
    item_item: ItemItem | None = None
    item_item_weight: float = 0
    model_weight: float = 1
    popularity: float = 1
    ratings: Scorer | None = None
    satisfaction: tuple[float, ...] = ()
    purpose: tuple[float, ...] = ()
    caps: Caps | None = None
    new_items: NewItems | None = None

    def lists(self, users: UserBatch, n: int) -> Lists:
        fallback = self.needs_fallback(users)
        if self.new_items is not None:
            vectors = self.model.item_vectors is not None and not fallback.all()
            taste = self.model.score(users) if vectors else Scores.plain(users)
            known = torch.from_numpy(~fallback[:, None]).to(taste.users.device)
            users = replace(
                users, reserved=self.new_items.choose(Scores(taste.users * known, taste.items), users, self.caps)
            )
        count = min(n, len(self.candidates))
        scores, items = np.empty((len(users), count), np.float32), np.empty((len(users), count), np.int64)
        scores[fallback], items[fallback] = self._top(self.fallback.score(users[fallback]), users[fallback], count)
        for block in self.blocks(np.flatnonzero(~fallback), users):
            scores[block], items[block] = self._personal(users[block], count)
        if self.new_items is None or users.reserved is None:
            return Lists(scores, items, fallback)
        scores, items, new = self.new_items.merged(scores, items, users.reserved, n)
        return Lists(scores, items, fallback, new)

    def needs_fallback(self, users: UserBatch) -> np.ndarray:
        return np.diff((users.rated if self.model.timed else users.liked).indptr) == 0

    def blocks(self, rows: np.ndarray, users: UserBatch) -> Iterator[np.ndarray]:
        """Some rows of a batch, few enough at a time that users x items is never held."""
        chosen = users[rows]
        cells = self.model.cells(chosen) + (self.item_item.cells(chosen) if self.item_item else 0)
        cells = np.maximum(cells, users.rated.shape[1] if self.fuse_weight else BLOCK_CELLS // BLOCK_USERS)
        starts = np.flatnonzero(np.diff((np.cumsum(cells) - cells) // BLOCK_CELLS, prepend=-1))
        return iter(np.split(rows, starts)[1:])

    def parts(self, users: UserBatch) -> dict[str, Scores]:
        """The weighted parts of the raw score, by name: `model`, `item_item`, `exposure` and `satisfaction`."""
        own = self.model.score(users, self.view)
        parts = {"model": own.times(self.model_weight)}
        counts = None
        if self.model.exposure is not None:
            parts["exposure"] = self.model.exposure.score(users).times(self.popularity)
        elif self.popularity != 1:
            counts = torch.from_numpy(users.graph.item_degrees(users.with_validation)[:, -1] + COUNT_FLOOR).float()
            parts["exposure"] = Scores.plain(users, (self.popularity - 1) * COUNT_SLOPE * (counts / COUNT_FLOOR).log())
        if self.item_item is not None and self.item_item_weight and not self.view:
            parts["item_item"] = self._blended(self.item_item, users, own, counts)
        if self.ratings is not None and any(self.satisfaction):
            weights = enumerate(self.satisfaction)
            parts["satisfaction"] = combine(*(self.ratings.score(users, k).times(one) for k, one in weights if one))
        return parts

    def score(self, users: UserBatch) -> Scores:
        """The raw scores that the lists are ranked by."""
        return combine(*self.parts(users).values())

    def criterion_scores(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        """[criteria, users, n] for each user's items [users, n]."""
        return _listed(self.model, range(1, len(self.model.criterion_factors) + 1), users, items)

    def predictions(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        """[views, users, n] for each user's items [users, n]; no views where the run has no predicted ratings."""
        return _listed(
            self.ratings or self.model, range(len(users.graph.info.views) * bool(self.ratings)), users, items
        )

    def _blended(self, item_item: ItemItem, users: UserBatch, own: Scores, counts: Tensor | None) -> Scores:
        """Each user's item-item scores are standardised, and then either brought to the spread of the model's or,
        beside exposure, taken as evidence that multiplies an item's odds."""
        found = item_item.score(users.by_recency() if self.model.timed else users).sparse
        assert found is not None
        values, sizes, covered = found.data, np.diff(found.indptr), min(item_item.covered, STANDARD_ITEMS)
        if counts is not None:
            values = values * (counts ** (self.popularity - 1)).numpy().take(found.indices)
        rms = np.sqrt(_sums_of_squares(found.indptr, values) / covered)
        standard = np.divide(1, rms, out=np.zeros_like(rms), where=rms > 1e-12)
        if self.model.timed:
            values = np.log1p((values * np.repeat(standard / 2, sizes)).clip(0)) * np.float32(self.item_item_weight)
        else:
            spread = self._spread(own, users, covered).cpu().numpy()
            values = values * np.repeat(standard * spread * np.float32(self.item_item_weight), sizes)
        blended = copy.copy(found)
        blended.data = values
        return Scores.plain(users, sparse=blended)

    def _personal(self, users: UserBatch, n: int) -> tuple[np.ndarray, np.ndarray]:
        if not self.fuse_weight:
            scores, items = self._top(self.score(users), users, n)
            return self.model.link(torch.from_numpy(scores), self.view).numpy(), items
        # A sum of links is no dot product, so this block is scored densely.
        fused, count = self.model.link(self.score(users).dense()), len(self.model.criterion_factors)
        for view in range(1, count + 1):
            fused.add_(self.model.link(self.model.score(users, view).dense(), view), alpha=self.fuse_weight / count)
        return self._top(Scores(fused[:, :0], fused.new_zeros(fused.shape[1], 0), head=fused), users, n)

    def _top(self, scores: Scores, users: UserBatch, n: int) -> tuple[np.ndarray, np.ndarray]:
        return top_within(scores, users, n, self.candidates, self.caps)

    def _spread(self, scores: Scores, users: UserBatch, head: int) -> Tensor:
        """Each user's standard deviation over the first items, filtered or not, so that a filter reorders nothing."""
        vectors, items = scores.users, scores.items[:head]
        if scores.offset is not None:
            vectors, items = functional.pad(vectors, (0, 1), value=1), torch.cat([items, scores.offset[:head, None]], 1)
        if (key := (self.model, "covariance")) not in users.memo:
            centred = items - items.mean(0)
            users.memo[key] = centred.T @ centred / head
        return ((vectors @ users.memo[key]) * vectors).sum(1).clamp(min=1e-12).sqrt()


def _listed(scorer: Scorer, views: range, users: UserBatch, items: np.ndarray) -> np.ndarray:
    found = [scorer.link(scorer.score(users, view).at(items), view).cpu().numpy() for view in views if len(users)]
    return np.array(found, np.float32).reshape(len(views), *items.shape)


@cached_fast_jit
def _sums_of_squares(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(offsets) - 1, np.float32)
    for row in range(len(sums)):
        total = np.float32(0)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            total += values[entry] * values[entry]
        sums[row] = total
    return sums
