"""Every link to a page leads somewhere: from other pages, and from the code, the alerts and the manifests."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCES = {".py", ".yaml", ".yml", ".json", ".sh", ".html", ""}


def prose(page):
    """Without its examples, where a comment would pass for a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", prose(page))
    assert [(path, anchor) for path, anchor in links if not resolves(page.parent / (path or page.name), anchor)] == []


def test_the_pages_named_outside_the_manual_exist():
    """A docstring that goes into the settings page links to its neighbours without the folder."""
    folders = ("mccr_dist", "benchmarks", "cluster", "jobs", "k8s", "tests")
    files = [file for name in folders for file in (ROOT / name).rglob("*") if file.suffix in SOURCES and file.is_file()]
    named = [
        (file, page, anchor)
        for file in files
        for page, anchor in re.findall(r"(?:docs/|\]\()([\w-]+\.md)(?:#([\w-]+))?", file.read_text(errors="replace"))
    ]
    assert {"alerts.yml", "prometheusrule.yaml", "loading.py"} <= {file.name for file, _, _ in named}
    assert [(file, page, anchor) for file, page, anchor in named if not resolves(DOCS / page, anchor)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []
