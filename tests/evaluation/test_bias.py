"""The bias measures, on cases small enough to work out on paper."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from mccr_dist.evaluation import bias
from mccr_dist.evaluation.tally import ListTally


def test_arp_coverage_and_gini():
    listed = bias.listed_counts(np.array([[0, 1], [0, 2], [0, 1], [-1, -1]]), items=4)
    assert listed.tolist() == [3, 2, 1, 0]
    gini = sum(abs(one - other) for one in listed for other in listed) / (2 * 4 * 6)
    expected = {"arp": (3 * 10 + 2 * 4 + 1) / 6, "coverage": 3 / 4, "gini": gini}
    assert bias.exposure(listed, np.array([10, 4, 1, 7])) == pytest.approx(expected)


@pytest.mark.parametrize(("listed", "gini"), [([2, 2, 2, 2], 0), ([0, 8, 0, 0], 3 / 4), ([0, 0, 0, 0], 0)])
def test_gini_at_its_ends(listed, gini):
    assert bias.exposure(np.array(listed), np.ones(4))["gini"] == gini


def test_popularity_groups_hold_equally_many_ratings():
    counts = np.array([3, 6, 1, 3, 2, 2, 2, 2, 2, 1, 0])
    assert bias.popularity_groups(counts).tolist() == [1, 0, 3, 1, 2, 2, 2, 3, 3, 3, 3]
    tally = ListTally.of(np.array([[1, 0], [1, 9]]), csr_matrix((2, 11)), np.zeros((11, 0)))
    assert tally.bias_metrics(counts, []) == {
        "popularity_groups": {"items": [1, 2, 3, 5], "data": [0.25] * 4, "lists": [0.5, 0.25, 0, 0.25]},
        "criterion_amplification": None,
    }


def test_an_item_is_classed_by_where_it_most_beats_the_criterions_mean():
    # Overall, aroma, taste, rated. Aroma is liked in 80% of all ratings and taste in 30%.
    degrees = np.array([[9, 9, 1, 10], [9, 7, 5, 10], [0, 0, 0, 0]])
    assert bias.criterion_classes(degrees).tolist() == [[1, 0], [0, 1], [0, 0]]


def test_amplification_is_the_dominant_criterions_share_of_the_list_less_that_of_the_history():
    classes = np.eye(2)[[0, 0, 0, 0, 1, 1, 1]]
    liked = csr_matrix(np.array([[1, 1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1, 0], [0] * 7, [1, 0, 0, 0, 0, 0, 0]]))
    lists = np.array([[2, 3, -1, -1], [6, 0, 1, 2], [0, 1, 2, 3], [-1] * 4])
    found = bias.amplification(bias.amplification_sums(lists, liked, classes), ["aroma", "taste"])
    by_criterion = found.pop("by_criterion")
    assert by_criterion["aroma"] == pytest.approx({"users": 1, "history": 2 / 3, "lists": 1, "amplification": 1 / 3})
    assert by_criterion["taste"] == pytest.approx({"users": 1, "history": 1, "lists": 1 / 4, "amplification": -3 / 4})
    assert found == pytest.approx({"users": 2, "history": 5 / 6, "lists": 5 / 8, "amplification": -5 / 24})
