"""The watchdog, on a block that would never end."""

import signal
import threading
from contextlib import suppress

import pytest

from mccr_dist import MccrError
from mccr_dist.engines.ray.watchdog import watchdog


def failing():
    raise MccrError("the nodes are gone")


def test_a_failed_check_ends_a_block_that_swallows_errors():
    before = signal.getsignal(signal.SIGUSR2)
    with pytest.raises(MccrError, match="nodes are gone"), watchdog(failing):
        while True:
            with suppress(Exception):
                threading.Event().wait()
    assert signal.getsignal(signal.SIGUSR2) == before


def test_ctrl_c_passes_through():
    with pytest.raises(KeyboardInterrupt), watchdog(lambda: None):
        raise KeyboardInterrupt
