"""The Ray engine's tasks. A task can start others, so nothing here belongs to the driver."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import ray

from mccr_dist.engines import trace
from mccr_dist.engines.ray import env as ray_env
from mccr_dist.engines.ray import task_process, together
from mccr_dist.engines.ray.actors import fetch
from mccr_dist.engines.ray.gpu_tasks import SEE_EVERY_GPU, wants_gpu
from mccr_dist.engines.ray.sharing import kept_at, share, stored_bytes, with_tensors, without_tensors
from mccr_dist.engines.ray.task_process import Work

T = TypeVar("T")
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Tasks:
    """`gpus` is whether training has any, and `off_the_head` holds Ray's options for a place on a worker's node."""

    gpus: bool
    retries: int
    embedded: bool
    off_the_head: dict[str, Any]

    def map(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        """One Ray task per item. Where training has GPUs, so do the tasks that are given a network or a device."""
        return self._results(function, items, shared, keep=False)

    def keep(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        return self._results(function, items, shared, keep=True)

    def scan(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        from mccr_dist.engines.ray.data import results

        if len(items):
            with _shared_work(function, shared) as work:
                yield from results(work, items, **self._options())

    def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """It reserves no CPU, so that the tasks which it starts can run on the smallest cluster."""
        if background := together.current.get():
            background.wait_for_first()
        result, arrays = _run_aside.options(**self._options(), **self.off_the_head).remote(function, arguments)
        try:
            return kept_at(_fetched(result), arrays)
        finally:
            _cancel([result])

    def _results(
        self, function: Callable[..., T], items: Sequence[Any], shared: tuple[Any, ...], keep: bool
    ) -> Iterator[T]:
        """Only a window of tasks is under way, so that results do not pile up before a slow task or a slow caller."""
        if not len(items):
            return
        window, pending = 2 * int(ray.cluster_resources().get("CPU", 1)) + 2, deque[list[Any]]()

        def oldest() -> T:
            result = _fetched(pending[0][0]).opened()
            references = pending.popleft()
            return kept_at(result, references[1]) if keep else result

        with _shared_work(function, shared, self.gpus and wants_gpu(shared), keep) as work:
            try:
                for item in items:
                    pending.append(self._submit(work, item))
                    if len(pending) >= window:
                        yield oldest()
                while pending:
                    yield oldest()
            finally:
                _cancel([references[0] for references in pending])

    def _submit(self, work: Work, item: Any) -> list[Any]:
        def start(place: dict[str, Any], background: bool) -> list[Any]:
            options = {"num_cpus": int(not background), "num_gpus": int(work.gpu), "num_returns": 1 + work.keep}
            references = _run.options(**options, **self._options(work.gpu), **place).remote(work, item, background)
            return references if work.keep else [references]

        if background := together.current.get():
            if work.gpu:  # a GPU's memory is its rank's
                background.wait_for_first()
            if references := background.submit(partial(start, background=True)):
                return references
        return start({}, background=False)

    def _options(self, gpu: bool = False) -> dict[str, Any]:
        environment = ray_env.runtime_env(self.embedded, SEE_EVERY_GPU if gpu else {})
        return {"max_retries": self.retries, "runtime_env": environment}


@contextmanager
def _shared_work(
    function: Callable[..., Any], shared: tuple[Any, ...], gpu: bool = False, keep: bool = False
) -> Iterator[Work]:
    """The shared arguments go to the object store once."""
    with trace.span("map", name=_name(function), background=bool(together.current.get())) as facts:
        reference = share((function, shared))
        facts.update(map=reference.hex(), bytes=stored_bytes(reference))
        yield Work(reference, gpu, keep)


def _cancel(results: list[Any]) -> None:
    """End the tasks that are still running after a moment's grace.

    Ray aborts the calling process if a task is cancelled while its reply is being taken in. That is likeliest just
    after its result, or a like task's, has arrived.
    """
    if results and ray.is_initialized():
        for result in ray.wait(results, num_returns=len(results), timeout=_GRACE_SECONDS, fetch_local=False)[1]:
            if not ray.wait([result], timeout=0, fetch_local=False)[0]:
                ray.cancel(result, force=True)


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _fetched(reference: Any) -> Any:
    if background := together.current.get():
        background.wait_for(reference)
    return fetch(reference)


@ray.remote(max_calls=0)  # by default, a process that had a GPU ends with its task
def _run(work: Work, item: Any, background: bool) -> Any:
    return task_process.run(work, item, background)


@ray.remote(num_cpus=0, num_returns=2, max_calls=1)  # its process ends, and gives all its memory back
def _run_aside(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    with trace.span("aside", name=_name(function)):
        return without_tensors(function(*with_tensors(arguments)))
