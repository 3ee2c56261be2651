"""Delta tables are read as their logs say, and other table formats are refused."""

import json
import struct
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import read_catalogue, read_ratings
from mccr_dist.store import Location, list_inputs

ROWS = pa.table({"user": range(8), "item": ["a b", "c%/d"] * 4, "rating": [1, 2, 3, 4, 5, 1, 2, 3]})


def users(ratings):
    return sorted(map(int, ratings.table["user_id"].to_pylist()))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("lake/t", range(3, 8)),
        ("lake", range(3, 8)),
        ("lake/t/**/*.parquet", range(3, 8)),
        ("lake/t/**", range(3, 8)),
        ("lake/*", range(3, 8)),
        ("lake/t/item=a*", [4, 6]),
    ],
)
def test_deleted_rows_stay_deleted_however_the_table_is_named(path, expected, read, tmp_path):
    write_deltalake(tmp_path / "lake/t", ROWS, partition_by=["item"])
    DeltaTable(tmp_path / "lake/t").delete("user < 3")
    DeltaTable(tmp_path / "lake/t").create_checkpoint()
    ratings = read(tmp_path / path)
    assert (users(ratings), ratings.duplicates) == (list(expected), 0)
    assert set(ratings.table["item_id"].to_pylist()) == {["a b", "c%/d"][user % 2] for user in expected}


def test_a_listing_pins_the_version(read, tmp_path):
    write_deltalake(tmp_path, ROWS)
    files = list_inputs(Location.of(tmp_path))
    write_deltalake(tmp_path, ROWS[:2], mode="overwrite")
    assert users(read_ratings(files, InputSettings())) == list(range(8))
    assert [list_inputs(file.location) for file in files] == [[file] for file in files]
    assert users(read(tmp_path)) == [0, 1]


def test_a_catalogue_may_be_a_delta_table(tmp_path):
    write_deltalake(tmp_path, pa.table({"item_id": [1], "style": ["old"]}))
    write_deltalake(tmp_path, pa.table({"item_id": [1], "style": ["new"]}), mode="overwrite")
    assert read_catalogue(Location.of(tmp_path))["style"].to_pylist() == ["new"]


def deletion_vector(rows):
    """A roaring bitmap with one container, inline in Z85."""
    data = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{len(data) // 4}I", data)
    inline = "".join(digits[word // 85**power % 85] for word in words for power in (4, 3, 2, 1, 0))
    return {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(data), "cardinality": len(rows)}


def test_deletion_vectors_and_mapped_columns(read, write, tmp_path):
    (link := tmp_path / "link").symlink_to(root := tmp_path / "my täble")
    stored = pa.table({"col-1": range(8), "col-3": ROWS["rating"], "taste": ROWS["rating"]})
    write(b"", data := root / "a b/data.parquet")
    pq.write_table(stored, data, row_group_size=3)
    fields = [
        {"name": name, "type": "long", "nullable": True}
        | {"metadata": {"delta.columnMapping.id": n, "delta.columnMapping.physicalName": f"col-{n}"}}
        for n, name in enumerate(["user", "item", "rating"], 1)
    ]
    features = ["deletionVectors", "columnMapping"]
    log = {
        "protocol": {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        },
        "metaData": {
            "id": "t",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": ["item"],
            "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"},
        },
        "add": {
            "path": "a%20b/data.parquet",
            "partitionValues": {"col-2": "9"},
            "size": data.stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": '{"numRecords": 8}',
            "deletionVector": deletion_vector([1, 4]),
        },
    }
    write("\n".join(json.dumps({key: value}) for key, value in log.items()), root / f"_delta_log/{0:020}.json")
    ratings = read(root)
    assert read(link).table == ratings.table
    assert (users(ratings), ratings.plan.views) == ([0, 2, 3, 5, 6, 7], ["overall"])
    assert set(ratings.table["item_id"].to_pylist()) == {"9"}


def test_what_is_wrong_with_a_delta_table_is_named(read, write, tmp_path, monkeypatch):
    write_deltalake(tmp_path, ROWS)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"mccr-dist\[delta\]"):
        patch.setitem(sys.modules, "deltalake", None)
        read(tmp_path)
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(InputError, match="lacks its file"):
        read(tmp_path)
    write("{ cut short", f"_delta_log/{1:020}.json")
    with pytest.raises(InputError, match=r"Delta table .* cannot be read"):
        read(tmp_path)


@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/*/*.parquet"])
@pytest.mark.parametrize(("mark", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x.properties", "Hudi")])
def test_other_table_formats_are_refused_by_name(mark, kind, path, read, write, tmp_path):
    pq.write_to_dataset(ROWS, tmp_path / "t/data", partition_cols=["item"])
    write("{}", f"t/{mark}")
    with pytest.raises(InputError, match=f"t is an Apache {kind} table"):
        read(tmp_path / path)
