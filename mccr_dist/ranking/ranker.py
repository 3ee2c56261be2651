"""From the scorers of a model's components to lists, under the dials and the site's rules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mccr_dist.ranking.rules import Caps, NewItems, top_within
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, combine

BLOCK_USERS = 4096
BLOCK_CELLS = 1 << 25
# Without times, exposure is this slope times the log of an item's count plus a floor, below which counts are mostly
# chance. A trained model's scores rise about twice as fast as that log.
COUNT_SLOPE = 2
COUNT_FLOOR = 50
# Taste that is trained by time still favours the all-time favourites, by about this slope times the log of an item's
# count plus a floor. The floor is a share of the usual count.
FAVOURITE_SLOPE, FAVOURITE_FLOOR = 1.5, 0.5


@dataclass(frozen=True)
class Lists:
    """[users, n] scores and item indices, the latter -1 past the end of a short list; who got the fallback;
    and which places hold a `new` item, where there are such places."""

    scores: np.ndarray
    items: np.ndarray
    fallback: np.ndarray
    new: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: list["Lists"]) -> "Lists":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(column) for column in columns if column[0] is not None))


@dataclass(frozen=True)
class Ranker:
    """Makes lists.

    Attributes:
        model: The fitted model's scorer.
        fallback: The scorer for users of whom the model knows nothing; None leaves them to the model.
        candidates: The items that may be listed, as rising indices.
        view: The view to rank by; 0 is the overall one.
        fuse_weight: The weight of the mean criterion score, beside the overall one.
        others: The scorers of the recipe's other components, by name.
        weights: The blend that validation chose.
        formula: The recipe's `parts`. By default they are the model's own scores and exposure.
        popularity: The weight of exposure. A model that has learned none is taken to hold the log of an item's count.
        satisfaction: The weight of each view's predicted rating; none by default.
        purpose: Each view's share in what the lists are for, and so in how they are measured.
        crowding: What the spread dial takes off each item's score.
        caps, new_items: The site's rules.
    """

    model: Scorer
    fallback: Scorer | None
    candidates: np.ndarray
    view: int = 0
    fuse_weight: float = 0
    others: dict[str, Scorer] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    formula: Callable[["Ranker", UserBatch], dict[str, Scores]] | None = None
    popularity: float = 1
    satisfaction: tuple[float, ...] = ()
    purpose: tuple[float, ...] = ()
    crowding: np.ndarray | None = None
    caps: Caps | None = None
    new_items: NewItems | None = None

    @property
    def ratings(self) -> Scorer | None:
        """The predicted ratings, in standard deviations, with a view for each column."""
        return self.others.get("ratings")

    def without(self, name: str) -> "Ranker":
        return replace(self, weights=self.weights | {name: 0})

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
        if self.fallback is not None and fallback.any():
            scores[fallback], items[fallback] = self._top(self.fallback.score(users[fallback]), users[fallback], count)
        for block in self.blocks(np.flatnonzero(~fallback), users):
            scores[block], items[block] = self._personal(users[block], count)
        if self.new_items is None or users.reserved is None:
            return Lists(scores, items, fallback)
        scores, items, new = self.new_items.merged(scores, items, users.reserved, n)
        return Lists(scores, items, fallback, new)

    def reordered(self, users: UserBatch, shortlists: Lists, n: int) -> np.ndarray:
        """[users, n]: the best of each user's shortlist. A fallback list stays as it is."""
        items = shortlists.items
        if not len(items):
            return items[:, :n]
        scores = self.score(users).at(items).cpu().masked_fill_(torch.from_numpy(items < 0), -torch.inf)
        best = np.take_along_axis(items, scores.topk(min(n, items.shape[1])).indices.numpy(), 1)
        return np.where(shortlists.fallback[:, None], items[:, :n], best)

    def needs_fallback(self, users: UserBatch) -> np.ndarray:
        unknown = (np.diff(users.liked.indptr) == 0) & ((np.diff(users.rated.indptr) == 0) | (not self.model.timed))
        return unknown & (self.fallback is not None)

    def blocks(self, rows: np.ndarray, users: UserBatch) -> Iterator[np.ndarray]:
        """Some rows of a batch, few enough at a time that users x items is never held."""
        if len(rows) == 1:
            return iter([rows])
        chosen = users[rows]
        cells = sum(scorer.cells(chosen) for scorer in (self.model, *self.others.values()))
        cells = np.maximum(cells, users.rated.shape[1] if self.fuse_weight else BLOCK_CELLS // BLOCK_USERS)
        starts = np.flatnonzero(np.diff((np.cumsum(cells) - cells) // BLOCK_CELLS, prepend=-1))
        return iter(np.split(rows, starts)[1:])

    def parts(self, users: UserBatch) -> dict[str, Scores]:
        """The weighted parts of the raw score, by name."""
        parts: dict[str, Scores | None] = {}
        if self.formula is not None:
            parts |= self.formula(self, users)
        else:
            parts |= {"model": self.model.score(users, self.view), "exposure": self.exposure(users)}
        if self.crowding is not None:
            parts["crowding"] = Scores.plain(users, torch.from_numpy(-self.crowding))
        return {name: part for name, part in parts.items() if part is not None}

    def exposure(self, users: UserBatch) -> Scores | None:
        """The part that the popularity dial weights, if it counts."""
        if self.model.exposure is not None:
            now = self.model.exposure.score(users).times(self.popularity)
            if self.popularity == 1:
                return now
            favour = np.log1p(users.snapshot.degrees[:, -1] / (FAVOURITE_FLOOR * users.snapshot.usual_count))
            offset = (self.popularity - 1) * FAVOURITE_SLOPE * torch.from_numpy(favour).float()
            return combine(now, Scores.plain(users, offset))
        if self.popularity == 1:
            return None
        return Scores.plain(users, (self.popularity - 1) * COUNT_SLOPE * (floored_counts(users) / COUNT_FLOOR).log())

    def predicted_satisfaction(self, users: UserBatch) -> Scores | None:
        """The part that the satisfaction dial weights, if it counts."""
        if self.ratings is None or not any(self.satisfaction):
            return None
        weights = enumerate(self.satisfaction)
        return combine(*(self.ratings.score(users, view).times(weight) for view, weight in weights if weight))

    def score(self, users: UserBatch) -> Scores:
        """The raw scores that the lists are ranked by."""
        return combine(*self.parts(users).values())

    def criterion_scores(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        """[criteria, users, n] for each user's items [users, n]."""
        return self.model.listed(users, range(1, len(self.model.criterion_factors) + 1), items)

    def predictions(self, users: UserBatch, items: np.ndarray) -> np.ndarray:
        """[views, users, n] for each user's items [users, n]; no views where the run has no predicted ratings."""
        views = range(len(users.graph.info.views) * bool(self.ratings))
        return (self.ratings or self.model).listed(users, views, items)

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


def floored_counts(users: UserBatch) -> Tensor:
    return torch.from_numpy(users.snapshot.degrees[:, -1] + COUNT_FLOOR).float()
