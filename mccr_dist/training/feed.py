"""One rank's share of the graph and of each step."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.validation import judges_of
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.encoder_scorer import EncoderScorer, exposure_now
from mccr_dist.models.losses import MicroBatch
from mccr_dist.models.ops.device import to_device
from mccr_dist.models.propagation import embed_items, item_sums
from mccr_dist.params.ranks import Ranks
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.training.batches import BatchMaker
from mccr_dist.training.portions import WHOLE, Portion, divisible
from mccr_dist.training.task import RESIDENT_RATINGS, micro_batches, validated_shards
from mccr_dist.training.timed_batches import TimedBatchMaker


class Feed:
    """Loads a shard when it is needed, and keeps the first ones, up to `RESIDENT_RATINGS`.

    With `ahead`, a thread samples the next step while this one computes.
    """

    def __init__(
        self, job: Job, graph: GraphStore, encoder: Encoder, ranks: Ranks, with_validation: bool, ahead: bool
    ) -> None:
        self.per_step = micro_batches(job, graph.info.shards)
        self.validated = validated_shards(job, graph.info)
        self._job, self._graph, self._encoder, self._ranks = job, graph, encoder, ranks
        self._with_validation = with_validation
        self._portion = Portion.of_rank(ranks.rank, ranks.size, self.per_step) if divisible(job, encoder) else WHOLE
        self._slots = range(ranks.rank - self._portion.index * self.per_step, self.per_step, ranks.size)
        self._makers: dict[int, BatchMaker | TimedBatchMaker] = {}
        self._judges: list[ShardEdges] = []
        self._room = RESIDENT_RATINGS
        self._pool = ThreadPoolExecutor(1, "sampler") if ahead else None
        self._coming: dict[int, Future[tuple[list[MicroBatch], float]]] = {}

    def own_shards(self) -> list[ShardEdges]:
        """The shards that this rank answers for in validation. Ranks that share one divide its users."""
        return [self._maker(index).edges for index in range(self.validated) if index % self.per_step in self._slots]

    def judged(self, encoder: Encoder) -> tuple[Ranker, Iterable[UserBatch]]:
        """A ranker by unsampled propagation, and this rank's shards to validate it on. Every rank must call this.

        Where only some shards are validated, their users stand for all. An encoder of the first items lists those.
        """
        shards, info, ranks = self.own_shards(), self._graph.info, self._ranks
        self._judges = self._judges or [self._only_judges(edges) for edges in shards]
        gain = info.shards / self.validated
        items = embed_items(encoder, lambda sent: ranks.all_reduce(item_sums(encoder, shards, sent)).mul_(gain))
        scorer = EncoderScorer(encoder, items, exposure_now(encoder, self._graph, False))
        return Ranker(scorer, None, np.arange(min(info.rated_items, encoder.sizes.items))), map(
            scorer.users_of, self._judges
        )

    def _only_judges(self, edges: ShardEdges) -> ShardEdges:
        most = math.ceil(self._job.train.validation_users / self.validated)
        shard = edges.shard.only_new  # the encoder does not learn repeats, and so is not judged on them
        judges = shard.of_users(self._portion.of(judges_of(shard, self._graph.info, most)[0]))
        return ShardEdges(self._graph, edges.index, edges.wiring, False, judges)

    def batches(self, step: int) -> tuple[list[MicroBatch], float]:
        """This rank's micro-batches of a step, and the seconds that sampling them took."""
        if self._pool is None:
            return self._sample(step)
        ready = self._coming.get(step) or self._pool.submit(self._sample, step)
        self._coming = {step + 1: self._pool.submit(self._sample, step + 1)}
        return ready.result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _sample(self, step: int) -> tuple[list[MicroBatch], float]:
        started = time.perf_counter()
        batches = [
            self._maker((step * self.per_step + slot) % self._graph.info.shards).make(step, slot)
            for slot in self._slots
        ]
        device = self._ranks.device
        return batches if device.type == "cpu" else to_device(batches, device), time.perf_counter() - started

    def _maker(self, index: int) -> BatchMaker | TimedBatchMaker:
        if index in self._makers:
            return self._makers[index]
        edges = ShardEdges(self._graph, index, self._encoder.wiring, self._with_validation)
        parts = edges, self._job, self._encoder, self.per_step
        maker = TimedBatchMaker(*parts, self._portion) if self._encoder.timed else BatchMaker(*parts)
        if self._room > 0:
            self._makers[index] = maker
            self._room -= len(edges)
        return maker
