"""The prepare stage's tasks, on Ray Data."""

import logging
import math
import pickle
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data

from mccr_dist.engines.ray import task_process
from mccr_dist.engines.ray.task_process import Work
from mccr_dist.errors import MccrError

ITEMS_PER_TASK = 8
"""Ray Data hands out tasks ten times a second, so a core would often wait if each held one short item."""


def results(work: Work, items: Sequence[Any], **options: Any) -> Iterator[Any]:
    """One row per item. Each CPU gets as many tasks, which have Ray's `options`."""
    _configure()
    cpus = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    tasks = min(cpus * math.ceil(len(items) / cpus / ITEMS_PER_TASK), len(items))
    rows = ray.data.from_items(list(range(len(items))), override_num_blocks=tasks)
    shared = (work, [ray.put(list(items))])
    done = rows.map_batches(_run_items, batch_size=1, fn_args=shared, num_cpus=1, **options)
    for batch in done.iter_batches(batch_size=None, batch_format="pyarrow"):
        for result in batch["result"]:
            value = pickle.loads(result.as_buffer())
            if isinstance(value, MccrError):
                raise value
            yield value.opened()


def _configure() -> None:
    # `max_retries` has no named parameter yet, and without it Ray Data retries a dying task for ever.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # What it would hold in reserve, for operators that are not there, keeps a CPU from its first task.
    context.op_resource_reservation_enabled = False
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _run_items(batch: dict[str, Any], work: Work, references: list[Any]) -> pa.Table:
    items, results = ray.get(references[0]), []
    for index in batch["item"]:
        try:
            result = task_process.run(work, items[index])
        except MccrError as error:
            result = error
        results.append(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))  # in memory, between the run's own processes
    return pa.table({"result": pa.array(results, pa.large_binary())})
