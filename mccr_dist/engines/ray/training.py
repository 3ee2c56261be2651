"""The training loop under Ray Train, with its events relayed to the driver."""

import logging
import secrets
import socket
import tempfile
import threading
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

from mccr_dist.engines import trace
from mccr_dist.engines.ray import env as ray_env
from mccr_dist.engines.ray._compat import LeanTrainer
from mccr_dist.engines.ray.backend import ProcessGroupConfig, process_group
from mccr_dist.engines.ray.capacity import Placement
from mccr_dist.errors import MccrError, Stopped, TrainingError
from mccr_dist.monitoring.events import Emit, Event, Notice, StepDone
from mccr_dist.params.ranks import Ranks
from mccr_dist.training.task import TrainingTask, micro_batches

POLL_SECONDS = 0.5
# The watcher is one more process, whose notices the loop has no use for. The controller's every move waits for a check.
_TRAIN_ENVIRONMENT = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


class _Trainer(LeanTrainer, TorchTrainer):
    def end(self) -> None:
        """End it, from any thread. The workers end with their controller."""
        if self.controller is not None:
            ray.kill(self.controller)


class _Uplink:
    """A rank's end of the relay. It never waits for the answer to its latest event."""

    def __init__(self, relay: Any) -> None:
        self._relay = relay
        self._answers: list[Any] = []

    def emit(self, event: Event) -> None:
        if isinstance(event, StepDone):
            trace.mark("rank", rank=event.rank, step=event.step, sampling=event.sampling_seconds)
        self._answers = [*self._answers[-1:], self._relay.send.remote(event)]

    def stop_requested(self) -> bool:
        ready, _ = ray.wait(self._answers, timeout=0) if self._answers else ([], [])
        return any(ray.get(ready))

    def flush(self) -> None:
        ray.get(self._answers)


def _train_rank(config: dict[str, Any]) -> None:
    if ray.get(config["relay"].join.remote(ray.train.get_context().get_world_rank())):
        return
    torch.set_num_threads(config["threads"])
    with process_group(config["backend"]) as device:
        _run_loop(ray.get(config["task"]), Ranks.of_process_group(device), config["relay"])


def _run_loop(task: TrainingTask, ranks: Ranks, relay: Any) -> None:
    from mccr_dist.training.loop import Trainer  # only the ranks need DGL

    uplink = _Uplink(relay)
    node = ray.get_runtime_context().get_node_id()
    uplink.emit(Notice(f"rank {ranks.rank} of {ranks.size} on {socket.gethostname()}, node {node}, {ranks.device}"))
    trace.mark("rank", rank=ranks.rank, pieces=micro_batches(task.job, task.graph.info.shards))
    try:
        Trainer(task, ranks, uplink.emit, uplink.stop_requested).run()
    except MccrError as error:
        ray.get(relay.fail.remote(error))
        if not isinstance(error, Stopped | TrainingError):
            raise  # the other ranks do not know, and wait for this one until Ray ends them
    uplink.flush()
    trace.mark("rank", rank=ranks.rank)


def fit(
    task: TrainingTask, placement: Placement, embedded: bool, relay: Any, emit: Emit, stop: threading.Event
) -> None:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    ended = threading.Event()

    def forward(trainer: _Trainer) -> None:
        last = stepping = False
        while not last:
            last = ended.wait(POLL_SECONDS)
            for event in ray.get(relay.collect.remote(stop.is_set())):
                stepping |= isinstance(event, StepDone)
                emit(event)
            if stop.is_set() and not stepping:  # there is nothing to save, and the workers may be long in coming
                trainer.end()

    crash: Exception | None = None
    # Checkpoints go to the parameter service, so Ray Train's own folder is mere scratch.
    with tempfile.TemporaryDirectory(prefix="mccr-train-", ignore_cleanup_errors=True) as scratch:
        trainer = _trainer(task, placement, embedded, relay, scratch)
        trainer.embedded = embedded
        forwarder = threading.Thread(target=forward, args=(trainer,), name="relay", daemon=True)
        forwarder.start()
        try:
            with ray_env.environment(_TRAIN_ENVIRONMENT):
                trainer.fit()
        except ray.train.TrainingFailedError as error:
            crash = error
        finally:
            trainer.end()
            ended.set()
            forwarder.join(timeout=30)
    if failure := ray.get(relay.end.remote()):
        raise failure
    if crash:
        raise MccrError(
            f"Training failed more often than train.max_restarts allows; the same --run-id resumes. {crash}"
        ) from crash


def _trainer(task: TrainingTask, placement: Placement, embedded: bool, relay: Any, scratch: str) -> _Trainer:
    gpu, restarts = placement.device == "cuda", task.job.train.max_restarts
    backend = "nccl" if gpu else "gloo"
    return _Trainer(
        _train_rank,
        # By reference, so that the controller does not import the task's modules.
        train_loop_config={"task": ray.put(task), "relay": relay, "threads": placement.threads, "backend": backend},
        torch_config=ProcessGroupConfig(backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=gpu,
            resources_per_worker={"CPU": placement.threads},
            placement_strategy="SPREAD",
        ),
        run_config=ray.train.RunConfig(
            name=f"mccr-{secrets.token_hex(4)}",
            storage_path=scratch,
            worker_runtime_env=ray_env.runtime_env(embedded),
            failure_config=ray.train.FailureConfig(max_failures=restarts, controller_failure_limit=restarts + 10),
        ),
    )
