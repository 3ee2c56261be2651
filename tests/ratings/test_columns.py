import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mccr_dist.errors import InputError


def table(header, rows=12):
    """A CSV with the user and item first, and small numbers in every other column."""
    rng, width = random.Random(0), header.count(",") - 1
    lines = [",".join([f"u{n}", f"i{n}", *(str(rng.randint(1, 5)) for _ in range(width))]) for n in range(rows)]
    return "\n".join([header, *lines])


@pytest.mark.parametrize(
    "header",
    [
        "userId,movieId,rating",
        "USER_ID,ITEM_ID,OVERALL",
        "reviewerID,asin,overall",
        "User-ID,ISBN,Book-Rating",
        "REVIEW_PROFILENAME,BEER_BEERID,REVIEW_OVERALL",
        "review/profilename,beer/beerid,review/overall",
        "user/profileName,beer/beerId,review/overall",
        "review/userId,product/productId,review/score",
        "user_id:token,item_id:token,rating:float",
        " Customer ID , Hotel , Overall Rating (1-5) ",
    ],
)
def test_usual_names_are_recognised(header, read):
    columns = read(table(header)).plan.describe()["columns"]
    assert [columns[role] for role in ("user", "item", "overall")] == [name.strip() for name in header.split(",")]


def test_ids_times_indexes_counters_prices_and_abv_are_not_criteria(read):
    others = "brewery_id,brewerId,year,Unnamed: 0,index,number_of_reviews,review_count,price,beer_abv,avg_rating"
    ratings = read(table(f"user_id,item_id,rating,{others},Sleep Quality,price_rating,business,rank_score"))
    assert ratings.plan.views == ["overall", "sleep_quality", "price", "business", "rank_rating"]
    assert list(ratings.plan.describe()["ignored"]) == others.split(",")
    assert "'price' is not read" in ratings.summary()["warnings"][0]


def test_columns_are_also_judged_by_their_first_rows(read):
    rows = [f"u{n},i{n % 9},{n % 5 + 1},{n},{n % 9},{1000 + n % 7},word,,{n % 2 == 0},{n % 4}" for n in range(90)]
    described = read("\n".join(["user,item,rating,a,b,c,d,e,f,g", *rows])).plan.describe()
    assert described["criteria"] == {"g": "g"}
    assert described["ignored"] == {
        "a": "an index",
        "b": "the same in all rows of each item",
        "c": "numbers above 100",
        "d": "not numbers",
        "e": "empty in the first rows",
        "f": "true or false",
    }


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("user_id,hotel_id,product_id,rating", "'hotel_id' or 'product_id'. Set input.columns.item"),
        ("user_id,item_id,customer_id,rating", "'user_id' or 'customer_id'. Set input.columns.user"),
        ("user,item,rating,rating", "'rating' or 'rating'. Set input.columns.overall"),
        ("user,item,food,service", "'food' or 'service'. Set input.columns.overall"),
        ("user,item,rating,Taste,taste", "would both be the criterion taste"),
        ("who,item,rating", "No user column .* has 'who', 'item', 'rating'. Set input.columns.user"),
    ],
)
def test_doubt_is_a_question(header, message, read):
    with pytest.raises(InputError, match=message):
        read(table(header))


def test_the_job_names_columns_and_criteria(read):
    ratings = read(
        table("who,what,q1,q2,q3,price"),
        columns={"user": "WHO", "item": 2, "overall": "q3"},
        criteria={"cost": "price", "time": 3},
    )
    assert ratings.plan.describe()["criteria"] == {"cost": "price", "time_rating": "q1"}
    assert ratings.ratings == 12
    assert read(table("user,item,rating,taste"), criteria=[]).plan.views == ["overall"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"item": "beer"}}, "input.columns.item asks for the column 'beer'"),
        ({"criteria": [9]}, "input.criteria asks for the column 9"),
        ({"columns": {"user": 1, "item": 1}}, "two roles"),
        ({"criteria": {"a/b": "taste"}}, "only letters"),
        ({"scales": {"aroma": [1, 5]}}, "names 'aroma', but the ratings are overall, taste"),
        ({"needs_time": True}, "no time column"),
    ],
)
def test_settings_that_do_not_fit_the_file(settings, message, read):
    with pytest.raises(InputError, match=message):
        read(table("user,item,rating,taste"), **settings)


def test_a_file_without_a_header_needs_positions_and_loses_no_row(read):
    content = "1\t10\t4\t881250949\nguest\tbeer\t2\t881250950\n3\t10\t5\t881250951\n"
    with pytest.raises(InputError, match=r"no header row.*input.columns"):
        read(content)
    ratings = read(content, columns={"user": 1, "item": 2, "overall": 3, "time": 4})
    assert ratings.table["user_id"].to_pylist() == ["1", "guest", "3"]


def test_positions_do_not_turn_a_header_into_a_row(read):
    ratings = read(table("wer,was,note"), columns={"user": 1, "item": 2, "overall": 3})
    assert (ratings.rows, ratings.rejected) == (12, 0)


def test_without_ratings_every_row_is_a_like(read):
    summary = read("user,item\na,x\nb,y\n").summary()
    assert summary["liked"] == {"overall": 2}
    assert "every row counts as a like" in summary["warnings"][0]
    assert read(table("user,item,rating"), columns={"overall": "none"}, criteria=[]).summary()["liked"] == {
        "overall": 12
    }


def test_a_lone_column_of_ratings_is_the_overall_one(read):
    summary = read(table("user,item,bewertung")).summary()
    assert summary["columns"]["overall"] == "bewertung"
    assert "input.columns.overall" in summary["warnings"][0]


def test_nested_fields_are_columns(read, tmp_path):
    rows = [
        {"ratings": {"overall": n % 5 + 1.0, "rooms": 5.0 - n % 5}, "author": {"id": f"A{n}", "username": "x"}}
        | {"offering_id": 7, "id": n, "via_mobile": False, "tags": [1]}
        for n in range(6)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "nested.parquet")
    from_json, from_parquet = read("\n".join(map(json.dumps, rows))), read(tmp_path / "nested.parquet")
    assert from_json.table == from_parquet.table
    assert from_json.table.to_pylist()[1] == {
        "user_id": "A1",
        "item_id": "7",
        "order": 2,
        "time": None,
        "overall": 2,
        "rooms": 4,
    }


def test_a_field_that_first_appears_late_is_reported_and_can_be_named(read):
    early = [json.dumps({"user": n, "item": 1, "rating": n % 5 + 1, "text": "x" * 3000}) for n in range(100)]
    content = "\n".join([*early, '{"user": "z", "item": 1, "rating": 4, "review/taste": 2}'])
    assert "'review/taste' first appears late" in read(content).summary()["warnings"][0]
    assert read(content, criteria=["taste"]).table["taste"].to_pylist() == [None] * 100 + [2]


def test_files_may_differ_in_their_criteria_but_not_in_having_ratings(read, write, tmp_path):
    write("user,item,rating,crust\na,x,5,\n", "in/1.csv")
    write("Crust;Item;User;Rating\n2;y;b;1\n", "in/2.csv")
    write("user,item,rating\nc,z,3\n", "in/3.csv")
    write("", "in/4.csv")
    ratings = read(tmp_path / "in")
    assert ratings.table["crust"].to_pylist() == [None, 2, None]
    assert ["3.csv" in ratings.plan.warnings[0], "4.csv" in ratings.plan.warnings[1]] == [True, True]
    write("user,item\nd,z\n", "in/5.csv")
    with pytest.raises(InputError, match=r"5.csv has none"):
        read(tmp_path / "in")
