"""The parameter service in one process. tests/pipeline/test_ray.py has it on actors."""

import threading

import numpy as np
import pytest

from mccr_dist.errors import DamagedFile, StorageError
from mccr_dist.monitoring.events import CheckpointWritten, ignore
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.params.holder import Holder
from mccr_dist.params.service import ParameterService
from mccr_dist.store import Location


def arrays(version):
    rng = np.random.default_rng(version)
    return {
        "model/table": rng.normal(size=(11, 4)).astype(np.float32),
        "model/matrices": rng.normal(size=(2, 3, 3)).astype(np.float32),
        "adam/step": np.array([version]),
    }


def service_in(folder, holders=2):
    checkpoints = Checkpoints(Location.of(folder))
    return ParameterService(checkpoints, [Holder(checkpoints, last=2) for _ in range(holders)])


def push(service, version, ranks=3, only=None, best=0, checksum=7, emit=ignore):
    for rank in range(ranks) if only is None else only:
        pusher = service.pusher(rank, ranks, emit)
        pusher.push(version, arrays(version), {"checksum": checksum}, keep=best)
        pusher.wait()


@pytest.mark.parametrize(("ranks", "holders"), [(1, 1), (2, 2), (3, 2), (13, 2)])
def test_a_pulled_version_equals_what_was_pushed(tmp_path, ranks, holders):
    service, events = service_in(tmp_path, holders), []
    push(service, 5, ranks, emit=events.append)
    assert events == [CheckpointWritten(5)]
    for source, reader in {"the parameter service": service, "storage": service_in(tmp_path)}.items():
        pulled = reader.pull(5)
        assert (pulled.source, pulled.notes) == (source, {"checksum": 7})
        assert pulled.arrays.keys() == arrays(5).keys()
        for name, array in arrays(5).items():
            np.testing.assert_array_equal(pulled.arrays[name], array, strict=True)
        assert reader.pull(5, "model/").arrays.keys() == {"table", "matrices"}


def test_a_version_counts_once_all_its_parts_are_in(tmp_path):
    service = service_in(tmp_path)
    assert service.newest(ignore) is None
    push(service, 1)
    push(service, 2, only=[2, 0])
    assert service.newest(ignore).number == service_in(tmp_path).newest(ignore).number == 1
    with pytest.raises(DamagedFile, match="no manifest"):
        service.pull(2)
    push(service, 2, only=[1])
    assert service.newest(ignore).number == service_in(tmp_path).newest(ignore).number == 2


def test_parts_of_different_attempts_make_no_version(tmp_path):
    service = service_in(tmp_path)
    push(service, 1, ranks=2, only=[0], checksum=1)
    push(service, 1, ranks=2, only=[1], checksum=2)
    push(service, 1, ranks=3, only=[1, 2], checksum=1)
    assert service.newest(ignore) is None


def test_the_best_and_the_last_few_are_kept(tmp_path):
    service = service_in(tmp_path)
    for version in range(1, 7):
        push(service, version, best=min(version, 2))
    assert service.checkpoints.versions() == [2, 5, 6]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["v00000002", "v00000005", "v00000006"]
    assert [version for version in range(1, 7) if service.pull_held(version)] == [2, 5, 6]


def test_storage_stands_in_for_a_holder_that_came_back_empty(tmp_path):
    service = service_in(tmp_path)
    push(service, 1)
    pulled = ParameterService(service.checkpoints, [service.holders[0], Holder(service.checkpoints, 2)]).pull(1)
    assert pulled.source == "storage"
    np.testing.assert_equal(pulled.arrays, arrays(1))


def test_a_damaged_version_gives_way_to_the_one_before(tmp_path):
    for version in (1, 2):
        push(service_in(tmp_path), version)
    part = next(tmp_path.glob("v00000002/part-000-*.safetensors"))
    content = part.read_bytes()
    part.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    notices = []
    np.testing.assert_equal(service_in(tmp_path).newest(notices.append).arrays, arrays(1))
    assert "checksum" in notices[0].message


def test_training_goes_on_while_a_version_is_written(tmp_path, monkeypatch):
    service, weights, released = service_in(tmp_path), arrays(1), threading.Event()
    write = Checkpoints.write
    monkeypatch.setattr(Checkpoints, "write", lambda *args: released.wait(60) and write(*args))
    pusher = service.pusher(0, 1, ignore)
    pusher.push(1, weights, {"checksum": 7}, keep=0)
    assert service.checkpoints.versions() == []
    weights["model/table"] += 1
    released.set()
    pusher.wait()
    np.testing.assert_equal(service.checkpoints.read(1).arrays, arrays(1))


def test_a_failed_write_is_raised_by_the_next_push(tmp_path, monkeypatch):
    def full(*_):
        raise StorageError("the disk is full")

    monkeypatch.setattr(Checkpoints, "write", full)
    pusher = service_in(tmp_path).pusher(0, 1, ignore)
    pusher.push(1, arrays(1), {"checksum": 7}, keep=0)
    with pytest.raises(StorageError, match="full"):
        pusher.push(2, arrays(2), {"checksum": 7}, keep=0)
