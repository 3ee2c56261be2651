"""Every model, by the name that `model.encoder` gives. A model's module is imported only when a job names it."""

from pkgutil import resolve_name
from typing import Any

from mccr_dist.config.model import ModelSettings
from mccr_dist.models.base import Model

MODELS = {
    "mccr": "mccr_dist.models.mccr.model:Mccr",
    "popularity": "mccr_dist.models.popularity:Popularity",
    "trending": "mccr_dist.models.trending:Trending",
    "ease": "mccr_dist.models.ease:Ease",
    "mf": "mccr_dist.models.lightgcn:Mf",
    "lightgcn": "mccr_dist.models.lightgcn:LightGcn",
    "lightgcn-mc": "mccr_dist.models.lightgcn:LightGcnMc",
    "ngcf": "mccr_dist.models.ngcf:Ngcf",
    "cpa-lgc": "mccr_dist.models.cpa_lgc:CpaLgc",
    "als": "mccr_dist.models.comparators.als:Als",
    "gc-mc": "mccr_dist.models.comparators.gcmc:GcMc",
    "spectral-cf": "mccr_dist.models.comparators.spectral_cf:SpectralCf",
    "dgcf": "mccr_dist.models.comparators.dgcf:Dgcf",
    "ubm": "mccr_dist.models.comparators.ubm:Ubm",
    "dmcf": "mccr_dist.models.comparators.dmcf:Dmcf",
    "aemc": "mccr_dist.models.comparators.aemc:Aemc",
    "cfm": "mccr_dist.models.comparators.cfm:Cfm",
    "decrs": "mccr_dist.models.comparators.decrs:DecRs",
    "dcf": "mccr_dist.models.comparators.dcf:Dcf",
    "neumf": "mccr_dist.models.comparators.neumf:NeuMf",
    "mult-vae": "mccr_dist.models.comparators.mult_vae:MultVae",
    "rel-mf": "mccr_dist.models.comparators.propensity_mf:RelMf",
    "ubpr": "mccr_dist.models.comparators.propensity_mf:Ubpr",
    "cause": "mccr_dist.models.comparators.cause:CausE",
    "dice": "mccr_dist.models.comparators.dice:Dice",
}


def model_class(name: str) -> type[Model]:
    return resolve_name(MODELS[name])


def model_of(settings: ModelSettings) -> Model:
    return model_class(settings.encoder)(settings)


def model_settings(given: dict[str, Any]) -> ModelSettings:
    """The settings of the model that `given` names, without the keys that only other models have."""
    if not isinstance(name := given.get("encoder", "mccr"), str) or name not in MODELS:
        raise ValueError(f"encoder must be one of {', '.join(MODELS)}")
    own = model_class(name).Settings

    def is_foreign(key: str) -> bool:
        return key not in own.model_fields and any(key in model_class(one).Settings.model_fields for one in MODELS)

    return own.model_validate({key: value for key, value in given.items() if not is_foreign(key)})
