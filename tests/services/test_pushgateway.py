import pytest

from mccr_dist.config.monitoring import MonitoringSettings
from mccr_dist.monitoring.events import RowsRead, RunFinished, StageFinished, StageStarted
from mccr_dist.monitoring.prometheus import exporter
from tests.monitoring.whole_run import EVENTS
from tests.services.servers import wait_for

LAST_SUCCESS = "mccr_last_success_timestamp_seconds"


def run(pushgateway, pipeline, events):
    with exporter(MonitoringSettings(pipeline=pipeline, pushgateway=pushgateway.url, push_seconds=90)) as emit:
        for event in events:
            emit(event)


@pytest.mark.parametrize("outcome", ["failed", "held_back", "bad_input", "stopped"])
def test_a_failure_replaces_the_last_run_and_keeps_the_last_success(pushgateway, outcome):
    run(pushgateway, outcome, EVENTS)
    (success,) = pushgateway.values(LAST_SUCCESS, pipeline=outcome)
    assert pushgateway.values("mccr_train_step", pipeline=outcome)

    run(pushgateway, outcome, [StageStarted("prepare"), RowsRead(10, 9, 0), RunFinished(outcome)])
    assert pushgateway.values(LAST_SUCCESS, pipeline=outcome) == [success]
    assert pushgateway.values("mccr_run_outcome", pipeline=outcome, outcome=outcome) == [1]
    assert pushgateway.values("mccr_input_rejected_rows", pipeline=outcome) == [9]
    assert set(pushgateway.values("mccr_stage_active", pipeline=outcome)) == {0}
    assert not pushgateway.values("mccr_train_step", pipeline=outcome)

    run(pushgateway, outcome, EVENTS)
    assert pushgateway.values(LAST_SUCCESS, pipeline=outcome)[0] > success


def test_an_exception_is_pushed_as_a_failure_and_passed_on(pushgateway):
    def crash():
        yield StageStarted("train")
        raise MemoryError

    with pytest.raises(MemoryError):
        run(pushgateway, "crash", crash())
    assert pushgateway.values("mccr_run_outcome", pipeline="crash", outcome="failed") == [1]
    assert not pushgateway.values(LAST_SUCCESS, pipeline="crash")


def test_a_single_stage_leaves_the_last_outcome(pushgateway):
    run(pushgateway, "single", [RunFinished("held_back")])
    run(pushgateway, "single", [StageStarted("evaluate"), StageFinished("evaluate", 4)])
    assert pushgateway.values("mccr_run_outcome", pipeline="single", outcome="held_back") == [1]
    assert pushgateway.values("mccr_stage_duration_seconds", pipeline="single") == [4]


def test_a_run_in_progress_has_a_start_after_the_last_end(pushgateway):
    run(pushgateway, "twice", EVENTS)
    (end,) = pushgateway.values("mccr_run_end_timestamp_seconds", pipeline="twice")
    with exporter(MonitoringSettings(pipeline="twice", pushgateway=pushgateway.url, push_seconds=90)):
        wait_for(lambda: pushgateway.values("mccr_run_start_timestamp_seconds", pipeline="twice")[0] > end, "the start")
        assert pushgateway.values("mccr_run_end_timestamp_seconds", pipeline="twice") == [end]
