"""Reading a published run's lists from Python, without Ray."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config.serving import UnknownUsers
from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import InputError
from mccr_dist.graph.hashing import hash_ids, shard_of
from mccr_dist.graph.shards import GraphStore
from mccr_dist.store import Location
from mccr_dist.store.formats import read_arrays, read_table
from mccr_dist.store.lists import for_strangers, part_name, read_lists, unknown_users_error
from mccr_dist.store.publishing import require_published
from mccr_dist.store.runs import RunFolder

if TYPE_CHECKING:
    from mccr_dist.pipeline.inference import Scorer


class Recommender:
    """One run's lists. It stays on that run when another is published; load again to follow."""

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
        """The published run of an output folder, or the one with this id."""
        location = Location.of(output, StorageSettings(endpoint_url=endpoint_url))
        return cls(RunFolder(location, run_id) if run_id else require_published(location))

    def recommend(self, users: Iterable[Any], n: int = 10, *, unknown_users: UnknownUsers = "fallback") -> pa.Table:
        """The first `n` rows of each user's list, with the stored lists' columns and the users in the order given.

        What the run did not store (a longer list, a user left out of `lists.users`) is scored from its model.
        A user with no ratings gets the popularity list (`fallback`), no rows (`skip`) or an InputError (`error`).
        """
        if isinstance(users, str) or not isinstance(users, Iterable):
            users = [users]
        if n < 1 or unknown_users not in ("fallback", "skip", "error"):
            raise InputError("n must be at least 1, and unknown_users one of fallback, skip and error.")
        asked = pa.array(list(dict.fromkeys(str(user) for user in users)), pa.string())
        shards = np.unique(shard_of(hash_ids(asked), self._graph.info.shards)).tolist()
        known = pc.is_in(asked, pa.chunked_array([self._graph.user_ids(index) for index in shards], pa.string()))
        strangers = asked.filter(pc.invert(known))
        if len(strangers) and unknown_users == "error":
            raise unknown_users_error(strangers, "Check the ids; they are compared as text.")
        if n <= self.top_n and self._stores_everyone:
            fallback = read_table(self._run / "fallback.parquet")
            tables = read_lists(self._run, [part_name(index) for index in shards], asked.filter(known))
        else:
            fallback, tables = self._score(shards, asked, n)
        tables.append(for_strangers(fallback, strangers if unknown_users == "fallback" else strangers[:0]))
        table = pa.concat_tables(tables).filter(pc.field(columns.RANK) <= n)
        return table.take(pc.sort_indices(pc.index_in(table[columns.USER].cast(pa.string()), asked)))

    def item_names(self, items: Iterable[Any]) -> list[str | None]:
        """Each item's name, where the input gave one."""
        known = self._graph.items
        places = pc.index_in(pa.array([str(item) for item in items], pa.string()), known[columns.ITEM])
        return known[columns.ITEM_NAME].take(places).to_pylist()

    def _score(self, shards: list[int], users: pa.Array, n: int) -> tuple[pa.Table, list[pa.Table]]:
        from mccr_dist.pipeline.list_tables import fallback_table, personal_table

        scorer, tables = self._scorer, []
        for index in shards:
            ids = self._graph.user_ids(index)
            audience = scorer.audience(index)[1][np.flatnonzero(pc.is_in(ids, users).to_numpy(zero_copy_only=False))]
            tables.append(personal_table(self._graph, scorer.ranker, audience, ids, n)[0])
        return fallback_table(self._graph, scorer.ranker, n), tables

    @cached_property
    def _scorer(self) -> "Scorer":
        from mccr_dist.monitoring.events import ignore
        from mccr_dist.pipeline.engine import LocalEngine
        from mccr_dist.pipeline.inference import load_scorer
        from mccr_dist.pipeline.models import ModelStore
        from mccr_dist.pipeline.opening import stored_job

        job, models = stored_job(self._run).model_copy(update={"device": "cpu"}), ModelStore(self._run)
        scorer = load_scorer(LocalEngine(job, ignore), models, "final", models.info())
        return scorer.ranking(job.lists, read_arrays(self._run / "candidates.safetensors")["items"])
