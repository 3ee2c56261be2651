"""A run's status file, which also keeps two drivers from working on one run."""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from mccr_dist.errors import HeldBack, InputError, MccrError, Stopped
from mccr_dist.store.formats import FORMAT, read_manifest
from mccr_dist.store.location import to_json
from mccr_dist.store.runs import RunFolder

HEARTBEAT_SECONDS = 10
EXPIRY_SECONDS = 45
# Retention is more careful than a retry: it also spares a run whose driver has merely lost storage for a while.
ABANDONED_SECONDS = 3600

log = logging.getLogger(__name__)


def _host() -> str:
    """What process ids are relative to. Containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _is_alive(status: dict[str, Any], expiry: float) -> bool:
    if status["state"] != "running":
        return False
    if status["host"] != _host():
        return time.time() - status["heartbeat"] < expiry
    try:
        process = psutil.Process(status["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < status["heartbeat"] + 2
    except psutil.NoSuchProcess:
        return False


def state_of(run: RunFolder, expiry: float = EXPIRY_SECONDS) -> str:
    """`running`, `finished`, `held_back`, `stopped`, `failed`, or `killed` where the driver died without a word."""
    status = read_manifest(run / "status.json")
    if status is None or (status["state"] == "running" and not _is_alive(status, expiry)):
        return "killed"
    return status["state"]


class Lease:
    def __init__(self, run: RunFolder) -> None:
        self._run, self._file, self._token = run, run / "status.json", secrets.token_hex(8)

    def acquire(self) -> None:
        """Take the run. A driver on another machine is given until its heartbeat expires to show that it lives."""
        seen = read_manifest(self._file)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while seen and _is_alive(seen, EXPIRY_SECONDS) and time.monotonic() < deadline:
            if seen["host"] == _host() or read_manifest(self._file) != seen:
                raise self._taken()
            time.sleep(1)
        self._write("running", seen["token"] if seen else None)

    def renew(self, state: str = "running") -> None:
        self._write(state, self._token)

    def _write(self, state: str, holder: str | None) -> None:
        def change(current: bytes | None) -> bytes:
            if current and json.loads(current)["token"] not in (holder, self._token):
                raise self._taken()
            owner = {"token": self._token, "host": _host(), "pid": os.getpid()}
            return to_json({"format": FORMAT, "state": state, "heartbeat": time.time(), **owner})

        self._file.update(change)

    def _taken(self) -> InputError:
        return InputError(f"Another process is working on run {self._run.id}. Wait for it, or use another --run-id.")


@contextmanager
def leased(run: RunFolder) -> Iterator[Lease]:
    """Hold the run while the block runs, and record how it ended."""
    lease, ended = Lease(run), threading.Event()
    lease.acquire()

    def record(state: str) -> None:
        try:
            lease.renew(state)
        except (MccrError, OSError) as error:
            log.warning("the run's status could not be written: %s", error)

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            record("running")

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
        record(state)
