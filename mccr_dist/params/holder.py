"""One shard of the service. The Ray engine runs each as an actor; the local engine calls one directly."""

import threading
from dataclasses import replace
from typing import NamedTuple

from mccr_dist.params.checkpoints import Checkpoints, Part, Prefix, select


class Held(NamedTuple):
    version: int
    parts: int
    checksum: int
    part: int


class Holder:
    """Keeps parts in memory, for the best and the last few versions, and writes each through to storage."""

    def __init__(self, checkpoints: Checkpoints, last: int) -> None:
        self._checkpoints, self._last = checkpoints, last
        self._parts: dict[Held, Part] = {}
        self._lock = threading.Lock()

    def put(self, part: Part, best: int) -> bool:
        """Store a part, and hold it unless it says not to. True where it was the last one that storage lacked."""
        with self._lock:
            if part.held:
                self._parts[Held(part.version, part.count, part.notes["checksum"], part.index)] = part
            kept = {*sorted({held.version for held in self._parts})[-self._last :], best}
            self._parts = {held: kept_part for held, kept_part in self._parts.items() if held.version in kept}
        if committed := self._checkpoints.write(part):
            self._checkpoints.prune(part.version, self._last, best)
        return committed

    def held(self) -> list[Held]:
        with self._lock:
            return list(self._parts)

    def get(self, held: Held, prefix: Prefix) -> Part | None:
        part = self._parts.get(held)
        return part and replace(part, arrays=select(part.arrays, prefix))
