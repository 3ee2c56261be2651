"""Micro-batches. Each follows from the seed, the step and its slot in the step, and from nothing else."""

import math

import numpy as np
import torch

from mccr_dist.config import Job
from mccr_dist.config.model import LossSettings
from mccr_dist.data.views import in_view
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.sampling import Frontier, Sampler
from mccr_dist.graph.wiring import SIDES, Side
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.losses import Comparisons, MicroBatch, propensities
from mccr_dist.models.ops.softmax import SharedNegatives
from mccr_dist.models.ops.sparse import Pairs
from mccr_dist.training.negatives import Rows, grouped_negatives, random_rows, ranking_rows


class BatchMaker:
    """Makes one shard's micro-batches, whose targets are a random part of its edges."""

    def __init__(self, edges: ShardEdges, job: Job, encoder: Encoder, micro_batches: int) -> None:
        self.edges, self._job = edges, job
        self._size = job.train.batch_size and max(job.train.batch_size // micro_batches, 1)
        factors = encoder.criterion_factors(edges.shard.distribution)
        counts = edges.degrees["item"][:, -1], edges.degrees["user"][:, -1]
        self._assembler = Assembler(edges, Sampler(edges, job.train), job.loss, encoder, factors, *counts)

    def make(self, step: int, slot: int) -> MicroBatch:
        rng = np.random.default_rng([self._job.seed, step, slot])
        held = self._draw_targets(rng)
        return self._assembler.assemble(held, held if self._job.train.hold_out else None, rng)

    def _draw_targets(self, rng: np.random.Generator) -> np.ndarray:
        count = len(self.edges)
        if not self._size:
            return rng.random(count, np.float32) < self._job.train.target_share
        most = (count + 1) // 2 if self._job.train.hold_out else count  # some edges must be left to carry messages
        held = np.zeros(count, bool)
        held[rng.choice(count, min(self._size, most), replace=False)] = True
        return held


class Assembler:
    """From targets among `edges` to a micro-batch.

    Args:
        edges: The targets, and all else that must not be taken for a negative.
        sampler: Draws the neighbourhoods.
        factors: Each user's back-door factors.
        item_counts: Negatives are drawn by the root of these, and never where one is 0.
        user_counts: A target's weight falls with its user's.
    """

    def __init__(
        self,
        edges: ShardEdges,
        sampler: Sampler,
        loss: LossSettings,
        encoder: Encoder,
        factors: np.ndarray,
        item_counts: np.ndarray,
        user_counts: np.ndarray,
    ) -> None:
        self.edges, self._sampler, self._loss, self._factors = edges, sampler, loss, factors
        self._views = 1 + (encoder.scored_criteria if loss.criteria_weight else 0)
        self._pool = np.flatnonzero(item_counts).astype(np.int32)
        cumulative = np.cumsum(np.sqrt(item_counts, dtype=np.float64))
        self._cumulative = cumulative / (cumulative[-1] or 1)
        self._popularity = (np.maximum(item_counts, 1) / max(item_counts.max(), 1)).astype(np.float32)
        self._propensities = propensities(np.maximum(item_counts, 1)) if loss.popularity in ("ipw", "dr") else None
        self._user_weights = np.maximum(user_counts, 1).astype(np.float32) ** -loss.user_power

    def assemble(self, held: np.ndarray, silent: np.ndarray | None, rng: np.random.Generator) -> MicroBatch:
        """`held` marks the targets, and `silent` those of the sampler's edges that must carry no message."""
        edges = self.edges
        drawn = np.flatnonzero(held)
        few = drawn
        if self._loss.criteria_targets and len(drawn) > self._loss.criteria_targets:
            few = np.sort(rng.choice(drawn, self._loss.criteria_targets, replace=False))
        among = [drawn] + [few] * (self._views - 1)
        targets = [chosen[in_view(edges.masks[chosen], view)] for view, chosen in enumerate(among)]

        seeds = {side: Frontier(edges.counts[side]) for side in SIDES}
        seeds["user"].add(edges.ends["user"][drawn])
        uses_softmax = self._loss.kind == "softmax" and len(targets[0]) > 0
        groups = math.ceil(len(seeds["user"]) / self._loss.negative_users) if self._loss.negative_users else 1
        negatives = grouped_negatives(self._cumulative, self._loss.negatives, groups, rng) if uses_softmax else []
        rows = [[] if uses_softmax and not view else self._rows(of, view, rng) for view, of in enumerate(targets)]
        imputed = [random_rows(edges.ends["user"][drawn], self._pool, rng)] if self._loss.popularity == "dr" else []
        compared = [
            items.ravel() for view in (*rows, imputed) for part in view for items in (part.liked, part.unobserved)
        ]
        seeds["item"].add(np.concatenate([*(items for items, _ in negatives), *compared]))
        front = len(seeds["item"])
        seeds["item"].add(edges.ends["item"][drawn])

        users, items = seeds["user"].nodes, seeds["item"].nodes
        contrasted = few if self._loss.contrasts else few[:0]
        user_nodes, item_nodes = (seeds[side].positions[np.unique(edges.ends[side][contrasted])] for side in SIDES)
        pda = self._loss.popularity == "pda"
        return MicroBatch(
            softmax=self._softmax(targets[0], negatives, seeds) if uses_softmax else None,
            comparisons=[[_comparisons(part, seeds, front) for part in view] for view in rows],
            front=front,
            imputed=_comparisons(imputed[0], seeds, front) if imputed else None,
            factors=torch.from_numpy(self._factors[users]),
            popularity=torch.from_numpy(self._popularity[items] ** self._loss.pda_power) if pda else None,
            contrasted=(torch.from_numpy(user_nodes).long(), torch.from_numpy(item_nodes).long()),
            examples=len(drawn),
            # Last, because sampling grows the seeds.
            blocks=self._sampler.sample(seeds, silent, rng),
        )

    def _weights(self, targets: np.ndarray) -> np.ndarray:
        weights = self._user_weights[self.edges.ends["user"][targets]] * self.edges.weights[targets]
        if self._propensities is not None:
            weights /= self._propensities[self.edges.ends["item"][targets]]
        return weights

    def _rows(self, targets: np.ndarray, view: int, rng: np.random.Generator) -> list[Rows]:
        return ranking_rows(self.edges, targets, self._weights(targets), view, self._pool, self._loss, rng)

    def _softmax(
        self, targets: np.ndarray, negatives: list[tuple[np.ndarray, np.ndarray]], seeds: dict[Side, Frontier]
    ) -> SharedNegatives:
        """The seed users and the edges are both in the order of the users, so a group's edges lie together."""
        ends, rated = self.edges.ends, []
        columns = np.full(self.edges.counts["item"], -1, np.int32)
        parts = np.array_split(seeds["user"].nodes, len(negatives))
        for members, (items, _) in zip(parts, negatives, strict=True):
            start, stop = np.searchsorted(ends["user"], np.array([members[0], members[-1] + 1], np.int32))
            columns[items] = np.arange(len(items))
            found = columns.take(ends["item"][start:stop])
            columns[items] = -1
            hits = np.flatnonzero(found >= 0)
            rows = seeds["user"].positions[ends["user"][start + hits]] - seeds["user"].positions[members[0]]
            rated.append(np.stack([rows, found[hits]])[:, rows >= 0])
        users, liked = (seeds[side].positions.take(ends[side].take(targets)) for side in SIDES)
        drawn, corrections = zip(*negatives, strict=True)
        return SharedNegatives(
            Pairs.of(users, liked, len(seeds["user"]), len(seeds["item"])),
            torch.from_numpy(self._weights(targets)),
            torch.from_numpy(np.concatenate(corrections)),
            torch.from_numpy(np.concatenate(rated, axis=1)).long(),
            torch.from_numpy(seeds["item"].positions[np.concatenate(drawn)]).long(),
            (list(map(len, parts)), list(map(len, drawn)), [pairs.shape[1] for pairs in rated]),
        )


def _comparisons(rows: Rows, seeds: dict[Side, Frontier], front: int) -> Comparisons:
    users = np.tile(seeds["user"].positions[rows.users.ravel()], 2)
    items = seeds["item"].positions[np.concatenate([rows.liked.ravel(), rows.unobserved.ravel()])]
    pairs = Pairs.of(users, items, len(seeds["user"]), front)
    return Comparisons(pairs, rows.users.shape[1], rows.keep, torch.from_numpy(rows.weights))
