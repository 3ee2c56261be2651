"""What an embedded raylet runs in the place of a worker. It has the fork server make one, and imports next to nothing.

Its arguments are those of Ray's own `setup_worker.py`, which it runs where there is no server.
"""

import json
import os
import socket
import sys
from contextlib import suppress

SERVER, RAY_SCRIPT = "MCCR_FORK_SERVER", "MCCR_RAY_SETUP_WORKER"


def main() -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[SERVER])
        socket.send_fds(server, [b"\n"], [sys.stdout.fileno(), sys.stderr.fileno()])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode())
        server.shutdown(socket.SHUT_WR)
        if server.recv(1):
            return
    os.execv(sys.executable, [sys.executable, os.environ[RAY_SCRIPT], *sys.argv[1:]])


if __name__ == "__main__":
    main()
