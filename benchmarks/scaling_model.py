"""Reading a run's trace, and working out from it the time on any number of workers."""

import heapq
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Line = dict[str, Any]
START = "Imports and Ray's start"


@dataclass(frozen=True)
class Map:
    """`shared` bytes go to every worker that has a task. A `background` map began beside the training loop."""

    name: str
    seconds: float
    shared: int
    background: bool
    tasks: list[Line]

    @property
    def cpu(self) -> float:
        return sum(task["cpu"] for task in self.tasks)

    @property
    def returned(self) -> int:
        return sum(task.get("bytes", 0) for task in self.tasks)

    def on(self, workers: int, bandwidth: float) -> float:
        """Each task goes to the first free worker. The driver's link carries the arguments and the results."""
        free = [0.0] * workers
        for task in self.tasks:
            heapq.heapreplace(free, free[0] + task["cpu"])
        kept = sum(task.get("kept", 0) for task in self.tasks)
        return max(free) + (self.shared * min(workers, len(self.tasks)) + self.returned + kept) / bandwidth


@dataclass(frozen=True)
class Phase:
    """A stage, or Ray's start or end. `driver` is CPU time, and `idle` is summed over the cores."""

    seconds: float
    driver: float
    idle: float
    maps: list[Map]
    ranks: list[list[Line]]

    def grew(self, total: str) -> float:
        """How much one of the ranks' running totals grew, over all ranks."""
        return sum(marks[-1][total] - marks[0][total] for marks in self.ranks)

    @property
    def tasks(self) -> float:
        return sum(one.cpu for one in self.maps)


@dataclass(frozen=True)
class Step:
    """A training step on some workers: the busiest one's `share` of what one worker alone would compute, and the
    bytes of the `tables` that they keep alike. Workers on one host share those, and exchange none."""

    workers: int
    share: float
    tables: int


def phases(trace: Path, started: float, ended: float) -> dict[str, Phase]:
    """The driver's and the idle time are not known for the last phase, nor the idle time for the first."""
    lines = sorted(map(json.loads, trace.read_text().splitlines()), key=lambda line: line.get("start", line["end"]))
    marks = [line for line in lines if line["kind"] == "stage"]
    marks = [{"name": START, "end": started, "cpu": 0, "idle": math.nan}, *marks]
    found = {}
    for first, last in itertools.pairwise([*marks, {"end": ended, "cpu": math.nan, "idle": math.nan}]):
        within = [line for line in lines if first["end"] <= line.get("start", line["end"]) < last["end"]]
        tasks = _grouped(within, "task", "map")
        maps = [
            Map(one["name"], one["end"] - one["start"], one["bytes"], one["background"], tasks.get(one["map"], []))
            for one in within
            if one["kind"] == "map"
        ]
        seconds, driver, idle = (last[total] - first[total] for total in ("end", "cpu", "idle"))
        found[first["name"]] = Phase(seconds, driver, idle, maps, [*_grouped(within, "rank", "rank").values()])
    return found


def worked_out(one: Phase, two: Phase, step: Step, bandwidth: float) -> float:
    """A phase's seconds on workers of one core, from its traces on `one` worker and on `two`.

    Whatever the one core did outside the tasks and the loop is taken not to spread at all. The CPU time that the loop
    gains with a second rank is taken to be repeated by every rank, and the rest to divide as a step does. A rank
    exchanges what it does in a ring all-reduce: the tables in each step, and the bytes that two ranks sent.
    """
    workers, serial = step.workers, one.seconds - one.tasks - one.grew("cpu")
    own, beside = ([found for found in one.maps if found.background == kind] for kind in (False, True))
    loop = busy = 0.0
    if one.ranks:
        steps, repeated = len(one.ranks[0]) - 2, max(two.grew("cpu") - one.grew("cpu"), 0)
        spread, sent = one.grew("cpu") - repeated, two.grew("sent") / 4  # both ranks count the bytes of both
        computing = repeated + spread * step.share
        loop = computing + (sent + steps * step.tables) * 2 * (workers - 1) / workers / bandwidth
        busy = computing * workers
    others = sum(found.on(workers, bandwidth) for found in beside)
    together = max(loop, others, (busy + sum(found.cpu for found in beside)) / workers)
    return serial + together + sum(found.on(workers, bandwidth) for found in own)


def _grouped(lines: list[Line], kind: str, key: str) -> dict[Any, list[Line]]:
    groups: dict[Any, list[Line]] = {}
    for line in lines:
        if line["kind"] == kind:
            groups.setdefault(line[key], []).append(line)
    return groups
