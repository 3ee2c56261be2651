"""Fixtures for whole runs of a tiny job."""

import shutil
import sys

import pytest

from mccr_dist import cli
from tests.pipeline.support import Night


@pytest.fixture
def night(tmp_path):
    """Ratings, and no output yet."""
    return Night(tmp_path).export()


@pytest.fixture(scope="session")
def first_night(tmp_path_factory):
    """The uninterrupted run `first`, which no test may change."""
    night = Night(tmp_path_factory.mktemp("first")).export()
    night.run("first")
    return night


@pytest.fixture
def second_night(night, first_night):
    """The same ratings, and a copy of the output in which `first` is published."""
    shutil.copytree(first_night.output, night.output)
    return night


@pytest.fixture
def command(monkeypatch, capsys):
    """`mccr ...` in this process: its exit code, stdout and stderr."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["mccr", *map(str, words)])
        monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run
