"""How a run's input will be read, settled before an engine starts."""

from dataclasses import dataclass

import pyarrow as pa

from mccr_dist import columns, ratings
from mccr_dist.config import Job
from mccr_dist.config.data import Threshold
from mccr_dist.errors import InputError
from mccr_dist.store import SourceFile


@dataclass(frozen=True)
class Reading:
    """How the input will be read. `given` names the files that hold validation ratings."""

    plan: ratings.ReadPlan
    given: set[str]
    thresholds: dict[str, Threshold]
    names: pa.Table | None


def plan_reading(job: Job, files: list[SourceFile], validation_files: list[SourceFile]) -> Reading:
    """Look at the start of each file, so that bad input is refused before an engine starts."""
    given = {file.location.uri for file in validation_files}
    files = [file for file in files if file.location.uri not in given] + validation_files
    plan = ratings.plan_read(files, job.input, needs_time=job.split.kind in ("time", "last"), apart=given)
    for name in job.graph.thresholds.keys() - set(plan.views):
        raise InputError(f"graph.thresholds names {name}, but the input has only {', '.join(plan.views)}.")
    defaults: dict[str, Threshold] = dict.fromkeys(plan.views, job.graph.criteria_threshold)
    defaults[columns.OVERALL] = "middle"
    return Reading(plan, given, defaults | job.graph.thresholds, ratings.read_item_names(job.input, job.storage))
