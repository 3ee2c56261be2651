"""A second Ray node on this machine, until SIGTERM. Its argument is the node's parameters, as JSON.

`ray start --address` does not run under the setting that keeps Ray on loopback, so this starts the node as
`ray.cluster_utils` does.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    Node(RayParams(**json.loads(sys.argv[1])), head=False, shutdown_at_exit=True, spawn_reaper=True)
    while True:
        signal.pause()
