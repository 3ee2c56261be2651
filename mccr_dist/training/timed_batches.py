"""Micro-batches that are served as the lists are: the graph at a past moment, and the likes that came next."""

from dataclasses import replace

import numpy as np
import torch

from mccr_dist.config import Job
from mccr_dist.data.views import criterion_distribution
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.sampling import Sampler
from mccr_dist.graph.wiring import SIDES
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.losses import MicroBatch
from mccr_dist.training.batches import Assembler

REACH = 0.3
"""A moment's chance falls by e over this share of the ratings, going back."""
_EARLIEST = 0.1


class TimedBatchMaker:
    """Makes one shard's micro-batches. Each follows from the seed, the step and its slot in the step."""

    def __init__(self, edges: ShardEdges, job: Job, encoder: Encoder) -> None:
        self.edges, self._job, self._encoder = edges, job, encoder
        elapsed = edges.snapshot.clock.elapsed[: edges.snapshot.moment + 1]
        shares = elapsed / elapsed[-1]
        # By moment, from 1: the period that follows it, weighted by its size and its nearness.
        chances = np.diff(shares)[1:] * np.exp((shares[1:-1] - 1) / REACH) * np.where(shares[1:-1] < _EARLIEST, 0.01, 1)
        self._chances = chances / chances.sum()

    def make(self, step: int, slot: int) -> MicroBatch:
        rng = np.random.default_rng([self._job.seed, step, slot])
        return self.at(1 + int(rng.choice(len(self._chances), p=self._chances)), rng)

    def at(self, moment: int, rng: np.random.Generator) -> MicroBatch:
        """The targets are the next window's ratings, of those users and items that there are at the moment."""
        clock, history = self.edges.snapshot.clock, self.edges.history
        end = int(np.searchsorted(clock.elapsed, clock.elapsed[moment] + clock.window))
        past, known = self.edges.at(moment), self.edges.at(min(end, self.edges.snapshot.moment))
        items, degrees = past.snapshot.item_state(), past.degrees["user"]
        held = ~past.visible[known.visible]
        held[held] = (degrees[known.ends["user"][held], -1] > 0) & (items.ratings[known.ends["item"][held]] > 0)

        scored = degrees[:, [*range(1 + self._encoder.scored_criteria), -1]]
        factors = self._encoder.criterion_factors(criterion_distribution(scored))
        targets = np.bincount(known.ends["user"][held], minlength=len(degrees))
        sampler = Sampler(past, self._job.train)
        assembler = Assembler(known, sampler, self._job.loss, self._encoder, factors, items.recent, targets)
        batch = assembler.assemble(held, None, rng)

        blocks, found = batch.blocks, {"user": history.user_features(past.visible, moment), "item": items.features}
        first = {"user": past.first_user, "item": 0}
        seeds = {side: blocks.nodes[side][: blocks.counts[-1][side]].numpy() - first[side] for side in SIDES}
        features = {side: torch.from_numpy(found[side][seeds[side]]) for side in SIDES}
        return replace(batch, blocks=replace(blocks, features=features))
