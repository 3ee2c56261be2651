from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from mccr_dist.monitoring import events
from mccr_dist.monitoring.metrics import GAUGES, LAST_SUCCESS, RunMetrics
from tests.monitoring.whole_run import EVENTS


def after(*run):
    metrics = RunMetrics("shop")
    for event in run:
        metrics.record(event)
    return metrics


def value(metrics, name, **labels):
    return metrics.registry.get_sample_value(name, {"pipeline": "shop", **labels})


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("mccr_stage_duration_seconds", {"stage": "prepare"}, 1.5),
        ("mccr_input_rows", {}, 1000),
        ("mccr_input_rejected_rows", {}, 7),
        ("mccr_input_duplicate_rows", {}, 3),
        ("mccr_train_step", {"rank": "1"}, 5),
        ("mccr_train_step_limit", {}, 400),
        ("mccr_train_loss", {"rank": "1", "term": "bpr"}, 0.7),
        ("mccr_train_examples_per_second", {"rank": "0"}, 300),
        ("mccr_train_examples_per_second", {"rank": "1"}, 100),
        ("mccr_train_sampling_duration_seconds", {"rank": "0"}, 0.25),
        ("mccr_train_validation_ndcg", {}, 0.11),
        ("mccr_train_validation_recall", {}, 0.22),
        ("mccr_checkpoint_version", {}, 2),
        ("mccr_restarts_total", {"component": "workers"}, 1),
        ("mccr_restarts_total", {"component": "parameters"}, 0),
        ("mccr_validation_ndcg", {"system": "popularity", "cutoff": "20"}, 0.05),
        ("mccr_validation_arp", {"system": "model", "cutoff": "20"}, 31),
        ("mccr_validation_coverage_ratio", {"system": "model", "cutoff": "20"}, 0.4),
        ("mccr_outcomes_ndcg", {"system": "trending", "cutoff": "20"}, 0.09),
        ("mccr_outcomes_hit_ratio", {"system": "published", "cutoff": "20"}, 0.2),
        ("mccr_outcomes_ndcg_lead", {"bound": "high"}, -0.01),
        ("mccr_ndcg_trend_ratio", {"source": "validation"}, 0.8),
        ("mccr_recommend_scored_users", {}, 80),
        ("mccr_recommend_fallback_ratio", {}, 0.25),
        ("mccr_check_failed", {"check": "input_size"}, 1),
        ("mccr_check_failed", {"check": "valid_lists"}, 0),
        ("mccr_check_value", {"check": "input_size"}, 0.5),
        ("mccr_check_limit", {"check": "input_size"}, 0.2),
        ("mccr_run_outcome", {"outcome": "published"}, 1),
        ("mccr_run_outcome", {"outcome": "failed"}, 0),
    ],
)
def test_events_become_values(name, labels, expected):
    assert value(after(*EVENTS), name, **labels) == expected


def test_a_whole_run_sets_every_metric_with_bounded_labels():
    assert {type(event) for event in EVENTS} == set(get_args(events.Event))
    metrics = after(*EVENTS)
    metrics.close()
    samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    assert GAUGES.keys() <= {sample.name for sample in samples}
    labels = {label for sample in samples for label in sample.labels}
    assert labels == {
        "pipeline",
        "stage",
        "rank",
        "term",
        "system",
        "cutoff",
        "column",
        "check",
        "outcome",
        "component",
        "bound",
        "source",
    }


def test_what_is_not_known_yet_is_absent():
    metrics = after(events.StageStarted("prepare"), events.RunFinished("failed"))
    assert value(metrics, "mccr_input_rows") is None
    assert value(metrics, LAST_SUCCESS) is None


def test_only_the_running_stage_is_active():
    metrics = after(events.StageStarted("prepare"), events.StageStarted("train"))
    assert [value(metrics, "mccr_stage_active", stage=stage) for stage in ("prepare", "train")] == [0, 1]


def test_restarts_and_notices_are_not_progress():
    metrics = after(events.Restarted("workers"), events.Notice("still waiting"))
    assert value(metrics, "mccr_progress_timestamp_seconds") is None


def test_no_users_and_no_time_divide_nothing():
    metrics = after(events.UsersScored(0, 0, 10), events.StepDone(0, 1, 2, {}, 0, 0, 0))
    assert value(metrics, "mccr_recommend_fallback_ratio") == 0
    assert value(metrics, "mccr_train_examples_per_second", rank="0") is None


def test_threads_lose_no_event():
    metrics = after()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(metrics.record, [events.Restarted("parameters")] * 500))
    assert value(metrics, "mccr_restarts_total", component="parameters") == 500
