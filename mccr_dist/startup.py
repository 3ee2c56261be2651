"""Settings for the processes that are the job's own: the command, and the workers of an embedded Ray."""

import gc


def collect_rarely() -> None:
    """Put off full garbage collections, which otherwise take a fifth of the time to import torch."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
