"""The sizing table of docs/performance.md, worked out from the sizes of the arrays and the times of `scale`."""

from benchmarks.common import print_table
from benchmarks.scale import ITEMS, RATINGS, USERS
from mccr_dist.config import Job
from mccr_dist.data.shards import GraphInfo
from mccr_dist.models.registry import model_of
from mccr_dist.pipeline.stages.prepare import shard_count
from mccr_dist.training.memory import GIB, estimate
from mccr_dist.training.task import RESIDENT_RATINGS, micro_batches

WORKERS = 4
SITES = [(RATINGS, ITEMS), (10 * RATINGS, ITEMS), (10**9, ITEMS), (300_000_000, 500_000), (10**9, 1_000_000)]
# Measured at 10x, as seconds on the clock times the two cores.
PREPARE_SECONDS_PER_RATING = 2 * 133 / (10 * RATINGS)
LIST_SECONDS_PER_SCORE = 2 * 228 / (10 * USERS * ITEMS)
STORED_BYTES_PER_RATING = 22
CHECKPOINT_COPIES = 5  # the weights, their average, the best and Adam's two moments


def row(ratings: int, items: int) -> tuple[str, ...]:
    job, users, shards = Job(workers=WORKERS), ratings * USERS // RATINGS, shard_count(ratings)
    graph = GraphInfo([*"01234"], items, [users // shards] * shards, [ratings // shards] * shards, "", "", [], {}, 0)
    encoder = model_of(job.model).blank(graph)
    weights = 4 * sum(parameter.numel() for parameter in encoder.parameters())
    missed = max(1 - RESIDENT_RATINGS * WORKERS / ratings, 0) * micro_batches(job, shards) / WORKERS
    return (
        *(f"{count:,}" for count in (ratings, items, shards)),
        f"{sum(estimate(job, graph, encoder).values()) / GIB:.1f}",
        f"{2 * (WORKERS - 1) / WORKERS * weights / 1e6:.0f}",
        f"{missed * ratings / shards * STORED_BYTES_PER_RATING / 1e6:.0f}",
        f"{CHECKPOINT_COPIES * weights / WORKERS / 1e6:.0f}",
        f"{ratings * PREPARE_SECONDS_PER_RATING / 60:.1f}",
        f"{users * items * LIST_SECONDS_PER_SCORE / 60:,.1f}",
    )


def main() -> None:
    traffic = ("All-reduce, MB a step", "Shards read, MB a step", "Checkpoint, MB")
    header = ("Ratings", "Items", "Shards", "GiB", *traffic, "Prepare, core-minutes", "Lists, core-minutes")
    print_table(header, [row(*site) for site in SITES])


if __name__ == "__main__":
    main()
