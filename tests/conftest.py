import os
from pathlib import Path

import pytest

from mccr_dist.pipeline import ray_env

os.environ.update(ray_env.ANY_CLUSTER | ray_env.LOOPBACK_ONLY, AWS_EC2_METADATA_DISABLED="true")
# Read when torch is imported. Threads that spin while they wait starve the other processes of a test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def shared():
    """The reference folder beside the checkout: real ratings, sample inputs and KubeRay's schemas."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder
