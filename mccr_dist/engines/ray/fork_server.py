"""One process that imports the job's libraries, and from which every worker of an embedded Ray is forked.

A run has a dozen tasks and actors, each of which would otherwise spend seconds on importing Ray, pandas and torch.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mccr_dist.engines.ray import _compat

# None of these may start a thread pool or a connection, which a fork would not inherit whole.
JOB_MODULES = (
    "mccr_dist.engines.ray.engine",
    "mccr_dist.engines.ray.data",
    "mccr_dist.engines.ray.training",
    *(f"mccr_dist.pipeline.stages.{stage}" for stage in ("prepare", "train", "evaluate", "recommend")),
    "mccr_dist.models.default",
    "mccr_dist.models.mccr.encoder",
)
"""What the driver and the workers both need."""


def can_fork() -> bool:
    """CUDA does not survive a fork, and a library may touch it when it is imported."""
    return sys.platform == "linux" and not any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg"))


@contextmanager
def fork_server(environment: dict[str, str], workers: int) -> Iterator[str]:
    """Run the server for the block; yields its socket's path. Requests wait there until the imports are done."""
    modules = ["mccr_dist.engines.ray.worker", *JOB_MODULES, "mccr_dist.training.loop"]
    modules += ["torch._dynamo"] * (workers > 1)  # which DDP imports when it is first used
    # In /tmp, since a socket's path must be short. Only this user may enter the folder.
    with tempfile.TemporaryDirectory(prefix="mccr-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := f"{folder}/fork")
            listener.listen(socket.SOMAXCONN)
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                # Ray would give a task one thread, but a library reads that when it is imported.
                env={"OMP_NUM_THREADS": "1"} | os.environ | environment,
                process_group=0,
            )
        with server:
            try:
                yield path
            finally:
                server.kill()


def _next_child(listener: socket.socket) -> socket.socket:
    """Fork for each request, until the driver's end of stdin closes. Returns only in a child, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        request, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return request
        request.close()
    sys.exit()


def _take_over(request: socket.socket) -> list[str]:
    """Take on the output and the environment of the client, and return its arguments."""
    os.setpgid(0, 0)  # the raylet ends a worker's whole group
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # as the raylet does, so that it outlives its workers
    with request, request.makefile("rb") as stream:
        for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), *socket.recv_fds(request, 1, 2)[1]]):
            os.dup2(source, target)
            os.close(source)
        arguments, environment = json.load(stream)
        os.environ.update(environment, HOME=os.environ["HOME"])
        request.sendall(b"\n")
    return arguments


def main() -> None:
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    importlib.import_module("numba").njit(lambda: 0)()  # Numba sets itself up at its first call, even a cached one
    gc.freeze()  # a collection would write to every object, and so copy the pages that the forks share
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        request = _next_child(listener)
    _compat.run_worker(_take_over(request))


if __name__ == "__main__":
    main()
