"""Every use of Ray's private parts. `tests/engines/test_compat.py` fails when a release of Ray changes one."""

import json
import os
import runpy
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mccr_dist.engines.ray import fork_client
from mccr_dist.engines.ray.env import environment


def autoscaler_groups() -> list[Any]:
    """The kinds of node that the cluster may add, each with `resources` and `max_count`."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def started_here() -> bool:
    """Whether this process started the Ray that it is connected to."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()


@contextmanager
def lean_node(fork_server: str | None) -> Iterator[None]:
    """Have `ray.init` fork its workers, and start no autoscaler, dashboard or log monitor. It has no such options."""
    from unittest import mock

    from ray._private.node import Node
    from ray._private.services import get_node

    start_raylet = Node.start_raylet

    def start_patiently(node: Any, *arguments: Any, **options: Any) -> None:
        forking = {fork_client.SERVER: fork_server or "", fork_client.RAY_SCRIPT: node._ray_params.setup_worker_path}
        if fork_server:
            node._ray_params.setup_worker_path = fork_client.__file__
        _settle_agents_ports(node)
        with environment(forking):
            start_raylet(node, *arguments, **options)
        # Ray then gives it 30 s to register, which a busy machine may miss.
        deadline = time.monotonic() + 300
        while not node.dead_processes() and time.monotonic() < deadline:
            with suppress(RuntimeError):
                get_node(node.gcs_address, node._node_id)
                return
            time.sleep(0.2)

    omitted = dict.fromkeys(("start_monitor", "start_api_server", "start_log_monitor"), mock.DEFAULT)
    with (
        mock.patch.multiple(Node, start_raylet=start_patiently, **omitted),
        # The raylet waits for its dashboard agent, which without these dependencies has little to import.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def _settle_agents_ports(node: Any) -> None:
    """The raylet dies where an agent takes 15 s to say which ports it took. -1 is the answer for an unused one."""
    from ray import _raylet as raylet

    for name in (
        raylet.METRICS_AGENT_PORT_NAME,
        raylet.METRICS_EXPORT_PORT_NAME,
        raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ):
        raylet.persist_port(node.get_session_dir_path(), node._node_id, name, -1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        node._ray_params.runtime_env_agent_port = probe.getsockname()[1]


def run_worker(arguments: list[str]) -> None:
    """Do in this process what Ray's `setup_worker.py` does with these arguments."""
    import ray
    from ray._private.workers import setup_worker

    options, rest = setup_worker.parser.parse_known_args(arguments)
    context = json.loads(options.serialized_runtime_env_context or "{}")
    if any(context.get(key) for key in ("command_prefix", "override_worker_entrypoint", "container")):
        os.execv(sys.executable, [sys.executable, setup_worker.__file__, *arguments])
    os.environ.update(context.get("env_vars") or {})
    ray._raylet.Config.initialize("")  # which read the environment when Ray was imported
    sys.argv = rest
    runpy.run_path(rest[0], run_name="__main__")


class LeanTrainer:
    """For a Ray Train trainer: keeps its `controller` actor, and leaves Ctrl-C alone, which Ray answers with exit 0.

    It starts no actor for data sets, of which there are none. On an `embedded` Ray it starts none to clean up
    placement groups either, since that one needs the dashboard.
    """

    controller: Any = None
    embedded = False

    def _register_sigint_handler(self, controller: Any) -> None:
        self.controller = controller

    def _create_default_callbacks(self) -> list[Any]:
        unused = {"DatasetsCallback", *["PlacementGroupCleanerCallback"] * self.embedded}
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in unused]


class TimedRequests:
    """For the client of the Jobs API, which sets no timeout, and would wait for ever on a head that hangs."""

    def timeout(self, endpoint: str) -> tuple[float, float]:
        raise NotImplementedError

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        response = super()._do_request(method, endpoint, timeout=self.timeout(endpoint), **options)  # type: ignore[misc]
        if response.status_code in (502, 503, 504):  # a proxy in front of a head that is away
            response.raise_for_status()
        return response
