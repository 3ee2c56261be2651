"""A head with no CPUs and two workers, each from start-node.sh on a host of its own, from MinIO to MinIO."""

import os
import re
import secrets
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from mccr_dist.config.loading import merge
from mccr_dist.engines.ray import env as ray_env
from tests.pipeline.support import TINY, USERS, Night, by_user, published
from tests.services.faults import ACTOR, PATIENCE, WORKER, title
from tests.services.hosts import network
from tests.services.ray_cluster import FOR_A_BUSY_MACHINE
from tests.services.servers import ROOT, Server, wait_for

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3 * PATIENCE)]

STEPS = 200
LONG = {"train": {"max_steps": STEPS, "min_steps": STEPS, "validate_every": 10, "refit_share": 0.1}}


def start_node(net, host, token, *arguments):
    """The node has none of the variables that keep the other tests' Ray on loopback, or its threads from spinning."""
    unset = [f"--unset={name}" for name in (*ray_env.LOOPBACK_ONLY, *ray_env.ANY_CLUSTER, "OMP_WAIT_POLICY")]
    options = [f"--node-ip-address={host.address}", "--object-store-memory=300000000", "--num-gpus=0"]
    command = host.command("env", *unset, ROOT / "cluster/start-node.sh", *arguments, *options)
    env = {"HOME": str(host.folder), "RAY_TMPDIR": str(net.scratch), "RAY_AUTH_TOKEN": token, "PYTHONUNBUFFERED": "1"}
    env |= net.minio.env | FOR_A_BUSY_MACHINE | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    folder = host.folder / secrets.token_hex(4)
    return Server(command, folder, lambda: "Ray runtime started" in (folder / "server.log").read_text(), env)


def hosts_of(kind, hosts):
    """Where the processes of a kind run, with each one."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            found += [(host.name, process) for host in hosts if title(process).startswith(kind) and host.runs(process)]
    return sorted(found, key=lambda pair: pair[0])


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """One job, which is submitted before the workers are there, and loses one of them in mid-training."""
    local, token = Night(tmp_path_factory.mktemp("hosts")).export(), secrets.token_hex(32)
    with network() as net, ExitStack() as servers:
        hosts = head, first, second = [net.add(name) for name in ("head", "worker-1", "worker-2")]
        net.s3("mkdir", "site")
        net.s3("put", local.input / "part-0.parquet", "site/ratings.parquet")
        job = merge(TINY, LONG, {"input": "s3://site/ratings.parquet", "output": "s3://site/out"})
        (local.folder / "job.yaml").write_text(yaml.safe_dump(job | {"engine": "ray", "workers": 2}))
        servers.enter_context(start_node(net, head, token, "head", "--num-cpus=0", "--dashboard-host=0.0.0.0"))
        words = ["-m", "mccr_dist", "submit", local.folder / "job.yaml", "--address", f"http://{head.address}:8265"]
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        client = Server(net.storage.command(sys.executable, *words), local.folder / "client", lambda: True, env)
        servers.enter_context(client)

        def until(pattern):
            def seen():
                log = client.log.read_text()
                assert not re.search(r"^(Job \S+|mccr): (?!succeeded)", log, re.M), log
                return re.search(pattern, log, re.S)

            wait_for(seen, f"{pattern} in {client.log}", PATIENCE)

        def worker(host):
            return servers.enter_context(start_node(net, host, token, "worker", f"{head.address}:6379", "--num-cpus=1"))

        until("has room for 0; waiting")
        worker(first)
        lost = worker(second)
        until("checkpoint 10 written")
        net.cut(second)
        actors = [name for name, _ in hosts_of(ACTOR, hosts)]
        waiting = [process.environ().get("OMP_WAIT_POLICY") for _, process in hosts_of(WORKER, hosts)]
        until("checkpoint 10 written.*has room for 1; waiting")
        until("restarted the parameter actor")
        moved = [name for name, _ in hosts_of(ACTOR, [head, first])]
        # Ray does not take back a node that it has declared dead, so it is started again, as systemd would.
        lost.stop()
        net.restore(second)
        worker(second)
        until("succeeded, exit code 0")
        net.s3("get", "site/out/", f"{local.folder}/fetched/", True)
    local.run(**LONG)
    lists = by_user(published(local.folder / "fetched")[1])
    log = client.log.read_text()
    return SimpleNamespace(log=log, actors=actors, moved=moved, waiting=waiting, lists=lists, local=local.lists())


def test_the_ranks_meet_although_their_hosts_names_map_to_loopback(night):
    assert sorted(re.findall(r"rank \d of 2 on ([\w-]+)", night.log)) == ["worker-1"] * 2 + ["worker-2"] * 2


def test_the_parameter_actors_are_spread_over_the_workers_and_stay_off_the_head(night):
    assert night.actors == ["worker-1", "worker-2"]
    assert night.moved == ["worker-1", "worker-1"]


def test_the_ranks_threads_do_not_spin(night):
    assert night.waiting == ["PASSIVE", "PASSIVE"]


def test_training_resumes_after_the_cut_and_gives_the_lists_of_one_process(night):
    (step,) = re.findall(r"resuming from the checkpoint of step (\d+)", night.log)
    assert 10 <= int(step) < STEPS
    assert len(night.lists) == USERS
    assert sum(night.lists[user] == items for user, items in by_user(night.local).items()) >= 0.95 * USERS
