"""The training loop under Ray Train, with its events relayed to the driver."""

import secrets
import socket
import tempfile
import threading
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from mccr_dist.errors import MccrError, Stopped, TrainingError
from mccr_dist.monitoring.events import Emit, Event, Notice
from mccr_dist.pipeline.ray_capacity import Placement
from mccr_dist.training.loop import Trainer, TrainingTask
from mccr_dist.training.ranks import Ranks

POLL_SECONDS = 0.5


class _Uplink:
    """A rank's end of the relay. It never waits for the answer to its latest event."""

    def __init__(self, relay: Any) -> None:
        self._relay = relay
        self._answers: list[Any] = []

    def emit(self, event: Event) -> None:
        self._answers = [*self._answers[-1:], self._relay.send.remote(event)]

    def stop_requested(self) -> bool:
        ready, _ = ray.wait(self._answers, timeout=0) if self._answers else ([], [])
        return any(ray.get(ready))

    def flush(self) -> None:
        ray.get(self._answers)


def _train_rank(config: dict[str, Any]) -> None:
    relay, uplink = config["relay"], _Uplink(config["relay"])
    torch.set_num_threads(config["threads"])
    ranks = Ranks.of_process_group(get_device())
    if ray.get(relay.join.remote(ranks.rank)):
        return
    node = ray.get_runtime_context().get_node_id()
    uplink.emit(Notice(f"rank {ranks.rank} of {ranks.size} on {socket.gethostname()}, node {node}, {ranks.device}"))
    try:
        Trainer(config["task"], ranks, uplink.emit, uplink.stop_requested).run()
    except MccrError as error:
        ray.get(relay.fail.remote(error))
        if not isinstance(error, Stopped | TrainingError):
            raise  # the other ranks do not know, and wait for this one until Ray ends them
    uplink.flush()


def fit(task: TrainingTask, placement: Placement, relay: Any, emit: Emit, stop: threading.Event) -> None:
    ended = threading.Event()

    def forward() -> None:
        last = False
        while not last:
            last = ended.wait(POLL_SECONDS)
            for event in ray.get(relay.collect.remote(stop.is_set())):
                emit(event)

    forwarder = threading.Thread(target=forward, name="relay", daemon=True)
    forwarder.start()
    crash: Exception | None = None
    # Checkpoints go to the parameter service, so Ray Train's own folder is mere scratch.
    with tempfile.TemporaryDirectory(prefix="mccr-train-", ignore_cleanup_errors=True) as scratch:
        try:
            _trainer(task, placement, relay, scratch).fit()
        except ray.train.TrainingFailedError as error:
            crash = error
        finally:
            ended.set()
            forwarder.join(timeout=30)
    if failure := ray.get(relay.end.remote()):
        raise failure
    if crash:
        raise MccrError(
            f"Training failed more often than train.max_restarts allows; the same --run-id resumes. {crash}"
        ) from crash


def _trainer(task: TrainingTask, placement: Placement, relay: Any, scratch: str) -> TorchTrainer:
    gpu, restarts = placement.device == "cuda", task.job.train.max_restarts
    return TorchTrainer(
        _train_rank,
        train_loop_config={"task": task, "relay": relay, "threads": placement.threads},
        torch_config=TorchConfig(backend="nccl" if gpu else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=gpu,
            resources_per_worker={"CPU": placement.threads},
            placement_strategy="SPREAD",
        ),
        run_config=ray.train.RunConfig(
            name=f"mccr-{secrets.token_hex(4)}",
            storage_path=scratch,
            failure_config=ray.train.FailureConfig(max_failures=restarts, controller_failure_limit=restarts + 10),
        ),
    )
