"""Reading a published run's lists from Python, without Ray."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config.serving import UnknownUsers
from mccr_dist.config.storage import StorageSettings
from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError
from mccr_dist.store import Location
from mccr_dist.store.forgotten import ERASED
from mccr_dist.store.formats import read_arrays, read_rows, read_table
from mccr_dist.store.id_types import as_text, id_type, spell_ids
from mccr_dist.store.lists import for_unknown_users, part_name, unknown_users_error
from mccr_dist.store.publishing import require_published
from mccr_dist.store.runs import RunFolder

if TYPE_CHECKING:
    from mccr_dist.ranking.ranker import Ranker


class Recommender:
    """One run's lists. It stays on that run when another is published; load again to follow.

    Attributes:
        run_id: The run's id.
        top_n: The length of its stored lists.
    """

    def __init__(self, run: RunFolder) -> None:
        manifest = run.lists_manifest()
        if manifest is None:
            raise InputError(f"{run.output} has no run {run.id} with finished lists. See `mccr runs {run.output}`.")
        self.run_id: str = run.id
        self.top_n: int = manifest["top_n"]
        self._run, self._graph = run, GraphStore(run / "graph")
        self._stores_everyone = manifest["everyone"]

    @classmethod
    def load(
        cls, output: str | os.PathLike[str], run_id: str | None = None, *, endpoint_url: str | None = None
    ) -> "Recommender":
        """Open a run.

        Args:
            output: A job's output folder, local or `s3://`.
            run_id: The run to open; by default the published one.
            endpoint_url: A custom S3 endpoint.

        Raises:
            InputError: There is no such run with finished lists.
        """
        location = Location.of(output, StorageSettings(endpoint_url=endpoint_url))
        return cls(RunFolder(location, run_id) if run_id else require_published(location))

    def recommend(self, users: Iterable[Any], n: int = 10, *, unknown_users: UnknownUsers = "fallback") -> pa.Table:
        """The first `n` rows of each user's list, with the stored lists' columns and the users in the order given.

        What the run did not store (a longer list, a user left out of `lists.users`) is scored from its model.

        Args:
            users: One user id, or several. They are compared as text.
            n: The length of a list.
            unknown_users: What a user with no ratings gets: the `fallback` list, no rows (`skip`), or an `error`.

        Returns:
            An Arrow table with a row for each listed item.

        Raises:
            InputError: An argument is out of range, or a user is unknown under `error`.
        """
        if isinstance(users, str | bytes) or not isinstance(users, Iterable):
            users = [users]
        if n < 1 or unknown_users not in ("fallback", "skip", "error"):
            raise InputError("n must be at least 1, and unknown_users one of fallback, skip and error.")
        asked = pa.array(list(dict.fromkeys(spell_ids(users, id_type(self._graph.info.user_type)))), pa.string())
        shards = np.unique(shard_of(hash_ids(asked), self._graph.info.shards)).tolist()
        ids = pa.chunked_array([self._graph.user_ids(index) for index in shards], pa.string())
        known = pc.and_(pc.is_in(asked, ids), pc.not_equal(asked, ERASED))
        unknown = asked.filter(pc.invert(known))
        if len(unknown) and unknown_users == "error":
            raise unknown_users_error(unknown, "Check the ids; they are compared as text.")
        if n <= self.top_n and self._stores_everyone:
            fallback = read_table(self._run / "fallback.parquet")
            files = (self._run / f"topn/{part_name(index)}" for index in shards)
            tables = [table for file in files for table in read_rows(file, columns.USER, asked.filter(known))]
        else:
            fallback, tables = self._score(shards, asked.filter(known), n)
        tables.append(for_unknown_users(fallback, unknown if unknown_users == "fallback" else unknown[:0]))
        table = pa.concat_tables(tables)
        table = table.filter(table[columns.RANK].to_numpy() <= n)  # an expression would run on Arrow's threads
        return table.take(pc.sort_indices(pc.index_in(as_text(table[columns.USER]), asked)))

    def item_names(self, items: Iterable[Any]) -> list[str | None]:
        """Look up the names of items.

        Args:
            items: Item ids.

        Returns:
            Each one's name, or None where the item is unknown or the input gave no name.
        """
        known = self._graph.items
        places = pc.index_in(
            pa.array(spell_ids(items, id_type(self._graph.info.item_type)), pa.string()), known[columns.ITEM]
        )
        return known[columns.ITEM_NAME].take(places).to_pylist()

    def _score(self, shards: list[int], users: pa.Array, n: int) -> tuple[pa.Table, list[pa.Table]]:
        from mccr_dist.ranking.list_tables import fallback_table, personal_table
        from mccr_dist.ranking.scorer import UserBatch

        tables = []
        for index in shards:
            ids = self._graph.user_ids(index)
            batch = UserBatch.of(self._graph, index, with_validation=True)
            tables.append(personal_table(self._ranker, batch[np.flatnonzero(pc.is_in(ids, users))], ids, n)[0])
        return fallback_table(self._graph, self._ranker, n), tables

    @cached_property
    def _ranker(self) -> "Ranker":
        from mccr_dist.engines.local import LocalEngine
        from mccr_dist.models.base import Dataset
        from mccr_dist.pipeline.model_store import ModelStore
        from mccr_dist.pipeline.run_state import stored_job
        from mccr_dist.pipeline.scoring import load_ranker

        models, data = ModelStore(self._run), Dataset(self._graph, True, LocalEngine.map, "cpu")
        ranker = load_ranker(models, models.info(), data, stored_job(self._run).lists)
        return replace(ranker, candidates=read_arrays(self._run / "candidates.safetensors")["items"])
