import json
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
import yaml

from mccr_dist.config.checks import CheckSettings
from mccr_dist.errors import HeldBack
from mccr_dist.evaluation.checks import list_faults, run_checks
from mccr_dist.ranking.ranker import Ranker
from tests.pipeline.support import RATINGS, USERS, by_user


def metrics(ndcg=0.2, popularity=0.1, users=200, ratings=1000, faults=None, preset="tuned", split="random"):
    systems = {"model": {"ndcg@20": ndcg}, "popularity": {"ndcg@20": popularity}}
    return {
        "preset": preset,
        "split": split,
        "input": {"ratings": ratings},
        "validation": {"users": users, "systems": systems},
        "lists": {"users": 500, "faults": faults or {}},
    }


@pytest.mark.parametrize(
    ("name", "tonight", "before", "settings", "passed"),
    [
        ("valid_lists", {}, None, {}, True),
        ("valid_lists", {"faults": {"gaps": 1}}, None, {}, False),
        ("valid_lists", {"faults": {"gaps": 1}}, None, {"valid_lists": False}, None),
        ("beats_popularity", {"ndcg": 0.1}, None, {}, True),
        ("beats_popularity", {"ndcg": 0.099}, None, {}, False),
        ("beats_popularity", {"ndcg": 0.099, "users": 199}, None, {}, None),
        ("beats_popularity", {"ndcg": 0.099}, None, {"min_popularity_ratio": 0.9}, True),
        ("beats_popularity", {"ndcg": 0.099}, None, {"min_popularity_ratio": None}, None),
        ("accuracy_held", {"ndcg": 0.171}, {}, {}, True),
        ("accuracy_held", {"ndcg": 0.169}, {}, {}, False),
        ("accuracy_held", {"ndcg": 0.169}, None, {}, None),
        ("accuracy_held", {"ndcg": 0.169, "users": 199}, {}, {}, None),
        ("accuracy_held", {"ndcg": 0.169}, {"users": 199}, {}, None),
        ("accuracy_held", {"ndcg": 0.169}, {"preset": "paper"}, {}, None),
        ("accuracy_held", {"ndcg": 0.169}, {"split": "time"}, {}, None),
        ("accuracy_held", {"ndcg": 0.169}, {}, {"max_accuracy_drop": 0.2}, True),
        ("accuracy_held", {"ndcg": 0.169}, {}, {"max_accuracy_drop": None}, None),
        ("input_size", {"ratings": 800}, {}, {}, True),
        ("input_size", {"ratings": 799}, {"preset": "paper"}, {}, False),
        ("input_size", {"ratings": 799}, None, {}, None),
        ("input_size", {"ratings": 799}, {}, {"max_input_shrink": 0.3}, True),
        ("input_size", {"ratings": 799}, {}, {"max_input_shrink": None}, None),
    ],
)
def test_each_check_at_its_default_limit_and_with_its_setting(name, tonight, before, settings, passed):
    previous = None if before is None else metrics(**before)
    checks = run_checks(metrics(**tonight), previous, CheckSettings(**settings))
    assert checks.pop(name).passed is passed
    assert all(check.passed is not False for check in checks.values())


@pytest.mark.parametrize(
    ("items", "scores", "faults"),
    [
        ([1, 2, 3], [3, 2, 2], []),
        ([1, 2, -1], [3, 2, -np.inf], ["short lists"]),
        ([1, -1, 2], [3, 2, 1], ["short lists", "gaps"]),
        ([1, 0, 3], [3, 2, 1], ["rated items"]),
        ([1, 2, 1], [3, 2, 1], ["repeated items"]),
        ([1, 2, 5], [3, 2, 1], ["filtered items"]),
        ([1, 2, 3], [3, np.nan, 1], ["scores not finite"]),
        ([1, 2, 3], [3, 1, 2], ["scores out of order"]),
    ],
)
def test_what_makes_a_list_invalid(items, scores, faults):
    rated = scipy.sparse.csr_matrix([[1, 0, 0, 0, 0, 0]], dtype=np.float32)
    assert list_faults(np.array([scores], np.float32), np.array([items]), rated, np.arange(5), 3) == Counter(faults)


def test_half_of_yesterdays_input_exits_3_and_publishes_nothing(second_night, command):
    night = second_night.export(RATINGS[::2])
    job, pointer = night.folder / "job.yaml", night.output / "latest.json"
    job.write_text(yaml.safe_dump(night.settings(**{"retention.keep_runs": 1})))
    before = pointer.read_bytes()

    code, result, error = command("run", job, "--run-id", "half")
    assert (code, result) == (3, "")
    assert "input_size: the input has 750 ratings against 1,500" in error and "--run-id half --force" in error
    assert pointer.read_bytes() == before and night.published() == "first"
    assert json.loads(command("runs", night.output, "--json")[1])[-1]["state"] == "held_back"
    assert night.path("half", "report.html").exists()

    code, result, error = command("run", job, "--run-id", "half", "--force")
    assert code == 0 and "train is already done" in error and "publishing by force" in error
    stored = json.loads(night.path("half", "metrics.json").read_text())
    assert night.published() == "half" and stored["forced"] and stored["checks"]["input_size"]["passed"] is False


@pytest.mark.parametrize("damaged", ["metrics.json", "topn/part-00000.parquet"])
def test_damage_to_the_published_run_turns_off_no_check(second_night, damaged):
    second_night.path("first", damaged).write_text("{")
    with pytest.raises(HeldBack, match="input_size"):
        second_night.export(RATINGS[::2]).refresh()


def test_a_model_that_ranks_backwards_fails_both_accuracy_checks_and_invalid_lists_theirs(second_night, monkeypatch):
    personal = Ranker._personal

    def worst_first(ranker, audience, n):
        scores, items = personal(ranker, audience, len(ranker.candidates))
        order = np.argsort(np.where(items < 0, np.inf, scores), axis=1)[:, :n]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)

    monkeypatch.setattr(Ranker, "_personal", worst_first)
    with pytest.raises(HeldBack, match=r"valid_lists: .*scores out of order; beats_popularity: .*; accuracy_held: "):
        second_night.refresh(**{"checks.min_users": 10})
    assert second_night.published() == "first"


def test_how_much_the_lists_changed_is_recorded(second_night, first_night):
    assert json.loads(first_night.path("first", "metrics.json").read_text())["lists"]["change"] is None
    change = second_night.run("second", seed=1).metrics["lists"]["change"]
    old, new = by_user(first_night.lists()), by_user(second_night.lists())
    fresh = sum(len(set(new[user]) - set(old[user])) for user in new)
    assert fresh and change == {"against": "first", "users": USERS, "new_share": fresh / len(second_night.lists())}
