"""A finished run's model, scoring in this process for `Recommender`. Ids come as text, and items as indices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from mccr_dist import columns
from mccr_dist.data.histories import history_shard
from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.engines.local import LocalEngine
from mccr_dist.errors import InputError
from mccr_dist.models.base import Dataset
from mccr_dist.models.rankers import list_ranker, load_ranker
from mccr_dist.models.recipe import recipe_of
from mccr_dist.models.store import ModelStore
from mccr_dist.ranking.list_tables import fallback_table, item_ids, list_table, nobody, personal_table, typed_ids
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.reasons import credit, score_parts
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.ranking.similar import similar_table
from mccr_dist.store.forgotten import ERASED
from mccr_dist.store.formats import read_arrays
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.lists import unknown_users_error
from mccr_dist.store.runs import RunFolder

# Pairs are scored as rows of one user's items, this many to a row.
_ROW = 64


@dataclass(frozen=True)
class Explanation:
    """Why an item has its score.

    Attributes:
        score: As in the list.
        parts: What it is the sum of: `model`, and wherever they count `item_item`, `exposure`, `satisfaction` and
            `criteria`; or `fallback` alone.
        items: The user's items that add most, each with its `item_id`, `item_name` and `contribution`.
    """

    score: float
    parts: dict[str, float]
    items: list[dict[str, Any]]


class ServedModel:
    def __init__(self, run: RunFolder) -> None:
        models = ModelStore(run)
        self._run, self._graph, self._job = run, models.graph, stored_job(run)
        self._data = Dataset(self._graph, True, LocalEngine.map, "cpu")
        self._base = load_ranker(recipe_of(self._job), models, models.info(), self._data)
        self._rankers: dict[str | None, Ranker] = {}

    def ranker(self, name: str | None) -> Ranker:
        if name not in self._rankers:
            allowed = read_arrays(self._run.list_file(name, "candidates.safetensors"))["items"]
            self._rankers[name] = list_ranker(self._base, self._data, self._job.for_list(name), allowed)
        return self._rankers[name]

    def lists(self, name: str | None, shards: list[int], users: pa.Array, n: int) -> tuple[pa.Table, list[pa.Table]]:
        """The fallback list, and the lists of those users whom the shards hold."""
        ranker, tables = self.ranker(name), []
        for index in shards:
            ids = self._graph.user_ids(index)
            batch = UserBatch.of(self._graph, index, with_validation=True)[np.flatnonzero(pc.is_in(ids, users))]
            tables.append(personal_table(ranker, batch, ids, n)[0])
        return fallback_table(self._graph, ranker, n), tables

    def lists_for(self, name: str | None, ratings: Any, n: int) -> pa.Table:
        ranker, model = self.ranker(name), self._base.model
        if not model.knows_new_users:
            raise InputError("This run's model has a vector for each user, so it cannot score a new history.")
        shard, ids = history_shard(ratings, self._graph)
        users = UserBatch.of(self._graph, 0, True, shard)
        return list_table(ranker, users, ids, ranker.lists(users, n))

    def predict(self, name: str | None, users: pa.Array, items: pa.Array) -> pa.Table:
        ranker, info = self.ranker(name), self._graph.info
        places = pc.index_in(items, self._graph.items[columns.ITEM]).fill_null(-1).to_numpy()
        found = np.full((len(info.views) + 1, len(users)), np.nan, np.float32)
        for batch, pairs, rows in self._by_shard(users):
            order = np.argsort(rows, kind="stable")
            pairs, rows = pairs[order], rows[order]
            column = (np.arange(len(rows)) - np.searchsorted(rows, rows)) % _ROW
            line = np.cumsum(column == 0) - 1
            batch, listed = batch[rows[column == 0]], np.zeros((line[-1] + 1, _ROW), np.int64)
            listed[line, column] = np.maximum(places[pairs], 0)
            predictions = ranker.predictions(batch, listed)
            found[: len(predictions), pairs] = predictions[:, line, column]
            found[-1, pairs] = _scores(ranker, batch, listed)[line, column]
        names = [*map(columns.predicted, info.views), columns.SCORE]
        figures = {key: pa.array(row, mask=np.isnan(row) | (places < 0)) for key, row in zip(names, found, strict=True)}
        return pa.table(
            {columns.USER: _typed(users, info.user_type), columns.ITEM: _typed(items, info.item_type)} | figures
        )

    def explain(self, name: str | None, user: str, item: int, n: int) -> Explanation:
        ranker, listed = self.ranker(name), np.array([[item]])
        batch, _, rows = next(self._by_shard(pa.array([user])))
        batch = batch[rows]
        if ranker.needs_fallback(batch)[0]:
            score = float(_scores(ranker, batch, listed)[0, 0])
            return Explanation(score, {"fallback": score}, [])
        parts = {key: float(part[0, 0]) for key, part in score_parts(ranker, batch, listed).items()}
        added = credit(ranker, batch, listed)[:, 0]
        most = np.argsort(-added, kind="stable")[: min(n, np.count_nonzero(added > 0))]
        items = batch.shard.item[batch.ratings()[1][most]]
        table = {
            columns.ITEM: item_ids(self._graph).take(items),
            columns.ITEM_NAME: self._graph.items[columns.ITEM_NAME].take(items),
        }
        return Explanation(sum(parts.values()), parts, pa.table(table | {"contribution": added[most]}).to_pylist())

    def similar(self, items: np.ndarray, n: int) -> pa.Table:
        return similar_table(self._graph, self.ranker(None), items, n)

    def item_vectors(self) -> pa.Table:
        return pa.table({columns.ITEM: item_ids(self._graph), "vector": _vectors(self._item_vectors())})

    def user_vectors(self, users: pa.Array) -> pa.Table:
        vectors = torch.zeros(len(users), self._item_vectors().shape[1])
        for batch, pairs, rows in self._by_shard(users):
            if not len(batch.shard.user):
                raise unknown_users_error(users.take(pairs), "Only a user with ratings has a vector.")
            vectors[torch.from_numpy(pairs)] = self._base.parts(batch[rows])["model"].users
        return pa.table({columns.USER: typed_ids(users, self._graph.info.user_type), "vector": _vectors(vectors)})

    def _item_vectors(self) -> torch.Tensor:
        if (vectors := self._base.model.item_vectors) is None:
            raise InputError(f"The model {self._job.model.encoder} has no vectors.")
        return vectors

    def _by_shard(self, users: pa.Array) -> Iterator[tuple[UserBatch, np.ndarray, np.ndarray]]:
        """Each shard's users, with the places of those asked for and their rows. The unknown ones come last."""
        shards, unknown = shard_of(hash_ids(users), self._graph.info.shards), np.ones(len(users), bool)
        for index in np.unique(shards).tolist():
            places = np.flatnonzero((shards == index) & (np.asarray(users) != ERASED))
            rows = pc.index_in(users.take(places), self._graph.user_ids(index)).fill_null(-1).to_numpy()
            unknown[places[rows >= 0]] = False
            if (rows >= 0).any():
                yield UserBatch.of(self._graph, index, with_validation=True), places[rows >= 0], rows[rows >= 0]
        if unknown.any():
            yield nobody(self._graph), np.flatnonzero(unknown), np.zeros(unknown.sum(), np.int32)


def _scores(ranker: Ranker, users: UserBatch, items: np.ndarray) -> np.ndarray:
    assert ranker.fallback is not None
    scores = ranker.fallback.score(users).at(items).numpy()
    for block in ranker.blocks(np.flatnonzero(~ranker.needs_fallback(users)), users):
        scores[block] = sum(score_parts(ranker, users[block], items[block]).values())
    return scores


def _typed(ids: pa.Array, kind: str) -> pa.Array:
    """In the run's own type, unless some id that it does not know is not of that type."""
    try:
        return typed_ids(ids, kind)
    except ValueError:
        return ids


def _vectors(rows: torch.Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.flatten().numpy()), rows.shape[1])
