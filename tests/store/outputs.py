import pyarrow as pa

from mccr_dist.store.formats import write_manifest, write_table
from mccr_dist.store.runs import RunFolder


def finished_runs(output, names):
    """Runs that started in this order, with just enough in them to be published."""
    runs = [RunFolder(output, name) for name in names]
    for second, run in enumerate(runs):
        write_manifest(run / "run.json", {"run": run.id, "started": f"2025-01-01T00:00:{second:02}.000000+00:00"})
        write_table(part := run / "topn/part-00000.parquet", pa.table({"user_id": ["u"], "item_id": ["i"]}))
        lists = {"files": {part.name: part.size()}, "top_n": 1, "users": 1, "rows": 1}
        write_manifest(run / "topn/_manifest.json", lists)
    return runs
