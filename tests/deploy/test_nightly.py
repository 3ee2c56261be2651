import pytest

from mccr_dist.config import load_job
from mccr_dist.deploy.nightly import Night, exit_code

UID = "0a1b2c3d-0000-4000-8000-000000000000"


@pytest.mark.parametrize(
    ("job_name", "run_id"),
    [
        ("mccr-nightly-29969400", "nightly-20261225-0200-0a1b2c3d"),
        ("mccr-now", "manual-0a1b2c3d"),
        ("rerun-20261225", "manual-0a1b2c3d"),
    ],
)
def test_the_run_id_follows_the_job_and_not_the_clock(job_name, run_id):
    assert load_job(None, {"run_id": Night(job_name, UID).run_id}).run_id == run_id


@pytest.mark.parametrize(
    ("deployment", "job", "message", "code"),
    [
        ("Initializing", "", "", None),
        ("Running", "FAILED", "Job entrypoint command failed with exit code 2, last", None),
        ("Complete", "SUCCEEDED", "", 0),
        ("Complete", "STOPPED", "", 143),
        ("ValidationFailed", "", "", 2),
        ("Failed", "FAILED", "Job entrypoint command failed with exit code 3. No logs available.", 3),
        ("Failed", "FAILED", "Job entrypoint command failed with exit code -9, last logs:\nexit code 2", 1),
        ("Failed", "RUNNING", "The RayJob has passed the activeDeadlineSeconds.", 1),
    ],
)
def test_the_exit_code_of_a_rayjob(deployment, job, message, code):
    assert exit_code({"status": {"jobDeploymentStatus": deployment, "jobStatus": job, "message": message}}) == code
