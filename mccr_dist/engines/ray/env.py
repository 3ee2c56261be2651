"""The environment in which a Ray started on this machine stays on this machine."""

import os
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# Ray reads these when it is imported.
ANY_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DATA_USE_DATASOURCE_V2": "0",
}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
REAL_HOME = "MCCR_REAL_HOME"


def private_home(folder: Path) -> dict[str, str]:
    """Make `folder` a HOME in which Ray's dashboard process does not ask cloud metadata addresses where it runs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder)}


def for_workers() -> dict[str, str]:
    """Have workers import `worker`, which gives them the real HOME back, for their credentials."""
    values = {"RAY_preload_python_modules": "mccr_dist.engines.ray.worker", REAL_HOME: str(Path.home())}
    root = str(Path(__file__).parents[3])
    if root not in site.getsitepackages():  # a worker gets the driver's import path only later
        values["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    return values


def for_torch() -> dict[str, str]:
    """OpenMP threads that spin while they wait make a step tens of times slower when others want the cores."""
    return {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}


def runtime_env(embedded: bool, more: dict[str, str] | None = None) -> dict[str, dict[str, str]]:
    """For the tasks and the ranks, with `more` variables. Those of an embedded Ray inherit the usual ones."""
    variables = ({} if embedded else for_torch()) | (more or {})
    return {"env_vars": variables} if variables else {}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
