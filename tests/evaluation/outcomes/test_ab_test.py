import numpy as np
import pytest

from mccr_dist import InputError
from mccr_dist.evaluation.outcomes.ab_test import Arm, read_ab_test


def arm(rng, users, hit_rate=0.1):
    """Four in ten users like something, and a hit is at any rank."""
    ndcg = 1 / np.log2(rng.integers(1, 21, rng.binomial(users, hit_rate)) + 1)
    return Arm(users, int(0.4 * users), len(ndcg), ndcg.sum(), ndcg @ ndcg)


def winners(sizes, rates):
    rngs = map(np.random.default_rng, range(200))
    tests = ({name: arm(rng, users, rates.get(name, 0.1)) for name, users in sizes.items()} for rng in rngs)
    return [read_ab_test(arms, sizes)["winner"] for arms in tests]


@pytest.mark.parametrize("sizes", [{"a": 2000, "b": 2000}, {"a": 3800, "b": 200}, dict.fromkeys("abcd", 1000)])
def test_equal_lists_seldom_have_a_winner(sizes):
    assert winners(sizes, {}).count(None) >= 184


def test_a_lift_of_a_quarter_is_found_with_5000_users_in_each_arm():
    found = winners({"a": 5000, "b": 5000}, {"b": 0.125})
    assert found.count("b") >= 170 and "a" not in found


def test_the_interval_is_that_of_two_proportions():
    found = read_ab_test({"new": Arm(1000, 500, 150, 60, 30), "control": Arm(1000, 500, 100, 40, 20)})
    assert found["against_control"]["new"]["hr@20"] == pytest.approx([0.05, 0.0211, 0.0789], abs=1e-4)
    assert found["summary"].startswith("The winner is new, with an NDCG@20 of 0.0600 against 0.0400 for control")


def test_unplanned_sizes_and_too_few_users_name_no_winner():
    rng = np.random.default_rng(0)
    arms = {"a": arm(rng, 5500), "b": arm(rng, 4500, 0.3)}
    found = read_ab_test(arms)
    assert found["winner"] is None and "a has 55.0% for 50.0%" in found["warnings"][0]
    assert read_ab_test(arms, {"a": 55, "b": 45})["winner"] == "b"
    assert "too few users" in read_ab_test({"a": arm(rng, 100, 0), "b": arm(rng, 100, 0.4)})["summary"]
    with pytest.raises(InputError, match="for each list that was served: a, b"):
        read_ab_test(arms, {"a": 1})
