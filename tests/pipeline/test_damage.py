"""Damaged files, rolled-back runs and links in an output folder."""

import json
import shutil
from pathlib import Path

import pytest

from mccr_dist import Recommender
from mccr_dist.errors import DamagedFile, HeldBack, InputError
from mccr_dist.monitoring.events import StageStarted
from tests.pipeline.support import Crash, by_user, crash_at, snapshot

KEEP_ONE = {"retention.keep_runs": 1}


def zero(path, size=4096):
    """Zeros in the middle of a file, which leave its size and its metadata as they were."""
    data = bytearray(path.read_bytes())
    size, start = min(size, len(data) // 10), len(data) // 8
    assert any(data[start : start + size])
    data[start : start + size] = bytes(size)
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name", ["topn/part-00000.parquet", "graph/items.parquet", "graph/edges-00000.safetensors", "graph/manifest.json"]
)
def test_a_damaged_published_run_is_replaced_with_a_warning(second_night, name):
    zero(second_night.path("first", name))
    training = second_night.run("second", **{"train.warm_start": True}).metrics["training"]
    assert second_night.published() == "second" and name in second_night.said(warnings_only=True)
    assert training["warm_from"] == (None if name in ("graph/items.parquet", "graph/manifest.json") else "first")


def test_a_rollback_refuses_damaged_lists_or_passes_over_them(second_night, command):
    night = second_night
    for run_id in ("second", "third"):
        night.refresh(run_id)
    zero(night.path("second", "topn/part-00001.parquet"))
    code, _, error = command("rollback", night.output, "--to", "second")
    assert code == 1 and "fails its checksum" in error and night.published() == "third"
    with pytest.raises(DamagedFile):
        Recommender.load(night.output, "second").recommend(by_user(night.lists()), 1)
    assert command("rollback", night.output)[0] == 0 and night.published() == "first"


def test_damaged_lists_of_the_first_release_are_refused_though_they_have_no_checksum(night, command):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/output", night.output)
    zero(night.path("first", "topn/part-00000.parquet"))
    assert command("rollback", night.output, "--to", "first")[0] == 1 and night.published() == "second"


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("graph/edges-00000.safetensors", "recommend"),
        ("graph/degrees.safetensors", "train"),
        ("graph/users-00001.parquet", "recommend"),
        ("topn/part-00001.parquet", "publish"),
    ],
)
def test_damage_before_a_resume_publishes_nothing(night, name, stage):
    with pytest.raises(Crash):
        night.run("a", crash_at(StageStarted, stage=stage))
    zero(night.path("a", name))
    with pytest.raises(DamagedFile, match=f"{name} fails its checksum"):
        night.run("a", force=True)
    assert not (night.output / "latest.json").exists()


def test_a_run_that_was_rolled_back_says_so_and_needs_force_to_come_back(second_night, command):
    def states():
        shown = [line.split()[2] for line in command("runs", night.output)[1].splitlines()[1:]]
        rows = json.loads(command("runs", night.output, "--json")[1])
        assert [row["rolled_back"] for row in rows] == [state == "rolled_back" for state in shown]
        return shown

    night = second_night
    night.run("second")
    command("rollback", night.output)
    with pytest.raises(HeldBack, match="rolled back to first"):
        night.run("second")
    assert night.published() == "first" and states() == ["published", "rolled_back"]
    night.run("second", force=True)
    assert "rolled back" in night.said(warnings_only=True) and states() == ["finished", "published"]


def test_a_run_id_is_never_taken_for_a_path(second_night, command):
    night = second_night
    night.refresh("second")
    for typed in ("../../out/runs/first", "./first", "..", night.path("first")):
        code, _, error = command("rollback", night.output, "--to", typed)
        assert code == 2 and "is not a run id" in error
    assert command("rollback", night.output, "--to", "first/")[0] == 0 and night.published() == "first"

    pointer = night.output / "latest.json"
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"run": "../../out/runs/first/"}))
    night.refresh("third", **KEEP_ONE)
    assert night.run_ids() == ["first", "third"]


@pytest.mark.parametrize("linked", ["", "topn"])
def test_a_link_out_of_the_output_is_neither_emptied_nor_published(second_night, command, linked):
    night = second_night
    night.refresh("second")
    outside = night.path("first", linked).rename(night.folder / "outside")
    night.path("first", linked).symlink_to(outside)
    before = snapshot(outside)
    code, _, error = command("rollback", night.output, "--to", "first")
    assert code == 2 and "behind a link" in error
    night.refresh("third", **KEEP_ONE)
    if not linked:
        with pytest.raises(InputError, match="is a link"):
            night.run("first")
    assert snapshot(outside) == before


def test_retention_keeps_the_last_good_run_after_latest_json_was_damaged(second_night, command):
    night = second_night
    with pytest.raises(Crash):
        night.run("crashed", crash_at(StageStarted, stage="prepare"))
    zero(night.output / "latest.json")
    night.run("second", **KEEP_ONE)
    assert night.run_ids() == ["first", "second"]
    assert command("rollback", night.output)[0] == 0 and night.published() == "first"
