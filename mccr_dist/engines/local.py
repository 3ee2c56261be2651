"""The engine that does everything in this process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from mccr_dist.config import Job
from mccr_dist.engines.base import machine_memory, usable_gpu_memory
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Emit
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.params.holder import Holder
from mccr_dist.params.service import ParameterService

if TYPE_CHECKING:
    from mccr_dist.training.task import TrainingTask

T = TypeVar("T")


class LocalEngine:
    slots = 1

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job, self._emit = job, emit

    @staticmethod
    def map(function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        return (function(item, *shared) for item in items)

    keep = scan = map

    @staticmethod
    def together(*functions: Callable[[], T]) -> list[T]:
        return [function() for function in functions]

    @staticmethod
    def aside(function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def parameter_service(self, checkpoints: Checkpoints) -> ParameterService:
        return ParameterService(checkpoints, [Holder(checkpoints, self._job.checkpoints.keep)])

    def train(self, task: "TrainingTask", stop: threading.Event, memory: float = 0) -> None:
        import torch

        from mccr_dist.params.ranks import Ranks
        from mccr_dist.training.loop import Trainer

        Trainer(task, Ranks(torch.device(self.device())), self._emit, stop.is_set).run()

    def device(self) -> str:
        import torch

        if self._job.device == "cuda" and not torch.cuda.is_available():
            raise InputError("device is cuda, but torch finds no GPU here. Use device: cpu or auto.")
        return "cuda" if self._job.device != "cpu" and torch.cuda.is_available() else "cpu"

    task_device = device

    def worker_memory(self) -> float:
        return machine_memory()

    def gpu_memory(self) -> float | None:
        return usable_gpu_memory() if self.device() == "cuda" else None
