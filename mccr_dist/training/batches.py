"""Micro-batches. Each follows from the seed, the step and its slot in the step, and from nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from mccr_dist.config import Job
from mccr_dist.config.model import LossSettings
from mccr_dist.data.events import WANTED
from mccr_dist.data.views import in_view
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.sampling import Frontier, Sampler
from mccr_dist.graph.wiring import SIDES, Side
from mccr_dist.jit import cached_jit
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.losses import Comparisons, MicroBatch, propensities
from mccr_dist.models.ops.softmax import SharedNegatives
from mccr_dist.models.ops.sparse import Pairs
from mccr_dist.training.negatives import Pool, Rows, random_rows, ranking_rows
from mccr_dist.training.portions import WHOLE, Portion


class BatchMaker:
    """Makes one shard's micro-batches, whose targets are a random part of its edges."""

    def __init__(self, edges: ShardEdges, job: Job, encoder: Encoder, micro_batches: int) -> None:
        self.edges, self._job = edges, job
        self._size = job.train.batch_size and max(job.train.batch_size // micro_batches, 1)
        factors = encoder.criterion_factors(edges.shard.distribution)
        counts = edges.snapshot.degrees[:, -1]
        pool, sampler = edges.snapshot.once(Pool, lambda: Pool.of(counts)), Sampler(edges, job.train)
        users = edges.user_degrees[:, -1]
        self._assembler = Assembler(edges, sampler, job.loss, encoder, factors, pool, counts.take, users)

    def make(self, step: int, slot: int) -> MicroBatch:
        rng = np.random.default_rng([self._job.seed, step, slot])
        held = self._draw_targets(rng)
        if self.edges.shard.marks is not None:
            held &= self.edges.shard.marks.take(self.edges.rows) & WANTED != 0
        return self._assembler.assemble(held, held if self._job.train.hold_out else None, rng)

    def _draw_targets(self, rng: np.random.Generator) -> np.ndarray:
        count = len(self.edges)
        if not self._size:
            return rng.random(count, np.float32) < self._job.train.target_share
        most = (count + 1) // 2 if self._job.train.hold_out else count  # some edges must be left to carry messages
        held = np.zeros(count, bool)
        held[rng.choice(count, min(self._size, most), replace=False)] = True
        return held


@dataclass(frozen=True)
class _Group:
    """Some users, the negatives that they share, and the log of how many items each of those stands for."""

    users: np.ndarray
    items: np.ndarray
    corrections: np.ndarray


@dataclass(frozen=True)
class _Draws:
    """What a micro-batch compares.

    Attributes:
        targets, users: The edges to predict, and their distinct users.
        liked, weights, groups: The softmax's targets, their weights and its negatives; no groups without one.
        rows: For each view, its other comparisons.
        contrasted: The targets whose ends are in the contrastive loss.
        shares: For each view, its part of the whole micro-batch's weight.
    """

    targets: np.ndarray
    users: np.ndarray
    liked: np.ndarray
    weights: np.ndarray
    groups: list[_Group]
    rows: list[list[Rows]]
    imputed: list[Rows]
    contrasted: np.ndarray
    shares: tuple[float, ...]

    def of_portion(self, portion: Portion, edges: ShardEdges) -> "_Draws":
        if portion == WHOLE:
            return self
        own, owners = np.zeros(edges.counts["user"], bool), edges.ends["user"]
        own[portion.of(self.users)] = True
        kept, groups = own[owners[self.liked]], [replace(one, users=one.users[own[one.users]]) for one in self.groups]
        rows = [[part.of_users(own) for part in view] for view in self.rows]
        criteria = (
            _share(mine.weights, whole.weights) for [mine], [whole] in zip(rows[1:], self.rows[1:], strict=True)
        )
        return replace(
            self,
            targets=self.targets[own[owners[self.targets]]],
            users=portion.of(self.users),
            liked=self.liked[kept],
            weights=self.weights[kept],
            groups=[group for group in groups if len(group.users)] or groups[:1],
            rows=rows,
            shares=(_share(self.weights[kept], self.weights), *criteria),
        )


def _share(some: np.ndarray, weights: np.ndarray) -> float:
    return float(some.sum() / max(weights.sum(), 1e-12))


class Assembler:
    """From targets among `edges` to a micro-batch.

    Args:
        edges: The targets, and all else that must not be taken for a negative.
        sampler: Draws the neighbourhoods.
        factors: Each user's back-door factors.
        pool: The negatives.
        item_counts: Gives some items' counts, as the pool has them.
        user_counts: A target's weight falls with its user's.
    """

    def __init__(
        self,
        edges: ShardEdges,
        sampler: Sampler,
        loss: LossSettings,
        encoder: Encoder,
        factors: np.ndarray,
        pool: Pool,
        item_counts: Callable[[np.ndarray], np.ndarray],
        user_counts: np.ndarray,
    ) -> None:
        self.edges, self._sampler, self._loss, self._factors = edges, sampler, loss, factors
        self._views = 1 + (encoder.scored_criteria if loss.criteria_weight else 0)
        self._pool, self._item_counts = pool, item_counts
        self._user_weights = np.maximum(user_counts, 1).astype(np.float32) ** -loss.user_power

    def assemble(
        self, held: np.ndarray, silent: np.ndarray | None, rng: np.random.Generator, portion: Portion = WHOLE
    ) -> MicroBatch:
        """`held` marks the targets, and `silent` those of the sampler's edges that must carry no message."""
        edges, whole = self.edges, self._draw(np.flatnonzero(held), rng)
        draws, seeds = whole.of_portion(portion, edges), {side: Frontier(edges.counts[side]) for side in SIDES}
        parts = [part for view in (*draws.rows, draws.imputed) for part in view]
        compared = [items.ravel() for part in parts for items in (part.liked, part.unobserved)]
        seeds["user"].add(draws.users)
        seeds["item"].add(np.concatenate([*(group.items for group in draws.groups), *compared]))
        seeds["item"].add(edges.ends["item"][draws.targets])

        items, pda = seeds["item"].nodes, self._loss.popularity == "pda"
        user_nodes, item_nodes = (seeds[end].positions[np.unique(edges.ends[end][draws.contrasted])] for end in SIDES)
        return MicroBatch(
            softmax=self._softmax(draws, seeds) if draws.groups else None,
            comparisons=[[_comparisons(part, seeds) for part in view] for view in draws.rows],
            imputed=_comparisons(draws.imputed[0], seeds) if draws.imputed else None,
            factors=torch.from_numpy(self._factors[draws.users]),
            popularity=torch.from_numpy(self._popularity(items) ** self._loss.pda_power) if pda else None,
            contrasted=(torch.from_numpy(user_nodes).long(), torch.from_numpy(item_nodes).long()),
            examples=len(draws.targets),
            shares=draws.shares,
            # Last, because sampling grows the seeds.
            blocks=self._sampler.sample(seeds, silent, rng, None if draws is whole else whole.users),
        )

    def _draw(self, targets: np.ndarray, rng: np.random.Generator) -> _Draws:
        edges, loss, few = self.edges, self._loss, targets
        if loss.criteria_targets and len(targets) > loss.criteria_targets:
            few = np.sort(rng.choice(targets, loss.criteria_targets, replace=False))
        among = [targets] + [few] * (self._views - 1)
        liked = [chosen[in_view(edges.masks_of(chosen), view)] for view, chosen in enumerate(among)]
        owners, groups = edges.ends["user"].take(targets), []
        users = owners[np.diff(owners, prepend=-1) > 0]
        if loss.kind == "softmax" and len(liked[0]):
            members = np.array_split(users, math.ceil(len(users) / (loss.negative_users or len(users))))
            negatives = self._pool.negatives(loss.negatives, len(members), rng)
            groups = [_Group(own, *drawn) for own, drawn in zip(members, negatives, strict=True)]
        rows = [[] if groups and not view else self._rows(of, view, rng) for view, of in enumerate(liked)]
        imputed = [random_rows(owners, self._pool.even, rng)] if loss.popularity == "dr" else []
        contrasted, shares = few if loss.contrasts else few[:0], (1.0,) * self._views
        return _Draws(targets, users, liked[0], self._weights(liked[0]), groups, rows, imputed, contrasted, shares)

    def _weights(self, targets: np.ndarray) -> np.ndarray:
        weights = self._user_weights[self.edges.ends["user"][targets]] * self.edges.weights_of(targets)
        if self._loss.popularity in ("ipw", "dr"):
            weights /= propensities(self._popularity(self.edges.ends["item"][targets]), largest=1)
        return weights

    def _popularity(self, items: np.ndarray) -> np.ndarray:
        return (np.maximum(self._item_counts(items), 1) / self._pool.largest).astype(np.float32)

    def _rows(self, targets: np.ndarray, view: int, rng: np.random.Generator) -> list[Rows]:
        return ranking_rows(self.edges, targets, self._weights(targets), view, self._pool.even, self._loss, rng)

    def _softmax(self, draws: _Draws, seeds: dict[Side, Frontier]) -> SharedNegatives:
        edges, columns, places = self.edges, np.full(len(seeds["item"]) + 1, -1, np.int32), seeds["item"].positions
        drawn = [places.take(group.items) for group in draws.groups]
        rated = [
            _rated_negatives(group.users, own, edges.user_starts, edges.ends["item"], places, columns)
            for group, own in zip(draws.groups, drawn, strict=True)
        ]
        users, liked = (seeds[side].positions.take(edges.ends[side].take(draws.liked)) for side in SIDES)
        return SharedNegatives(
            Pairs.of(users, liked),
            torch.from_numpy(draws.weights),
            torch.from_numpy(np.concatenate([group.corrections for group in draws.groups])),
            torch.from_numpy(np.concatenate(rated).T),
            torch.from_numpy(np.concatenate(drawn)).long(),
            ([len(group.users) for group in draws.groups], list(map(len, drawn)), list(map(len, rated))),
        )


@cached_jit
def _rated_negatives(
    users: np.ndarray, drawn: np.ndarray, starts: np.ndarray, rated: np.ndarray, places: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """[n, 2]: a group's users and the negatives that they have rated, both counted within the group.

    `drawn` and `places` are positions among the seeds. `columns` is room for a number for each, from 1, and holds -1.
    """
    most, count = 1, 0
    for user in users:
        most += starts[user + 1] - starts[user]
    found = np.empty((most, 2), np.int64)
    for column, place in enumerate(drawn):
        columns[place + 1] = column
    for row, user in enumerate(users):
        for edge in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            column = columns[np.uint32(places[np.uint32(rated[edge])] + 1)]
            found[np.uint64(count), 0], found[np.uint64(count), 1] = row, column
            count += column >= 0
    for place in drawn:
        columns[place + 1] = -1
    return found[:count]


def _comparisons(rows: Rows, seeds: dict[Side, Frontier]) -> Comparisons:
    users = np.tile(seeds["user"].positions[rows.users.ravel()], 2)
    items = seeds["item"].positions[np.concatenate([rows.liked.ravel(), rows.unobserved.ravel()])]
    pairs = Pairs.of(users, items)
    return Comparisons(pairs, rows.users.shape[1], rows.keep, torch.from_numpy(rows.weights))
