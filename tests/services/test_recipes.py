"""The tutorial and the recipes, as they are printed, with a real PostgreSQL and a real Redis."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mccr_dist
from tests.docs.pages import follow
from tests.services.servers import Server, free_port, program

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("tutorial")):
        yield follow("tutorial.md")


def items_of(user):
    return mccr_dist.Recommender.load("out").recommend(user, 20)["item_id"].to_pylist()


def copy_of_the_output(folder):
    shutil.copytree("out", folder / "out")
    return chdir(folder)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def test_the_tutorial_goes_from_a_file_to_published_lists(tutorial):
    printed, names = tutorial
    assert all(words in printed for words in ("95% intervals", "because they liked", "Published run"))
    assert "It beat trending, with a lift of" in printed and "beat trending: NDCG@20 was" in printed
    assert names["top"].item_name.notna().all() and Path("backtest.html").exists()


def test_coming_from_implicit(tutorial):
    assert len(follow("recipes.md", "Coming from implicit")[1]["similar"]) == 5


def test_the_lists_load_into_postgresql_night_after_night(tutorial, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("PATH", str(Path(program("psql")).parent), prepend=os.pathsep)
    for name, value in {"PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "site", "PGDATABASE": "postgres"}.items():
        monkeypatch.setenv(name, str(value))
    someone = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as data:
        if someone:  # PostgreSQL refuses to run as root
            os.chown(data, 65534, 65534)
        subprocess.run([*someone, program("initdb"), "--no-sync", "--auth=trust", "--username=site", data], check=True)
        command = [*someone, program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", data]
        with Server(command, tmp_path, lambda: ask("psql", "-Atc", "SELECT 1") == "1"):
            follow("recipes.md", "Loading the lists into PostgreSQL")
            ask("psql", "-c", "CREATE ROLE reader LOGIN; GRANT SELECT ON lists TO reader; CREATE VIEW v AS TABLE lists")
            follow("recipes.md", "Loading the lists into PostgreSQL")
            with copy_of_the_output(tmp_path), pytest.raises(SystemExit, match="nothing was loaded"):
                for part in Path("out/runs").glob("*/topn/*.parquet"):
                    pq.write_table(pq.read_table(part)[:0], part)
                follow("recipes.md", "Loading the lists into PostgreSQL")
            found = ask("psql", "-U", "reader", "-Atc", "SELECT item_id FROM lists WHERE user_id = 'u1' ORDER BY rank")
    assert found.split() == items_of("u1")


def test_the_lists_load_into_redis(tutorial, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("PATH", str(Path(program("redis-cli")).parent), prepend=os.pathsep)
    monkeypatch.setenv("REDIS_URL", url := f"redis://127.0.0.1:{port}")
    redis = ("redis-cli", "-u", url)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with Server(command, tmp_path, lambda: ask(*redis, "PING") == "PONG"):
        ask(*redis, "MSET", "lists:current", "lists:old", "lists:old", "stale")
        follow("recipes.md", "Loading the lists into Redis")
        assert json.loads(ask(*redis, "HGET", ask(*redis, "GET", "lists:current"), "u1")) == items_of("u1")
        assert 0 < int(ask(*redis, "TTL", "lists:old")) <= 3600
        with copy_of_the_output(tmp_path):
            mccr_dist.forget("out", ["u1"])
            follow("recipes.md", "Loading the lists into Redis")
        current = ask(*redis, "GET", "lists:current")
        assert [ask(*redis, "HEXISTS", current, user) for user in ("u1", "u2")] == ["0", "1"]
        assert ask(*redis, "TTL", current) == "-1"


def test_an_ab_test_serves_two_lists_of_one_run(tutorial):
    printed, names = follow("recipes.md", "An A/B test")
    control, enjoy = (names["recommender"].recommend("u1", list_name=name).to_pandas() for name in ("control", "enjoy"))
    assert enjoy.predicted_overall.mean() > control.predicted_overall.mean()
    assert len(names["served"]) == 300 and "winner" in printed.splitlines()[-1] and "too few" not in printed
