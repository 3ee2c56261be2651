"""A cluster with no worker node, under Ray's real autoscaler."""

import json

import pytest

from mccr_dist.engines.ray import env as ray_env
from tests.helpers import synthetic
from tests.services.ray_cluster import autoscaling_cluster
from tests.services.servers import ROOT

JOB = """
import sys
import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from mccr_dist import api

def requested():
    demands = get_cluster_status(address).resource_demands.cluster_constraint_demand
    return sum(one.count for demand in demands for one in demand.bundles_by_count)

def watch(event):
    print(event)
    if "waiting up to" in str(event):
        print("asked for", requested())

address, ratings, output, encoder = sys.argv[1:]
ray.init(address)
job = {"model": {"encoder": encoder}, "train": {"max_steps": 2}, "top_n": 5}
api.run(job, input=ratings, output=output, address=address, workers=2, progress=watch)
print("left", requested())
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("encoder", ["popularity", pytest.param("mccr", marks=pytest.mark.deployment)])
def test_the_cluster_grows_for_a_job_which_publishes_and_withdraws_its_request(tmp_path, encoder):
    synthetic(80, 60, 1200).to_parquet(tmp_path / "ratings.parquet")
    (tmp_path / "growing.py").write_text(JOB)
    with autoscaling_cluster(most_nodes=2) as cluster:
        assert len(cluster.node_ids()) == 1
        arguments = "growing", cluster.gcs, tmp_path / "ratings.parquet", tmp_path / "out", encoder
        variables = ray_env.ANY_CLUSTER | ray_env.LOOPBACK_ONLY | {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
        done = cluster.client(*arguments, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        assert len(cluster.node_ids()) == 3
    assert "has room for 0" in done.stdout and "asked for 2" in done.stdout and "left 0" in done.stdout
    assert json.loads((tmp_path / "out/latest.json").read_text())["run"]
