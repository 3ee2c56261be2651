"""The Python API: reading lists, and doing without what the caller does not use."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from mccr_dist import InputError, Recommender
from tests.helpers import UNDATED, assert_same_lists, assert_valid_lists, lists_of, published, settings_for, synthetic

FRAME = synthetic()
FRAME["user_id"] = FRAME.groupby("user_id").ngroup()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return published(tmp_path_factory.mktemp("run"), FRAME, {"top_n": 5, "graph.shards": 3, "item_item.weight": 0.5})


@pytest.fixture
def recommender(result):
    return Recommender.load(result.output)


def test_it_gives_the_stored_lists_in_the_order_asked(result, recommender):
    users = [31, 2, 17, 8]
    expected = lists_of(result).query("rank <= 3").set_index("user_id").loc[users].reset_index()
    pd.testing.assert_frame_equal(recommender.recommend([*users, 31], n=3).to_pandas(), expected)


@pytest.mark.parametrize("users", [7, "7", np.int64(7), ["7"], np.array([7]), pd.Series([7])], ids=repr)
def test_a_user_may_be_given_in_any_usual_way(recommender, users):
    assert recommender.recommend(users, n=2)["user_id"].to_pylist() == [7, 7]


@pytest.mark.parametrize("n", [5, 6])
def test_nobody_gets_an_empty_table_with_the_usual_columns(recommender, n):
    assert recommender.recommend([], n).equals(recommender.recommend([7], n)[:0])


def test_a_list_longer_than_the_stored_one_goes_on_from_it(result, recommender):
    longer = recommender.recommend(range(40), n=1000).to_pandas()
    assert_valid_lists(longer, FRAME, 1000)
    assert_same_lists(longer.query("rank <= 5"), lists_of(result))


@pytest.mark.parametrize("n", [4, 8])
def test_the_policies_for_unknown_users(recommender, n):
    both = recommender.recommend([999, 7], n).to_pandas()
    assert both.user_id.tolist() == [999] * n + [7] * n
    assert set(both.source[:n]) == {"fallback"}
    assert both.score[:n].is_monotonic_decreasing and both.item_id[:n].is_unique
    assert set(recommender.recommend([999, 7], n, unknown_users="skip")["user_id"].to_pylist()) == {7}
    with pytest.raises(InputError, match="999"):
        recommender.recommend([999, 7], n, unknown_users="error")


@pytest.mark.parametrize("n", [4, 8])
@pytest.mark.parametrize("guest", ["guest", "007", "1" * 30])
def test_an_id_of_another_type_is_an_unknown_user(recommender, guest, n):
    both = recommender.recommend([7, guest], n).to_pydict()
    assert (both["user_id"], both["source"]) == (["7"] * n + [guest] * n, ["model"] * n + ["fallback"] * n)
    assert recommender.recommend([guest, 7], n, unknown_users="skip") == recommender.recommend(7, n)
    assert recommender.predict([7, guest], "i1")["user_id"].to_pylist() == ["7", guest]


def test_without_times_an_unknown_user_gets_the_most_liked_items(tmp_path):
    recommender = Recommender.load(published(tmp_path, FRAME, UNDATED, {"top_n": 5}).output)
    likes = FRAME[FRAME.overall >= 3].item_id.value_counts()
    for n in (4, 8):
        found = recommender.recommend(999, n).to_pandas()
        assert found.score.tolist() == likes[found.item_id].tolist() == likes[:n].tolist()


def test_mistakes_are_refused(tmp_path, result, recommender):
    with pytest.raises(InputError, match="at least 1"):
        recommender.recommend([7], n=0)
    with pytest.raises(InputError, match="no run other"):
        Recommender.load(result.output, "other")
    with pytest.raises(InputError, match="publish"):
        Recommender.load(tmp_path)


def test_it_stays_on_its_run_when_another_is_published(tmp_path):
    first = published(tmp_path, FRAME)
    loaded = Recommender.load(first.output)
    before = loaded.recommend([7])
    second = published(tmp_path, FRAME, {"seed": 1})
    assert loaded.recommend([7]).equals(before)
    assert Recommender.load(first.output, first.run_id).recommend([7]).equals(before)
    assert Recommender.load(first.output).run_id == second.run_id
    assert not Recommender.load(first.output).recommend([7]).equals(before)


WITHOUT_RAY = """
import sys

sys.modules.update(dict.fromkeys(["ray", "s3fs", "aiobotocore", "botocore"]))  # importing them now fails
from mccr_dist import InputError, Recommender, run

assert len(Recommender.load({published!r}).recommend([7], n=2)) == 2
assert len(Recommender.load({published!r}, follow=True).recommend([7, "guest"], n=2, exclude="i1")) == 4
assert not sys.modules.keys() & {{"torch", "dgl"}}, "stored lists need neither"
result = run({settings!r}, progress=False)
print(len(Recommender.load(result.output).recommend([7], n=12)))
try:
    run({settings!r}, progress=False, engine="ray")
except InputError as error:
    print(error)
"""


def test_the_local_engine_and_the_recommender_need_neither_ray_nor_s3fs(tmp_path, result):
    script = WITHOUT_RAY.format(published=result.output, settings=settings_for(tmp_path, FRAME))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["12", "Ray is not installed. Install it, or use --engine local."]
