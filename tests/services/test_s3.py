"""Input, checkpoints and output on a real MinIO."""

import json
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import yaml
from tenacity import wait_none

import mccr_dist
from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import HeldBack, InputError, Stopped, StorageError
from mccr_dist.monitoring.events import StepDone
from mccr_dist.operations.retention import remove_old_runs
from mccr_dist.pipeline.stage import RUN_FILES
from mccr_dist.store import Location, list_inputs
from mccr_dist.store.publishing import publish
from tests.pipeline.support import RATINGS, TOP_N, Night, assert_same_weights, by_user, published
from tests.services.servers import free_port, wait_for
from tests.services.tripwire import Tripwire
from tests.store.outputs import finished_runs


def upload(minio, uri, table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    minio.fs.pipe_file(uri, sink.getvalue().to_pybytes())


@pytest.fixture
def job(minio, bucket):
    upload(minio, f"{bucket}/ratings/a.parquet", RATINGS[:700])
    upload(minio, f"{bucket}/ratings/b.parquet", RATINGS[700:])
    minio.fs.pipe_file(f"{bucket}/ratings/_SUCCESS", b"")
    return {"input": f"{bucket}/ratings/", "output": f"{bucket}/out"}


def stop_at_step_3(event):
    if isinstance(event, StepDone) and event.step == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_resumes_on_s3_and_gives_what_a_local_disk_does(minio, job, tmp_path):
    night = Night(tmp_path).export()
    night.run("local")
    with pytest.raises(Stopped):
        night.run("a", stop_at_step_3, **job)
    assert minio.fs.exists(f"{job['output']}/runs/a/checkpoints/v00000003/manifest.json")

    upload(minio, f"{job['input']}late.parquet", RATINGS.set_column(0, "user_id", [["late"] * len(RATINGS)]))
    night.run("a", **job)
    assert night.steps()[0] == 4
    assert published(job["output"], minio.fs)[1].equals(night.lists())
    minio.fs.get(f"{job['output']}/runs/a/model/", f"{tmp_path}/fetched/model/", recursive=True)
    assert_same_weights(tmp_path / "fetched", night.path("local"))
    assert len(minio.fs.ls(f"{job['output']}/runs/a/checkpoints")) <= 3

    upload(minio, f"{job['input']}a.parquet", RATINGS[:700].take(list(range(699, -1, -1))))
    with pytest.raises(InputError, match=r"a\.parquet has changed"):
        night.run("a", **job)


def test_the_commands_with_the_endpoint_as_a_setting_and_no_secret_anywhere(
    minio,
    bucket,
    job,
    tmp_path,
    monkeypatch,
    caplog,
    command,
):
    # A closed port, so that a client that missed the setting would fail without leaving this machine.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    caplog.set_level(logging.INFO)
    endpoint, output, file = ["--endpoint-url", minio.endpoint], job["output"], tmp_path / "job.yaml"
    minio.fs.pipe_file(f"{bucket}/deny.txt", b"i1\n")
    more = {"storage.endpoint_url": minio.endpoint, "lists.deny_items": f"{bucket}/deny.txt", "retention.keep_runs": 1}
    file.write_text(yaml.safe_dump(Night(tmp_path).settings(**job, **more, **{"train.warm_start": True})))

    results = [command("run", file, "--run-id", "a")]
    minio.fs.pipe_file(f"{output}/runs/a/notes.txt", b"mine")
    results += [command("refresh", file, "--run-id", "b"), command("run", file, "--run-id", "c")]
    assert "warm start from run b" in results[-1][2]
    assert minio.fs.find(f"{output}/runs/a") == [f"{output}/runs/a/notes.txt".removeprefix("s3://")]
    results += [command("rollback", output, *endpoint), command("runs", output, "--json", *endpoint)]
    assert [(row["run"], row["state"]) for row in json.loads(results[-1][1])] == [("b", "published"), ("c", "finished")]
    results.append(command("show", output, "u3", "--json", "-n", TOP_N + 1, *endpoint))
    shown = [row["item_id"] for row in json.loads(results[-1][1])]
    assert shown[:-1] == by_user(published(output, minio.fs)[1])["u3"]
    assert [code for code, _, _ in results] == [0] * 6

    stored = minio.fs.cat(minio.fs.find(output))
    assert {"job.yaml", "report.html", "metrics.json"} <= {name.rpartition("/")[2] for name in stored}
    for text in (*stored.values(), f"{results} {caplog.text}".encode()):
        assert minio.secret_key.encode() not in text and minio.access_key.encode() not in text


def test_a_folder_copied_to_another_server_is_refreshed_there(minio, bucket, tmp_path):
    night = Night(tmp_path).export()
    night.run("a", **{"storage.endpoint_url": f"http://127.0.0.1:{free_port()}", "storage.retry_seconds": 0})
    minio.fs.put(f"{night.output}/", f"{bucket}/copy/", recursive=True)
    night.refresh("b", output=f"{bucket}/copy")
    run_id, lists = published(f"{bucket}/copy", minio.fs)
    assert (run_id, night.published()) == ("b", "a") and lists.equals(night.lists())


def test_a_writer_that_lost_the_race_starts_over(minio, bucket):
    file, seen = Location.of(f"{bucket}/count"), []

    def change(content):
        seen.append(content)
        if len(seen) < 3:  # first where there was no object, and then where there was one
            minio.fs.pipe_file(file.uri, b"%d" % len(seen))
        return (content or b"") + b" and mine"

    file.update(change)
    assert seen == [None, b"1", b"2"] and minio.fs.cat_file(file.uri) == b"2 and mine"


def test_of_runs_that_publish_at_once_the_newest_stands(minio, bucket):
    output, ready = Location.of(f"{bucket}/out [1]"), threading.Barrier(6)
    minio.fs.pipe_file(f"{bucket}/out 1/runs/a/run.json", b"what the name would match as a glob")

    def attempt(run):
        ready.wait()
        with suppress(HeldBack):
            publish(run)
            return run.id

    with ThreadPoolExecutor(6) as pool:
        succeeded = sorted(filter(None, pool.map(attempt, finished_runs(output, "abcdef"))), reverse=True)
    pointer = json.loads(minio.fs.cat_file(f"{output}/latest.json"))
    assert [pointer["run"], *pointer["history"]] == succeeded and pointer["run"] == "f"
    remove_old_runs(output, 1, RUN_FILES)
    assert set((output / "runs").children()) == set(succeeded[:2])
    assert minio.fs.exists(f"{bucket}/out 1/runs/a/run.json")


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"input": "s3://no-such-bucket/ratings.parquet"}, {}, "bucket of s3://no-such-bucket/.* does not exist"),
        ({"output": "s3://no-such-bucket/out"}, {}, "bucket of s3://no-such-bucket/.* does not exist"),
        ({"output": "s3://Not A Name/out"}, {}, "bucket of s3://Not A Name/.* does not exist"),
        ({"input": "{bucket}/rating.parquet"}, {}, "No input file was found at"),
        ({}, {"AWS_SECRET_ACCESS_KEY": "hunter2-secret"}, "was refused .* Check the credentials"),
        ({}, {"AWS_ACCESS_KEY_ID": "hunter2-key"}, "was refused .* Check the credentials"),
        ({}, {"AWS_SECRET_ACCESS_KEY": None}, "No AWS credentials"),
        ({"storage.endpoint_url": "127.0.0.1:1"}, {}, "endpoint .* is not a URL"),
    ],
)
def test_a_wrong_bucket_or_key_fails_at_once(
    minio, bucket, job, tmp_path, monkeypatch, caplog, settings, variables, message
):
    for name, value in variables.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    night = Night(tmp_path)
    with pytest.raises(InputError, match=message) as error:
        night.run(**job | {key: value.format(bucket=bucket) for key, value in settings.items()})
    assert "trying again" not in caplog.text and not night.stages()
    assert "hunter2" not in str(error.value) and not minio.fs.exists(job["output"])


def test_an_outage_is_waited_out(minio, bucket, caplog):
    file = Location.of(f"{bucket}/file")
    file.write_bytes(b"before")
    minio.stop()
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(file.update, lambda content: content + b" and after")
        wait_for(lambda: "(attempt 2)" in caplog.text or updating.done(), "two retries")
        minio.start()
        updating.result()
    assert minio.fs.cat_file(file.uri) == b"before and after"


@pytest.mark.parametrize(
    ("status", "code"),
    [
        *[(499, "ClientDisconnected"), (429, "TooManyRequests"), (408, "Timeout"), (503, "Busy")],
        *[(400, code) for code in ("IncompleteBody", "BadDigest", "Throttling", "ThrottlingException")],
    ],
)
def test_a_transient_refusal_is_retried(minio, bucket, status, code):
    with Tripwire(minio) as wire:
        file = Location.of(f"{bucket}/file", StorageSettings(endpoint_url=wire.endpoint))
        file.write_bytes(b"before")
        (refusal := wire.hold("GET ")).answer(status, code)
        file.update(lambda content: content + b" and after")
    assert refusal.reached.is_set() and minio.fs.cat_file(file.uri) == b"before and after"


def test_a_listing_that_is_not_xml_is_asked_for_again(minio, bucket, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # its own few tries, which a longer fault outlasts
    minio.fs.pipe_file(f"{bucket}/folder/file", b"1")
    with Tripwire(minio) as wire:
        (garbled := wire.hold("GET ")).answer(200, "<")
        assert Location.of(f"{bucket}/folder", StorageSettings(endpoint_url=wire.endpoint)).children() == ["file"]
        wire.hold("GET ").answer(200, "<")
        with pytest.raises(StorageError, match="stayed unreachable"):
            Location.of(f"{bucket}/folder", StorageSettings(endpoint_url=wire.endpoint, retry_seconds=0)).children()
    assert garbled.reached.is_set()


def test_a_multipart_upload_that_the_server_lost_is_made_anew(minio, bucket):
    with Tripwire(minio) as wire:
        (refusal := wire.hold(r"POST \S*uploadId=")).answer(404, "NoSuchUpload")
        Location.of(f"{bucket}/file", StorageSettings(endpoint_url=wire.endpoint)).write_bytes(bytes(100 << 20))
    assert refusal.reached.is_set() and minio.fs.size(f"{bucket}/file") == 100 << 20


@pytest.mark.faults
def test_restarts_under_traffic_cost_no_error_and_no_wrong_answer(minio, bucket, monkeypatch):
    monkeypatch.setattr("mccr_dist.store.retry.wait_exponential", lambda **_: wait_none())
    folder, content, ended = Location.of(bucket), os.urandom(1 << 20), threading.Event()
    minio.fs.pipe({f"{bucket}/days/{day}/a.csv": content for day in range(3)})
    actions = [
        lambda: (folder / "written").write_bytes(content) is None,
        lambda: (folder / "updated").update(lambda _: os.urandom(8)) is None,
        lambda: (folder / "days/0/a.csv").read_bytes() == content,
        lambda: (folder / "days/1/a.csv").exists(),
        lambda: len((folder / "days").children()) == 3,
        lambda: len(list_inputs(folder / "days/*/a.csv")) == 3,
    ]

    def repeat(action):
        return [action() for _ in iter(ended.is_set, True)]

    with ThreadPoolExecutor(2 * len(actions)) as pool:
        results = pool.map(repeat, 2 * actions)
        try:
            for _ in range(30):
                ended.wait(0.7)
                minio.stop()
                minio.start()
        finally:
            ended.set()
        assert all(answers and all(answers) for answers in results)


@pytest.mark.parametrize("pattern", ["ratings", "ratings/*", "ratings/*/a.csv", "ratings/day=*/*", "ratings/**"])
def test_no_input_file_is_lost_to_a_refused_listing(minio, bucket, monkeypatch, pattern):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda seconds: None)
    uris = [f"{bucket}/ratings/day={day}/a.csv" for day in (1, 2)]
    minio.fs.pipe(dict.fromkeys(uris, b"1"))
    minio.fs.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="ratings/day=1/")  # as a console makes it
    with Tripwire(minio) as wire:
        location = Location.of(f"{bucket}/{pattern}", StorageSettings(endpoint_url=wire.endpoint))
        for spared in count():  # each listing in turn
            refusal = wire.hold("GET ", lambda port, before=count(), spared=spared: next(before) == spared)  # noqa: B008
            refusal.answer(503, "ServiceUnavailable")
            assert [file.location.uri for file in list_inputs(location)] == uris
            if not refusal.reached.is_set():
                break
    assert spared > 0


def test_an_outage_that_lasts_ends_the_run_and_a_rerun_finishes(minio, job, tmp_path):
    night = Night(tmp_path)
    night.run("old", **job)

    def outage(event):
        if isinstance(event, StepDone) and event.step == 3:
            minio.stop()

    with pytest.raises(StorageError, match=r"stayed unreachable for 1 s.* storage\.retry_seconds"):
        night.run("new", outage, **job, **{"storage.retry_seconds": 1})
    minio.start()
    assert published(job["output"], minio.fs)[0] == "old"
    night.run("new", **job)
    assert published(job["output"], minio.fs)[0] == "new"
    assert_same_weights(f"{job['output']}/runs/old", f"{job['output']}/runs/new", minio.fs)


def test_a_password_in_the_endpoints_variable_stays_out_of_the_error(minio, monkeypatch, caplog):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(mccr_dist.MccrError) as error:
        Location.of("s3://bucket/file", StorageSettings(retry_seconds=0)).read_bytes()
    assert "hunter2" not in f"{error.value} {caplog.text}"
