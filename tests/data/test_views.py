"""Thresholds, degrees and the criterion distribution, against pandas."""

from collections import Counter

import numpy as np
import pytest

from mccr_dist.data.splits import TRAINING
from mccr_dist.data.views import cut_above_median
from tests import plain
from tests.helpers import PAIR, UNDATED, VIEWS, placed, prepared, stored_edges, synthetic


def rows_with_likes(folder, frame, *layers):
    return frame.merge(stored_edges(prepared(folder, frame, *layers)), on=PAIR, validate="1:1")


def test_liked_means_at_or_above_the_middle_of_each_scale(tmp_path):
    frame, rng = synthetic(), np.random.default_rng(0)
    frame = frame.assign(
        aroma=rng.integers(1, 21, 400), taste=rng.integers(0, 2, 400), appearance=2, palate=frame.taste
    )
    frame.loc[::3, "palate"] = np.nan
    rows = rows_with_likes(tmp_path, frame)
    assert len(rows) == len(frame)
    for view, middle in {"overall": 3, "aroma": 10.5, "taste": 1, "palate": 3}.items():
        assert (rows[f"likes_{view}"] == (rows[view] >= middle)).all()
    assert rows.likes_appearance.all()


def test_each_column_takes_its_own_kind_of_threshold(tmp_path):
    graph = {"thresholds": {"overall": 4, "aroma": "median", "taste": "middle"}, "criteria_threshold": "user_mean"}
    rows = rows_with_likes(tmp_path, synthetic(), UNDATED, {"graph": graph})
    training = rows[rows.role == TRAINING]
    means = rows.user_id.map(training.groupby("user_id").appearance.mean()).fillna(rows.appearance)
    assert (rows.likes_overall == (rows.overall >= 4)).all()
    assert (rows.likes_aroma == (rows.aroma > training.aroma.median())).all()
    assert (rows.likes_taste == (rows.taste >= 3)).all()
    assert (rows.likes_appearance == (rows.appearance >= means)).all()


def test_a_user_who_always_gives_one_value_likes_it_by_their_own_mean(tmp_path):
    frame = synthetic()
    frame["aroma"] = 1 + frame.groupby("user_id").ngroup() / 10
    assert rows_with_likes(tmp_path, frame, {"graph.thresholds.aroma": "user_mean"}).likes_aroma.all()


@pytest.mark.parametrize(
    ("values", "cut"), [([1, 2, 3], 3), ([1, 2, 3, 4], 3), ([1, 1, 1, 4], 4), ([1, 5, 5, 5], 5), ([2], 2)]
)
def test_the_median_cut_leaves_something_liked(values, cut):
    assert cut_above_median(Counter(values)) == cut


def test_the_criterion_distribution_is_equation_4_on_training_rows(tiny):
    graph, rows = tiny(3)
    expected = plain.distribution(plain.adjacency(rows, VIEWS, graph.info.users, graph.info.items)).numpy()
    stored = np.concatenate([graph.shard(index).distribution for index in range(3)])
    np.testing.assert_allclose(stored, expected, rtol=1e-5)
    np.testing.assert_allclose(graph.info.mean_distribution, expected.mean(0), rtol=1e-5)


@pytest.mark.parametrize("with_validation", [False, True])
def test_item_degrees_count_all_shards(tiny, with_validation):
    graph, training = tiny(3)
    rows = placed(synthetic(), graph) if with_validation else training
    liked = plain.adjacency(rows, VIEWS, graph.info.users, graph.info.items).sum(1).T
    expected = np.column_stack([liked, np.bincount(rows.item, minlength=graph.info.items)])
    np.testing.assert_array_equal(graph.item_degrees(with_validation), expected)


def test_items_are_indexed_by_falling_training_count(tiny):
    assert (np.diff(np.bincount(tiny(3)[1].item)) <= 0).all()
