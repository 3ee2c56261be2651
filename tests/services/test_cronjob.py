"""The CronJob's own command, with its ServiceAccount's token, against a real API server.

No operator or controller runs, so the tests write a RayJob's status and finish its deletion themselves.
"""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest

from tests.services.kubernetes_api import only, render
from tests.services.servers import wait_for

RUN = "mccr-nightly-run"
SUCCEEDED = {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}
_scheduled_minutes = itertools.count(29_969_400, 24 * 60)  # from 2026-12-25 02:00 UTC


def failed_with(code):
    message = f"Job entrypoint command failed with exit code {code}, last available logs:\nthe cause"
    return {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "reason": "AppFailed", "message": message}


class Pod:
    """The container of a Job's pod, as a process: its command, and its environment from the downward API."""

    def __init__(self, job, account, log):
        template = job["spec"]["template"]
        (container,) = template["spec"]["containers"]
        env = os.environ | {"KUBECONFIG": str(account.config), "POLL_SECONDS": "0.1"}
        for variable in container["env"]:
            field = variable["valueFrom"]["fieldRef"]["fieldPath"]
            label = re.fullmatch(r"metadata\.labels\['(.+)'\]", field)
            fields = {"metadata.namespace": job["metadata"]["namespace"]}
            env[variable["name"]] = template["metadata"]["labels"][label[1]] if label else fields[field]
        command = [sys.executable if word == "python" else word for word in container["command"]]
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def says(self, words):
        wait_for(lambda: words in self.log.read_text() or self.process.poll() is not None, words)
        assert words in self.log.read_text()

    def exit_code(self):
        return self.process.wait(180)


@pytest.fixture(scope="module")
def account(kubectl):
    objects = render("overlays/nightly")
    kubectl("apply", "--server-side", "--filename=-", objects=objects)
    kubectl("create", "secret", "generic", "mccr-s3", "--from-literal=AWS_SECRET_ACCESS_KEY=synthetic")
    pod = only(objects, "CronJob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    account = kubectl.as_service_account(pod["serviceAccountName"])
    wait_for(lambda: account.attempt("get", "rayjob", "mccr-nightly").returncode == 0, "the role to take effect")
    return account


@pytest.fixture
def new_night(kubectl, account):
    def create():
        name = f"mccr-nightly-{next(_scheduled_minutes)}"
        return json.loads(kubectl("create", "job", name, "--from=cronjob/mccr-nightly", "--output=json"))

    return create


@pytest.fixture
def start(kubectl, account, tmp_path):
    pods = []

    def start_pod(job):
        pods.append(Pod(job, account, tmp_path / f"pod-{len(pods)}.log"))
        return pods[-1]

    yield start_pod
    for pod in pods:
        pod.process.kill()
        pod.process.wait()
    kubectl("delete", "rayjob", RUN, "--ignore-not-found", "--wait=false")


def set_status(kubectl, status):
    kubectl("patch", "rayjob", RUN, "--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))


def finish_deletion(kubectl, pod):
    pod.says("waiting for the pods")
    assert kubectl.get("rayjob", RUN)["metadata"]["finalizers"] == ["foregroundDeletion"]
    kubectl("patch", "rayjob", RUN, "--type=merge", "--patch", '{"metadata": {"finalizers": null}}')
    pod.says("created RayJob")


def test_the_command_creates_tonights_rayjob_and_waits_for_it(kubectl, new_night, start):
    job = new_night()
    pod = start(job)
    pod.says("is New")
    template, rayjob = kubectl.get("rayjob", "mccr-nightly"), kubectl.get("rayjob", RUN)
    assert template["spec"]["suspend"]
    entrypoint = rayjob["spec"]["entrypoint"]
    assert re.fullmatch(re.escape(template["spec"]["entrypoint"]) + r" --run-id nightly-\d{8}-0200-\w{8}", entrypoint)
    assert rayjob["spec"] == template["spec"] | {"suspend": False, "entrypoint": entrypoint}
    assert rayjob["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert pod.process.poll() is None
    set_status(kubectl, SUCCEEDED)
    assert pod.exit_code() == 0


def test_a_retry_keeps_the_run_id_and_an_evicted_pod_leaves_the_rayjob_running(kubectl, new_night, start):
    job = new_night()
    evicted = start(job)
    evicted.says("created RayJob")
    first = kubectl.get("rayjob", RUN)
    evicted.process.kill()

    successor = start(job)
    successor.says("is New")
    assert kubectl.get("rayjob", RUN)["metadata"] == first["metadata"]
    set_status(kubectl, failed_with(1))
    assert successor.exit_code() == 1

    retry = start(job)
    finish_deletion(kubectl, retry)
    second = kubectl.get("rayjob", RUN)
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    assert second["spec"] == first["spec"]


@pytest.mark.parametrize("code", [2, 3])
def test_bad_input_and_a_held_back_run_are_not_retried(kubectl, new_night, start, code):
    job = new_night()
    pod = start(job)
    pod.says("created RayJob")
    set_status(kubectl, failed_with(code))
    assert pod.exit_code() == code
    pod.says("the cause")
    (rule,) = (rule for rule in job["spec"]["podFailurePolicy"]["rules"] if rule["action"] == "FailJob")
    assert rule["onExitCodes"]["operator"] == "In"
    assert code in rule["onExitCodes"]["values"]

    ended = kubectl.get("rayjob", RUN)
    assert start(job).exit_code() == code
    assert kubectl.get("rayjob", RUN) == ended


def test_a_second_job_waits_its_turn_and_gets_a_run_id_of_its_own(kubectl, new_night, start):
    first = start(new_night())
    first.says("created RayJob")
    running = kubectl.get("rayjob", RUN)
    second = start(new_night())
    second.says("waiting for another run")
    assert kubectl.get("rayjob", RUN) == running
    set_status(kubectl, SUCCEEDED)
    assert first.exit_code() == 0
    finish_deletion(kubectl, second)
    assert kubectl.get("rayjob", RUN)["spec"]["entrypoint"] != running["spec"]["entrypoint"]


def test_an_account_without_the_role_is_told_so(kubectl, new_night, tmp_path):
    pod = Pod(new_night(), kubectl.as_service_account("mccr-ray"), tmp_path / "pod.log")
    assert pod.exit_code() == 2
    pod.says("Apply the nightly overlay again")
    assert "Traceback" not in pod.log.read_text()


@pytest.mark.parametrize(
    "request_words",
    [
        "get secret mccr-s3",
        "get secrets",
        "get configmaps",
        "get pods",
        "get rayjobs",
        "delete rayjob mccr-nightly",
        "get rayjob mccr-nightly --namespace default",
    ],
)
def test_the_account_can_do_nothing_else(account, request_words):
    assert "Forbidden" in account.attempt(*request_words.split()).stderr
