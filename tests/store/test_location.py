import errno
import os
import threading

import numpy as np
import pyarrow as pa
import pytest

from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import DamagedFile, InputError, StorageError
from mccr_dist.store import Location, formats, list_inputs
from mccr_dist.store.retry import with_retries


@pytest.mark.parametrize("name", ["plain", "with [brackets] *", "a::b", "ünï code", "me@home"])
def test_any_folder_name_is_taken_literally(tmp_path, name):
    folder = Location.of(tmp_path / name)
    for file in ("a/b.txt", "a/*.txt"):
        (folder / file).write_bytes(b"content")
    (folder / "a/*.txt").remove()
    assert folder.files() == ["a/b.txt"] and folder.children() == ["a"]
    assert (tmp_path / name / "a/b.txt").read_bytes() == b"content"
    assert [file.location for file in list_inputs(folder)] == [folder / "a/b.txt"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    file = Location.of(tmp_path / "file")
    file.write_bytes(b"old")

    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StorageError, match="Input/output error"):
        file.write_bytes(b"new")
    assert file.read_bytes() == b"old" and list(tmp_path.iterdir()) == [tmp_path / "file"]


def count_up(file, times):
    for _ in range(times):
        file.update(lambda content: b"%d" % (int(content or 0) + 1))


def test_no_update_is_lost_and_no_reader_sees_half_a_file(tmp_path):
    file = Location.of(tmp_path / "count")
    count_up(file, 1)
    writers = [threading.Thread(target=count_up, args=(file, 20)) for _ in range(4)]
    for writer in writers:
        writer.start()
    seen = [1]
    while any(writer.is_alive() for writer in writers):
        seen.append(int(file.read_bytes()))
    assert seen == sorted(seen) and file.read_bytes() == b"81"


def test_a_path_through_a_file_and_an_unknown_scheme_are_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file, not a folder"):
        Location.of(tmp_path / "file/below").write_bytes(b"")
    with pytest.raises(InputError, match="is a folder, where a file belongs"):
        Location.of(tmp_path).read_bytes()
    with pytest.raises(InputError, match="unknown scheme"):
        Location.of("s4://bucket")


def test_inputs_are_sorted_and_pass_over_markers(tmp_path):
    for name in ("b.csv", "a/x.csv", "_SUCCESS", ".hidden", "_temporary/y.csv"):
        Location.of(tmp_path / name).write_bytes(b"1")
    assert [file.location.name for file in list_inputs(Location.of(tmp_path))] == ["x.csv", "b.csv"]
    assert [file.location.name for file in list_inputs(Location.of(tmp_path / "*.csv"))] == ["b.csv"]
    with pytest.raises(InputError, match="No input file"):
        list_inputs(Location.of(tmp_path / "*.parquet"))
    with pytest.raises(InputError, match="between slashes"):
        list_inputs(Location.of(tmp_path / "**.csv"))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*/x.csv", ["a/x.csv", "b/x.csv"]),
        ("[b]/*/?.csv", ["b/c/x.csv"]),
        ("*/c", ["b/c/x.csv"]),
        ("**/x.csv", ["a/x.csv", "b/c/x.csv", "b/x.csv", "x.csv"]),
        ("*/**/c/*", ["b/c/x.csv"]),
        ("b/**", ["b/c/x.csv", "b/x.csv"]),
        ("l*", ["link.csv"]),
    ],
)
def test_a_glob_finds_each_file_as_its_own_name_does(tmp_path, pattern, expected):
    folder = Location.of(tmp_path)
    for name in ("x.csv", "a/x.csv", "b/x.csv", "b/c/x.csv"):
        (folder / name).write_bytes(b"1")
    os.utime(tmp_path / "x.csv", (0, 0))
    (tmp_path / "link.csv").symlink_to("x.csv")
    assert list_inputs(folder / pattern) == [list_inputs(folder / name)[0] for name in expected]


@pytest.mark.parametrize("pattern", ["", "/*/x.csv", "/**/x.csv"])
def test_a_folder_of_the_input_that_cannot_be_listed_is_named(tmp_path, monkeypatch, pattern):
    for name in ("a", "b", "lost+found", ".snapshot"):
        Location.of(tmp_path / name / "x.csv").write_bytes(b"1")
    closed, scandir = {"lost+found", ".snapshot"}, os.scandir

    def guarded(path):
        if path.rpartition("/")[2] in closed:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        assert len(list_inputs(Location.of(f"{tmp_path}{pattern}"))) == 2
        closed.add("b")
        with pytest.raises(InputError, match=f"Access to {tmp_path}/b was refused"):
            list_inputs(Location.of(f"{tmp_path}{pattern}"))


def test_passing_errors_are_retried_with_growing_waits_and_lasting_ones_are_not(monkeypatch):
    waits, errors = [], [ConnectionResetError(), TimeoutError()] * 4
    monkeypatch.setattr("tenacity.nap.time.sleep", waits.append)

    def action():
        if errors:
            raise errors.pop(0)
        return "done"

    assert with_retries(action, "somewhere", StorageSettings().retry_seconds) == "done"
    assert len(waits) == 8 and waits[:5] == sorted(waits[:5]) and max(waits) <= 11

    for error, explained in [(OSError(errno.ENOSPC, ""), StorageError), (PermissionError(), InputError)]:
        errors.append(error)
        with pytest.raises(explained, match="somewhere"):
            with_retries(action, "somewhere", 100)
    assert len(waits) == 8


def test_damaged_and_newer_files_are_named(tmp_path):
    file = Location.of(tmp_path / "file")
    checksum = formats.write_arrays(file, {"a": np.arange(3)})
    assert formats.read_arrays(file, checksum)["a"].tolist() == [0, 1, 2]
    formats.write_table(file, pa.table({"a": [1]}))
    with pytest.raises(DamagedFile, match="checksum"):
        formats.read_arrays(file, checksum)
    file.write_bytes(file.read_bytes()[:-5])
    for read in (formats.read_table, formats.read_arrays, formats.read_manifest):
        with pytest.raises(DamagedFile, match=str(file)):
            read(file)
    file.write_json({"format": formats.FORMAT + 1})
    with pytest.raises(InputError, match="Upgrade"):
        formats.read_manifest(file)
