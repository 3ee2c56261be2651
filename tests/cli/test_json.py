"""What a scheduler sees."""

import json
from pathlib import Path

import pytest

AIRFLOW_ID = "scheduled__2026-01-05T02:00:00+00:00"


def test_each_ending_of_a_run_under_airflows_id_prints_one_object(mccr):
    def ask(line):
        code, out, _ = mccr(f"{line} --json")
        assert json.loads(out)["exit_code"] == code
        return json.loads(out)

    strict = f"job.yaml --run-id {AIRFLOW_ID} --set checks.min_users=1 --set checks.min_popularity_ratio=1000"
    prepared, held, forced = ask(f"prepare {strict}"), ask(f"run {strict}"), ask(f"run {strict} --force")
    assert [(one["run"], one["exit_code"], one["published"]) for one in (prepared, held, forced)] == [
        (AIRFLOW_ID, 0, False),
        (AIRFLOW_ID, 3, False),
        (AIRFLOW_ID, 0, True),
    ]
    assert prepared["figures"]["ratings"] == 400 and "topn" not in prepared["paths"]
    assert held["failed_checks"] == ["beats_popularity"] and "held back" in held["error"]
    assert held.keys() == forced.keys() and held["figures"]["validation"]["ndcg@20"] > 0
    assert all(Path(forced["paths"][name]).exists() for name in ("topn", "report", "metrics"))
    assert ask("refresh job.yaml")["figures"]["outcomes"]["run"] == AIRFLOW_ID
    assert mccr(f"rollback out --to {AIRFLOW_ID}").code == mccr("show out u1").code == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [("run job.yaml --input lost.csv", "lost.csv"), ("run lost.yaml", "lost.yaml"), ("train --top-n many", "--top-n")],
)
def test_bad_input_prints_the_object_too(mccr, line, cause):
    code, out, err = mccr(f"{line} --json")
    found = json.loads(out)
    assert (code, found["exit_code"], found["published"]) == (2, 2, False) and cause in found["error"]
    assert err
