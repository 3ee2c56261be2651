"""How a run's input will be read, settled before an engine starts."""

from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from mccr_dist import columns, ratings
from mccr_dist.config import Job
from mccr_dist.config.data import Threshold
from mccr_dist.data.catalogue import require_columns
from mccr_dist.engines.base import Engine
from mccr_dist.errors import InputError
from mccr_dist.operations.erasing import is_forgotten
from mccr_dist.pipeline.filters import require_rule_columns
from mccr_dist.store import Location, SourceFile
from mccr_dist.store.forgotten import Forgotten
from mccr_dist.store.id_types import from_text


@dataclass(frozen=True)
class Reading:
    """How the input will be read. `given` names the files that hold validation ratings."""

    plan: ratings.ReadPlan
    given: set[str]
    thresholds: dict[str, Threshold]
    names: pa.Table | None
    catalogue: ratings.Sheet | None = None


def plan_reading(job: Job, inputs: dict[str, list[SourceFile]]) -> Reading:
    """Look at the start of each file, so that bad input is refused before an engine starts.

    `inputs` has the files by the setting that names them.
    """
    given = {file.location.uri for file in inputs["split.validation"]}
    files = [file for file in inputs["input"] if file.location.uri not in given] + inputs["split.validation"]
    needs_time, events = job.split.kind in ("time", "last"), inputs.get("input.events.uri", ())
    planned = partial(ratings.plan_read, files, needs_time=needs_time, apart=given, events=events)
    plan, sheet = planned(job.input), None
    if job.items.uri:
        sheet, settings = ratings.open_catalogue(Location.of(job.items.uri, job.storage), plan)
        plan = plan if settings == job.input else planned(settings)
    for name in job.graph.thresholds.keys() - set(plan.views):
        raise InputError(f"graph.thresholds names {name}, but the input has only {', '.join(plan.views)}.")
    defaults: dict[str, Threshold] = dict.fromkeys(plan.views, job.graph.criteria_threshold)
    defaults[columns.OVERALL] = "middle"
    names = ratings.read_item_names(job.input, job.storage, plan)
    return Reading(plan, given, defaults | job.graph.thresholds, names, sheet)


def catalogue_of(job: Job, reading: Reading, rated: pa.Array) -> ratings.Catalogue:
    """The job's catalogue. Its id column follows from the rated items, so this waits until all of them are read."""
    assert reading.catalogue is not None
    plan = reading.plan
    found = ratings.Catalogue.of(reading.catalogue, ratings.Rated(rated, plan.item_column), job.items.columns)
    require_columns(job.items.categories or (), found.table.column_names, "items.categories")
    require_rule_columns(job, found.table)
    try:
        from_text(found.table[columns.ITEM].combine_chunks(), plan.item_type)
    except ValueError as error:
        raise InputError(
            f"The item ids of the ratings are {plan.item_type}, and some in the catalogue are not ({error})."
        ) from None
    return found


def without_forgotten(reading: Reading, forgotten: Forgotten, engine: Engine) -> tuple[Reading, int]:
    """How to read the input so that it drops the forgotten users, and how many of them it holds.

    Only their hashes are known, so this reads the input once to find their ids.
    """
    plan = reading.plan
    ids = sorted(set().union(*engine.map(_forgotten_in, plan.pieces, plan, forgotten)))
    settings = plan.settings.model_copy(update={"drop_users": [*plan.settings.drop_users, *ids]})
    return replace(reading, plan=replace(plan, settings=settings)), len(ids)


def _forgotten_in(piece: ratings.Piece, plan: ratings.ReadPlan, forgotten: Forgotten) -> set[str]:
    batches = (batch.table[columns.USER].unique() for batch in ratings.read_piece(plan, piece))
    return {user for ids in batches for user in ids.filter(is_forgotten(ids, forgotten)).to_pylist()}
