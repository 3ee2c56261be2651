"""Fitting the other components while the graph model trains.

The ranks hold the CPUs, but leave them idle while they start and while they wait for each other. So the others' tasks
reserve nothing, which also lets the ranks' placement group through, and run on the workers' nodes at a low priority.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import ray

T = TypeVar("T")
POLL_SECONDS = 0.05
END_SECONDS = 10
"""How long a failed run waits for a thread that is busy outside the engine."""


class Abandoned(BaseException):
    """Ends a thread whose result is no longer wanted. No `except Exception` swallows it."""


class Background:
    """The room that the first function of `together` leaves. A seat runs one task, and is Ray's options for it."""

    def __init__(self, seats: Sequence[dict[str, Any]]) -> None:
        self._seats, self._tasks = seats, dict[int, Any]()
        self._lock = threading.Lock()
        self.first_ended = threading.Event()
        self.abandoned = self.paused = False

    def submit(self, start: Callable[[dict[str, Any]], list[Any]]) -> list[Any] | None:
        """Start a task in the next free seat, and give its references; None once the first function has ended."""
        with self._lock:
            while not self.first_ended.is_set():
                if self.paused:
                    self.first_ended.wait(POLL_SECONDS)
                elif (seat := self._free_seat()) is not None:
                    references = start(self._seats[seat])
                    self._tasks[seat] = references[0]
                    return references
        self._require_wanted()
        return None

    def wait_for_first(self) -> None:
        self.first_ended.wait()
        self._require_wanted()

    def wait_for(self, reference: Any) -> None:
        while not ray.wait([reference], timeout=POLL_SECONDS)[0]:
            self._require_wanted()

    def _free_seat(self) -> int | None:
        if len(self._tasks) < len(self._seats):
            return len(self._tasks)
        done, _ = ray.wait(list(self._tasks.values()), timeout=POLL_SECONDS, fetch_local=False)
        return next((seat for seat, task in self._tasks.items() if task in done), None)

    def _require_wanted(self) -> None:
        if self.abandoned:
            raise Abandoned


current: ContextVar[Background | None] = ContextVar("background", default=None)
"""Set on the threads of `together`."""


def together(background: Background, first: Callable[[], T], *others: Callable[[], T]) -> list[T]:
    """The first function's error comes first. Another's is raised once the first has ended, and so saved its work."""

    def call(function: Callable[[], T], future: Future[T]) -> None:
        current.set(background)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    futures = [Future[T]() for _ in others]
    try:
        for pair in zip(others, futures, strict=True):
            threading.Thread(target=call, args=pair, name="together", daemon=True).start()
        result = first()
        background.first_ended.set()
        for future in wait(futures, return_when="FIRST_EXCEPTION").done:
            future.result()
        return [result, *(future.result() for future in futures)]
    finally:
        background.abandoned = True
        background.first_ended.set()
        wait(futures, END_SECONDS)
