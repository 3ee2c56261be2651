"""The engine that prepares on Ray Data, trains on Ray Train, and runs all other work as Ray tasks."""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mccr_dist.config import Job
from mccr_dist.engines.base import machine_memory, usable_gpu_memory
from mccr_dist.engines.ray import capacity
from mccr_dist.engines.ray.actors import ParameterActor, Relay, RemoteHolder
from mccr_dist.engines.ray.capacity import Capacity, Placement, Request, Shortage, wait_for_room
from mccr_dist.engines.ray.tasks import Tasks
from mccr_dist.engines.ray.together import Background, together
from mccr_dist.engines.ray.watchdog import require_alive, vital_processes, watchdog
from mccr_dist.errors import InputError, MccrError
from mccr_dist.monitoring.events import Emit
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.params.service import ParameterService
from mccr_dist.store import Location

if TYPE_CHECKING:
    from mccr_dist.training.task import TrainingTask

T = TypeVar("T")
_NODE_ID = "ray.io/node-id"
_SHARED_BELOW = 0.5
"""Other tasks run beside a rank only while it needs less than this share of a worker's memory."""


class RayEngine:
    def __init__(self, job: Job, emit: Emit, embedded: bool, request: Request) -> None:
        self._job, self._emit, self._embedded, self._request = job, emit, embedded, request
        self._placement, self._gpu_memory = _usable(wait_for_room(job, embedded, emit, request.renew), job)
        self._needs = self._one_task = replace(self._placement, workers=1, threads=1)
        self._shortage, self._looked = Shortage(emit), 0.0
        self.slots = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self._actors: list[Any] = []
        tasks = Tasks(self.device() == "cuda", job.train.max_restarts, embedded, self._spread(1)[0])
        self.map, self.keep, self.scan, self.aside = tasks.map, tasks.keep, tasks.scan, tasks.aside
        self._background = Background([])
        if len(Capacity.of_cluster(embedded).nodes) > 1:
            self._require_shared_paths()

    def together(self, *functions: Callable[[], T]) -> list[T]:
        self._background = Background(self._spread(self.slots))
        return together(self._background, *functions)

    def parameter_service(self, checkpoints: Checkpoints) -> ParameterService:
        self.close()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        restarts = self._job.train.max_restarts
        name = f"relay-{secrets.token_hex(4)}"  # an actor that may restart must not be given a handle
        self._relay = Relay.options(
            name=name, scheduling_strategy=here, max_restarts=restarts, max_task_retries=-1
        ).remote()
        actors = [
            ParameterActor.options(max_restarts=restarts, max_task_retries=-1, **place).remote(
                checkpoints, self._job.checkpoints.keep, name
            )
            for place in self._spread(min(self._job.checkpoints.actors, self._job.workers))
        ]
        self._actors = [self._relay, *actors]
        return ParameterService(checkpoints, [RemoteHolder(actor) for actor in actors])

    def _spread(self, count: int) -> list[dict[str, Any]]:
        """Options that deal actors out to the workers' nodes. Ray's SPREAD passes over an actor that has no CPU."""
        cluster = Capacity.of_cluster(self._embedded)
        hosts = cluster.hosts(self._placement)
        others = [node for node in cluster.nodes if node not in hosts]
        anywhere = {"label_selector": {_NODE_ID: f"!in({','.join(others)})"} if others else {}}
        chosen = [{"label_selector": {_NODE_ID: host}, "fallback_strategy": [anywhere]} for host in hosts]
        return list(itertools.islice(itertools.cycle(chosen or [anywhere]), count))

    def train(self, task: "TrainingTask", stop: threading.Event, memory: float = 0) -> None:
        from mccr_dist.engines.ray.training import fit

        self._needs, self._background.paused = self._placement, memory > self.worker_memory() * _SHARED_BELOW
        try:
            fit(task, self._placement, self._embedded, self._relay, self._emit, stop)
        finally:
            self._needs, self._background.paused = self._one_task, False

    def device(self) -> str:
        return self._placement.device

    def task_device(self) -> str:
        return "cpu"  # as the driver builds them; see `gpu_tasks`

    def worker_memory(self) -> float:
        if self._embedded:
            return machine_memory() / self._job.workers
        return Capacity.of_cluster(self._embedded).worker_memory(self._placement)

    def gpu_memory(self) -> float | None:
        return self._gpu_memory

    def require_room(self) -> None:
        """Raises MccrError where the cluster has long lacked the nodes for what the run is doing."""
        if not self._embedded and time.monotonic() > self._looked + capacity.POLL_SECONDS:
            self._request.renew(self._placement)
            self._shortage.note(Capacity.of_cluster(self._embedded).shortage_now(self._needs))
            self._looked = time.monotonic()

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _require_shared_paths(self) -> None:
        """Every node must see the input and the output, as it does a shared mount."""
        uris = self._job.uris()
        local = {key: Location.of(uris[key]) for key in ("input", "split.validation", "output") if key in uris}
        local = {key: location for key, location in local.items() if location.is_local}
        if not local:
            return
        if "output" in local and self._job.run_id:
            local["output"] = local["output"] / "runs" / self._job.run_id
        look = ray.remote(num_cpus=0)(_unseen)
        looks = [
            look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(local)
            for node in ray.nodes()
            if node["Alive"]
        ]
        for key in (key for keys in ray.get(looks) for key in keys):
            raise InputError(
                f"{key} is the local path {uris[key]}, which not every node of the cluster can see. "
                "Use an s3:// URI, or a folder that all nodes mount."
            )


def _usable(placement: Placement, job: Job) -> tuple[Placement, int | None]:
    """Ray also counts the GPUs that torch cannot use. Returns a GPU's memory too."""
    memory = None if placement.device == "cpu" else ray.get(_gpu_memory.remote())
    if placement.device == "cpu" or memory:
        return placement, memory
    if job.device == "cuda":
        raise InputError(
            "device is cuda, but the workers' torch finds no GPU. Use a CUDA build and a driver that is new enough "
            "for it, or device: auto."
        )
    return replace(placement, device="cpu"), None


_gpu_memory = ray.remote(num_cpus=0, num_gpus=1)(usable_gpu_memory)


def _unseen(locations: dict[str, Location]) -> list[str]:
    return [
        key
        for key, location in locations.items()
        if not location.call(lambda fs, path: fs.exists(path) or fs.glob(path))
    ]


@contextmanager
def ray_engine(job: Job, emit: Emit, embedded: bool) -> Iterator[RayEngine]:
    request = Request()
    try:
        with _watched(RayEngine(job, emit, embedded, request), emit) as engine:
            yield engine
    finally:
        request.release()


@contextmanager
def _watched(engine: RayEngine, emit: Emit) -> Iterator[RayEngine]:
    vital = vital_processes(ray.get_runtime_context().get_node_id())

    def check() -> None:
        require_alive(vital, emit)
        engine.require_room()

    try:
        with watchdog(check):
            yield engine
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise MccrError(
            f"Ray could not finish a task within train.max_restarts ({str(error).splitlines()[0]}). "
            "Look for a node short of memory; the same --run-id resumes."
        ) from error
    finally:
        engine.close()
