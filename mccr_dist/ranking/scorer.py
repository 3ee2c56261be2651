"""Scorers: what a fitted model gives for a block of users, in forms that add up without holding users x items."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.data.features import History
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.views import in_view
from mccr_dist.jit import AHEAD, cached_fast_jit, cached_jit, prefetch
from mccr_dist.ranking.topn import top_n
from mccr_dist.ranking.topn_pruned import pruned_top_n
from mccr_dist.ranking.topn_single import single_top_n

T = TypeVar("T")
_KEPT_TABLES = 2
_joined_tables: dict[tuple[int, ...], Tensor] = {}


@dataclass(frozen=True)
class UserBatch:
    """Some users of shard `index`: their `rows` in it, and what each `liked` and `rated` [users, items].

    All slices of a batch share its `memo`, where a scorer keeps what it works out once for the whole shard.
    `reserved` [users, k] are items that already have a place in their lists.
    """

    graph: GraphStore
    index: int
    shard: Shard
    with_validation: bool
    rows: np.ndarray
    liked: scipy.sparse.csr_matrix
    rated: scipy.sparse.csr_matrix
    memo: dict[Any, Any] = field(default_factory=dict)
    reserved: np.ndarray | None = None

    @classmethod
    def of(cls, graph: GraphStore, index: int, with_validation: bool, shard: Shard | None = None) -> "UserBatch":
        """Every user of a shard, which is read unless it is given."""
        shard, size = (shard or graph.shard(index)).as_of(with_validation), graph.info.items
        liked, rated = shard.liked(with_validation, size), shard.rated(with_validation, size)
        return cls(graph, index, shard, with_validation, np.arange(shard.users), liked, rated)

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.graph, self.with_validation)

    @property
    def history(self) -> History:
        """Of the whole shard."""
        if History not in self.memo:
            self.memo[History] = self.snapshot.history(self.shard)
        return self.memo[History]

    def latest(self, key: Any, work: Callable[[], T]) -> T:
        """`work()`, unless it was last done for these very users. They are often scored several times running."""
        rows, _ = self.memo.get(key, (None, None))
        if rows is None or not np.array_equal(rows, self.rows):
            self.memo[key] = self.rows, work()
        return self.memo[key][1]

    def ratings(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each user's ratings start [users + 1], and those ratings as indices into the shard."""
        if len(self) == self.shard.users == 1:
            return np.array([0, len(self.shard.user)]), np.arange(len(self.shard.user))
        first, last = np.searchsorted(self.shard.user, np.array([self.rows, self.rows + 1], np.int32))
        offsets = np.append(0, np.cumsum(last - first))
        return offsets, np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], last - first)

    def like_weights(self) -> np.ndarray:
        """For each of the `ratings`, its entry in `liked`, or 0."""
        ratings = self.ratings()[1]
        weights = np.zeros(len(ratings), np.float32)
        weights[self.shard.visible(self.with_validation)[ratings] & in_view(self.shard.masks[ratings], 0)] = (
            self.liked.data
        )
        return weights

    def by_recency(self) -> "UserBatch":
        """The same, with each user's later likes weighing more."""
        if "recent likes" not in self.memo:
            visible = self.shard.visible(self.with_validation)
            weights = self.history.recency(np.flatnonzero(visible))[in_view(self.shard.masks[visible], 0)]
            self.memo["recent likes"] = self.shard.liked(self.with_validation, self.graph.info.items, weights)
        liked = self.memo["recent likes"]
        return replace(self, liked=liked if len(self) == self.shard.users == 1 else liked[self.rows])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "UserBatch":
        rows = self.rows[chosen]
        if np.array_equal(rows, self.rows):  # for a few users, SciPy's indexing takes longer than scoring them
            return self
        reserved = None if self.reserved is None else self.reserved[chosen]
        return replace(self, rows=rows, liked=self.liked[chosen], rated=self.rated[chosen], reserved=reserved)


@dataclass(frozen=True)
class Scores:
    """`users @ items.T + offset`, plus `head` and `sparse`. All are float32, and the tensors on one device.

    Attributes:
        users: [U, d]; d may be 0.
        items: [I, d].
        offset: [I], the same for every user.
        head: [U, H] with H <= I. At H = I this is a dense block, the slow way out for a model with no factors.
        sparse: [U, I], with sorted indices.
    """

    users: Tensor
    items: Tensor
    offset: Tensor | None = None
    head: Tensor | None = None
    sparse: scipy.sparse.csr_matrix | None = None

    @classmethod
    def plain(
        cls,
        users: UserBatch,
        offset: Tensor | None = None,
        head: Tensor | None = None,
        sparse: scipy.sparse.csr_matrix | None = None,
    ) -> "Scores":
        """Scores with no factors."""
        return cls(torch.zeros(len(users), 0), torch.zeros(users.rated.shape[1], 0), offset, head, sparse)

    def __getitem__(self, users: np.ndarray) -> "Scores":
        rows = torch.from_numpy(users)
        head, sparse = (
            None if self.head is None else self.head[rows],
            None if self.sparse is None else self.sparse[users],
        )
        return Scores(self.users[rows], self.items, self.offset, head, sparse)

    def times(self, weight: float) -> "Scores":
        if weight == 1:
            return self
        offset, head = (None if part is None else part * weight for part in (self.offset, self.head))
        sparse = None if self.sparse is None else with_values(self.sparse, self.sparse.data * np.float32(weight))
        return Scores(self.users * weight, self.items, offset, head, sparse)

    def at(self, listed: np.ndarray) -> Tensor:
        """[U, n]: each user's scores of their own items [U, n]."""
        items = torch.from_numpy(listed).to(self.items.device).clamp(min=0)
        if items.device.type == "cpu":
            factors = (part.detach().contiguous().numpy() for part in (self.users, self.items, items))
            scores = torch.from_numpy(_listed_dots(*factors))
        else:
            size = max((1 << 18) // max(listed.shape[1], 1), 1)
            blocks = zip(self.users.split(size), items.split(size), strict=True)
            scores = torch.cat([(own[:, None] @ functional.embedding(at, self.items).mT)[:, 0] for own, at in blocks])
        if self.offset is not None:
            scores += self.offset[items]
        if self.head is not None:
            scores += self.head.gather(1, items.clamp(max=self.head.shape[1] - 1)) * (items < self.head.shape[1])
        if self.sparse is not None:
            found = _entries(self.sparse.indptr, self.sparse.indices, self.sparse.data, np.maximum(listed, 0))
            scores += torch.from_numpy(found).to(scores.device)
        return scores

    def dense(self) -> Tensor:
        """[U, I]."""
        scores = self.users @ self.items.T
        if self.offset is not None:
            scores += self.offset
        if self.head is not None:
            scores[:, : self.head.shape[1]] += self.head
        if self.sparse is not None:
            scores += torch.from_numpy(self.sparse.toarray()).to(scores.device)
        return scores

    def top(
        self, n: int, rated: scipy.sparse.csr_matrix, candidates: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each user's `n` best scores and items that are not `rated`, among the `candidates` (rising indices)."""
        items, offset, head, sparse = self.items, self.offset, self.head, self.sparse
        count = len(items) if candidates is None else len(candidates)
        if items.device.type == "cpu" and head is None:
            among = np.arange(count) if candidates is None else candidates
            quick = single_top_n if len(self.users) == 1 else pruned_top_n
            if (lists := quick(self.users, items, n, rated, offset, sparse, among)) is not None:
                return lists
        rated = rated if rated.shape[1] == len(items) else rated[:, : len(items)]
        if candidates is not None and count < len(items):
            first = not count or candidates[-1] == count - 1  # a slice copies no vectors
            rows = slice(count) if first else torch.from_numpy(candidates).to(items.device)
            items, offset, rated = items[rows], None if offset is None else offset[rows], rated[:, candidates]
            sparse = None if sparse is None else sparse[:, candidates]
            if head is not None:
                head = head[:, torch.from_numpy(candidates[candidates < head.shape[1]]).to(head.device)]
        found = top_n(self.users, items, n, rated, boost=head, offset=offset, additions=sparse)
        scores, places = (part.cpu().numpy() for part in found)
        return scores, np.append(candidates, -1)[places] if candidates is not None else places


def with_values(matrix: scipy.sparse.csr_matrix, values: np.ndarray) -> scipy.sparse.csr_matrix:
    """The same entries with other values. Nothing is copied."""
    other = copy.copy(matrix)
    other.data = values
    return other


@cached_fast_jit
def _listed_dots(users: np.ndarray, items: np.ndarray, listed: np.ndarray) -> np.ndarray:
    dots, last = np.empty(listed.shape, np.float32), listed.shape[1] - 1
    for row in range(len(listed)):
        for place in range(listed.shape[1]):
            prefetch(items, listed[row, min(place + AHEAD, last)])
            item, total = np.uint64(listed[row, place]), np.float32(0)
            for j in range(items.shape[1]):
                total += users[row, j] * items[item, j]
            dots[row, place] = total
    return dots


@cached_jit
def _entries(offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each row's `wanted` entries [rows, n] of a CSR matrix."""
    found = np.zeros(wanted.shape, np.float32)
    for row in range(len(wanted)):
        first, last = offsets[row], offsets[row + 1]
        for place, entry in enumerate(first + np.searchsorted(columns[first:last], wanted[row])):
            if entry < last and columns[entry] == wanted[row, place]:
                found[row, place] = values[entry]
    return found


def combine(*parts: Scores) -> Scores:
    """The sum of some scores, on the device of the first."""
    if len(parts) == 1:
        return parts[0]
    device = parts[0].users.device

    def present(name: str) -> list[Tensor]:
        return [tensor.to(device) for part in parts if (tensor := getattr(part, name)) is not None]

    offsets, heads = present("offset"), sorted(present("head"), key=lambda head: -head.shape[1])
    for narrower in heads[1:]:
        heads[0] = heads[0] + functional.pad(narrower, (0, heads[0].shape[1] - narrower.shape[1]))
    factored: dict[int, tuple[Tensor, Tensor]] = {}  # parts with the same table of items share its columns
    for part in [part for part in parts if part.users.shape[1]] or parts[:1]:
        own, earlier = part.users.to(device), factored.get(id(part.items))
        factored[id(part.items)] = own if earlier is None else earlier[0] + own, part.items
    users = torch.cat([own for own, _ in factored.values()], dim=1)
    items = _side_by_side([table for _, table in factored.values()], device)
    offset, head = torch.stack(offsets).sum(0) if offsets else None, heads[0] if heads else None
    sparse = [part.sparse for part in parts if part.sparse is not None]
    return Scores(users, items, offset, head, sum(sparse[1:], sparse[0]) if sparse else None)


def _side_by_side(tables: list[Tensor], device: torch.device) -> Tensor:
    """Every block of users brings the same tables, so the latest results are kept for as long as their parts live."""
    if len(tables) == 1:
        return tables[0].to(device)
    key = tuple(map(id, tables))
    if (joined := _joined_tables.get(key)) is None:
        for older in list(_joined_tables)[: 1 - _KEPT_TABLES]:
            _joined_tables.pop(older, None)
        joined = _joined_tables[key] = torch.cat([table.to(device) for table in tables], dim=1)
        for table in tables:
            weakref.finalize(table, _joined_tables.pop, key, None)
    return joined


class Scorer(ABC):
    """Scores every item for any users of one graph. It travels to the engine's tasks, so it must pickle."""

    head_size = 0
    """The width of `Scores.head`."""
    timed = False
    """Whether it predicts the next likes from the order of all of a user's ratings, liked or not."""
    knows_new_users = True
    """Whether it can score a user from their ratings alone."""

    @abstractmethod
    def score(self, users: UserBatch, view: int = 0) -> Scores:
        """The raw scores of a block of users, overall (view 0) or on a criterion."""

    def cells(self, users: UserBatch) -> np.ndarray:
        """For each user, the most numbers that their scores hold beside the factors."""
        return np.full(len(users), self.head_size)

    @property
    def criterion_factors(self) -> np.ndarray:
        """The weight of each criterion that has a view; none by default."""
        return np.ones(0, np.float32)

    @property
    def exposure(self) -> "Scorer | None":
        """The exposure that these scores are net of, if the model has learned one."""
        return None

    @property
    def item_vectors(self) -> Tensor | None:
        """[items, d], if the model has any."""
        return None

    def credit(self, users: UserBatch, items: np.ndarray) -> np.ndarray | None:
        """[ratings, n]: what each of `users.ratings()` adds to the raw overall score of its user's `items` [users, n].

        None where the model's scores cannot be traced to single ratings.
        """
        return None

    def link(self, raw: Tensor, view: int = 0) -> Tensor:
        """The scores to publish, as a rising function of the raw ones."""
        return raw

    def listed(self, users: UserBatch, views: range, items: np.ndarray) -> np.ndarray:
        """[views, users, n]: the scores to publish of each user's `items` [users, n]."""
        found = [self.link(self.score(users, view).at(items), view).cpu().numpy() for view in views if len(users)]
        return np.array(found, np.float32).reshape(len(views), *items.shape)

    def attention(self, users: UserBatch) -> np.ndarray | None:
        """The weight that the model gives each criterion, summed over the users of the whole shard."""
        return None


class OffsetScorer(Scorer):
    """The same scores [items] for every user."""

    def __init__(self, offset: np.ndarray) -> None:
        self.offset = torch.tensor(offset, dtype=torch.float32)

    def score(self, users: UserBatch, view: int = 0) -> Scores:
        return Scores.plain(users, self.offset)
