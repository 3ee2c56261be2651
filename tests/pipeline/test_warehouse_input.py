"""Whole runs on what a warehouse exports."""

import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from mccr_dist import Recommender
from tests.pipeline.support import RATINGS, TOP_N, USERS, Night

POPULARITY = {"encoder": "popularity"}


def numbers(column):
    return RATINGS[column].combine_chunks().dictionary_encode().indices.to_pylist()


def test_decimal_and_uuid_ids_come_back_out(tmp_path):
    users = pa.array([Decimal(n) for n in numbers("user_id")], pa.decimal128(38, 0))
    items = pa.array([uuid.UUID(int=2**128 - 1 - n).bytes for n in numbers("item_id")], pa.binary(16)).cast(pa.uuid())
    night = Night(tmp_path).export(pa.table({"user_id": users, "item_id": items, "overall": RATINGS["overall"]}))
    night.run("a", model=POPULARITY)
    for n in (TOP_N, TOP_N + 1):  # stored, and scored anew
        lists = Recommender.load(night.output).recommend([Decimal(3), 4, "999"], n)
        assert lists["user_id"].to_pylist() == [Decimal(user) for user in (3, 4, 999) for _ in range(n)]
        assert set(lists["item_id"].to_pylist()) <= set(items.to_pylist())


def test_users_deleted_from_a_delta_table_get_no_list(tmp_path):
    night = Night(tmp_path)
    write_deltalake(night.input, RATINGS.set_column(0, "user_id", [numbers("user_id")]))
    DeltaTable(night.input).delete("user_id < 10")
    night.run("a", model=POPULARITY)
    assert set(pq.read_table(night.path("a", "topn"))["user_id"].to_pylist()) == set(range(10, USERS))
