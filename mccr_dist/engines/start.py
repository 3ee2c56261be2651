"""Starting the engine that a job names."""

from collections.abc import Iterator
from contextlib import contextmanager

from mccr_dist.config import Job
from mccr_dist.engines import trace
from mccr_dist.engines.base import Engine
from mccr_dist.engines.local import LocalEngine
from mccr_dist.monitoring.events import Emit


@contextmanager
def open_engine(job: Job, emit: Emit) -> Iterator[Engine]:
    if job.engine == "ray":
        from mccr_dist.engines.ray.cluster import connected

        with connected(job) as embedded:
            from mccr_dist.engines.ray.engine import ray_engine

            with ray_engine(job, emit, embedded) as engine:
                yield engine
            trace.mark("stage", name="Ray's end")
        return
    from mccr_dist.models.ops.device import torch_threads

    with torch_threads(job.train.threads):
        local = LocalEngine(job, emit)
        local.device()
        yield local
