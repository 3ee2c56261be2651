"""`forget` and the checksums on a real MinIO."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mccr_dist.errors import DamagedFile
from mccr_dist.operations.erasing import erase_forgotten
from mccr_dist.operations.forgetting import forget
from mccr_dist.operations.rollback import rollback
from mccr_dist.store import Location
from tests.operations.test_forgetting import EXPORT, USER, holders, others
from tests.pipeline.support import Crash, Night, published


def test_an_interrupted_forget_is_finished_by_a_rollback_and_a_repeat(minio, bucket, tmp_path, monkeypatch):
    night, output = Night(tmp_path).export(EXPORT), f"{bucket}/out"
    night.run("a", output=output)
    night.refresh("b", output=output)
    before = published(output, minio.fs)[1]

    def crash(*_):
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("mccr_dist.operations.manifests.write_manifest", crash)
        forget(output, USER)
    rollback(Location.of(output), erase=erase_forgotten)
    assert published(output, minio.fs) == ("a", others(before))
    assert forget(output, USER).erased == [USER]
    night.refresh("c", output=output)
    minio.fs.get(f"{output}/", f"{night.output}/", recursive=True)
    assert night.run_ids() == ["a", "b", "c"] and holders(night.output) == []

    data = minio.fs.cat_file(part := f"{output}/runs/b/topn/part-00000.parquet")
    assert pq.read_table(pa.BufferReader(data)).num_rows
    minio.fs.pipe_file(part, data[:100] + bytes(200) + data[300:])
    with pytest.raises(DamagedFile, match="fails its checksum"):
        rollback(Location.of(output), "b")
