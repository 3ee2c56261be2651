"""The report of a run on hostile text, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.evaluation.report.hostile import MARKUP

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--allow-file-access-from-files",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@pytest.fixture(scope="module")
def chromium():
    if found := shutil.which("chromium"):
        return found
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail("CI must have chromium on PATH")
    pytest.skip("needs chromium on PATH")


@pytest.fixture(scope="module")
def frames(chromium, hostile_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    shutil.copy(Path(hostile_run[0].topn).parent / "report.html", folder)
    probe = Path(shutil.copy(Path(__file__).with_name("probe.html"), folder))
    command = [chromium, *FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom", probe.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    found = re.search(r'<pre id="found">(.+?)</pre>', done.stdout, re.DOTALL)
    assert found, done.stderr
    return json.loads(html.unescape(found[1]))


@pytest.fixture(params=["wide-light", "narrow-dark"])
def page(frames, request):
    return frames[request.param]


def test_text_from_the_data_stays_text(page):
    assert page["title"].startswith("Run ")
    for text in (MARKUP, "</style><svg onload=alert(1)>\\u202eשכר 🍺\\x07", "<iframe src=x.html>"):
        assert text in page["text"]
    assert not {"script", "img", "iframe", "link", "a", "object"} & set(page["tags"])
    assert [name for name in page["attributes"] if name.startswith("on") or name in ("src", "href", "style")] == []
    assert page["resources"] == []


def test_nothing_overflows(page):
    assert page["overflow"] <= 0
    assert page["escaped"] == []


def test_every_chart_is_drawn_legibly_and_explained(page):
    assert len(page["charts"]) == 10
    for chart in page["charts"]:
        assert chart["widest"] > 40 and chart["lettering"] >= 11 and len(chart["caption"].split()) > 8


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
        0.2126,
        0.7152,
        0.0722,
    ]


def test_both_colour_schemes_have_contrast(frames):
    assert luminance(frames["narrow-dark"]["background"]) < 0.1 < 0.8 < luminance(frames["wide-light"]["background"])
    for page in frames.values():
        for ink in page["inks"]:
            darker, lighter = sorted(map(luminance, (ink, page["background"])))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5
