"""Columns are told apart by their values, and a doubt that remains is a warning."""

import numpy as np
import pytest

from tests.ratings.logs import log

RANDOM = np.random.default_rng(1)
RATING = RANDOM.integers(1, 6, 400)
ITEM = np.arange(400) * 7 % 31


def alike():
    return np.clip(RATING + RANDOM.integers(-1, 2, 400), 1, 5)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.arange(400) % 10, "a counter of each user's rows"),
        (10 - np.arange(400) % 10, "a counter of each user's rows"),
        (np.minimum(RANDOM.zipf(1.9, 400), 99), "a counter"),
        (np.round(RANDOM.uniform(1, 5, 31), 2)[ITEM], "the same in all rows of each item"),
    ],
)
def test_what_the_values_settle_is_not_read(values, reason, read):
    summary = read(log(rating=RATING, crust=alike(), extra=values)).summary()
    assert (list(summary["criteria"]), summary["ignored"], summary["warnings"]) == (["crust"], {"extra": reason}, [])


@pytest.mark.parametrize(
    ("values", "doubt"),
    [
        (RANDOM.integers(1, 5, 400), "unrelated to the overall rating"),
        (np.round(RATING / 2 + RANDOM.uniform(0.5, 2.5, 400), 2), "finer than the overall rating"),
        (np.concatenate([RANDOM.permutation(10) for _ in range(40)]), "never the same in two rows of one user"),
    ],
)
def test_what_they_do_not_settle_is_a_warning(values, doubt, read):
    content = log(rating=RATING, crust=alike(), extra=values)
    (warning,) = read(content).summary()["warnings"]
    assert (f"'extra' is {doubt}" in warning, "input.criteria" in warning, "crust" in warning) == (True, True, False)
    assert not read(content, criteria=["crust", "extra"]).summary()["warnings"]


@pytest.mark.parametrize(("item", "criterion"), [("Item", "App"), ("product", "Show"), ("hotel_name", "Restaurant")])
def test_a_criterion_may_be_named_like_an_item(item, criterion, read):
    summary = read(log(item=None, **{item: ITEM + 100}, rating=RATING, Guest=alike(), **{criterion: alike()})).summary()
    assert (summary["columns"]["item"], list(summary["criteria"])) == (item, ["guest", criterion.lower()])


def test_small_ids_beside_their_names_stay_the_items(read):
    assert read("user,movie,movie_title\na,1,Up\nb,1,Up\nb,2,Heat\n").summary()["columns"]["item"] == "movie"


DAYS = np.datetime64("2023-01-01") + RANDOM.integers(0, 300, 400)


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"creationDate": ["NULL"] * 300 + list(DAYS[300:])}, "creationDate"),
        ({"last_seen_dt": DAYS}, "last_seen_dt"),
        ({"ordered_at": DAYS.astype("datetime64[ms]").astype(int)}, "ordered_at"),
        ({"eingereicht": DAYS}, "eingereicht"),
        ({"Time": ["Weekend", "Weekday"] * 200}, None),
        ({"Time": RANDOM.integers(1, 4, 400), "visit_date": DAYS}, "visit_date"),
        ({"watch_time": RANDOM.integers(1, 90_000, 400)}, None),
        ({"release_date": DAYS}, None),
        ({"opening_date": DAYS[ITEM], "stay_date": DAYS}, "stay_date"),
        ({"phone": DAYS.astype("datetime64[s]").astype(int)}, None),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_the_time_is_the_column_that_holds_each_rating_s_date(columns, time, read):
    assert read(log(rating=RATING, **columns)).summary()["columns"]["time"] == time


def test_criteria_that_are_not_known_need_no_overall_rating(read):
    rows = [f"u{n % 7},i{n},{n % 5 + 1},{n % 4 + 1},{n % 3 + 1}" for n in range(40)]
    ratings = read("\n".join(["user,item,overall,plot,music", *rows]), columns={"overall": "none"})
    assert {"plot", "music"} < set(ratings.plan.views) and set(ratings.table["overall"].to_pylist()) == {1}
