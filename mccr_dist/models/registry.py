"""Every model, by the name that `model.encoder` gives. Add an entry to `MODELS` to make one known."""

from mccr_dist.config.model import ModelSettings
from mccr_dist.config.registry import MODELS, model_settings, registered
from mccr_dist.models.base import Model

__all__ = ["MODELS", "model_class", "model_of", "model_settings"]


def model_class(name: str) -> type[Model]:
    return registered(name)


def model_of(settings: ModelSettings) -> Model:
    return model_class(settings.encoder)(settings)
