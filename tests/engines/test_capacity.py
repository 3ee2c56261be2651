"""Where the workers go, for clusters that are only described."""

import math

import pytest

from mccr_dist import InputError
from mccr_dist.config import build_job
from mccr_dist.engines.ray.capacity import Capacity, Placement

CPU, GPU = {"CPU": 4}, {"CPU": 8, "GPU": 1}


@pytest.mark.parametrize(
    ("nodes", "kinds", "settings", "embedded", "expected"),
    [
        ([CPU], [], {"workers": 2}, True, Placement(2, 2, "cpu")),
        ([CPU, CPU], [], {"workers": 8}, False, Placement(8, 1, "cpu")),
        ([GPU, GPU], [], {"workers": 2}, False, Placement(2, 1, "cuda")),
        ([GPU, CPU], [], {"workers": 2}, False, Placement(2, 1, "cpu")),
        ([GPU], [], {"device": "cpu"}, True, Placement(1, 8, "cpu")),
        ([{}], [(GPU, 3)], {"workers": 3}, False, Placement(3, 1, "cuda")),
        ([{}], [(CPU, math.inf)], {"workers": 99}, False, Placement(99, 1, "cpu")),
    ],
)
def test_placement(nodes, kinds, settings, embedded, expected):
    assert Capacity(nodes, kinds).place(build_job(settings), embedded, lambda: True) == expected


@pytest.mark.parametrize(
    ("nodes", "kinds", "settings", "room"),
    [
        ([CPU], [], {"workers": 5}, 4),
        ([CPU, CPU], [], {"train.threads": 5}, 0),
        ([CPU], [(CPU, math.inf)], {"device": "cuda"}, 0),
        ([{}], [(CPU, 2)], {"workers": 9}, 8),
    ],
)
def test_what_can_never_start_is_refused(nodes, kinds, settings, room):
    with pytest.raises(InputError, match=f"has room for {room}"):
        Capacity(nodes, kinds).place(build_job(settings), embedded=False, has_cuda=lambda: True)


def test_a_gpu_that_torch_cannot_use_does_not_count():
    capacity = Capacity([GPU], [])
    assert capacity.place(build_job(), False, lambda: False) == Placement(1, 1, "cpu")
    with pytest.raises(InputError, match="torch finds no GPU"):
        capacity.place(build_job({"device": "cuda"}), False, lambda: False)
