import re
from pathlib import Path

import pyarrow.parquet as pq

from mccr_dist.ratings import synthesize

ROOT = Path(__file__).resolve().parents[2]


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(synthesize(60, 80, 900), "ratings.parquet")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL):
        exec(example, names)
    assert names["table"]["rank"].to_pylist() == [*range(1, 11)] * 2
    assert set(names["table"]["user_id"].to_pylist()) == {"u1", "u2"}
    assert names["indices"].shape == (100, 10)
