"""The validator: rankers' lists against the validation rows. Training, the blend and the evaluation all use it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from mccr_dist.data.shards import GraphStore
from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.satisfaction import Verdicts
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import UserBatch

K = TypeVar("K")


@dataclass(frozen=True)
class Judges:
    """Some of a shard's `users` who like a validation item on what the lists are for, and those likes."""

    users: UserBatch
    truth: scipy.sparse.csr_matrix
    purpose: tuple[float, ...]

    @classmethod
    def of(cls, everyone: UserBatch, most_users: int, purpose: tuple[float, ...] = ()) -> "Judges":
        truth = everyone.shard.truth(everyone.graph.info.items, int(np.argmax(purpose or [1])))
        chosen = np.flatnonzero(truth.getnnz(axis=1))[:most_users]
        return cls(everyone[chosen], truth[chosen], purpose)

    @functools.cached_property
    def _verdicts(self) -> Verdicts | None:
        users = self.users
        return Verdicts.of(users.shard, users.graph.info, np.array(self.purpose), users.rows) if self.purpose else None

    def accuracy(self, ranker: Ranker) -> np.ndarray:
        """`accuracy_sums` at the first cutoff, which is all that training needs."""
        return accuracy_sums(ranker.lists(self.users, CUTOFFS[0]).items, self.truth, CUTOFFS[0])

    def tally(self, ranker: Ranker, classes: np.ndarray) -> ListTally:
        lists = ranker.lists(self.users, max(CUTOFFS)).items
        return ListTally.of(lists, self.users.liked, classes, self.truth, self._verdicts)


def measure(
    rankers: Mapping[K, Ranker],
    graph: GraphStore,
    run: Callable[..., Iterator[Any]],
    most_users: int,
    fewer: Mapping[K, int] | None = None,
) -> dict[K, ListTally]:
    """Each ranker's tally, with a task of `run` for each shard. Some rankers may be given `fewer` users."""
    shards, totals = graph.info.shards, dict[K, ListTally]()
    limits = {name: math.ceil(min(most_users, (fewer or {}).get(name, most_users)) / shards) for name in rankers}
    for part in run(_measure_shard, range(shards), graph, rankers, limits):
        totals = {name: totals[name] + tally if totals else tally for name, tally in part.items()}
    return totals


def _measure_shard(
    index: int, graph: GraphStore, rankers: Mapping[K, Ranker], limits: Mapping[K, int]
) -> dict[K, ListTally]:
    judges = functools.cache(functools.partial(Judges.of, UserBatch.of(graph, index, False)))
    classes = criterion_classes(graph.item_degrees(False))
    return {name: judges(limits[name], ranker.purpose).tally(ranker, classes) for name, ranker in rankers.items()}


def best_of(tallies: list[ListTally]) -> int:
    """Accuracy is flat near the best blend, so another must beat the first by more than the sample's noise.

    Recall and NDCG at both cutoffs vote together, which is steadier than any one of them.
    """
    merits = [tally.accuracy[:, 2:].prod() ** 0.25 for tally in tallies]
    noise = 0.5 / max(tallies[0].users, 1) ** 0.5
    return int(np.argmax(merits)) if max(merits) > merits[0] * (1 + noise) else 0
