"""The evaluate stage: the selected model and the baselines, on the validation rows."""

import time
from dataclasses import replace

from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.model_store import ModelStore
from mccr_dist.pipeline.scoring import load_ranker, measure, plain_ranker
from mccr_dist.store.formats import write_manifest


def evaluate(context: Context) -> None:
    started = time.perf_counter()
    models, graph, data = ModelStore(context.run), context.graph, context.dataset("selected")
    ranker = load_ranker(models, models.info(), data, context.job.lists, context.service)
    rankers = {"model": ranker, "popularity": plain_ranker(ranker.fallback, data)}
    if ranker.item_item_weight and not ranker.view:
        rankers["without_item_item"] = replace(ranker, item_item_weight=0)
    tallies = measure(rankers, data, context.job.evaluation.max_users)
    users, counts = tallies["model"].users, graph.item_degrees(False)[:, -1]
    if not users:
        context.warn("no user likes a validation item, so there are no accuracy figures")
        tallies = {}
    evaluation = {
        "users": users,
        "systems": {name: tally.figures(counts) for name, tally in tallies.items()},
        "bias": {name: tally.bias_metrics(counts, graph.info.criteria) for name, tally in tallies.items()},
        "seconds": time.perf_counter() - started,
    }
    write_manifest(context.run / "evaluation.json", evaluation)
