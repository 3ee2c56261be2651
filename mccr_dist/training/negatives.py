"""Drawing the unobserved pairs that liked ones are compared with. Every retry loop is bounded."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mccr_dist.config.model import LossSettings
from mccr_dist.graph.wiring import Side

ROUNDS = 12


class Edges(Protocol):
    """Ratings that targets are indices into."""

    @property
    def ends(self) -> dict[Side, np.ndarray]: ...

    def has(self, users: np.ndarray, items: np.ndarray, view: int | None = None) -> np.ndarray: ...


@dataclass(frozen=True)
class Rows:
    """[rows, size] users, with the items that they like and those that they are compared on."""

    users: np.ndarray
    liked: np.ndarray
    unobserved: np.ndarray
    weights: np.ndarray
    keep: int

    def of_users(self, marked: np.ndarray) -> "Rows":
        """Those of the marked users, where each row has one user and all rows count."""
        own = np.flatnonzero(marked[self.users[:, 0]])
        return Rows(self.users[own], self.liked[own], self.unobserved[own], self.weights[own], len(own))


def bpr_rows(
    edges: Edges, targets: np.ndarray, weights: np.ndarray, view: int, pool: np.ndarray, rng: np.random.Generator
) -> Rows:
    """For each target, an item of `pool` outside its user's edges in the view. A target that finds none is dropped."""
    users = edges.ends["user"][targets]
    negatives = np.zeros(len(targets), np.int32)
    wanting = np.arange(len(targets))
    for _ in range(ROUNDS):
        if not len(wanting):
            break
        negatives[wanting] = pool[rng.integers(len(pool), size=len(wanting))]
        wanting = wanting[edges.has(users[wanting], negatives[wanting], view)]
    found = np.delete(np.arange(len(targets)), wanting)
    liked = edges.ends["item"][targets[found]]
    return Rows(users[found, None], liked[:, None], negatives[found, None], weights[found], len(found))


def cpr_rows(
    edges: Edges,
    targets: np.ndarray,
    weights: np.ndarray,
    size: int,
    count: int,
    beta: float,
    rng: np.random.Generator,
) -> Rows:
    """Up to beta x `count` tuples of `size` targets, with no crossed pair rated; dense data may give fewer."""
    wanted = round(count * beta) if len(targets) >= size else 0
    drawn = np.empty((0, size), np.int64)
    for _ in range(ROUNDS):
        if len(drawn) >= wanted:
            break
        tuples = rng.integers(len(targets), size=(int((wanted - len(drawn)) * 1.25) + 8, size))
        for place in range(size):
            crossed = targets[tuples[:, place]], targets[tuples[:, (place + 1) % size]]
            tuples = tuples[~edges.has(edges.ends["user"][crossed[0]], edges.ends["item"][crossed[1]])]
        drawn = np.concatenate([drawn, tuples])[:wanted]
    users, liked = edges.ends["user"][targets[drawn]], edges.ends["item"][targets[drawn]]
    return Rows(users, liked, np.roll(liked, -1, axis=1), weights[drawn].mean(1), int(np.ceil(len(drawn) / beta)))


def ranking_rows(
    edges: Edges,
    targets: np.ndarray,
    weights: np.ndarray,
    view: int,
    pool: np.ndarray,
    loss: LossSettings,
    rng: np.random.Generator,
) -> list[Rows]:
    """CPR's tuples of two and of three where the loss is CPR, and otherwise BPR's rows."""
    if loss.kind != "cpr":
        return [bpr_rows(edges, targets, weights, view, pool, rng)]
    count = (len(targets) + 1) // 2
    twos = round(count * loss.cpr_pair_share)
    return [
        cpr_rows(edges, targets, weights, size, wanted, loss.cpr_beta, rng)
        for size, wanted in ((2, twos), (3, count - twos))
    ]


def random_rows(users: np.ndarray, pool: np.ndarray, rng: np.random.Generator) -> Rows:
    """For each user, any two items of `pool`, rated or not."""
    first, second = rng.choice(pool, (2, len(users), 1))
    return Rows(users[:, None], first, second, np.ones(len(users), np.float32), len(users))


@dataclass(frozen=True)
class Pool:
    """The items that may be negatives: all that have ratings, or a sample in which each `stands_for` several.

    They are drawn by the root of their counts, of which `largest` is the largest, or from `even` all alike.
    """

    items: np.ndarray
    stands_for: np.ndarray
    cumulative: np.ndarray
    even: np.ndarray
    largest: float

    @classmethod
    def of(cls, counts: np.ndarray, items: np.ndarray | None = None, stands_for: np.ndarray | None = None) -> "Pool":
        rated = np.flatnonzero(counts)
        items = (rated if items is None else items[rated]).astype(np.int32)
        sampled = stands_for is not None and (stands_for != 1).any()
        stands_for = (
            stands_for[rated] if stands_for is not None and sampled else np.broadcast_to(np.float32(1), len(rated))
        )
        cumulative, even = np.cumsum(np.sqrt(counts[rated], dtype=np.float64) * stands_for), items
        if sampled:
            weights = np.cumsum(stands_for, dtype=np.float64)
            even = items[np.searchsorted(weights, (np.arange(len(items)) + 0.5) * (weights[-1] / len(items)))]
        return cls(items, stands_for, cumulative / cumulative[-1:], even, float(counts.max(initial=1)))

    def negatives(self, draws: int, groups: int, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each group, distinct items and the log of how many items each stands for.

        Each draw has its own stratum of the chances, which the groups divide, so each item comes up as often as is due.
        """
        parts = rng.permuted(np.broadcast_to(np.arange(groups)[:, None], (groups, draws)), axis=0)
        points = (np.arange(draws) + (parts + rng.random((groups, draws))) / groups) / draws
        drawn = np.searchsorted(self.cumulative, np.minimum(points.T, np.nextafter(1, 0)), side="right").T
        firsts = np.flatnonzero(np.diff(drawn, axis=1, prepend=-1))
        places, times = drawn.ravel()[firsts], np.diff(firsts, append=drawn.size)
        chances = self.cumulative[places] - np.where(places > 0, self.cumulative[places - 1], 0)
        corrections = np.log(times * self.stands_for[places] / (draws * chances)).astype(np.float32)
        cuts = np.searchsorted(firsts, np.arange(1, groups) * draws)
        return list(zip(np.split(self.items[places], cuts), np.split(corrections, cuts), strict=True))
