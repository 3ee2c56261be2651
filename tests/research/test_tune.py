import os
import signal

import pytest
import yaml

import mccr_dist
from mccr_dist import InputError, MccrError
from mccr_dist.config import build_job, load_job
from mccr_dist.config.loading import flatten
from mccr_dist.config.presets import PRESETS
from mccr_dist.errors import Stopped
from mccr_dist.monitoring.events import StageStarted
from mccr_dist.pipeline.stages import train
from mccr_dist.research.search import Range, search_space


def tune(job, trials, progress=False, **options):
    return mccr_dist.tune(job, trials=trials, keep=["model.dim"], progress=progress, **options)


def before_training(monkeypatch, trial, action):
    """Have `action` happen as that trial starts to train."""
    real, calls = train.train, []

    def wrapped(*arguments, **options):
        calls.append(None)
        if len(calls) == trial + 1:
            action()
        real(*arguments, **options)

    monkeypatch.setattr(train, "train", wrapped)


def test_the_file_reproduces_the_best_trial_and_the_first_is_the_job(job, tmp_path):
    seen = []
    search = tune(job, 4, seen.append, write=tmp_path / "best.yaml", train={"learning_rate": 0.012345})
    assert seen.count(StageStarted("prepare")) == 1
    assert not (tmp_path / "out").exists() and not any((tmp_path / "tmp").iterdir())
    assert len({str(trial.settings) for trial in search.trials}) == 4
    assert search.best.figures["ndcg@20"] == max(trial.figures["ndcg@20"] for trial in search.trials)

    def ndcg(source, **settings):
        result = mccr_dist.run(source, engine="local", progress=False, **settings)
        return result.metrics["validation"]["systems"]["model"]["ndcg@20"]

    assert ndcg(job, train={"learning_rate": 0.012345}) == search.trials[0].figures["ndcg@20"]
    assert ndcg(tmp_path / "best.yaml") == search.best.figures["ndcg@20"]

    written, usual = flatten(yaml.safe_load((tmp_path / "best.yaml").read_text())), flatten(build_job().model_dump())
    assert [key for key, value in written.items() if usual.get(key) == value] == ["preset"]
    assert written["model.dim"] == 8 and "engine" not in written


def test_a_failed_trial_does_not_end_the_search(job, monkeypatch):
    before_training(monkeypatch, 0, lambda: 1 / 0)
    search = tune(job, 3)
    assert [trial.error for trial in search.trials] == ["ZeroDivisionError: division by zero", None, None]
    assert search.best.number > 0


def test_where_every_trial_fails_there_is_no_file(job, tmp_path):
    with pytest.raises(MccrError, match=r"Every trial failed.*Training needs about"):
        tune(job, 2, write=tmp_path / "best.yaml", train={"memory_gb": 0.001})
    assert not (tmp_path / "best.yaml").exists()


def test_sigterm_ends_the_search_and_leaves_only_the_best_so_far(job, tmp_path, monkeypatch):
    before_training(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        tune(job, 5, write=tmp_path / "best.yaml")
    assert load_job(tmp_path / "best.yaml").train == build_job(job).train
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_the_space_holds_the_jobs_values_and_only_valid_ones(preset):
    job = build_job({"preset": preset, "model.dim": 7, "loss.row_l2": 99, "loss.l2": 0})
    space, own = search_space(job), flatten(job.model_dump())
    assert "loss.l2" not in space and ("item_item.l2" in space) == job.item_item.enabled
    for key, values in space.items():
        ends = (values.low, values.high) if isinstance(values, Range) else values
        assert min(ends) <= own[key] <= max(ends)
        assert all(flatten(build_job({"preset": preset, key: end}).model_dump())[key] == end for end in ends)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "1 or more"),
        ({"parallel": 0}, "1 or more"),
        ({"keep": ["model.dmi"]}, "no setting"),
        ({"keep": ["model", "loss", "train", "item_item"]}, "leaves no setting"),
        ({"engine": "ray", "device": "cuda"}, "--engine local"),
    ],
)
def test_a_bad_search_is_refused(job, options, message):
    with pytest.raises(InputError, match=message):
        mccr_dist.tune(job, progress=False, **options)


def test_the_command_writes_a_file_and_never_replaces_one(mccr, tmp_path):
    code, out, _ = mccr("tune", "--trials", "2", "--keep", "model.dim")
    assert code == 0 and "train.learning_rate" in out and "Wrote tuned.yaml, after 2 trials." in out
    written = (tmp_path / "tuned.yaml").read_text()
    code, _, err = mccr("tune", "--trials", "1")
    assert code == 2 and "give another --write" in err
    assert (tmp_path / "tuned.yaml").read_text() == written


@pytest.mark.services
def test_parallel_trials_on_ray_equal_those_in_process(job, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    on_ray, here = (tune(job, 3, parallel=2, engine=engine).trials for engine in ("ray", "local"))
    assert [trial.settings for trial in on_ray] == [trial.settings for trial in here]
    assert [trial.figures["ndcg@20"] for trial in on_ray] == pytest.approx([trial.figures["ndcg@20"] for trial in here])
    assert not (tmp_path / "out").exists()
