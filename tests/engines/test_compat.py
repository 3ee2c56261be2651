"""Ray's private parts are still as `_compat` uses them, on a real Ray that counts two GPUs which are not there."""

import inspect
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import ray
import torch
from ray.job_submission import JobSubmissionClient
from ray.train.torch import TorchTrainer

from mccr_dist.engines.ray import _compat, cluster, fork_client
from mccr_dist.engines.ray.fork_server import can_fork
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
        patch.setattr(cluster, "_init", lambda **options: init(num_gpus=2, **options))
        with cluster.connected(JOB):
            yield


def test_the_processes_that_a_run_has_no_use_for_are_not_started(embedded_ray):
    lines = " ".join(word for child in psutil.Process().children() for word in child.cmdline()[:3])
    assert "raylet" in lines and "monitor" not in lines and "dashboard" not in lines


@pytest.mark.skipif(not can_fork(), reason="workers are not forked on a machine with a GPU")
def test_workers_are_forked_with_torch_imported_and_their_own_variables(embedded_ray):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"MINE": "1"}})
    def look():
        return "torch" in sys.modules, os.environ["MINE"], os.getppid(), os.getpgid(0) == os.getpid()

    imported, variable, parent, has_own_group = ray.get(look.remote())
    assert (imported, variable, has_own_group) == (True, "1", True)
    server = psutil.Process(parent)
    assert "mccr_dist.engines.ray.fork_server" in server.cmdline()
    assert not any(connection.family != socket.AF_UNIX for connection in server.net_connections("all"))


def test_a_worker_starts_as_rays_own_where_there_is_no_server(tmp_path):
    (tmp_path / "setup.py").write_text("import sys; print(sys.argv[1:])")
    variables = {fork_client.SERVER: str(tmp_path / "gone"), fork_client.RAY_SCRIPT: str(tmp_path / "setup.py")}
    command = [sys.executable, fork_client.__file__, "worker.py", "--id=1"]
    assert subprocess.check_output(command, env=os.environ | variables, text=True) == "['worker.py', '--id=1']\n"


def test_the_trainers_helpers_have_the_names_by_which_they_are_left_out():
    source = inspect.getsource(TorchTrainer._create_default_callbacks)
    assert "DatasetsCallback(" in source and "PlacementGroupCleanerCallback(" in source


def test_only_tasks_that_are_given_a_network_take_a_gpu(embedded_ray, monkeypatch):
    monkeypatch.setattr("mccr_dist.engines.ray.engine.RayEngine.device", lambda self: "cuda")
    with open_engine(JOB, ignore) as engine:

        class Staying(torch.nn.Module):
            def to(self, device):
                return self

        def gpus(item, shared):
            return len(ray.get_gpu_ids())

        assert list(engine.map(gpus, [0, 1], {"model": Staying()})) == [1, 1]
        assert list(engine.map(gpus, [0], torch.ones(1))) == [0]


def test_a_reused_process_is_given_the_gpu_that_ray_assigned_to_each_task(embedded_ray, monkeypatch):
    monkeypatch.setattr("mccr_dist.engines.ray.engine.RayEngine.device", lambda self: "cuda")

    def look(item, device):
        return os.getpid(), device, int(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")

    @ray.remote(num_cpus=0, num_gpus=1)
    class Holder:
        def gpu(self):
            return int(ray.get_gpu_ids()[0])

    with open_engine(JOB, ignore) as engine:
        (first,) = engine.map(look, [0], torch.device("cpu"))
        while ray.available_resources().get("GPU") != 2:
            time.sleep(0.05)
        holders = {ray.get(holder.gpu.remote()): holder for holder in (Holder.remote(), Holder.remote())}
        ray.kill(holders[1 - first[2]])
        (second,) = engine.map(look, [0], torch.device("cpu"))
        ray.kill(holders[first[2]])
    assert first[0] == second[0] and {first[2], second[2]} == {0, 1}
    for _, device, assigned, visible in (first, second):
        assert (device, visible) == (torch.device("cuda", assigned), os.environ.get("CUDA_VISIBLE_DEVICES"))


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
    assert ray.cluster_resources()["GPU"] == 2
    with open_engine(JOB, ignore) as engine:
        assert engine.device() == ("cuda" if torch.cuda.is_available() else "cpu")
