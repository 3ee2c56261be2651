import pytest

from mccr_dist.config.input import InputSettings
from mccr_dist.ratings import read_ratings
from mccr_dist.store import Location, list_inputs


@pytest.fixture
def write(tmp_path):
    def write(content, name="ratings.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    """Read a path, or text or bytes as a file, with the given input settings."""

    def read(content, *, needs_time=False, check=False, **settings):
        path = write(content) if isinstance(content, str | bytes) else content
        files = list_inputs(Location.of(path))
        return read_ratings(files, InputSettings(**settings), needs_time=needs_time, check=check)

    return read
