"""Ids of every Parquet type come back as they were stored."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ranking.list_tables import typed_ids
from mccr_dist.ratings import read_ratings
from mccr_dist.store import Location, list_inputs
from mccr_dist.store.id_types import as_text, id_type, spell_ids
from mccr_dist.store.lists import typed_users

UUID = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")
IDS = [
    (pa.array([-7, 0], pa.int8()), "-7"),
    (pa.array([2**64 - 1, 0], pa.uint64()), "18446744073709551615"),
    (pa.array([True, False]), "true"),
    (pa.array([7.0, 0.5], pa.float16()), "7"),
    (pa.array([7.0, 0.1], pa.float32()), "7"),
    (pa.array([7.0, 1e300]), "7"),
    (pa.array([Decimal(10**37), Decimal(0)], pa.decimal128(38, 0)), str(10**37)),
    (pa.array([Decimal(70), Decimal(0), Decimal("1.5")], pa.decimal128(38, 9)), "70"),
    (pa.array([Decimal(10**60), Decimal(1)], pa.decimal256(70, 0)), str(10**60)),
    (pa.array([Decimal(7), Decimal(1)], pa.decimal32(5, 0)), "7"),
    (pa.array([b"\xff\x00", b"plain", b"\\x41"]), "\\xff00"),
    (pa.array([b"a", b"\xfe"], pa.large_binary()), "a"),
    (pa.array([UUID.bytes, b"0123456789abcdef"], pa.binary(16)), "\\x" + UUID.hex),
    (pa.array([UUID.bytes, bytes(16)], pa.binary(16)).cast(pa.uuid()), str(UUID)),
    (pa.array([date(2020, 1, 2), date(1900, 1, 1)]), "2020-01-02"),
    (pa.array([time(1, 2, 3), time(0, 0)]), "01:02:03.000000"),
    (pa.array([timedelta(seconds=7), timedelta(0)], pa.duration("s")), "7"),
    (pa.array([datetime(2020, 1, 2), datetime(2021, 1, 1)], pa.timestamp("ms")), "2020-01-02 00:00:00.000"),
    (pa.array([datetime(2020, 1, 2, tzinfo=UTC)], pa.timestamp("ms", "UTC")), "2020-01-02 00:00:00.000Z"),
]


@pytest.mark.parametrize(("ids", "first"), IDS, ids=[str(ids.type) for ids, _ in IDS])
def test_ids_go_from_the_input_to_the_lists_and_are_found_there(ids, first, tmp_path):
    pq.write_table(pa.table({"user": ids, "item": ids}), tmp_path / "in.parquet")
    ratings = read_ratings(list_inputs(Location.of(tmp_path)), InputSettings())
    texts, kind = ratings.table["user_id"].combine_chunks(), str(ratings.plan.user_type)
    assert texts[0].as_py() == first

    pq.write_table(pa.table({"user_id": typed_ids(texts, kind)}), tmp_path / "lists.parquet")
    listed = pq.read_table(tmp_path / "lists.parquet")["user_id"]
    assert listed.combine_chunks() == ids == typed_users(texts, id_type(kind))
    assert as_text(listed) == texts
    assert spell_ids(listed.to_pylist(), id_type(kind)) == texts.to_pylist()


@pytest.mark.parametrize("kind", [pa.int64(), pa.decimal128(2, 0), pa.uuid(), pa.binary(16)])
def test_text_that_is_no_id_of_the_type_is_refused(kind):
    with pytest.raises(InputError, match="some of those asked for are not"):
        typed_users(pa.array(["007"]), kind)
