"""Joining a Ray cluster, or starting one inside this process."""

import importlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mccr_dist.config import Job
from mccr_dist.engines.base import machine_memory
from mccr_dist.engines.ray import env as ray_env
from mccr_dist.engines.ray._compat import lean_node, started_here
from mccr_dist.engines.ray.fork_server import JOB_MODULES, can_fork, fork_server
from mccr_dist.errors import InputError, MccrError

# Edges travel through storage, so the object store holds little more than a copy of the model.
OBJECT_STORE_SHARE = 0.15
_EMBEDDED = {
    # On a busy machine Ray's workers hardly run at their default, lowered priority, and are killed if slow to start.
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    # Unless it is forked, a task's process takes seconds to start, so it outlasts a short training.
    "RAY_idle_worker_killing_time_threshold_ms": "90000",
    # `ray.init` would wait for the first workers, and the driver has imports of its own to do meanwhile.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    # Only the dashboard reads these reports, which keep every process a little busy.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}
# Embedded Ray's token. It is one per process, because Ray reads it only once.
_TOKEN = secrets.token_hex(32)


@contextmanager
def connected(job: Job) -> Iterator[bool]:
    """Connect to Ray for the block; yields whether Ray is embedded. A connection that the caller made is kept."""
    if sys.modules.get("ray") and sys.modules["ray"].is_initialized():
        yield started_here()
        return
    address = job.address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        settings = ray_env.ANY_CLUSTER | ({} if address else ray_env.LOOPBACK_ONLY)
        if not address and not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            settings["RAY_AUTH_TOKEN"] = _TOKEN
        stack.enter_context(ray_env.environment(settings))
        try:
            import ray
        except ModuleNotFoundError as error:
            raise InputError("Ray is not installed. Install it, or use --engine local.") from error
        # ray.init takes SIGTERM for itself, and the run needs it to checkpoint.
        handler = signal.getsignal(signal.SIGTERM)
        if address:
            _require_reachable(address)
            stack.callback(ray.shutdown)
            _init(address=address)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mccr-", ignore_cleanup_errors=True)))
            own = ray_env.for_workers() | ray_env.for_torch() | ray_env.private_home(folder / "home") | _EMBEDDED
            server = stack.enter_context(fork_server(own, job.workers)) if can_fork() else None
            stack.callback(ray.shutdown)
            with ray_env.environment(own), lean_node(server):
                _start_embedded(folder)
            for name in (*JOB_MODULES, "mccr_dist.pipeline.stages.publish"):  # while the workers do the same
                importlib.import_module(name)
            ray.get(ray.remote(num_cpus=0)(lambda: None).remote())  # so that their imports count in no stage's time
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
        yield not address


def _init(**options: Any) -> None:
    import ray

    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except ConnectionError as error:
        raise MccrError(f"Ray cannot be reached ({error}). Check --address, or leave it out to embed Ray.") from error
    except Exception as error:
        if "timed out during startup" not in str(error):
            raise
        raise MccrError(
            "Ray's raylet did not start. Look for a lack of CPU or memory, and run the command again."
        ) from error


def _start_embedded(folder: Path) -> None:
    """The wait for Ray's processes is used to import torch, which later stages need."""
    short_enough = len(str(folder)) <= 35  # a socket's whole path must fit in 107 bytes
    with ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(importlib.import_module, "torch")
        _init(
            address="local",
            include_dashboard=False,
            object_store_memory=min(int(machine_memory() * OBJECT_STORE_SHARE), 16 << 30),
            _temp_dir=str(folder if short_enough else Path("/tmp", f"mccr-ray-{os.getuid()}")),
        )


def _require_reachable(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdigit() or "://" in address:
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise MccrError(f"No Ray cluster answers at {address} ({error}). Check --address.") from error
