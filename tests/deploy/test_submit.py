"""What `mccr submit` does without a cluster. tests/services/test_cluster.py has one."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mccr_dist.cli.submit import submit
from mccr_dist.errors import InputError, MccrError
from tests.services.servers import free_port

GREETING = (200, {"ray_version": "2.61.0"})


@pytest.fixture
def jobs_api(monkeypatch):
    from mccr_dist.deploy import submit as module

    monkeypatch.setattr("ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {})
    monkeypatch.setattr(module, "_POLL_SECONDS", 0.01)
    return module


@pytest.fixture
def nowhere():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def job_file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("input: s3://ratings/all\noutput: s3://lists/all\n")
    return str(path)


@contextmanager
def server(answer):
    """Yields the URL of a server that gives `answer(path)`: a status, and text or JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def job_info(status, **more):
    return 200, {"type": "SUBMISSION", "entrypoint": "mccr run job.yaml", "status": status, **more}


@pytest.mark.parametrize(
    "setting", ["input=ratings.csv", "output=/data/lists", "output=file:///data/lists", "lists.deny_items=deny.txt"]
)
def test_a_local_path_is_refused_before_the_cluster_is_asked(job_file, nowhere, setting):
    with pytest.raises(InputError, match=f"^{setting.partition('=')[0]} is the local path .* s3://"):
        submit(job_file, nowhere, settings=[setting])


def test_shared_paths_must_be_absolute(jobs_api, job_file, nowhere):
    with pytest.raises(InputError, match="output is the local path"):
        submit(job_file, nowhere, settings=["output=lists"], shared_paths=True)
    with pytest.raises(jobs_api.Unreachable):
        submit(job_file, nowhere, settings=["output=/data/lists"], shared_paths=True)


def test_incomplete_requests_are_refused(job_file, nowhere):
    with pytest.raises(InputError, match="has no output"):
        submit(job_file, nowhere, settings=["output=null"])
    with pytest.raises(InputError, match="--address"):
        submit(job_file)
    with pytest.raises(InputError, match="exactly one"):
        submit(job_file, nowhere, stop="raysubmit_1")


@pytest.mark.parametrize("address", ["auto", "127.0.0.1:6379", "ray://127.0.0.1:10001", "http://127.0.0.1:port"])
def test_only_a_dashboard_address_is_taken(job_file, address):
    with pytest.raises(InputError, match="http://HEAD:8265"):
        submit(job_file, address)


def test_a_head_that_hangs_is_unreachable(jobs_api, job_file, monkeypatch):
    monkeypatch.setattr(jobs_api, "_GREETING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(MccrError, match="No Ray cluster answers"):
        submit(job_file, f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("answer", [(200, "<html></html>"), (200, {}), (404, "")])
def test_another_kind_of_server_is_named_as_such(jobs_api, job_file, answer):
    with server(lambda _: answer) as url, pytest.raises(InputError, match="not a Ray dashboard"):
        submit(job_file, url)


@pytest.mark.parametrize(
    ("info", "line"),
    [
        (job_info("PENDING"), "pending"),
        (job_info("FAILED", driver_exit_code=3), "failed, exit code 3"),
        (job_info("FAILED", driver_exit_code=-15), "failed, exit code 143"),
        (job_info("FAILED", driver_exit_code=-9, message="killed\nthe log"), "failed, exit code 1. killed"),
        (job_info("FAILED", message="the node died"), "failed, exit code 1. the node died"),
        (job_info("FAILED", driver_exit_code=127), "failed, exit code 1. The head has no `mccr` on its PATH."),
    ],
)
def test_status_asks_the_given_address_whatever_ray_address_says(jobs_api, nowhere, monkeypatch, capsys, info, line):
    monkeypatch.setenv("RAY_ADDRESS", nowhere)
    with server(lambda path: GREETING if path == "/api/version" else info) as url:
        submit(address=url, status="job")
    assert capsys.readouterr().out.startswith(line)


def test_following_rides_out_an_outage_but_not_for_ever(jobs_api):
    states = iter([job_info("RUNNING"), (503, ""), (503, ""), job_info("SUCCEEDED")])
    fixed = {
        "/api/version": GREETING,
        "/api/jobs/job/logs": (200, {"logs": "all"}),
        "/api/jobs/job/logs/tail": (503, ""),
    }
    written = []
    with server(lambda path: fixed.get(path) or next(states, (503, ""))) as url:
        cluster = jobs_api.Cluster(url)
        assert cluster.follow("job", written.append).exit_code == 0
        assert written == ["all"]
        with pytest.raises(MccrError, match="follow it with --logs job"):
            cluster.follow("job", written.append, patience=0)
