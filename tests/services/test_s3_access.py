"""Roles and policies: MinIO enforces the policy of docs/s3.md, and a server on loopback stands in for the role's."""

import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import pytest
import s3fs

from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import InputError, StorageError
from mccr_dist.store import Location, list_inputs, s3
from tests.pipeline.support import RATINGS, Night, published
from tests.services.servers import ROOT
from tests.services.test_s3 import upload
from tests.services.tripwire import Tripwire


@pytest.fixture
def restricted(minio, bucket, monkeypatch):
    """The product's clients get the documented policy, with one bucket in the place of its two."""
    policy = re.search(r"```json\n(.*?)```", (ROOT / "docs/s3.md").read_text(), re.S)[1]
    policy = re.sub(r":::(ratings|recommendations)", f":::{bucket.removeprefix('s3://')}", policy)
    sts = botocore.session.Session().create_client("sts", endpoint_url=minio.endpoint)
    role = sts.assume_role(RoleArn="arn:minio:iam:::role/nightly", RoleSessionName="nightly", Policy=policy)
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    for variable, field in names.items():
        monkeypatch.setenv(f"AWS_{variable}", role["Credentials"][field])


def test_the_documented_policy_is_enough_for_nights_and_retention(minio, bucket, restricted, tmp_path):
    upload(minio, f"{bucket}/current/a.parquet", RATINGS)
    job = {"input": f"{bucket}/current/", "output": f"{bucket}/top-n", "retention.keep_runs": 1}
    night = Night(tmp_path)
    night.run("a", **job)
    for run_id in "bc":
        night.refresh(run_id, **job)
    assert published(job["output"], minio.fs)[0] == "c"
    assert Location.of(f"{bucket}/top-n/runs").children() == ["b", "c"]
    assert len(list_inputs(Location.of(f"{bucket}/current/*.parquet"))) == 1


def test_a_policy_tells_an_empty_prefix_from_a_forbidden_one(minio, bucket, restricted):
    minio.fs.pipe_file(f"{bucket}/other/a.csv", b"1")
    with pytest.raises(InputError, match="No input file was found"):
        list_inputs(Location.of(f"{bucket}/current"))
    for name in ("other", "other/a.csv"):
        with pytest.raises(InputError, match="was refused"):
            list_inputs(Location.of(f"{bucket}/{name}"))


def test_a_refused_head_is_no_file_only_where_the_listing_lacks_it(minio, bucket):
    minio.fs.pipe({f"{bucket}/closed": b"1", f"{bucket}/latest.json.old": b"1"})
    with Tripwire(minio) as wire:
        folder = Location.of(bucket, StorageSettings(endpoint_url=wire.endpoint))
        wire.hold("HEAD ").answer(403, "")
        assert not (folder / "latest.json").exists()
        wire.hold("HEAD ").answer(403, "")
        with pytest.raises(InputError, match="was refused"):
            (folder / "closed").exists()


def test_a_refused_abort_does_not_hide_a_transient_error(minio, bucket, caplog):
    with Tripwire(minio) as wire:
        wire.hold(r"POST \S*uploadId=").answer(503, "Busy")
        wire.hold(r"DELETE \S*uploadId=").answer(403, "AccessDenied")
        Location.of(f"{bucket}/file", StorageSettings(endpoint_url=wire.endpoint)).write_bytes(bytes(100 << 20))
    assert minio.fs.size(f"{bucket}/file") == 100 << 20
    assert "allow s3:AbortMultipartUpload" in caplog.text


class _Role(BaseHTTPRequestHandler):
    """Answers as an instance's metadata service and as a container's, after `delay()`, with `status()`."""

    def do_GET(self):
        time.sleep(self.server.delay())
        body = b"nightly" if self.path.endswith(("/", "token")) else self.server.credentials
        self.send_response(self.server.status())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def role(minio, bucket, monkeypatch, tmp_path):
    """The only source of credentials. `file` is an object that they can read."""
    minio.fs.pipe_file(f"{bucket}/file", b"read")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Role) as server:
        server.url, server.delay, server.status = f"http://127.0.0.1:{server.server_port}", lambda: 0, lambda: 200
        server.handle_error = lambda *_: None  # a client that gave up
        keys = {"AccessKeyId": minio.access_key, "SecretAccessKey": minio.secret_key}
        server.credentials = json.dumps(keys | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"}).encode()
        server.file = Location.of(f"{bucket}/file", StorageSettings(retry_seconds=5))
        for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_ENDPOINT_URL"]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setattr(s3, "ROLE_PAUSES", (0, 0, 0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


def first(count, value, afterwards):
    values = iter([value] * count)
    return lambda: next(values, afterwards)


def test_an_instance_role_may_take_over_a_second_to_answer(role):
    role.delay = lambda: 1.2
    assert role.file.read_bytes() == b"read"


def test_an_instance_role_that_throttles_is_asked_again(role):
    role.status = first(2, 503, 200)
    assert role.file.read_bytes() == b"read"


def test_an_instance_role_that_never_answers_exits_1_and_is_not_given_up_for_good(role, monkeypatch):
    monkeypatch.setattr(s3, "ROLE_SECONDS", 1)
    monkeypatch.setattr(s3, "ROLE_PAUSES", (0,))
    role.delay = lambda: 3
    with pytest.raises(StorageError, match="instance role did not answer"):
        role.file.read_bytes()
    role.delay = lambda: 0
    assert role.file.read_bytes() == b"read"


def test_an_instance_with_no_role_exits_2(role):
    role.status = lambda: 404
    with pytest.raises(InputError, match="No AWS credentials"):
        role.file.read_bytes()


def test_a_containers_role_is_retried_and_then_named(role, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{role.url}/role")
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    role.status = lambda: 500
    with pytest.raises(StorageError, match="could not be fetched from container-role"):
        Location.of(role.file.uri, StorageSettings(retry_seconds=0)).read_bytes()
    role.status = first(4, 500, 200)  # the client's own three tries, and one more
    assert role.file.read_bytes() == b"read"


def test_a_broken_aws_config_file_is_named(role, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("not a section")
    with pytest.raises(InputError, match=r"AWS client cannot be used .*\.aws/config"):
        role.file.read_bytes()
