"""The job files and the pages that must follow the code."""

import re
from pathlib import Path

import pytest

from mccr_dist.config import build_job, load_job
from mccr_dist.config.loading import flatten
from mccr_dist.config.reference import settings_page
from mccr_dist.models.registry import MODELS
from mccr_dist.research.variants import NAMED, variant_settings

ROOT = Path(__file__).resolve().parents[2]
JOBS = {"demo", "beeradvocate", "rb-extended", "paper", "debiased", "nightly"}


@pytest.mark.parametrize("name", sorted(JOBS | {path.stem for path in ROOT.glob("jobs/*.yaml")}))
def test_a_job_file_loads(name):
    job = load_job(ROOT / "jobs" / f"{name}.yaml")
    assert job.input.uri and job.output
    assert job.preset == (name if name in ("paper", "debiased") else "tuned")


def test_the_settings_page_is_current():
    fix = "run: python -m mccr_dist.config.reference > docs/settings.md"
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), fix


def test_the_settings_page_explains_every_key():
    meanings = dict(re.findall(r"^\| `([\w.]+)` \|.*\| (.*) \|$", settings_page(), re.MULTILINE))
    assert [key for key in flatten(build_job().model_dump()) if not meanings.get(key)] == []


def test_the_experiments_page_names_every_variant_and_uses_only_valid_ones():
    page = (ROOT / "docs/experiments.md").read_text()
    assert [name for name in [*NAMED, *MODELS] if f"`{name}`" not in page] == []
    used = re.findall(r"--variant '?([^\s']+)", page)
    assert len([build_job(variant_settings(variant)) for variant in used]) > 5
