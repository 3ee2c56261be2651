"""Whether a cluster can give a job its workers, and where they and the parameter actors go."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mccr_dist.config import Job
from mccr_dist.engines.ray._compat import autoscaler_groups
from mccr_dist.errors import InputError, MccrError
from mccr_dist.monitoring.events import Emit, Notice

Resources = dict[str, float]
WAIT_SECONDS = 600
"""How long a given cluster may lack room. A new pod may have to wait for a machine, and for its image."""
POLL_SECONDS = 1
RENEW_SECONDS = 5


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    device: str

    @property
    def bundles(self) -> list[Resources]:
        return [{"CPU": self.threads} | ({"GPU": 1} if self.device == "cuda" else {})] * self.workers

    def room_on(self, node: Resources) -> float:
        """How many of these workers fit on a node."""
        return min(node.get("CPU", 0) // self.threads, node.get("GPU", 0) if self.device == "cuda" else math.inf)


@dataclass(frozen=True)
class Capacity:
    """The live nodes by id, and the kinds of node that an autoscaler may add, each with its most copies."""

    nodes: dict[str, Resources]
    kinds: list[tuple[Resources, float]]

    @classmethod
    def of_cluster(cls, embedded: bool) -> "Capacity":
        import ray

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        groups = [] if embedded else autoscaler_groups()
        return cls(
            nodes, [(dict(kind.resources), math.inf if kind.max_count < 0 else kind.max_count) for kind in groups]
        )

    def room(self, placement: Placement) -> float:
        """The most workers that the cluster holds, now or once an autoscaler has grown it."""
        grown = sum(each * count for node, count in self.kinds if (each := placement.room_on(node)))
        return max(sum(map(placement.room_on, self.nodes.values())), grown)

    def shortage(self, placement: Placement, where: str = "the cluster") -> str | None:
        if (room := self.room(placement)) >= placement.workers:
            return None
        each = f"{placement.threads} CPU" + " and 1 GPU" * (placement.device == "cuda")
        return f"asks for {placement.workers} workers of {each} each, but {where} has room for {room:g}"

    def shortage_now(self, placement: Placement) -> str | None:
        return Capacity(self.nodes, []).shortage(placement)

    def place(self, job: Job, embedded: bool) -> Placement:
        """Raises InputError where there can never be room. Nodes may yet join a cluster that has no autoscaler."""
        shared_out = sum(int(node.get("CPU", 1)) for node in self.nodes.values()) // job.workers if embedded else 1
        placement = Placement(job.workers, job.train.threads or max(shared_out, 1), "cuda")
        if job.device == "cpu" or (job.device == "auto" and self.shortage(placement)):
            placement = Placement(placement.workers, placement.threads, "cpu")
        shortage = self.shortage(placement, "this machine" if embedded else "the cluster")
        if shortage and (embedded or self.kinds):
            no_gpu = ", use device: cpu" * (placement.device == "cuda")
            raise InputError(f"The job {shortage}. Lower --workers or train.threads{no_gpu}, or add nodes.")
        return placement

    def hosts(self, placement: Placement) -> list[str]:
        """The nodes that have room for a worker; the head, which also runs the driver, last."""
        fitting = (name for name, node in self.nodes.items() if placement.room_on(node))
        return sorted(fitting, key=lambda name: "node:__internal_head__" in self.nodes[name])

    def worker_memory(self, placement: Placement) -> float:
        """The least that a worker gets where they are spread over the largest nodes; unbounded until those are there.

        Ray's `memory` is all of it: KubeRay sets that to the pod's limit, which holds the object store too.
        """
        nodes = sorted((self.nodes[name] for name in self.hosts(placement)), key=lambda node: -node.get("memory", 0))
        seats = [(turn, index) for index, node in enumerate(nodes) for turn in range(int(placement.room_on(node)))]
        if len(seats) < placement.workers:
            return math.inf
        taken = sorted(seats)[: placement.workers]
        return min(nodes[index].get("memory", math.inf) / (turn + 1) for turn, index in taken)


class Shortage:
    """Times how long a cluster has lacked room."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._since: float | None = None

    def note(self, shortage: str | None) -> None:
        """Warn when one begins, and raise MccrError once it has lasted `WAIT_SECONDS`."""
        if shortage is None:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
            self._emit(Notice(f"the job {shortage}; waiting up to {WAIT_SECONDS} s for nodes", warning=True))
        elif time.monotonic() - self._since > WAIT_SECONDS:
            raise MccrError(
                f"The job {shortage} after {WAIT_SECONDS} s. Bring its nodes up, or lower --workers or train.threads; "
                "the same --run-id resumes."
            )


class Request:
    """Asks a cluster's autoscaler for room. A cluster holds one request, which Ray Data and Ray Train overwrite."""

    def __init__(self) -> None:
        self._sent = -math.inf

    def renew(self, placement: Placement) -> None:
        if time.monotonic() > self._sent + RENEW_SECONDS:
            self._send(placement.bundles)

    def release(self) -> None:
        if self._sent > -math.inf:
            self._send([])

    def _send(self, bundles: list[Resources]) -> None:
        import ray
        from ray.autoscaler.sdk import request_resources

        self._sent = time.monotonic()
        with suppress(ray.exceptions.RayError):  # the head is away, which the run's own calls will report
            request_resources(bundles=bundles)


def wait_for_room(job: Job, embedded: bool, emit: Emit, ask: Callable[[Placement], None]) -> Placement:
    """KubeRay submits a job again as soon as a lost head is back, which is before the workers are."""
    timer = Shortage(emit)
    while True:
        capacity = Capacity.of_cluster(embedded)
        placement = capacity.place(job, embedded)
        if not embedded:
            ask(placement)
        if not (shortage := capacity.shortage_now(placement)):
            return placement
        timer.note(shortage)
        time.sleep(POLL_SECONDS)
