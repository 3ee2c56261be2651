"""From settings to an encoder."""

from collections.abc import Mapping

import numpy as np
import torch

from mccr_dist.config.model import ModelSettings
from mccr_dist.model.comparators import CpaLgc, LightGcn, Ngcf
from mccr_dist.model.encoder import Encoder, Sizes
from mccr_dist.model.mccr import Mccr

ENCODERS: dict[str, type[Encoder]] = {
    "mccr": Mccr,
    "mf": LightGcn,
    "lightgcn": LightGcn,
    "lightgcn-mc": LightGcn,
    "ngcf": Ngcf,
    "cpa-lgc": CpaLgc,
}


def new_encoder(settings: ModelSettings, sizes: Sizes, seed: int) -> Encoder:
    """An untrained encoder. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return ENCODERS[settings.encoder](settings, sizes)


def blank_encoder(settings: ModelSettings, sizes: Sizes) -> Encoder:
    """An encoder with shapes and wiring, but no memory."""
    with torch.device("meta"):
        return ENCODERS[settings.encoder](settings, sizes)


def trained_encoder(settings: ModelSettings, sizes: Sizes, weights: Mapping[str, np.ndarray]) -> Encoder:
    encoder = blank_encoder(settings, sizes)
    encoder.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
    return encoder.requires_grad_(False)
