"""A record of where a run's time goes, for `benchmarks.scaling`. It is kept only where `MCCR_TRACE` names a file."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

VARIABLE = "MCCR_TRACE"


def note(kind: str, **facts: Any) -> None:
    """Append one line of JSON, with the time. Any process of the machine may."""
    if path := os.environ.get(VARIABLE):
        with Path(path).open("a") as file:
            file.write(json.dumps({"kind": kind, "end": time.time(), "process": os.getpid(), **facts}) + "\n")


@contextmanager
def span(kind: str, **facts: Any) -> Iterator[dict[str, Any]]:
    """Note the block, with its process's CPU time. The block may add to the facts."""
    start, cpu = time.time(), time.process_time()
    try:
        yield facts
    finally:
        note(kind, start=start, cpu=time.process_time() - cpu, **facts)


def mark(kind: str, **facts: Any) -> None:
    """Note a moment, with running totals that Linux keeps.

    They are the process's `cpu` time, the thread's time `running` and `queued` for a core, the `idle` time of the cores
    that it may use, and the bytes `sent` between the machine's processes.
    """
    if os.environ.get(VARIABLE):
        running, queued, _ = (int(word) / 1e9 for word in Path("/proc/thread-self/schedstat").read_text().split())
        cores = psutil.cpu_times(percpu=True)
        idle = sum(cores[core].idle + cores[core].iowait for core in os.sched_getaffinity(0))
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        note(kind, cpu=time.process_time(), running=running, queued=queued, idle=idle, sent=sent, **facts)
