"""The pointer, retention and the lease, on runs that hold little but their manifests."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from mccr_dist.errors import DamagedFile, HeldBack, InputError, RunTaken
from mccr_dist.operations.retention import remove_old_runs
from mccr_dist.operations.rollback import rollback
from mccr_dist.pipeline.stage import RUN_FILES
from mccr_dist.store import Location, lease
from mccr_dist.store.formats import write_manifest
from mccr_dist.store.lease import leased, state_of
from mccr_dist.store.publishing import publish, published, read_pointer
from mccr_dist.store.runs import all_runs
from tests.store.outputs import finished_runs


@pytest.fixture
def output(tmp_path):
    return Location.of(tmp_path)


def test_of_runs_that_publish_at_once_the_newest_stands(output):
    def attempt(run):
        with suppress(HeldBack):
            publish(run)
            return run.id

    with ThreadPoolExecutor(8) as pool:
        succeeded = sorted(filter(None, pool.map(attempt, finished_runs(output, "abcdefgh"))), reverse=True)
    pointer = (output / "latest.json").read_json()
    assert [pointer["run"], *pointer["history"]] == succeeded and pointer["run"] == "h"


def test_rollback_goes_back_through_the_published_runs_that_are_left(output):
    a, b, _, d, e = finished_runs(output, "abcde")
    for run in (a, b, d, e):
        publish(run)
    b.remove(RUN_FILES)
    assert [rollback(output).id for _ in range(2)] == ["d", "a"]
    with pytest.raises(InputError, match="No earlier published run"):
        rollback(output)
    assert rollback(output, "c").id == "c" and rollback(output).id == "a"


@pytest.mark.parametrize("damage", [Location.remove, lambda file: file.write_bytes(b"l")])
def test_lists_that_are_not_whole_are_never_pointed_at(output, damage):
    a, b = finished_runs(output, "ab")
    publish(a)
    damage(b / "topn/part-00000.parquet")
    for point in (lambda: publish(b), lambda: rollback(output, "b")):
        with pytest.raises(DamagedFile, match="missing or cut short"):
            point()
    assert published(output) == a


def elsewhere(run, age):
    status = {"state": "running", "heartbeat": time.time() - age, "token": "t", "host": "another", "pid": 1}
    write_manifest(run / "status.json", status)


def test_retention_spares_the_published_the_one_before_and_those_in_progress(output):
    runs = dict(zip("abcdefghi", finished_runs(output, "abcdefghi"), strict=True))
    for name in "abc":
        publish(runs[name])
    elsewhere(runs["e"], 600)
    elsewhere(runs["f"], 2 * lease.ABANDONED_SECONDS)
    (runs["g"] / "status.json").write_bytes(b"{")
    with leased(runs["d"]):
        assert remove_old_runs(output, 2, RUN_FILES) == ["a", "f", "g"]
    assert [run.id for run in all_runs(output)] == (output / "runs").children() == list("bcdehi")


def test_retention_spares_a_run_that_a_rollback_has_just_published(output, monkeypatch):
    for run in finished_runs(output, "abc"):
        publish(run)
    monkeypatch.setattr("mccr_dist.operations.retention.state_of", lambda run, *_: rollback(output, "a") and "finished")
    assert remove_old_runs(output, 2, RUN_FILES) == []
    assert published(output).id == "a" and published(output).lists_manifest()


def test_a_rollback_that_retention_overtakes_is_undone(output, monkeypatch):
    for run in finished_runs(output, "abc"):
        publish(run)
    update = type(output).update

    def after_retention(self, change):
        remove_old_runs(output, 2, RUN_FILES)
        return update(self, change)

    monkeypatch.setattr(type(output), "update", after_retention)
    with pytest.raises(InputError, match="just removed run a"):
        rollback(output, "a")
    assert [read_pointer(output)[key] for key in ("run", "history")] == ["c", ["b", "a"]]


def test_a_driver_on_this_machine_holds_its_run_for_as_long_as_it_lives(output):
    (run,) = finished_runs(output, "a")
    with leased(run):
        status = (run / "status.json").read_json()
    assert state_of(run) == "finished" and "host" not in (run / "status.json").read_json()

    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        (run / "status.json").write_json(status | {"pid": other.pid, "heartbeat": time.time()})
        assert state_of(run) == "running"
        with pytest.raises(RunTaken, match=str(other.pid)), leased(run):
            pass
        other.kill()
    assert state_of(run) == "killed"

    # This process, after an attempt that could not record its end.
    (run / "status.json").write_json(status)
    assert status["pid"] == os.getpid() and state_of(run) == "killed"
    with leased(run):
        assert state_of(run) == "running"


def test_a_driver_elsewhere_is_waited_out_unless_its_heart_beats(output, monkeypatch):
    (run,) = finished_runs(output, "a")
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    elsewhere(run, lease.EXPIRY_SECONDS - 0.2)
    with leased(run):
        first = (run / "status.json").read_bytes()
        while (run / "status.json").read_bytes() == first:
            time.sleep(0.01)
        assert json.loads(first)["pid"] == os.getpid()

    elsewhere(run, 0)
    ended = threading.Event()

    def beat():
        while not ended.wait(0.02):
            elsewhere(run, 0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(beat)
        try:
            with pytest.raises(RunTaken, match="on another"), leased(run):
                pass
        finally:
            ended.set()
