import tempfile

import pytest

from tests import helpers


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A small job, whose temporary files go to `tmp_path / "tmp"`."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    short = {"train.max_steps": 2, "item_item": {"enabled": True, "weight": 0.25}}
    return helpers.settings_for(tmp_path, helpers.synthetic(80, 90, 1200), short)


@pytest.fixture
def mccr(job, tmp_path, monkeypatch, capsys):
    """Run a command on that job in this process, for its exit code, stdout and stderr."""
    import yaml

    from mccr_dist import cli

    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    monkeypatch.chdir(tmp_path)

    def call(command, *arguments):
        monkeypatch.setattr("sys.argv", ["mccr", command, "job.yaml", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call
