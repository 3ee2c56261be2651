"""A worker's memory, estimated before training so that a job that cannot fit is refused and not killed."""

import ctypes
import math
import sys

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphInfo
from mccr_dist.errors import InputError
from mccr_dist.models.encoder import Encoder
from mccr_dist.training.task import RESIDENT_RATINGS, micro_batches, shards_tables, validated_shards

GIB = 1 << 30
PROCESS = 0.5 * GIB
BYTES_PER_EDGE = 90


def estimate(job: Job, graph: GraphInfo, encoder: Encoder, on_gpu: bool = False) -> dict[str, float]:
    """Bytes per worker, by the fix that lowers each part most; with `on_gpu`, its GPU's. `encoder` may be blank."""
    sharded = _sharded_bytes(job, encoder)
    weights = 4 * sum(parameter.numel() for parameter in encoder.parameters()) - sharded
    busy = min(job.workers, per_step := micro_batches(job, graph.shards))
    edges, users = max(graph.shard_ratings), max(graph.shard_users)
    routes, layers = encoder.wiring.routes, encoder.wiring.layers
    groups = math.ceil(users / job.loss.negative_users) if job.loss.negative_users else 1
    nodes = {"user": users, "item": min(graph.items, edges + groups * job.loss.negatives)}
    vectors = sum(nodes[side] * (routes[side].views + 2) for sides in layers for side in sides) + sum(nodes.values())
    contrasted = min(job.loss.criteria_targets or math.inf, job.train.batch_size or math.inf, max(nodes.values()))
    squares = 2 * contrasted**2 * len(graph.criteria) if job.loss.contrasts else 0
    logits = users * min(job.loss.negatives, graph.items) if job.loss.kind == "softmax" else 0
    validated = sum(graph.shard_ratings[: validated_shards(job, graph)]) / busy
    resident = min(sum(graph.shard_ratings) / min(busy, graph.shards), RESIDENT_RATINGS + edges + validated)
    # Weights, two moments, average, best, and the gradient with the other ranks' slices of it. On the host, this
    # rank's slice of the kept versions too.
    copies = 7 + (0 if on_gpu else 5 * (job.checkpoints.keep + 3) / job.workers)
    # A sharded table has the first six of those, and it is made whole once, on the host, before it is divided.
    tables = sharded * (6 / job.workers + (not on_gpu))
    waiting = edges * len(layers) * 100  # a step's micro-batches are sampled together
    return {
        "lower model.dim": PROCESS + weights * copies,
        "raise --workers": tables + (0 if on_gpu else resident * BYTES_PER_EDGE),
        "raise graph.shards": 4 * 5 * vectors * encoder.settings.dim + waiting * math.ceil(per_step / busy),
        "lower loss.negatives or loss.criteria_targets": 4 * 4 * (logits + squares),
    }


def _sharded_bytes(job: Job, encoder: Encoder) -> int:
    return sum(4 * encoder.tables[name].numel() for name in encoder.shardable) if shards_tables(job, encoder) else 0


def room_to_copy(job: Job, graph: GraphInfo, encoder: Encoder, available: float, on_gpu: bool) -> bool:
    """Whether a worker's host can also hold a copy of its sharded rows, so that training goes on while they are stored.

    The estimate leaves that copy out, since a worker that has no room for it only waits.
    """
    if job.train.memory_gb and not on_gpu:
        available = job.train.memory_gb * GIB
    copy = 5 * _sharded_bytes(job, encoder) / job.workers
    return not copy or sum(estimate(job, graph, encoder).values()) + (0 if on_gpu else copy) <= available


def require_memory(job: Job, graph: GraphInfo, encoder: Encoder, available: float, gpu: float | None = None) -> float:
    """The estimate in bytes for the device that trains. `gpu` is that GPU's memory.

    Raises:
        InputError: It cannot fit there.
    """
    parts = estimate(job, graph, encoder, on_gpu=gpu is not None)
    available = job.train.memory_gb * GIB if job.train.memory_gb else gpu or available
    if (needed := sum(parts.values())) > available:
        raise InputError(
            f"Training needs about {needed / GIB:.1f} GiB per {'GPU' if gpu else 'worker'}, and {available / GIB:.1f} "
            f"GiB is there. To make it fit, {max(parts, key=parts.__getitem__)}; or set train.memory_gb to what a "
            "worker really has."
        )
    return needed


def reuse_freed_memory() -> None:
    """Have glibc keep large freed blocks. Each step frees and asks for the same ones, and fresh pages are slow."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, GIB // 2)
        mallopt(mmap_threshold, GIB // 4)
