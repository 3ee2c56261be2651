"""Every use of Ray's private parts. `tests/engines/test_compat.py` fails when a release of Ray changes one."""

from typing import Any


def autoscaler_groups() -> list[Any]:
    """The kinds of node that the cluster may add, each with `resources` and `max_count`."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def started_here() -> bool:
    """Whether this process started the Ray that it is connected to."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()


def stop_log_monitor() -> None:
    """End the log monitor of an embedded Ray, which has no option to leave it out."""
    from ray._private import worker

    worker._global_node.kill_log_monitor(check_alive=False)


class KeepsController:
    """For a Ray Train trainer: keeps its `controller` actor, and leaves Ctrl-C alone, which Ray answers with exit 0."""

    controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        self.controller = controller


class TimedRequests:
    """For the client of the Jobs API, which sets no timeout, and would wait for ever on a head that hangs."""

    def timeout(self, endpoint: str) -> tuple[float, float]:
        raise NotImplementedError

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        response = super()._do_request(method, endpoint, timeout=self.timeout(endpoint), **options)  # type: ignore[misc]
        if response.status_code in (502, 503, 504):  # a proxy in front of a head that is away
            response.raise_for_status()
        return response
