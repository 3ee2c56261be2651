"""The settings that `mccr tune` searches, and over what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mccr_dist.config.job import Job
from mccr_dist.config.loading import flatten
from mccr_dist.errors import InputError


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False


Space = dict[str, Range | list[Any]]
"""By dotted key, a range of numbers or a list of choices."""


def search_space(job: Job, kept: Sequence[str] = ()) -> Space:
    """What bears on this job, less the `kept` keys or sections, and widened to hold the job's own values.

    A weight that the job has turned off, with 0, stays off.
    """
    own = flatten(job.model_dump(mode="json"))
    space: Space = {}
    for key, values in _relevant(job).items():
        if isinstance(values, list):
            space[key] = sorted({*values, own[key]})
        elif own[key] > 0 or not values.log:
            space[key] = Range(min(values.low, own[key]), max(values.high, own[key]), values.log)
    for name in kept:
        if name not in own and name not in Job.model_fields:
            raise InputError(f"--keep names {name}, which is no setting. The search covers {', '.join(space)}.")
    space = {key: values for key, values in space.items() if key not in kept and key.partition(".")[0] not in kept}
    if not space:
        raise InputError("--keep leaves no setting to search. Keep fewer.")
    return space


def _relevant(job: Job) -> Space:
    model, loss = job.model, job.loss
    space: Space = {
        "model.dim": [32, 64, 128, 256],
        "train.learning_rate": Range(job.train.learning_rate / 5, job.train.learning_rate * 5, log=True),
        "loss.l2": Range(1e-7, 1e-3, log=True),
        "loss.row_l2": Range(0.02, 4, log=True),
        "loss.user_power": Range(0, 1),
        "loss.contrastive_weight": Range(0.005, 1, log=True),
    }
    if job.train.batch_size is None:
        space["train.target_share"] = Range(0.1, 0.5)
    if model.encoder in ("mccr", "cpa-lgc") and model.criteria:
        space["loss.criteria_weight"] = Range(0.01, 1, log=True)
    if model.encoder == "mccr" and model.normalisation == "symmetric":
        space["model.popularity_power"] = Range(0, 0.6)
    if loss.kind == "cpr":
        space["loss.cpr_beta"] = Range(1, 5)
    if loss.popularity == "pda":
        space["loss.pda_power"] = Range(0.02, 0.5, log=True)
    if job.item_item.enabled:
        space["item_item.l2"] = Range(3, 3000, log=True)
        space["item_item.count_l2"] = Range(0.1, 30, log=True)
        space["item_item.user_power"] = Range(0, 1)
        space["item_item.item_power"] = Range(0, 0.5)
    return space
