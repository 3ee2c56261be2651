"""Logs of events and counts are implicit feedback, which a job may weight."""

import numpy as np
import pytest

from mccr_dist.errors import InputError
from mccr_dist.ratings import Scale
from tests.ratings.logs import log

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "columns",
    [
        {"listens": RANDOM.zipf(1.9, 400)},
        {"weight": RANDOM.integers(1, 6, 400)},
        {"receiptid": RANDOM.integers(1, 90, 400)},
        {"basket": [n // 5 if n % 20 == 0 else "" for n in range(400)]},
        {"percent_read": RANDOM.integers(0, 101, 400)},
        {"behavior_type": RANDOM.integers(1, 5, 400)},
        {"action": ["view", "buy"] * 200, "value": RANDOM.integers(1, 9, 400), "slot": RANDOM.integers(1, 9, 400)},
        {"rating": RANDOM.zipf(1.9, 400)},
        {"score": np.ceil(RANDOM.lognormal(4, 1.5, 400))},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_every_row_of_a_log_is_a_like(columns, read):
    ratings = read(log(**columns))
    assert (ratings.summary()["liked"], ratings.rejected) == ({"overall": 400}, 0)
    assert "weight" not in ratings.table.column_names
    assert any("like" in warning for warning in ratings.summary()["warnings"])


@pytest.mark.parametrize(
    ("values", "high"),
    [
        (RANDOM.integers(0, 101, 400), 100),
        ([*RANDOM.integers(1, 11, 398), 99, 999], 10),
        (np.minimum(RANDOM.geometric(0.3, 400), 10), 10),
    ],
)
def test_ratings_are_not_taken_for_counts(values, high, read):
    assert read(log(rating=values)).scales["overall"].high == high


def test_a_score_in_percent_is_a_rating(read):
    assert read(log(score_pct=RANDOM.integers(0, 101, 400))).summary()["columns"]["overall"] == "score_pct"


def test_a_set_scale_overrules_counts_and_small_counts_are_pointed_out(read):
    plays = np.minimum(RANDOM.zipf(1.9, 400), 60)
    assert read(log(rating=plays), scales={"overall": [1, 60]}).scales["overall"] == Scale(1, 60, 30.5)
    assert "input.columns.count" in read(log(rating=np.minimum(RANDOM.geometric(0.6, 400), 7))).summary()["warnings"][0]


def test_an_item_is_the_id_that_users_share(read):
    content = log(item=None, sessionId=np.arange(400) // 5, podcastId=np.arange(400) * 7 % 31)
    summary = read(content).summary()
    assert (summary["columns"]["item"], summary["items"]) == ("podcastId", 31)
    assert "input.columns.item" in summary["warnings"][0]


EVENTS = "user,item,event,qty\na,x,view,\nb,x,View,1\nb,x,buy,2\nc,x,refund,1\nd,x,share,3\ne,x,view,0\nf,x,view,many\n"


def test_weights_add_up_over_a_pair_and_are_tempered(read):
    ratings = read(EVENTS, event_weights={"view": 1, "buy": 7, "refund": 0}, columns={"count": "qty"})
    assert ratings.plan.has_weights
    assert ratings.table.select(["user_id", "weight"]).to_pydict() == {"user_id": ["a", "b", "d"], "weight": [1, 4, 2]}
    assert (ratings.table["weight"].type, ratings.duplicates, ratings.dropped) == ("float", 1, 2)
    assert ratings.rejects["reason"].to_pylist() == ["the count is not a number from 0 up: 'many'"]
    assert "The event 'share' is not in input.event_weights, and weighs 1." in ratings.summary()["warnings"]


def test_event_types_may_be_codes_and_counts_may_be_named_rating(read):
    assert read("user,item,type\na,x,4\n", event_weights={4: 3}, columns={"event": 3}).table["weight"].to_pylist() == [
        2
    ]
    table = read("user,item,rating\na,x,1\nb,x,1023\n", columns={"count": "rating"}).table
    assert (table["overall"].to_pylist(), table["weight"].to_pylist()) == ([1, 1], [1, 10])


def test_weights_need_their_columns_and_their_name(read):
    with pytest.raises(InputError, match=r"sets input\.event_weights, but no event column"):
        read("user,item\na,x\n", event_weights={"view": 1})
    content = "user,item,rating,weight,event\na,x,5,4,buy\n"
    assert (read(content).plan.views, read(content).plan.has_weights) == (["overall", "weight"], False)
    with pytest.raises(InputError, match="no criterion named weight"):
        read(content, event_weights={"buy": 2})
