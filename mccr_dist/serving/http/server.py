"""Listening, and draining on SIGTERM."""

import logging
import signal
import socket
import sys

import uvicorn

from mccr_dist.errors import InputError
from mccr_dist.serving.following import Follower
from mccr_dist.serving.http.app import build_app

DRAIN_SECONDS = 20
# Longer than a load balancer usually keeps an idle connection, so that it is the one to close it.
_KEEP_ALIVE_SECONDS = 75

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Take the port, so that a mistake shows before the run is loaded. Connections are refused until `listen`."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise InputError(
            f"Port {port} of {host} cannot be used ({error.strerror}). Check --host and --port."
        ) from error
    return bound


def listen(follower: Follower, bound: socket.socket, token: str | None) -> None:
    """Answer until SIGTERM, and then finish the requests that have begun."""
    config = uvicorn.Config(
        build_app(follower, token),
        http="h11",  # it bounds the size of a request's head, and httptools does not
        loop="asyncio",
        ws="none",
        lifespan="off",
        access_log=False,  # paths hold users' ids
        log_config=None,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    # Uvicorn raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    bound.listen(config.backlog)
    log.info("serving run %s on %s, port %d", follower.run.id, *bound.getsockname()[:2])
    try:
        uvicorn.Server(config).run([bound])
    finally:
        follower.close()
