import gzip
import os
from pathlib import Path

import pytest
import s3fs
import yaml

from tests.services.kubernetes_api import api_server, only, render
from tests.services.minio import Minio
from tests.services.prometheus import Pushgateway
from tests.services.servers import wait_for


def pytest_configure(config):
    config.addinivalue_line("markers", "deployment: builds the image or makes several hosts (make test-deployment)")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.services)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI", "").lower() in ("true", "1"):
        report.outcome = "failed"
        report.longrepr = f"A service test may not be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def minio(minio_server, monkeypatch):
    """MinIO, with its `env` set here and so in child processes. It runs again after a test that stopped it."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in minio_server.env.items():
        monkeypatch.setenv(name, value)
    # A cached client would keep the credentials of an earlier test.
    s3fs.S3FileSystem.clear_instance_cache()
    yield minio_server
    minio_server.start()


@pytest.fixture
def bucket(minio):
    """`s3://NAME` of a new, empty bucket."""
    return minio.new_bucket()


@pytest.fixture(scope="module")
def pushgateway(tmp_path_factory):
    with Pushgateway(tmp_path_factory.mktemp("pushgateway")) as server:
        yield server


@pytest.fixture(scope="session")
def kubectl(shared, tmp_path_factory):
    """An administrator of an API server that has KubeRay's schemas and the manifests' namespace."""
    schemas = [
        yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)
        for path in (shared / "kuberay-crds").glob("*.yaml.gz")
    ]
    with api_server(tmp_path_factory.mktemp("kubernetes")) as admin:
        admin("apply", "--server-side", "--filename=-", objects=[*schemas, only(render("base"), "Namespace")])
        wait_for(lambda: admin.attempt("get", "rayjobs,rayclusters").returncode == 0, "KubeRay's schemas")
        yield admin
