"""Hit rate, recall and NDCG: by hand, and against the independent scorer."""

from math import log2

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

from mccr_dist.data.splits import TRAINING
from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.evaluation.tally import ListTally
from tests.helpers import UNDATED, graph_of, placed, published, reference_scores, synthetic

TRUTH = csr_matrix(np.array([[1, 0, 1, 1, 1], [0, 0, 0, 0, 1], [0, 1, 0, 0, 0]]))
LISTS = np.array([[0, 1, 2, 3], [0, -1, -1, -1], [4, 1, -1, -1]])


def test_a_worked_case():
    ndcg = (1 + 1 / log2(4)) / (1 + 1 / log2(3) + 1 / log2(4)) + 0 + 1 / log2(3)
    assert accuracy_sums(LISTS, TRUTH, 3) == pytest.approx([3, 2, 2 / 4 + 0 + 1, ndcg])


def test_lists_shorter_than_the_cutoff_are_measured_against_the_whole_ideal():
    ideal = sum(1 / log2(place + 2) for place in range(4))
    assert accuracy_sums(LISTS[:1, :1], TRUTH[:1], 20) == pytest.approx([1, 1, 1 / 4, 1 / ideal])


def test_tallies_add_up_over_shards():
    classes, counts = np.eye(2)[[0, 1, 0, 1, 1]], np.array([9, 7, 4, 2, 1])
    whole, first, rest = (
        ListTally.of(LISTS[rows], TRUTH[rows], classes, TRUTH[rows]) for rows in (slice(3), slice(1), slice(1, 3))
    )
    assert (first + rest).figures(counts) == pytest.approx(whole.figures(counts))
    assert (first + rest).bias_metrics(counts, ["a", "b"]) == whole.bias_metrics(counts, ["a", "b"])


def test_a_runs_figures_agree_with_the_independent_scorer(tmp_path, shared, monkeypatch):
    frame, tallied, tally = synthetic(90, 120, 2500), [], ListTally.of
    monkeypatch.setattr(ListTally, "of", lambda *args: tallied.append(args) or tally(*args))
    result = published(tmp_path, frame, {"graph.shards": 1, "item_item.enabled": False}, UNDATED)
    rows = placed(frame, graph_of(result))
    train, test = rows[rows.role == TRAINING], rows[rows.role != TRAINING]
    assert (train.user.nunique(), train.item.nunique()) == (90, 120)
    train.to_parquet(tmp_path / "train.parquet")
    test.to_parquet(tmp_path / "test.parquet")

    users = test[test.overall >= 3].sort_values("user").user_id.unique()
    items = rows.groupby("item").item_id.first().to_numpy()
    for (system, k), (lists, *_) in zip([("model", 20), ("popularity", 50)], tallied, strict=False):
        user, place = np.nonzero(lists >= 0)
        table = pd.DataFrame({"user_id": users[user], "item_id": items[lists[user, place]], "rank": place + 1})
        table.to_parquet(tmp_path / "lists.parquet")
        expected = reference_scores(shared, tmp_path / "lists.parquet", tmp_path, k)
        assert expected["faults"].keys() <= {"short_or_missing_lists"}  # only validation users are scored
        for name in ("hr", "recall", "ndcg", "arp", "coverage"):
            found = result.metrics["validation"]["systems"][system][f"{name}@{k}"]
            assert found == pytest.approx(expected[name], abs=6e-5)
    assert result.metrics["validation"]["users"] == len(users)
