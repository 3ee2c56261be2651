"""The CPU image, built from the real Dockerfile, runs the standalone CronJob's pod on a host with no way out."""

import json
import uuid

import pyarrow.parquet as pq
import pytest
import yaml

from tests.pipeline.support import RATINGS, USERS, by_user, published
from tests.services.hosts import network
from tests.services.image import Image
from tests.services.kubernetes_api import only, render
from tests.services.test_cluster import SMALL

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def net():
    with network() as net:
        yield net


@pytest.fixture(scope="module")
def image(net, tmp_path_factory):
    with Image(tmp_path_factory.mktemp("image")) as image:
        yield image


def test_it_runs_as_its_own_user_with_what_the_pods_call(image, net):
    code = "import deltalake, implicit, os, torch, mccr_dist.deploy.nightly\n"
    code += "print(os.getuid(), os.getgid(), torch.version.cuda)"
    assert net.storage(*image.command("python", "-c", code)).split() == ["1000", "1000", "None"]
    # KubeRay starts Ray in a login shell.
    found = net.storage(*image.command("bash", "-lc", "command -v ray mccr wget start-node.sh; ls ~"))
    assert len(found.split()) == 5 and found.endswith("ray_bootstrap_config.yaml\n")


def test_the_standalone_pod_publishes_and_its_retry_is_the_same_run(image, net, tmp_path):
    objects, uid, pod = render("overlays/standalone"), str(uuid.uuid4()), net.add("pod")
    (container,) = only(objects, "CronJob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    text = only(objects, "ConfigMap")["data"]["job.yaml"]
    job = yaml.safe_load(text)
    pq.write_table(RATINGS, tmp_path / "ratings.parquet")
    for uri in (job["input"], job["output"]):
        net.s3("mkdir", uri.split("/")[2])
    net.s3("put", tmp_path / "ratings.parquet", f"{job['input']}ratings.parquet")

    # The image's user owns only its home, so a closed one stands for the read-only root.
    volumes = [f"{tmp_path / 'home'}:/home/mccr:ro"]
    (tmp_path / "home").mkdir()
    for mount in container["volumeMounts"]:
        (folder := tmp_path / mount["name"]).mkdir()
        folder.chmod(0o777)
        volumes.append(f"{folder}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}")
    (tmp_path / "job/job.yaml").write_text(text)
    words = [word.replace("$(JOB_UID)", uid) for word in container["command"]]
    words += [f"--set={key}={value}" for key, value in (SMALL | {"monitoring.pushgateway": "null"}).items()]
    command = image.command(*words, env=net.minio.env, volumes=volumes)

    first = pod.attempt(*command)
    assert first.returncode == 0, first.stderr
    assert "rank 1 of 2" in first.stderr and "Traceback" not in first.stderr
    net.s3("get", f"{job['output']}/", f"{tmp_path}/fetched/", True)
    run_id, lists = published(tmp_path / "fetched")
    assert run_id == f"nightly-{uid}" and len(by_user(lists)) == USERS
    assert json.loads((tmp_path / f"fetched/runs/{run_id}/metrics.json").read_text())["training"]["steps"] == 6

    again = pod.attempt(*command)
    assert again.returncode == 0 and "train is already done" in again.stderr
