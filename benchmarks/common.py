"""What the benchmarks share: the hardware line, timing, printing, the validation split and running a peer."""

import json
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_DATA = ROOT.parent / "shared" / "data"
PEERS = ROOT / "benchmarks" / "peers"
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


@dataclass(frozen=True)
class Timing:
    """Seconds on the clock, and CPU seconds over all threads of the process."""

    wall: float
    cpu: float


def hardware() -> str:
    """One line that names the processor, the usable cores, the memory and the Python."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}"


def timed(work: Callable[[], object], repeats: int = 1) -> Timing:
    """The fastest of `repeats` calls by the clock. Warming up is left to the caller."""
    timings = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        timings.append(Timing(time.perf_counter() - wall, time.process_time() - cpu))
    return min(timings, key=lambda timing: timing.wall)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to two decimals."""
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print()
    for row in cells:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def hold_out(ratings: Path, train: Path, validation: Path, *, share: float = 0.1, seed: int = 0) -> None:
    """Split a Parquet file in two: a seeded random `share` of its rows goes to `validation`, the rest to `train`."""
    table = pq.read_table(ratings)
    held = np.random.default_rng(seed).permutation(table.num_rows) < round(share * table.num_rows)
    for path, rows in ((train, ~held), (validation, held)):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.filter(rows), path)


def run_peer(script: str, *arguments: object) -> dict[str, Any]:
    """Run `benchmarks/peers/<script>.py` in the peers' environment, and return the JSON on its last line."""
    if not PEER_PYTHON.exists():
        raise SystemExit("The peers' environment is missing. Make it with benchmarks/peers/setup.sh.")
    command = [str(PEER_PYTHON), str(PEERS / f"{script}.py"), *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])
