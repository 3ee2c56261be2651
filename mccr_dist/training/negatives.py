"""Drawing the unobserved pairs that liked ones are compared with. Every retry loop is bounded."""

from dataclasses import dataclass

import numpy as np

from mccr_dist.graph.edges import ShardEdges

ROUNDS = 12


@dataclass(frozen=True)
class Rows:
    """[rows, size] users, with the items that they like and those that they are compared on."""

    users: np.ndarray
    liked: np.ndarray
    unobserved: np.ndarray
    weights: np.ndarray
    keep: int


def bpr_rows(
    edges: ShardEdges, targets: np.ndarray, weights: np.ndarray, view: int, pool: np.ndarray, rng: np.random.Generator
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
    edges: ShardEdges,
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


def shared_negatives(cumulative: np.ndarray, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Distinct items, drawn by their `cumulative` chances, and the log of how many items each stands for."""
    items, times = np.unique(np.searchsorted(cumulative, rng.random(draws), side="right"), return_counts=True)
    chances = cumulative[items] - np.where(items > 0, cumulative[items - 1], 0)
    return items, np.log(times / (draws * chances)).astype(np.float32)
