"""A record of where a run's time goes, for `benchmarks.scaling`. It is kept only where `MCCR_TRACE` names a file."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

VARIABLE = "MCCR_TRACE"


def note(kind: str, **facts: Any) -> None:
    """Append one line of JSON, with the time. Any process of the machine may."""
    if path := os.environ.get(VARIABLE):
        with Path(path).open("a") as file:
            file.write(json.dumps({"kind": kind, "end": time.time(), "process": os.getpid(), **facts}) + "\n")


@contextmanager
def span(kind: str, **facts: Any) -> Iterator[dict[str, Any]]:
    """Note the block, with its thread's CPU time. The block may add to the facts."""
    start, cpu = time.time(), time.thread_time()
    try:
        yield facts
    finally:
        note(kind, start=start, cpu=time.thread_time() - cpu, **facts)
