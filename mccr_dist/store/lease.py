"""A run's status file, which also keeps two drivers from working on one run."""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from mccr_dist.errors import DamagedFile, HeldBack, MccrError, RunTaken, Stopped
from mccr_dist.store.formats import FORMAT, read_manifest
from mccr_dist.store.location import Location, to_json
from mccr_dist.store.runs import RunFolder

DRIVER, ERASER = "status.json", "erasing.json"
"""A run's two leases: its driver's, and that of whoever is erasing forgotten users from it."""
HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 45.0
# Retention is more careful than a retry: it also spares a run whose driver has merely lost storage for a while.
ABANDONED_SECONDS = 3600
# A heartbeat or a last word is not worth holding up an exit for.
_BRIEF_RETRY_SECONDS = 3

log = logging.getLogger(__name__)
_held_here: set[str] = set()


def _host() -> str:
    """What process ids are relative to. Containers and cloned machines may share a host name."""
    namespace, boot = Path("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id")
    if not (namespace.exists() and boot.exists()):
        return socket.gethostname()
    return f"{socket.gethostname()}/{boot.read_text()[:8]}/{namespace.stat().st_ino}"


def _status(file: Location) -> dict[str, Any] | None:
    try:
        status = read_manifest(file)
    except DamagedFile:
        return None
    owner = {"host", "pid"} if status and status.get("state") == "running" else set()
    return status if status and status.keys() >= {"state", "heartbeat", "token", *owner} else None


def _is_alive(status: dict[str, Any], expiry: float) -> bool:
    if status["state"] != "running":
        return False
    if status["host"] != _host():
        return time.time() - status["heartbeat"] < expiry
    if status["pid"] == os.getpid():
        return status["token"] in _held_here
    try:
        process = psutil.Process(status["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < status["heartbeat"] + 2
    except psutil.NoSuchProcess:
        return False


def state_of(run: RunFolder, expiry: float = EXPIRY_SECONDS, name: str = DRIVER) -> str:
    """`running`, `finished`, `held_back`, `stopped`, `failed`, or `killed` where the driver died without a word."""
    status = _status(run / name)
    if status is None or (status["state"] == "running" and not _is_alive(status, expiry)):
        return "killed"
    return status["state"]


class Lease:
    def __init__(self, run: RunFolder, name: str = DRIVER) -> None:
        self._run, self._file, self.token = run, run / name, secrets.token_hex(8)

    def acquire(self) -> None:
        """Take the run. A driver on another machine is given until its heartbeat expires to show that it lives."""
        seen = _status(self._file)
        deadline = time.monotonic() + EXPIRY_SECONDS
        if seen and _is_alive(seen, EXPIRY_SECONDS) and seen["host"] != _host():
            log.warning("waiting up to %g s to see whether the driver on %s is alive", EXPIRY_SECONDS, seen["host"])
        while seen and _is_alive(seen, EXPIRY_SECONDS) and time.monotonic() < deadline:
            if seen["host"] == _host() or _status(self._file) != seen:
                raise self._taken(seen)
            time.sleep(HEARTBEAT_SECONDS / 10)
        self._write(self._file, "running", seen["token"] if seen else None)

    def renew(self) -> None:
        """Raises RunTaken where another driver has taken this one for dead."""
        self._write(self._file, "running", self.token)

    def record(self, state: str) -> None:
        """Write the state if that can be done soon."""
        seconds = min(self._file.settings.retry_seconds, _BRIEF_RETRY_SECONDS)
        briefly = replace(self._file, settings=self._file.settings.model_copy(update={"retry_seconds": seconds}))
        try:
            self._write(briefly, state, self.token)
        except (MccrError, OSError) as error:
            log.warning("the run's status could not be written: %s", error)

    def _write(self, file: Location, state: str, holder: str | None) -> None:
        def change(current: bytes | None) -> bytes:
            with suppress(ValueError, KeyError, TypeError):  # a damaged file names no holder
                if (status := json.loads(current or b""))["token"] not in (holder, self.token):
                    raise self._taken(status)
            owner = {"host": _host(), "pid": os.getpid()} if state == "running" else {}
            return to_json({"format": FORMAT, "state": state, "heartbeat": time.time(), "token": self.token, **owner})

        file.update(change)

    def _taken(self, status: dict[str, Any]) -> RunTaken:
        who = f" ({status['pid']} on {status['host'].partition('/')[0]})" if "host" in status else ""
        return RunTaken(f"Another process{who} has taken run {self._run.id}. Wait for it, or use another --run-id.")


@contextmanager
def leased(run: RunFolder, name: str = DRIVER) -> Iterator[Lease]:
    """Hold the run while the block runs, and record how it ended."""
    lease, ended = Lease(run, name), threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            lease.record("running")

    _held_here.add(lease.token)
    try:
        lease.acquire()
        heart = threading.Thread(target=beat, name="heartbeat", daemon=True)
        heart.start()
        state = "finished"
        try:
            yield lease
        except BaseException as error:
            state = {HeldBack: "held_back", Stopped: "stopped", KeyboardInterrupt: "stopped"}.get(type(error), "failed")
            raise
        finally:
            ended.set()
            heart.join()
            lease.record(state)
    finally:
        _held_here.discard(lease.token)
