"""Ray's private parts are still as `_compat` uses them, on a real Ray that counts a GPU which is not there."""

import inspect
import os

import psutil
import pytest
import ray
import torch
from ray.job_submission import JobSubmissionClient
from ray.train.torch import TorchTrainer

from mccr_dist.engines.ray import _compat, cluster
from mccr_dist.engines.ray.watchdog import vital_processes
from mccr_dist.engines.start import open_engine
from mccr_dist.monitoring.events import ignore
from tests.helpers import small_job

JOB = small_job({"engine": "ray", "device": "auto"})


@pytest.fixture(scope="module")
def embedded_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        init = cluster._init
        patch.setattr(cluster, "_init", lambda **options: init(num_gpus=1, **options))
        with cluster.connected(JOB):
            yield


def test_the_log_monitor_is_stopped(embedded_ray):
    lines = [" ".join(child.cmdline()) for child in psutil.Process(os.getpid()).children()]
    assert any("raylet" in line for line in lines) and not any("log_monitor" in line for line in lines)


def test_a_ray_that_this_process_started_is_known(embedded_ray):
    assert _compat.started_here()
    assert vital_processes(ray.get_runtime_context().get_node_id()).keys() == {"raylet", "gcs_server"}


def test_the_autoscalers_groups_can_be_read(embedded_ray):
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    assert _compat.autoscaler_groups() == []
    assert "node_group_configs" in ClusterConfig.DESCRIPTOR.fields_by_name
    assert {"resources", "max_count"} <= set(NodeGroupConfig.DESCRIPTOR.fields_by_name)


def test_the_trainer_hands_its_controller_to_the_hook():
    assert list(inspect.signature(TorchTrainer._register_sigint_handler).parameters) == ["self", "controller"]
    assert "self._register_sigint_handler(controller)" in inspect.getsource(TorchTrainer.__mro__[1])


def test_the_jobs_client_sends_its_requests_through_the_hook():
    assert list(inspect.signature(JobSubmissionClient._do_request).parameters)[:3] == ["self", "method", "endpoint"]
    assert "self._do_request(" in inspect.getsource(JobSubmissionClient.submit_job)


def test_auto_asks_torch_on_the_worker(embedded_ray):
    assert ray.cluster_resources()["GPU"] == 1
    with open_engine(JOB, ignore) as engine:
        assert engine.device() == ("cuda" if torch.cuda.is_available() else "cpu")
