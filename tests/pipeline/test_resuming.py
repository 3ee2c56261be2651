import json
import os
import shutil
import signal

import pytest

import mccr_dist
from mccr_dist.errors import InputError, RunTaken, Stopped
from mccr_dist.monitoring.events import RunFinished, StageStarted, StepDone
from mccr_dist.store import Location
from mccr_dist.store.lease import state_of
from mccr_dist.store.runs import RunFolder
from tests.helpers import UNDATED
from tests.pipeline.support import RATINGS, Crash, assert_same_weights, crash_at, snapshot


def state(night, run_id):
    return state_of(RunFolder(Location.of(night.output), run_id))


def interrupt(night, step, **changes):
    """End the run `a` after a step, with every checkpoint before it on storage and none of that step."""
    with pytest.raises(Stopped):
        night.run("a", sigterm_at(StepDone, step=step - 1), **changes, **{"checkpoints.keep": 3})
    shutil.rmtree(night.path("a", f"checkpoints/v{step:08}"))


def sigterm_at(kind, **fields):
    def watch(event):
        if isinstance(event, kind) and all(getattr(event, name) == value for name, value in fields.items()):
            os.kill(os.getpid(), signal.SIGTERM)

    return watch


def assert_as_uninterrupted(night, first_night):
    assert_same_weights(night.path("a"), first_night.path("first"))
    assert night.lists().equals(first_night.lists())


@pytest.mark.parametrize(("step", "checkpoint"), [(3, 2), (7, 6), (9, 8)], ids=["selecting", "between", "refitting"])
def test_a_resumed_run_has_the_weights_of_an_uninterrupted_one(night, first_night, step, checkpoint):
    assert first_night.steps()[-1] >= step
    interrupt(night, step)
    assert not (night.output / "latest.json").exists()
    night.run("a")
    assert night.stages() == ["train", "evaluate", "recommend", "publish"]
    assert night.steps() == first_night.steps()[checkpoint:]
    assert_as_uninterrupted(night, first_night)


def test_early_stopping_carries_its_count_over(night):
    settings = UNDATED | {"train": {"max_steps": 50, "min_steps": 0, "patience": 3, "min_gain": 1e9, "refit_share": 0}}
    whole = night.run("whole", **settings).metrics["training"]
    assert whole["steps"] <= 10
    interrupt(night, whole["steps"] - 1, **settings)
    resumed = night.run("a", **settings).metrics["training"]
    assert (resumed["steps"], resumed["best_step"]) == (whole["steps"], whole["best_step"])
    assert [point["ndcg@20"] for point in resumed["curve"]] == [point["ndcg@20"] for point in whole["curve"]]


def test_sigterm_checkpoints_the_step_that_it_reaches(night, first_night):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Stopped, match=r"step 3, which is checkpointed.* --run-id a") as stopped:
        night.run("a", sigterm_at(StepDone, step=2))
    assert stopped.value.exit_code == 143
    assert night.events[-1] == RunFinished("stopped") and state(night, "a") == "stopped"
    assert signal.getsignal(signal.SIGTERM) == handler
    night.run("a")
    assert night.steps()[0] == 4
    assert_as_uninterrupted(night, first_night)


def test_each_stage_can_be_stopped_and_none_is_repeated(night, first_night):
    stages = ["prepare", "train", "evaluate", "recommend", "publish"]
    for index, stage in enumerate(stages):
        with pytest.raises(Stopped):
            night.run("a", sigterm_at(StageStarted, stage=stage))
        assert night.stages() == stages[max(index - 1, 0) : index + 1]
        assert not (night.output / "latest.json").exists()
    night.run("a")
    assert_as_uninterrupted(night, first_night)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("files", "damage", "resumes_at"),
    [
        ("v00000004/*.safetensors", cut_short, 3),
        ("v00000004/*.safetensors", flip_a_bit, 3),
        ("v00000004/manifest.json", cut_short, 3),
        ("*/*.safetensors", os.remove, 1),
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(night, first_night, files, damage, resumes_at):
    interrupt(night, 5)
    for path in night.path("a", "checkpoints").glob(files):
        damage(path)
    night.run("a")
    assert "checkpoint 4 is damaged" in night.said(warnings_only=True)
    assert night.steps()[0] == resumes_at
    assert_as_uninterrupted(night, first_night)


@pytest.fixture
def begun(night):
    """The run `a` has pinned its input, and read none of it."""
    with pytest.raises(Crash):
        night.run("a", crash_at(StageStarted, stage="prepare"))
    assert state(night, "a") == "failed"
    return night


def test_files_added_later_do_not_disturb_a_retry(begun, first_night):
    begun.export(RATINGS.set_column(0, "user_id", [["late"] * len(RATINGS)]), "part-1.parquet")
    assert begun.run("a").metrics["input"]["rows"] == len(RATINGS)
    assert_as_uninterrupted(begun, first_night)


@pytest.mark.parametrize("what", ["changed", "gone"])
def test_a_pinned_file_must_stay_as_it_was(begun, what):
    if what == "changed":
        begun.export(RATINGS[1:])
    else:
        (begun.input / "part-0.parquet").rename(begun.input / "part-9.parquet")
    before = snapshot(begun.output)
    with pytest.raises(InputError, match=rf"part-0\.parquet has {what} since run a started"):
        begun.run("a")
    assert snapshot(begun.output) == before


def test_a_file_that_changes_while_it_is_read_leaves_no_graph(night):
    def touch(event):
        if event == StageStarted("prepare"):
            os.utime(night.input / "part-0.parquet", (1, 1))

    with pytest.raises(InputError, match="has changed"):
        night.run("a", touch)
    assert not night.path("a", "graph").exists()


@pytest.mark.parametrize(("key", "value"), [("seed", 1), ("model.dim", 4), ("top_n", 3), ("train.max_steps", 7)])
def test_changed_settings_are_refused(begun, key, value):
    before = snapshot(begun.output)
    with pytest.raises(InputError, match=rf"{key} was .*, and is now {value}"):
        begun.run("a", **{key: value})
    assert snapshot(begun.output) == before


def test_a_moved_run_resumes_without_its_input_and_with_other_operational_settings(night, first_night):
    interrupt(night, 3)
    shutil.rmtree(night.input)
    moved = night.output.rename(night.folder / "elsewhere")
    night.run("a", output=moved, **{"train.max_restarts": 0, "checkpoints.keep": 3, "storage.retry_seconds": 1})
    assert night.steps()[0] == 3 and not night.output.exists()
    assert_same_weights(moved / "runs/a", first_night.path("first"))


def test_a_new_night_never_resumes_an_old_run(night):
    interrupt(night, 3, force=True)
    result = mccr_dist.run(night.path("a", "job.yaml"), progress=night.events.append)
    assert result.run_id != "a" and night.published() == result.run_id
    assert "resuming" not in night.said() and state(night, "a") == "stopped"
    assert "force: false" in night.path(result.run_id, "job.yaml").read_text()

    before = (night.output / "latest.json").read_bytes()
    night.run(result.run_id)
    assert "nothing new was made" in night.said(warnings_only=True)
    assert (night.output / "latest.json").read_bytes() == before


def test_a_run_has_one_driver_at_a_time(night):
    refused = []

    def intrude(event):
        if event == StageStarted("train"):
            with pytest.raises(RunTaken, match=f"{os.getpid()} on .* has taken run a") as error:
                mccr_dist.run(night.settings(run_id="a"), progress=False)
            refused.append(error.value.exit_code)

    night.run("a", intrude)
    assert refused == [1] and night.published() == "a"


def test_a_driver_that_was_taken_for_dead_goes_no_further(night):
    def take_over(event):
        if event == StageStarted("train"):
            status = night.path("a", "status.json")
            status.write_text(json.dumps(json.loads(status.read_text()) | {"token": "another's"}))

    with pytest.raises(RunTaken):
        night.run("a", take_over)
    assert not night.steps() and "another's" in night.path("a", "status.json").read_text()
