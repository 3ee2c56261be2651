import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from mccr_dist.ratings import synthesize

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(synthesize(60, 80, 900), "ratings.parquet")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL):
        exec(example, names)
    assert names["table"]["rank"].to_pylist() == [*range(1, 11)] * 2
    assert set(names["table"]["user_id"].to_pylist()) == {"u1", "u2"}
    assert names["indices"].shape == (100, 10)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
