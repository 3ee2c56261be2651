"""The train stage: each component of the job's recipe is fitted or carried over, and validation chooses their blend."""

import time
from dataclasses import asdict, replace

from mccr_dist.evaluation.validation import best_of, measure
from mccr_dist.models.rankers import load_ranker
from mccr_dist.models.recipe import Blend, Recipe, recipe_of
from mccr_dist.models.store import MAIN, ModelInfo, ModelStore
from mccr_dist.monitoring.events import Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.fitting import ComponentFitting
from mccr_dist.pipeline.sources import source_of
from mccr_dist.store.formats import from_stored
from mccr_dist.training.progress import Progress


def train(context: Context) -> None:
    started = time.perf_counter()
    recipe, models = recipe_of(context.job), ModelStore(context.run)
    source = source_of(context, recipe.model)
    earlier = source and source.info()
    fittings = {name: ComponentFitting(context, name, one, source) for name, one in recipe.components().items()}
    stored = dict(zip(fittings, context.engine.together(*(one.stored for one in fittings.values())), strict=True))
    kept = {name for name, one in stored.items() if one.kept}

    notes = asdict(from_stored(Progress, earlier.training).carried_on() if earlier and MAIN in kept else Progress(0))
    files: dict[str, str] = {}
    for name, one in stored.items():
        files |= one.files
        notes |= {key if name == MAIN else f"{name}_{key}": value for key, value in one.notes.items()}
    if context.refreshes:
        notes["refreshed_from"] = context.refreshes
    blends = recipe.blends(context.dataset("selected"), earlier.blend if earlier else {}, kept)
    info = ModelInfo(context.job.model.model_dump(mode="json"), files, notes["step"], blends[0], notes, 0)
    blend = _best_blend(context, recipe, info, blends) if len(blends) > 1 else blends[0]
    models.commit(replace(info, blend=blend, seconds=time.perf_counter() - started))


def _best_blend(context: Context, recipe: Recipe, info: ModelInfo, blends: list[Blend]) -> Blend:
    data = context.dataset("selected")
    ranker = load_ranker(recipe, ModelStore(context.run), info, data, context.service)
    rankers = {index: recipe.blended(ranker, blend, data) for index, blend in enumerate(blends)}
    tallies = measure(rankers, data.graph, data.map, context.job.train.validation_users, alike=True)
    best = blends[best_of([*tallies.values()])]
    weights = " and ".join(f"{name.replace('_', '-')} weight {weight:g}" for name, weight in best.items())
    context.emit(Notice(f"{weights}, chosen on validation"))
    return best
