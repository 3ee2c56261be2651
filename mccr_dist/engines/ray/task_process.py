"""What a worker process does for a task of `map`."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray

from mccr_dist.engines import trace
from mccr_dist.engines.ray.gpu_tasks import assigned_gpu, on_device
from mccr_dist.engines.ray.sharing import Parcel, with_tensors, without_tensors

IDLE_SECONDS = 3
"""A process that gets no task for this long lets go of the shared arguments, and so of their memory."""
BACKGROUND_NICENESS = 5
"""A quarter of a core that a rank wants too. With much less, a task would hardly end on a busy machine."""


@dataclass(frozen=True)
class Work:
    """What the tasks of one `map` have in common. `reference` leads to the function and its shared arguments."""

    reference: Any
    gpu: bool = False
    keep: bool = False


class _Shared:
    """The latest two maps' arguments, unpickled once, so that what they cache lasts from task to task."""

    def __init__(self) -> None:
        self._held: dict[Any, Any] = {}
        self._timer = threading.Timer(0, self._release)

    def take(self, reference: Any, device: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        self._timer.cancel()
        value = self._held.pop(key := (reference.hex(), device), None)
        self._held = {} if device else dict(list(self._held.items())[-1:])
        if value is None:
            function, shared = with_tensors(ray.get(reference))
            value = function, on_device(shared, device) if device else shared
        self._held[key] = value
        return value

    def rest(self) -> None:
        self._timer = threading.Timer(IDLE_SECONDS, self._release)
        self._timer.daemon = True
        self._timer.start()

    def _release(self) -> None:
        held, self._held = self._held, {}
        on_gpu = any(device for _, device in held)
        del held
        if on_gpu:
            sys.modules["torch"].cuda.empty_cache()


_shared = _Shared()


def run(work: Work, item: Any, background: bool = False) -> Any:
    """The result's `Parcel`; with `keep`, that and the arrays of its tensors."""
    device = assigned_gpu() if work.gpu else None
    if not background or sys.platform != "linux":
        return _run(work, item, device)
    # A lowered priority cannot be raised again. On Linux it belongs to the thread, which ends with the task.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(BACKGROUND_NICENESS,)) as thread:
        return thread.submit(_run, work, item, device).result()


def _run(work: Work, item: Any, device: Any) -> Any:
    with trace.span("task", map=work.reference.hex()) as facts:
        if device and sys.modules["torch"].cuda.is_available():
            sys.modules["torch"].cuda.set_device(device)
        try:
            function, shared = _shared.take(work.reference, device)
            result = function(with_tensors(item), *shared)
        finally:
            _shared.rest()
        result, arrays = without_tensors(result) if work.keep else (result, [])
        parcel = Parcel.of(result)
        facts.update(bytes=parcel.size, kept=sum(array.nbytes for array in arrays))
    return (parcel, arrays) if work.keep else parcel
