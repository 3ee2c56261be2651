"""Fitting one component of a run, or carrying it over from an earlier run, and storing it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.evaluation.validation import measure
from mccr_dist.models.base import Fitted, Model, Source, Which
from mccr_dist.models.rankers import plain_ranker
from mccr_dist.models.store import MAIN, ModelStore, file_name
from mccr_dist.monitoring.events import Notice
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.workers import train_encoder
from mccr_dist.ranking.scorer import Scorer
from mccr_dist.store.formats import Arrays
from mccr_dist.store.jobs import stored_job


@dataclass(frozen=True)
class Stored:
    """The manifest's entries for a component's files, its notes, and whether it was `kept` from an earlier run."""

    files: dict[str, str]
    notes: dict[str, Any]
    kept: bool


class ComponentFitting:
    """A run's `Fitting`. `earlier` is the run that a refresh or a warm start draws on."""

    def __init__(self, context: Context, name: str, component: Model, earlier: ModelStore | None) -> None:
        self._context, self._name, self._component, self._earlier = context, name, component, earlier
        self.job, self.seed = context.job, context.job.seed
        self.datasets = {which: context.dataset(which) for which in context.kept}
        self.source: Source | None = None
        if earlier:
            info, refresh = earlier.info(), bool(context.refreshes)
            weights = partial(earlier.weights, info=info, component=name)
            self.source = Source(
                earlier.run.id, stored_job(earlier.run), earlier.graph, info.training, weights, refresh
            )

    def stored(self) -> Stored:
        """Only the job's own model can be too large for the driver, or too costly to fit again."""
        context, models = self._context, ModelStore(self._context.run)
        aside = context.aside if self._name == MAIN else operator.call
        try:
            if self.source and (notes := self._component.keeps(self.source, self)) is not None:
                carrying = self._component, self._name, self.source, models, context.kept, self.seed
                if (files := aside(_store_carried, *carrying)) is not None:
                    return Stored(files, notes, kept=True)
        except (DamagedFile, InputError) as error:
            if self._name == MAIN:
                raise
            name = self._name.replace("_", "-")
            context.warn(f"fitting the {name} signal anew, since the published one cannot be used: {error}")
        fitted = self._component.fit(self)
        store = aside if callable(fitted.weights) else operator.call
        return Stored(store(_store, self._name, models, fitted), fitted.notes, kept=False)

    def carried(self, which: Which) -> Arrays | None:
        return _carried(self._component, self.source, which, self._context.graph, self.seed) if self.source else None

    def say(self, message: str) -> None:
        self._context.emit(Notice(message))

    def accuracy(self, scorers: Sequence[Scorer]) -> list[float]:
        data = self.datasets["selected"]
        rankers = {index: plain_ranker(scorer, data) for index, scorer in enumerate(scorers)}
        return [tally.ndcg for tally in measure(rankers, data.graph, data.map, self.job.evaluation.max_users).values()]

    def train_encoder(self) -> Fitted:
        return train_encoder(self._context, self._earlier)


def _store(name: str, models: ModelStore, fitted: Fitted) -> dict[str, str]:
    weights, files = fitted.weights() if callable(fitted.weights) else fitted.weights, dict[str, str]()
    for which in list(weights):
        files |= models.write(file_name(name, which), weights.pop(which))
    return files


def _carried(component: Model, source: Source, which: Which, graph: GraphStore, seed: int) -> Arrays | None:
    weights = source.weights(which)
    return None if weights is None else component.carried_over(weights, source.graph, graph, seed)


def _store_carried(
    component: Model, name: str, source: Source, models: ModelStore, kept: Sequence[Which], seed: int
) -> dict[str, str] | None:
    """None where the component has to be fitted after all."""
    files: dict[str, str] = {}
    for which in kept:
        if (moved := _carried(component, source, which, models.graph, seed)) is None:
            return None
        files |= models.write(file_name(name, which), moved)
    return files
