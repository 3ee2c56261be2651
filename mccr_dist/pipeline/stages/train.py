"""The train stage: the job's model, fitted or carried over, then the predicted ratings and the item-item model."""

import operator
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from mccr_dist.errors import InputError
from mccr_dist.models.base import Fitted, Which
from mccr_dist.models.registry import model_of
from mccr_dist.models.store import ModelInfo, ModelStore
from mccr_dist.models.trending import best_half_life
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.scoring import measure, plain_ranker
from mccr_dist.pipeline.stages.encoder_training import incompatibility, train_encoder, warm_source
from mccr_dist.pipeline.stages.item_item import blended
from mccr_dist.pipeline.stages.rating_models import fit_rating_models
from mccr_dist.ranking.scorer import Scorer
from mccr_dist.store.formats import from_stored
from mccr_dist.store.runs import RunFolder
from mccr_dist.training.progress import Progress

_Stored = tuple[dict[str, str], dict[str, Any]]
"""The manifest's entries for the models' files, and the notes of their fit."""


class _Fitting:
    """`source` is the run that a refresh or a warm start draws on."""

    def __init__(self, context: Context) -> None:
        self.datasets = {which: context.dataset(which) for which in context.kept}
        self.source = ModelStore(RunFolder(context.run.output, context.refreshes)) if context.refreshes else None
        self.seed, self._context = context.job.seed, context

    def accuracy(self, scorers: Sequence[Scorer]) -> list[float]:
        data, most = self.datasets["selected"], self._context.job.evaluation.max_users
        rankers = {index: plain_ranker(scorer, data) for index, scorer in enumerate(scorers)}
        return [tally.ndcg for tally in measure(rankers, data, most).values()]

    def train_encoder(self) -> Fitted:
        self.source = warm_source(self._context)
        return train_encoder(self._context, self.source)

    def train_network(self) -> Fitted:
        from mccr_dist.research.comparators.training import train_network

        context = self._context
        return next(context.engine.map(train_network, [context.job], context.graph, context.kept))


def train(context: Context) -> None:
    started = time.perf_counter()
    job, models, fitting = context.job, ModelStore(context.run), _Fitting(context)
    model = model_of(job.model)
    files, found = (fitting.source and _carried_over(context, fitting.source)) or _fitted(context, model.fit(fitting))
    if context.graph.info.valued:
        for which, ratings in zip(context.kept, fit_rating_models(context, context.kept), strict=True):
            files |= models.write(f"ratings-{which}", asdict(ratings))
    notes = asdict(Progress(0)) | found
    if context.refreshes:
        notes["refreshed_from"] = context.refreshes
    info = ModelInfo(job.model.model_dump(mode="json"), files, notes["step"], 0, notes, 0)
    if context.graph.info.timed:
        kept = fitting.source and fitting.source.info().trending_half_life
        info = replace(info, trending_half_life=kept or best_half_life(fitting))
    if "item_item" in model.sections:
        info = blended(context, info, fitting.source)
    models.commit(replace(info, seconds=time.perf_counter() - started))


def _fitted(context: Context, fitted: Fitted) -> _Stored:
    store = context.aside if callable(fitted.weights) else operator.call
    return store(_store, ModelStore(context.run), fitted), fitted.notes


def _store(models: ModelStore, fitted: Fitted) -> dict[str, str]:
    weights, files = fitted.weights() if callable(fitted.weights) else fitted.weights, dict[str, str]()
    for which in list(weights):
        files |= models.write(which, weights.pop(which))
    return files


def _carried_over(context: Context, source: ModelStore) -> _Stored | None:
    """The source's models on the new users and items, untrained; None where the model is simply fitted again."""
    if reason := incompatibility(source, context):
        raise InputError(f"The model of run {source.run.id} cannot be reused: {reason}. Train one with `mccr run`.")
    files = context.aside(_store_carried, source, ModelStore(context.run), context.kept, context.job.seed)
    return (files, asdict(from_stored(Progress, source.info().training).carried_on())) if files else None


def _store_carried(source: ModelStore, models: ModelStore, kept: Sequence[Which], seed: int) -> dict[str, str]:
    info, files = source.info(), dict[str, str]()
    for which in kept:
        if (moved := info.model.carried_over(source.weights(which, info), source.graph, models.graph, seed)) is None:
            return {}
        files |= models.write(which, moved)
    return files
