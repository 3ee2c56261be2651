"""What the stages ask of an engine, and the engine that does it all in this process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import psutil

from mccr_dist.config import Job
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Emit
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.params.holder import Holder
from mccr_dist.params.service import ParameterService

if TYPE_CHECKING:
    from mccr_dist.training.task import TrainingTask

T = TypeVar("T")


class Engine(Protocol):
    slots: int
    """How many tasks run at once."""

    def map(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        """`function(item, *shared)` for each item, in order. A task may run more than once."""

    def parameter_service(self, checkpoints: Checkpoints) -> ParameterService: ...

    def train(self, task: "TrainingTask", stop: threading.Event) -> None:
        """Run the loop on every rank until it ends, or until it has checkpointed after `stop`."""

    def device(self) -> str:
        """`cpu` or `cuda`. Raises InputError where the job asks for more than there is."""

    def task_device(self) -> str:
        """Where the tasks of `map` keep their tensors."""

    def worker_memory(self) -> float:
        """The bytes that one training worker can count on."""


def machine_memory() -> int:
    """The machine's memory, or the container's where that is less."""
    limits = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    texts = [path.read_text().strip() for path in limits if path.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


class LocalEngine:
    slots = 1

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job, self._emit = job, emit

    def map(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        return (function(item, *shared) for item in items)

    def parameter_service(self, checkpoints: Checkpoints) -> ParameterService:
        return ParameterService(checkpoints, [Holder(checkpoints, self._job.checkpoints.keep)])

    def train(self, task: "TrainingTask", stop: threading.Event) -> None:
        import torch

        from mccr_dist.training.loop import Trainer
        from mccr_dist.training.ranks import Ranks

        Trainer(task, Ranks(torch.device(self.device())), self._emit, stop.is_set).run()

    def device(self) -> str:
        import torch

        if self._job.device == "cuda" and not torch.cuda.is_available():
            raise InputError("device is cuda, but torch finds no GPU here. Use device: cpu or auto.")
        return "cuda" if self._job.device != "cpu" and torch.cuda.is_available() else "cpu"

    task_device = device

    def worker_memory(self) -> float:
        return machine_memory()


@contextmanager
def open_engine(job: Job, emit: Emit) -> Iterator[Engine]:
    if job.engine == "ray":
        from mccr_dist.pipeline.ray_cluster import connected

        with connected(job) as embedded:
            from mccr_dist.pipeline.ray_engine import ray_engine

            with ray_engine(job, emit, embedded) as engine:
                yield engine
        return
    from mccr_dist.model.device import torch_threads

    with torch_threads(job.train.threads):
        local = LocalEngine(job, emit)
        local.device()
        yield local
