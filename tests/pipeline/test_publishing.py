import json
import shutil

import pytest

import mccr_dist
from mccr_dist.errors import HeldBack, InputError
from mccr_dist.monitoring.events import StageStarted
from tests.pipeline.support import ITEMS, RATINGS, TOP_N, USERS, Crash, Night, by_user, crash_at, snapshot


def test_latest_json_names_every_users_list(first_night):
    pointer = json.loads((first_night.output / "latest.json").read_text())
    assert pointer.items() >= {"format": 1, "run": "first", "topn": "runs/first/topn", "history": []}.items()
    lists, rated = by_user(first_night.lists()), by_user(RATINGS)
    assert len(lists) == USERS
    for user, items in lists.items():
        assert len(set(items) - set(rated[user])) == min(TOP_N, ITEMS - len(rated[user]))


def test_two_runs_at_once_keep_apart_and_the_older_cannot_replace_the_newer(night, first_night, command):
    def overtake(event):
        if event == StageStarted("recommend"):
            Night(night.folder).run("newer", seed=1, **{"retention.keep_runs": 1})

    with pytest.raises(HeldBack, match="newer started later and is published"):
        night.run("older", overtake, force=True)
    assert night.published() == "newer" and not night.lists().equals(first_night.lists())

    assert command("rollback", night.output, "--to", "older")[:2] == (0, "Published run older\n")
    assert night.lists().equals(first_night.lists())


def test_runs_rollback_and_retention(second_night, command):
    night = second_night
    mine = {"notes.txt", "runs/notes.txt", "runs/first/notes.txt", "runs/first/topn/mine.csv", "runs/mine/job.yaml"}
    for name in mine:
        (night.output / name).parent.mkdir(exist_ok=True)
        (night.output / name).write_text("mine")
    shutil.copytree(night.path("first"), night.path("first.backup"))
    backup = snapshot(night.path("first.backup"))
    night.run("second", **{"retention.keep_runs": 1})
    with pytest.raises(Crash):
        night.run("crashed", crash_at(StageStarted, stage="train"))

    listed = json.loads(command("runs", night.output, "--json")[1])
    assert [(row["run"], row["state"], row["done"], row["users"]) for row in listed] == [
        ("first", "finished", "recommend", USERS),
        ("second", "published", "recommend", USERS),
        ("crashed", "failed", "prepare", None),
    ]
    assert [line.split()[0] for line in command("runs", night.output)[1].splitlines()[1:]] == [
        row["run"] for row in listed
    ]

    code, _, error = command("rollback", night.output, "--to", "crashed")
    assert code == 2 and "no run crashed with finished lists" in error and night.published() == "second"

    night.refresh("third")
    assert "removed old runs: first, crashed" in night.said()
    left = snapshot(night.output)
    ours = ("runs/second/", "runs/third/", "runs/first.backup/", "latest.json", ".latest.json.lock")
    assert {name for name in left if not name.startswith(ours)} == mine
    assert snapshot(night.path("first.backup")) == backup

    assert command("rollback", night.output)[0] == 0 and night.published() == "second"
    code, _, error = command("rollback", night.output)
    assert code == 2 and "No earlier published run is left" in error and night.published() == "second"


def test_a_latest_json_that_is_cut_short_is_repaired(second_night, command):
    night, pointer = second_night, second_night.output / "latest.json"
    pointer.write_text('{"format": 1, "ru')
    code, listed, error = command("runs", night.output)
    assert code == 0 and "first" in listed and "mccr rollback OUTPUT --to ID" in error
    assert command("rollback", night.output, "--to", "first")[0] == 0 and night.published() == "first"

    pointer.write_text("{")
    night.run("second", **{"train.warm_start": True})
    assert "starting cold" in night.said(warnings_only=True) and night.published() == "second"


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 7}', "not written by mccr-dist"), ('{"format": 2, "run": "x"}', "has format 2.* Upgrade")],
)
def test_a_latest_json_that_is_not_ours_is_refused_before_any_work(night, content, message):
    night.output.mkdir()
    (night.output / "latest.json").write_text(content)
    with pytest.raises(InputError, match=message):
        night.run()
    assert snapshot(night.output) == {"latest.json": content.encode()}


def test_an_output_inside_the_input_is_not_read_as_ratings(night):
    for run_id in ("a", "b"):
        assert night.run(run_id, output=night.input / "out").metrics["input"]["rows"] == len(RATINGS)


@pytest.mark.parametrize(
    "settings",
    [
        {"input": "s3://KEY:hunter2@ratings/all.csv"},
        {"input": "s3://KEY:hunter2/and+more@ratings/all.csv"},
        {"input": "https://127.0.0.1:1/all.csv?X-Amz-Signature=hunter2"},
        {"output": "s3://KEY:hunter2@lists"},
        {"lists.deny_items": "s3://KEY:hunter2@lists/deny.txt"},
        {"storage.endpoint_url": "http://KEY:hunter2@127.0.0.1:1"},
        {"storage.secret_key": "hunter2"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_secret_in_the_settings_is_refused_and_not_repeated(night, settings):
    with pytest.raises(InputError, match=r"credentials|Unknown setting") as error:
        mccr_dist.run(night.settings(**settings), progress=night.events.append)
    assert "hunter2" not in f"{error.value} {night.events}" and not night.output.exists()


def test_an_output_without_atomic_replacement_is_refused(night):
    with pytest.raises(InputError, match="cannot be replaced atomically"):
        night.run(output="memory://lists")
