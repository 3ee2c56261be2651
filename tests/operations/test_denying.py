"""A rollback brings back no item that has been withdrawn since."""

import shutil

import pandas as pd
import pytest

from mccr_dist import Recommender
from mccr_dist.operations.rollback import rollback
from mccr_dist.store import Location
from tests.pipeline.support import ITEMS, Crash, Night, by_user, snapshot


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    night = Night(tmp_path_factory.mktemp("before")).export()
    night.run("first", named_lists={"short": {"top_n": 1}}, similar={"top_n": 3})
    return night


@pytest.fixture
def night(tmp_path, before):
    """`second` is published, and denies the item that `first` listed most."""
    night = Night(tmp_path).export()
    shutil.copytree(before.output, night.output)
    night.item = before.lists().to_pandas().item_id.mode()[0]
    night.deny = tmp_path / "deny.txt"
    night.deny.write_text(f"{night.item}\n")
    night.refresh("second", lists={"deny_items": night.deny}, named_lists={"short": {"top_n": 3}})
    return night


def without(lists, *items):
    return {user: [one for one in listed if one not in items] for user, listed in by_user(lists).items()}


def test_no_list_of_the_earlier_run_has_an_item_that_is_denied_now(night, before, command):
    later = before.lists().to_pandas().item_id.value_counts().index[4]
    night.deny.write_text(f"{night.item}\n{later}\n")
    assert command("rollback", night.output)[:2] == (0, "Published run first\n")
    assert night.published() == "first" and by_user(night.lists()) == without(before.lists(), night.item, later)

    recommender, denied = Recommender.load(night.output), {night.item, later}
    for n in (1, ITEMS):
        for name in (None, "short"):
            listed = recommender.recommend([*by_user(before.lists()), "nobody"], n, list_name=name)
            assert len(listed) and not denied & set(listed["item_id"].to_pylist())
    similar = pd.read_parquet(night.path("first", "similar"))
    assert not denied & set(similar.similar_item_id)
    assert (similar["rank"] == similar.groupby("item_id").cumcount() + 1).all()


def test_a_rollback_that_is_cut_off_can_be_repeated_even_without_the_deny_file(night, before, monkeypatch):
    write = Location.write_bytes

    def dying(self, data):
        if self.name == "_manifest.json":
            raise Crash
        write(self, data)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Location, "write_bytes", dying)
        rollback(Location.of(night.output))
    assert night.published() == "second"
    night.deny.unlink()
    assert rollback(Location.of(night.output)).id == "first"
    assert by_user(night.lists()) == without(before.lists(), night.item)


def test_a_deny_file_that_would_empty_the_lists_is_refused_and_can_be_passed_over(night, before, command):
    night.deny.write_text("\n".join(before.lists()["item_id"].unique().to_pylist()))
    files = snapshot(night.output)
    code, _, error = command("rollback", night.output)
    assert code == 2 and "100% of the rows" in error and "--keep-denied" in error and snapshot(night.output) == files
    assert command("rollback", night.output, "--keep-denied")[0] == 0 and night.lists().equals(before.lists())
