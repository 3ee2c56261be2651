"""The back-door adjustment: the confounder is how a user's likes spread over the criteria."""

import numpy as np

from mccr_dist.config.model import ModelSettings


def backdoor_factors(distribution: np.ndarray, settings: ModelSettings) -> np.ndarray:
    """sigmoid(m ^ gamma), shaped like `distribution`.

    Training passes each user's own m (equations 3 and 10), inference the mean m over all users (5).
    """
    if settings.adjustment == "none" or settings.encoder != "mccr":
        return np.ones_like(distribution, dtype=np.float32)
    return (1 / (1 + np.exp(-(distribution**settings.gamma)))).astype(np.float32)
