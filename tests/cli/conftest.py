import sys
from typing import NamedTuple

import pytest
import yaml

from mccr_dist.cli import main
from tests.helpers import SMALL, synthetic


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def mccr(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in a folder with ratings.parquet and a job.yaml that writes to out/.

    An exception that would be a traceback fails the test.
    """
    monkeypatch.chdir(tmp_path)
    synthetic().to_parquet("ratings.parquet", index=False)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(SMALL | {"input": "ratings.parquet", "output": "out"}))

    def command(line):
        monkeypatch.setattr(sys, "argv", ["mccr", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return command
