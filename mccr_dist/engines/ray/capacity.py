"""Whether a cluster can give a job its workers, so that a job that can never start does not wait for ever."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mccr_dist.config import Job
from mccr_dist.engines.ray._compat import autoscaler_groups
from mccr_dist.errors import InputError

Resources = dict[str, float]


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    device: str


@dataclass(frozen=True)
class Capacity:
    """The live nodes, and the kinds of node that an autoscaler may add, each with its most copies."""

    nodes: list[Resources]
    kinds: list[tuple[Resources, float]]

    @classmethod
    def of_cluster(cls, embedded: bool) -> "Capacity":
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        groups = [] if embedded else autoscaler_groups()
        return cls(
            nodes, [(dict(kind.resources), math.inf if kind.max_count < 0 else kind.max_count) for kind in groups]
        )

    @property
    def may_grow(self) -> bool:
        return sum(count for _, count in self.kinds) > len(self.nodes)

    def most_workers(self, threads: int, gpu: bool) -> float:
        def fit(node: Resources) -> float:
            return min(node.get("CPU", 0) // threads, node.get("GPU", 0) if gpu else math.inf)

        grown = sum(fit(node) * count for node, count in self.kinds if fit(node))
        return max(sum(fit(node) for node in self.nodes), grown)

    def place(self, job: Job, embedded: bool, has_cuda: Callable[[], bool]) -> Placement:
        """`has_cuda` asks torch on a node with a GPU, since Ray also counts those that torch cannot use."""
        shared_out = int(self.nodes[0].get("CPU", 1)) // job.workers if embedded else 1
        threads = job.train.threads or max(shared_out, 1)
        gpu = job.device == "cuda" or (job.device == "auto" and self.most_workers(threads, gpu=True) >= job.workers)
        most = self.most_workers(threads, gpu)
        if most < job.workers:
            each, where = f"{threads} CPU" + " and 1 GPU" * gpu, "this machine" if embedded else "the cluster"
            raise InputError(
                f"The job asks for {job.workers} workers of {each} each, but {where}"
                f" has room for {most:g}. Lower --workers or train.threads{', use device: cpu' * gpu}, or add nodes."
            )
        usable = gpu and has_cuda()
        if job.device == "cuda" and not usable:
            raise InputError("device is cuda, but the workers' torch finds no GPU. Use a CUDA build, or device: auto.")
        return Placement(job.workers, threads, "cuda" if usable else "cpu")
