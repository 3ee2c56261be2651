import json
import shutil
import uuid
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import mccr_dist
from mccr_dist import Recommender
from mccr_dist.errors import DamagedFile, InputError, MccrError
from mccr_dist.monitoring.events import StageStarted
from mccr_dist.operations.erasing import _without
from mccr_dist.operations.forgetting import forget
from mccr_dist.store import Location
from mccr_dist.store.scratch import scratch_folder
from tests.helpers import assert_same_lists
from tests.pipeline.support import ITEMS, RATINGS, Crash, Night, by_user, crash_at, snapshot

USER = "erase-me@example.org"
THEIRS = RATINGS.filter(pc.field("user_id") == "u3")
EXPORT = RATINGS.set_column(0, "user_id", pc.replace_substring_regex(RATINGS["user_id"], "^u3$", USER))


def holders(output, user=USER):
    """The files that hold the id, in their bytes or anywhere in a decoded table. Hidden ones are searched too."""
    found = [name for name, content in snapshot(output).items() if user.encode() in content]
    tables = (path for path in output.rglob("*.parquet") if user in repr(pq.read_table(path).to_pydict()))
    return sorted({*found, *(str(path.relative_to(output)) for path in tables)})


def others(table, user=USER):
    return table.filter(pc.field("user_id") != user)


def stored_ratings(folder):
    return sum(len(safetensors.numpy.load_file(file)["user"]) for file in folder.glob("graph/edges-*"))


@pytest.fixture(scope="module")
def two_nights(tmp_path_factory):
    night = Night(tmp_path_factory.mktemp("two")).export(EXPORT)
    night.run("first")
    night.refresh("second")
    return night


@pytest.fixture
def night(tmp_path, two_nights):
    shutil.copytree(two_nights.output, tmp_path / "out")
    return Night(tmp_path).export(EXPORT)


def test_the_user_is_in_no_file_and_every_other_list_is_unchanged(night, command):
    with pytest.raises(Crash):
        night.run("unfinished", crash_at(StageStarted, stage="train"))
    shutil.copytree(night.path("first"), night.path("first.backup"))
    night.path("unfinished", "scratch").mkdir(exist_ok=True)
    pq.write_table(EXPORT, night.path("unfinished", "scratch/read-00000-00000.parquet"))
    night.path("first", "topn/.part-00000.parquet.0123abcd.partial").write_text(USER)
    before = night.lists()
    assert USER in by_user(before) and len(holders(night.output)) >= 9

    code, said, _ = command("forget", night.output, "--user", USER)
    assert (code, said) == (0, "Erased 1 users; 4 runs are free of all those named.\n")
    assert holders(night.output) == [] and night.lists().equals(others(before))
    assert stored_ratings(night.path("second")) == len(RATINGS) - len(THEIRS)
    assert night.path("second", "report.html").exists()
    assert "has no ratings" in command("show", night.output, USER)[2]
    longer = Recommender.load(night.output).recommend([USER, "", "u4"], ITEMS, unknown_users="skip")
    assert set(by_user(longer)) == {"u4"}

    assert command("rollback", night.output)[0] == 0 and night.lists().equals(others(before))
    night.run("unfinished")
    assert holders(night.output) == [] and by_user(night.lists()).keys() == by_user(others(before)).keys()


def test_later_runs_are_as_if_the_user_had_never_rated(night, tmp_path):
    forget(night.output, USER)
    (users := tmp_path / "users.txt").write_text("\n".join(by_user(EXPORT)))
    night.run("third", lists={"users": users})
    assert "1 forgotten users" in night.said(warnings_only=True) and holders(night.output) == []
    without = Night(tmp_path / "without").export(others(EXPORT))
    without.run()
    assert_same_lists(night.lists(), without.lists())


def test_a_warm_start_of_a_vector_per_user_still_matches_the_others(tmp_path):
    night, settings = Night(tmp_path).export(EXPORT), {"model.encoder": "lightgcn", "train.warm_start": True}
    night.run("cold", **settings)
    forget(night.output, [USER, "u4"])
    metrics = night.run("warm", **settings).metrics
    assert metrics["training"]["warm_from"] == "cold" and metrics["lists"]["change"]["new_share"] < 0.3
    assert holders(night.output) == []


@pytest.mark.parametrize("writes", (0, 1, 3, 7, 9))
def test_an_interrupted_forget_leaves_whole_lists_and_no_way_to_bring_the_user_back(
    night, command, monkeypatch, writes
):
    before, write, left = night.lists(), Location.write_bytes, iter(range(writes))

    def dying(self, data):
        if next(left, None) is None:
            raise Crash
        write(self, data)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Location, "write_bytes", dying)
        forget(night.output, USER)
    assert others(pq.read_table(night.path("second", "topn"))).equals(others(before))
    assert command("rollback", night.output)[0] == 0 and night.lists().equals(others(before))
    forget(night.output, USER)
    assert command("rollback", night.output, "--to", "second")[0] == 0 and night.lists().equals(others(before))
    assert holders(night.output) == []


def test_a_run_in_progress_erases_the_user_itself_before_it_publishes(night):
    def meanwhile(event):
        if event == StageStarted("recommend"):
            with pytest.raises(MccrError, match=r"2 of 3 runs.* third is in progress"):
                forget(night.output, USER)

    night.run("third", meanwhile)
    assert night.published() == "third" and holders(night.output) == []


def test_a_reason_or_a_warning_that_quotes_the_id_goes_too(tmp_path):
    frame = RATINGS.to_pandas().astype({"overall": str})
    frame.loc[frame.index[::4], "user_id"], frame.loc[1, "overall"], frame.loc[2, "overall"] = USER, USER, "other"
    frame.loc[frame.index[::4], "item_id"] = [f"new {number}" for number in range(len(frame[::4]))]
    night = Night(tmp_path).export(pa.Table.from_pandas(frame))
    night.run("a")
    assert {name.split("/")[2] for name in holders(night.output)} >= {"rejected", "metrics.json", "report.html"}
    forget(night.output, USER)
    assert holders(night.output) == [] and len(pq.read_table(night.path("a", "rejected"))) == 1


def with_rejects(count):
    """Rows whose rating is a cell that has the id inside it, as where a delimiter was lost."""
    frame = EXPORT.to_pandas().astype({"overall": str})
    frame.loc[: count - 1, "overall"] = f"4;{USER};x"
    return pa.Table.from_pandas(frame)


def test_an_id_inside_a_rejected_cell_goes_from_earlier_later_and_refused_runs(tmp_path):
    night, quick = Night(tmp_path).export(with_rejects(2)), {"model": {"encoder": "popularity"}}
    night.run("earlier", **quick)
    assert any("rejected" in name for name in holders(night.output))
    forget(night.output, USER)
    night.run("later", **quick)
    with pytest.raises(InputError, match="were rejected"):
        night.export(with_rejects(300)).run("refused", **quick)
    assert holders(night.output) == []
    assert pq.read_table(night.path("later", "rejected"))["reason"].to_pylist() == ["overall is not a number"] * 2


def test_the_frame_that_a_killed_call_left_goes(night, monkeypatch):
    remove = Location.remove
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Location, "remove", lambda self: ".frames" in self.uri or remove(self))
        mccr_dist.run(night.settings(), input=EXPORT, progress=crash_at(StageStarted, stage="prepare"))
    assert any(name.startswith(".frames/") for name in holders(night.output))
    forget(night.output, USER)
    assert holders(night.output) == []


def test_the_scratch_files_that_a_killed_experiment_left_go(night, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("mccr_dist.store.scratch._remove_all", lambda scratch: None)
        mccr_dist.compare(night.settings(), progress=crash_at(StageStarted, stage="train"))
    assert any(name.startswith(".trials-") for name in holders(night.output))
    forget(night.output, USER)
    assert holders(night.output) == [] and not list(night.output.glob(".trials-*"))


def test_a_running_experiment_keeps_its_scratch_files_and_is_named(night):
    with scratch_folder(Location.of(night.output)) as scratch:
        (scratch / "graph").write_bytes(b"in use")
        with pytest.raises(MccrError, match=f"An experiment is in progress, and may hold them in {scratch}"):
            forget(night.output, USER)
        assert (scratch / "graph").exists() and holders(night.output) == []


@pytest.mark.parametrize("call", [partial(forget, users=USER), mccr_dist.Recommender.load])
def test_an_endpoint_with_credentials_is_refused_without_quoting_them(tmp_path, call):
    with pytest.raises(InputError, match="must not hold credentials") as caught:
        call(tmp_path, endpoint_url="http://key:hunter2@127.0.0.1:1")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "users",
    [
        pd.DataFrame({"asked_on": ["Monday"], "user_id": [USER]}),
        pd.DataFrame({"whoever": [USER]}),
        polars.DataFrame({"ticket": [7], "customer_id": [USER]}),
        pa.table({"user_id": [USER]}),
        pd.Series([USER], index=["u4"]),
    ],
    ids=["pandas", "one column", "polars", "arrow", "series"],
)
def test_the_users_may_be_a_frame(night, users):
    result = forget(night.output, users)
    assert (result.erased, result.not_found) == ([USER], []) and holders(night.output) == []


def test_what_is_no_id_is_refused_and_forgets_nobody(night):
    two_columns = pd.DataFrame({"a": [USER], "b": ["u4"]})
    for users in (two_columns, two_columns.to_numpy(), [(USER,)], {"user_id": [USER]}, [USER, None], Path("ids.txt")):
        with pytest.raises(InputError, match="user id"):
            forget(night.output, users)
    assert not (night.output / "forgotten.json").exists()


@pytest.mark.parametrize(
    ("kind", "make"),
    [(pa.uuid(), lambda number: uuid.UUID(int=number)), (pa.decimal128(9, 2), Decimal), (pa.float64(), float)],
    ids=["uuid", "decimal", "float"],
)
def test_ids_of_any_stored_type_are_found_compared_and_erased(tmp_path, kind, make):
    ids = [make(int(user[1:])) for user in RATINGS["user_id"].to_pylist()]
    night = Night(tmp_path).export(RATINGS.set_column(0, "user_id", pa.array(ids, kind)))
    night.run("a", model={"encoder": "popularity"})
    assert set(by_user(Recommender.load(night.output).recommend([make(3)], 2))) == {make(3)}
    assert len(forget(night.output, [make(3)]).erased) == 1
    assert by_user(night.lists()).keys() == set(ids) - {make(3)}
    assert night.refresh().metrics["lists"]["change"]["users"] == len(set(ids)) - 1


def test_a_damaged_file_is_named_and_the_rest_is_done(night):
    (damaged,) = (name for name in holders(night.output) if name.startswith("runs/first/topn"))
    (night.output / damaged).write_bytes((night.output / damaged).read_bytes()[:-9])
    with pytest.raises(MccrError, match=f"1 of 2 runs.*{damaged}"):
        forget(night.output, USER)
    (night.output / damaged).unlink()
    assert forget(night.output, USER).runs == ["first", "second"] and holders(night.output) == []


def test_no_run_goes_on_without_the_record_of_who_was_forgotten(night):
    forget(night.output, USER)
    record = night.output / "forgotten.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"users": []}))
    with pytest.raises(DamagedFile, match="cannot be kept out"):
        night.run()


def test_the_first_releases_output_and_ids_from_a_file_or_several_flags(tmp_path, command):
    night = Night(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/output", night.output)
    (tmp_path / "ids.txt").write_text("u11\nnobody\n")
    before = by_user(night.lists())
    code, _, error = command("forget", night.output, "--user", "u12", "u13", "--users", tmp_path / "ids.txt")
    assert code == 0 and "such as 'nobody'" in error
    assert by_user(night.lists()) == {
        user: items for user, items in before.items() if user not in ("u11", "u12", "u13")
    }


def test_a_wrong_call_writes_nothing(night, tmp_path, command):
    before = snapshot(tmp_path)
    assert command("forget", night.output)[0] == command("forget", night.output, "--user", " ")[0] == 2
    with pytest.raises(InputError, match="holds no run"):
        forget(night.input, USER)
    assert snapshot(tmp_path) == before


def test_arrays_that_a_shard_gains_are_erased_by_their_length():
    shard = {"user": np.array([0, 0, 1]), "later": np.arange(6).reshape(3, 2), "means": np.array([4.0, 5.0])}
    erased = {name: array.tolist() for name, array in _without(shard, np.array([True, False])).items()}
    assert erased == {"user": [1], "later": [[4, 5]], "means": [0, 5]}
