"""The Ray engine's tasks. A task can start others, so nothing here belongs to the driver."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
import ray.data

from mccr_dist.engines.ray import env as ray_env
from mccr_dist.engines.ray.actors import fetch
from mccr_dist.engines.ray.gpu_tasks import holds_network, run_on_gpu
from mccr_dist.engines.ray.sharing import kept_at, share, with_tensors, without_tensors
from mccr_dist.errors import MccrError

T = TypeVar("T")


@dataclass(frozen=True)
class Tasks:
    """`gpus` is whether training has any, and `off_the_head` holds Ray's options for a place on a worker's node."""

    gpus: bool
    retries: int
    embedded: bool
    off_the_head: dict[str, Any]

    def map(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        """One Ray Data row and task per item. The shared arguments go to the object store once.

        Where training has GPUs, so do the tasks that are given a network.
        """
        if not items:
            return
        configure_ray_data()
        gpu = self.gpus and holds_network(shared)
        work = share((function, list(items), shared, gpu))
        rows = ray.data.from_items(list(range(len(items))), override_num_blocks=len(items))
        results = rows.map_batches(
            _run_items,
            batch_size=1,
            fn_args=([work],),
            num_cpus=1,
            num_gpus=int(gpu),
            max_calls=0,  # by default, a process that had a GPU ends with its task
            max_retries=self.retries,
            runtime_env=ray_env.runtime_env(self.embedded),
        )
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for result in batch["result"]:
                value = pickle.loads(result.as_buffer())
                if isinstance(value, MccrError):
                    raise value
                yield value

    def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """It reserves no CPU, so that the tasks which it starts can run on the smallest cluster."""
        environment = ray_env.runtime_env(self.embedded)
        task = _run_aside.options(max_retries=self.retries, runtime_env=environment, **self.off_the_head)
        result, arrays = task.remote(function, arguments)
        return kept_at(fetch(result), arrays)


def configure_ray_data() -> None:
    # `max_retries` has no named parameter yet, and without it Ray Data retries a dying task for ever.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.ERROR)


@ray.remote(num_cpus=0, num_returns=2, max_calls=1)  # its process ends, and gives all its memory back
def _run_aside(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    return without_tensors(function(*arguments))


def _run_on_cpu(function: Callable[..., Any], item: Any, shared: tuple[Any, ...]) -> bytes:
    return pickle.dumps(function(item, *shared), pickle.HIGHEST_PROTOCOL)


def _run_items(batch: dict[str, Any], references: list[Any]) -> Any:
    import pyarrow as pa

    function, items, shared, gpu = ray.get(references[0])
    shared, results = with_tensors(shared), []  # pickled, in memory between the run's own processes
    for index in batch["item"]:
        try:
            results.append((run_on_gpu if gpu else _run_on_cpu)(function, items[index], shared))
        except MccrError as error:
            results.append(pickle.dumps(error))
    return pa.table({"result": pa.array(results, pa.large_binary())})
