"""What is to be trained. The driver describes it here without importing the loop, and so without DGL."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphInfo, GraphStore
from mccr_dist.models.encoder import Encoder
from mccr_dist.params.service import ParameterService
from mccr_dist.training.progress import Progress

RESIDENT_RATINGS = 16_000_000
"""A rank keeps shards in memory up to about this many ratings, and reads the rest each time that it needs them."""
SPARSE = 40
VALIDATED_RATINGS = 3_000_000
VALIDATED_ITEMS = 150_000
"""With sharded tables, a validation during training ranks this many of the most rated items."""


@dataclass(frozen=True)
class TrainingTask:
    """`begin(refit)` gives the model and progress to start from, for a new run or for a refit.

    Without a `service` there are no checkpoints. Without `room_to_copy` its sharded tables, a rank waits while they are
    stored.
    """

    job: Job
    graph: GraphStore
    service: ParameterService | None
    begin: Callable[[bool], tuple[Any, Progress]]
    room_to_copy: bool = True


def micro_batches(job: Job, shards: int) -> int:
    """How many make a step. It follows from the data and never from the workers, so that they all train one model."""
    return job.train.micro_batches or max(min(shards, 4), 1 << shards.bit_length() >> 6)


def refit_share(job: Job, graph: GraphInfo, timed: bool = False) -> float:
    """With few ratings an item, going on from the best model mostly overfits, and a whole refit is worth its time."""
    if job.train.refit_share is not None:
        return job.train.refit_share
    return 1 if not timed and sum(graph.shard_ratings) < SPARSE * graph.items else 0.25


def shards_tables(job: Job, encoder: Encoder) -> bool:
    return bool(encoder.shardable) and job.train.shards(encoder.sizes.items)


def steps_per_pass(job: Job, shards: int) -> int:
    """The steps in which every shard is trained on."""
    return math.ceil(shards / micro_batches(job, shards))


def validated_shards(job: Job, graph: GraphInfo) -> int:
    """How many shards, from the first, a validation during training reads, so that its cost does not grow for ever.

    They hold `VALIDATED_RATINGS` and twice the users that it scores, or are all there is.
    """
    per_step = micro_batches(job, graph.shards)
    for count in range(per_step, graph.shards, per_step):
        ratings, users = sum(graph.shard_ratings[:count]), sum(graph.shard_users[:count])
        if ratings >= VALIDATED_RATINGS and users >= 2 * job.train.validation_users:
            return count
    return graph.shards
