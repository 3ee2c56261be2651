"""The validator: rankers' lists against the validation rows. Training, the blend and the evaluation all use it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from mccr_dist.data.shards import GraphInfo, GraphStore, Shard
from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.evaluation.bias import criterion_classes
from mccr_dist.evaluation.satisfaction import Verdicts
from mccr_dist.evaluation.tally import CUTOFFS, ListTally
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.scorer import UserBatch

K = TypeVar("K")
TASK_USERS = 1500
"""More users than this are spread over several tasks."""
SHORTLIST = 150


@dataclass(frozen=True)
class Judges:
    """Some of a shard's `users` who like a validation item on what the lists are for, and those likes."""

    users: UserBatch
    truth: scipy.sparse.csr_matrix
    purpose: tuple[float, ...]

    @classmethod
    def of(cls, everyone: UserBatch, most_users: int, purpose: tuple[float, ...] = ()) -> "Judges":
        chosen, truth = judges_of(everyone.shard, everyone.graph.info, most_users, purpose)
        return cls(everyone[chosen], truth, purpose)

    @functools.cached_property
    def _verdicts(self) -> Verdicts | None:
        users = self.users
        return Verdicts.of(users.shard, users.graph.info, np.array(self.purpose), users.rows) if self.purpose else None

    def accuracy(self, ranker: Ranker) -> np.ndarray:
        """`accuracy_sums` at the first cutoff, which is all that training needs."""
        return accuracy_sums(ranker.lists(self.users, CUTOFFS[0]).items, self.truth, CUTOFFS[0])

    def tally(self, lists: np.ndarray, classes: np.ndarray) -> ListTally:
        return ListTally.of(lists, self.users.liked, classes, self.truth, self._verdicts)


def measure(
    rankers: Mapping[K, Ranker],
    graph: GraphStore,
    run: Callable[..., Iterator[Any]],
    most_users: int,
    fewer: Mapping[K, int] | None = None,
    alike: bool = False,
) -> dict[K, ListTally]:
    """Each ranker's tally, with a task of `run` for each shard that is needed. Some may be given `fewer` users.

    Rankers that are `alike` only reorder the first one's best `SHORTLIST` items, which is close enough to choose by.
    """
    totals: dict[K, ListTally] = {}
    quotas = {name: _quota(graph.info, min(most_users, (fewer or {}).get(name, most_users))) for name in rankers}
    needed = range(max(shards for shards, _ in quotas.values()))
    for part in run(_measure_shard, needed, graph, rankers, quotas, alike):
        totals |= {name: totals[name] + tally if name in totals else tally for name, tally in part.items()}
    return totals


def _quota(graph: GraphInfo, most_users: int) -> tuple[int, int]:
    """How many shards, from the first, give the users, and the most from each. Users are hashed into the shards, so
    those of the first stand for all, and the cost does not grow with the site."""
    enough = int(np.searchsorted(np.cumsum(graph.shard_judges or [0] * graph.shards), 1.05 * most_users)) + 1
    shards = max(enough, math.ceil(most_users / TASK_USERS))
    shards = min(1 << (shards - 1).bit_length(), graph.shards)
    return shards, math.ceil(most_users / shards)


def _measure_shard(
    index: int, graph: GraphStore, rankers: Mapping[K, Ranker], quotas: Mapping[K, tuple[int, int]], alike: bool
) -> dict[K, ListTally]:
    """Rankers with the same judges take them a block at a time, and so share what their scores have in common."""
    panels: dict[tuple[int, tuple[float, ...]], list[K]] = {}
    for name, (shards, most) in quotas.items():
        if index < shards:
            panels.setdefault((most, rankers[name].purpose), []).append(name)
    shard, tallies = graph.shard(index), dict[K, ListTally]()
    needed = np.unique(np.concatenate([judges_of(shard, graph.info, *panel)[0] for panel in panels]))
    everyone = UserBatch.of(graph, index, False, shard.of_users(needed))
    classes = everyone.snapshot.once(criterion_classes, lambda: criterion_classes(everyone.snapshot.degrees))
    for panel, names in panels.items():
        judges, lists = Judges.of(everyone, *panel), {name: list[np.ndarray]() for name in names}
        rows = np.arange(len(judges.users))
        for block in [*rankers[names[0]].blocks(rows, judges.users)] or [rows]:
            users, n = judges.users[block], max(CUTOFFS)
            shortlists = rankers[names[0]].lists(users, SHORTLIST) if alike else None
            for name in names:
                ranker = rankers[name]
                lists[name].append(
                    ranker.reordered(users, shortlists, n) if shortlists else ranker.lists(users, n).items
                )
        tallies |= {name: judges.tally(np.concatenate(lists[name]), classes) for name in names}
    return {name: tallies[name] for name in rankers if name in tallies}


def judges_of(
    shard: Shard, graph: GraphInfo, most_users: int, purpose: tuple[float, ...] = ()
) -> tuple[np.ndarray, scipy.sparse.csr_matrix]:
    """The rows of a shard's first users who like a validation item, and those likes."""
    truth = shard.truth(graph.items, int(np.argmax(purpose or [1])))
    chosen = np.flatnonzero(truth.getnnz(axis=1))[:most_users]
    return chosen, truth[chosen]


def best_of(tallies: list[ListTally]) -> int:
    """Accuracy is flat near the best blend, so another must beat the first by more than the sample's noise.

    Recall and NDCG at both cutoffs vote together, which is steadier than any one of them.
    """
    merits = [tally.accuracy[:, 2:].prod() ** 0.25 for tally in tallies]
    noise = 0.5 / max(tallies[0].users, 1) ** 0.5
    return int(np.argmax(merits)) if max(merits) > merits[0] * (1 + noise) else 0
