"""A Delta table on a real MinIO."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from mccr_dist.config.input import InputSettings
from mccr_dist.ratings import read_ratings
from mccr_dist.store import Location, list_inputs


@pytest.mark.parametrize(("part", "users"), [("", ["2", "3"]), ("/*/*.parquet", ["2", "3"]), ("/item=x", ["2"])])
def test_deleted_rows_stay_deleted(part, users, minio, bucket, tmp_path):
    write_deltalake(tmp_path, pa.table({"user": [1, 2, 3], "item": ["x", "x", "y"]}), partition_by=["item"])
    DeltaTable(tmp_path).delete("user = 1")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        minio.fs.pipe_file(f"{bucket}/table/{file.relative_to(tmp_path)}", file.read_bytes())
    ratings = read_ratings(list_inputs(Location.of(f"{bucket}/table{part}")), InputSettings())
    assert (ratings.table["user_id"].to_pylist(), ratings.duplicates) == (users, 0)
