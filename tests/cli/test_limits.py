"""The machine's limits on paths and files end in one line, not a traceback."""

import resource

import pytest

LONG = "x" * 300


@pytest.mark.parametrize(
    "line",
    [
        f"run job.yaml --output {LONG}",
        f"run job.yaml --output {'deep/' * 900}",
        f"run job.yaml --input {LONG}",
        f"run job.yaml --set lists.deny_items={LONG}",
        f"run {LONG}.yaml",
        f"inspect {LONG}",
        f"runs {LONG}",
        f"show {LONG} u1",
        f"show . u1 --run-id {LONG}",
        f"rollback . --to {LONG}",
        f"forget {LONG} --user u1",
        f"synth {LONG}.csv",
    ],
    ids=lambda line: line[:30],
)
def test_a_path_that_is_too_long(mccr, tmp_path, line):
    (tmp_path / "runs").mkdir()
    code, _, err = mccr(line)
    assert code == 2 and "too long" in err


def test_a_limit_on_the_size_of_files_stops_a_run_that_then_resumes(mccr, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
    try:
        code, _, err = mccr("run job.yaml --run-id a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert code == 1 and "ulimit -f" in err and not list(tmp_path.rglob("*.partial"))
    assert mccr("run job.yaml --run-id a").code == 0
