"""The controls that the fault tests rely on."""

import os
import subprocess
import sys

import pytest
import requests

from mccr_dist.store import Location
from tests.services.servers import ROOT, answers


def test_minio_keeps_its_objects_through_a_pause_and_a_stop(minio, bucket):
    file = Location.of(bucket) / "kept"
    file.write_bytes(b"whole")
    minio.pause()
    with pytest.raises(requests.ReadTimeout):
        requests.get(minio.endpoint, timeout=(30, 0.5))
    minio.stop()
    assert not answers(f"{minio.endpoint}/minio/health/live")
    minio.start()
    assert file.read_bytes() == b"whole"


@pytest.mark.parametrize(("ci", "exit_code"), [("true", 1), ("", 0)])
def test_a_skip_fails_only_in_ci(tmp_path, ci, exit_code):
    (tmp_path / "test_skips.py").write_text("import pytest\n\ndef test_it():\n    pytest.skip('no server')\n")
    command = [sys.executable, "-m", "pytest", "-rs", "-p", "tests.services.conftest", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert done.returncode == exit_code
    assert "no server" in done.stdout
