"""Micro-batches that are served as the lists are: the graph at a past moment, and the likes that came next."""

from dataclasses import replace

import numpy as np
import torch

from mccr_dist.config import Job
from mccr_dist.data.events import WANTED
from mccr_dist.data.views import criterion_distribution
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.sampling import Sampler
from mccr_dist.graph.wiring import SIDES
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.losses import MicroBatch
from mccr_dist.training.batches import Assembler
from mccr_dist.training.negatives import Pool
from mccr_dist.training.portions import WHOLE, Portion

REACH = 0.3
"""A moment's chance falls by e over this share of the ratings, going back."""
_EARLIEST = 0.1
TARGETS = 3000
"""A micro-batch needs no more targets than this, or than an eighth of the items. Beyond that, it draws its users."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class TimedBatchMaker:
    """Makes one shard's micro-batches. Each follows from the seed, the step and its slot in the step."""

    def __init__(
        self, edges: ShardEdges, job: Job, encoder: Encoder, micro_batches: int = 1, portion: Portion = WHOLE
    ) -> None:
        self._portion = portion
        self.edges, self._job, self._encoder, self._pairs = edges, job, encoder, (micro_batches + 1) // 2
        clock, now = edges.snapshot.clock, edges.snapshot.moment
        self._moments = clock.training_moments[clock.training_moments < now]
        # By moment: the ratings up to the next one, weighted by their nearness.
        shares = clock.elapsed[[*self._moments, now]] / clock.elapsed[now]
        chances = np.diff(shares) * np.exp((shares[:-1] - 1) / REACH) * np.where(shares[:-1] < _EARLIEST, 0.01, 1)
        self._cumulative = np.cumsum(chances) / chances.sum()

    def make(self, step: int, slot: int) -> MicroBatch:
        """The draws advance by the golden ratio, so that any few steps cover the moments evenly. A late moment costs
        more than an early one, so the second half of a step's slots mirrors the first, to even the workers' loads."""
        start = np.random.default_rng([self._job.seed, 1]).random()
        draw = (start + (step * self._pairs + slot % self._pairs) * _GOLDEN_RATIO) % 1
        place = np.searchsorted(self._cumulative[:-1], draw if slot < self._pairs else 1 - draw)
        return self.at(int(self._moments[place]), np.random.default_rng([self._job.seed, step, slot]))

    def at(self, moment: int, rng: np.random.Generator) -> MicroBatch:
        """The targets are the next window's ratings, of those users and items that there are at the moment."""
        edges, history, clock = self.edges, self.edges.history, self.edges.snapshot.clock
        end = min(int(np.searchsorted(clock.elapsed, clock.elapsed[moment] + clock.window)), edges.snapshot.moment)
        coming = np.flatnonzero(edges.visible & (history.period >= moment) & (history.period < end))
        if len(coming) > (most := max(TARGETS, edges.snapshot.graph.info.items // 8)):
            drawn = rng.random(edges.shard.users) < most / len(coming)
            coming = coming[drawn.take(edges.shard.user.take(coming))]
        active = np.zeros(edges.shard.users, bool)
        active[edges.shard.user.take(coming)] = True
        past = edges.at(moment, None if any("item" in sides for sides in edges.wiring.layers) else active)
        known, snapshot, degrees = edges.at(end, active), past.snapshot, past.user_degrees
        seen = snapshot.degrees_of(edges.shard.item.take(coming))[:, -1] > 0
        coming = coming[seen & (degrees[edges.shard.user.take(coming), -1] > 0)]
        if known.shard.marks is not None:
            coming = coming[known.shard.marks.take(coming) & WANTED != 0]
        held = np.zeros(len(known), bool)
        held[np.searchsorted(known.rows, coming)] = True

        scored = degrees[:, [*range(1 + self._encoder.scored_criteria), -1]]
        factors = self._encoder.criterion_factors(criterion_distribution(scored))
        targets, sample = np.bincount(edges.shard.user.take(coming), minlength=len(degrees)), snapshot.item_sample
        pool = snapshot.once(Pool, lambda: Pool.of(sample.recent, sample.items, sample.stands_for))
        parts = Sampler(past, self._job.train), self._job.loss, self._encoder, factors, pool
        batch = Assembler(known, *parts, lambda items: snapshot.item_state(items).recent, targets).assemble(
            held, None, rng, self._portion
        )

        users, items = (nodes[: batch.blocks.counts[-1][side]].numpy() for side, nodes in batch.blocks.nodes.items())
        of_users = history.user_features(past.rows, moment)[users - past.first_user]
        features = {"user": of_users, "item": sample.features(snapshot.item_state(items))}
        blocks = replace(batch.blocks, features={side: torch.from_numpy(features[side]) for side in SIDES})
        return replace(batch, blocks=blocks)
