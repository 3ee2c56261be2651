"""A step with whole and with sharded tables, in bare processes: its time, the tables' memory and the bytes sent."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import hardware, print_table
from benchmarks.scale import prepared
from mccr_dist.config import build_job
from mccr_dist.data.shards import GraphStore
from mccr_dist.models.ops.device import denormals_flushed
from mccr_dist.params.ranks import Ranks
from mccr_dist.training.feed import Feed
from mccr_dist.training.initial import Initializer
from mccr_dist.training.learner import Learner
from mccr_dist.training.memory import reuse_freed_memory

CASES = [("rb_extended", 2, False), ("many_items", 1, False), *(("many_items", size, True) for size in (1, 2, 4))]
STEPS, TIMED = 7, 3  # the first steps load the shards


def rank_of(rank: int, size: int, graph: GraphStore, sharded: bool, scratch: str, results: Any) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/rendezvous", rank=rank, world_size=size)
    job, ranks = build_job({"split.kind": "random"}), Ranks(torch.device("cpu"), rank, size)
    learner = Learner(Initializer(job, graph)()[0], job, ranks)
    feed, seconds, rows = Feed(job, graph, learner.model, ranks, False, False), [], []
    reuse_freed_memory()
    with denormals_flushed():
        for step in range(STEPS):
            started, batches = time.perf_counter(), feed.batches(step)[0]
            learner.step(batches, feed.per_step, step)
            seconds.append(time.perf_counter() - started)
            rows += [len(batch.blocks.nodes["item"]) for batch in batches]
    if rank == 0:
        if sharded:
            held = sum(part.nbytes for table in learner.tables.rows.values() for part in table.values())
            sample = learner.tables.rows["item_global"]["average"]
        else:
            held = sum(array.nbytes for name, array in learner.state().items() if "/tables." in name)
            sample = learner.average.tables["item_global"]
        results.put((statistics.median(seconds[-TIMED:]), held / 2**30, round(statistics.mean(rows))))
        torch.save(sample[:4096].clone(), f"{scratch}/sample")
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the ratings and their graphs here")
    folder, rows, whole = parser.parse_args().folder, [], None
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as kept:
        for shape, size, sharded in CASES:
            graph = GraphStore(prepared((folder or Path(kept)).resolve(), shape) / "graph")
            results = multiprocessing.get_context("spawn").SimpleQueue()
            with tempfile.TemporaryDirectory() as scratch:
                torch.multiprocessing.spawn(rank_of, (size, graph, sharded, scratch, results), size)
                sample = torch.load(f"{scratch}/sample")
            whole = whole if sharded else sample
            apart = (sample - whole).abs()
            difference = f"{apart.mean():.0e}, {apart.max():.0e}"
            rows.append((graph.info.items, "sharded" if sharded else "whole", size, *results.get(), difference))
    print(hardware())
    header = ("Items", "Tables", "Workers", "Seconds a step", "Tables' GiB a worker", "Rows a micro-batch")
    print_table((*header, "Mean and largest difference from whole tables"), rows)


if __name__ == "__main__":
    main()
