"""Settings for the processes that are the job's own: the command, and the workers of an embedded Ray."""

import atexit
import gc


def collect_rarely() -> None:
    """Put off full garbage collections, which otherwise take a fifth of the time to import torch, and skip the last."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
