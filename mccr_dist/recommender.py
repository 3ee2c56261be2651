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
from mccr_dist.data.ids import hash_ids, shard_of
from mccr_dist.data.importance import criterion_weights
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.timeline import UNKNOWN_TIME
from mccr_dist.errors import InputError
from mccr_dist.store import Location
from mccr_dist.store.forgotten import ERASED
from mccr_dist.store.formats import read_rows, read_table
from mccr_dist.store.id_types import as_text, from_text, id_type, spell_ids
from mccr_dist.store.lists import for_unknown_users, part_name, unknown_users_error
from mccr_dist.store.publishing import require_published
from mccr_dist.store.runs import RunFolder

if TYPE_CHECKING:
    from mccr_dist.serving.model import Explanation, ServedModel


class Recommender:
    """One run's lists. It stays on that run when another is published; load again to follow.

    Attributes:
        run_id: The run's id.
        top_n: The length of its stored lists.
        list_names: The names of its named lists.
    """

    def __init__(self, run: RunFolder) -> None:
        manifest = run.lists_manifest()
        if manifest is None:
            raise InputError(f"{run.output} has no run {run.id} with finished lists. See `mccr runs {run.output}`.")
        self.run_id: str = run.id
        self.top_n: int = manifest["top_n"]
        self.list_names: list[str] = list(manifest.get("named", ()))
        self._main = manifest
        self._run, self._graph = run, GraphStore(run / "graph")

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

    def recommend(
        self,
        users: Iterable[Any],
        n: int = 10,
        *,
        unknown_users: UnknownUsers = "fallback",
        list_name: str | None = None,
    ) -> pa.Table:
        """The first `n` rows of each user's list, with the stored lists' columns and the users in the order given.

        What the run did not store (a longer list, a user left out of `lists.users`) is scored from its model.

        Args:
            users: One user id, or several. They are compared as text.
            n: The length of a list.
            unknown_users: What a user with no ratings gets: the `fallback` list, no rows (`skip`), or an `error`.
            list_name: One of the job's `named_lists`; by default the main list.

        Returns:
            An Arrow table with a row for each listed item.

        Raises:
            InputError: An argument is out of range, there is no such list, or a user is unknown under `error`.
        """
        manifest = self._manifest(list_name)
        if n < 1 or unknown_users not in ("fallback", "skip", "error"):
            raise InputError("n must be at least 1, and unknown_users one of fallback, skip and error.")
        asked = pa.array(list(dict.fromkeys(self._user_ids(users))), pa.string())
        shards = np.unique(shard_of(hash_ids(asked), self._graph.info.shards)).tolist()
        ids = pa.chunked_array([self._graph.user_ids(index) for index in shards], pa.string())
        known = pc.and_(pc.is_in(asked, ids), pc.not_equal(asked, ERASED))
        unknown = asked.filter(pc.invert(known))
        if len(unknown) and unknown_users == "error":
            raise unknown_users_error(unknown, "Check the ids; they are compared as text.")
        if n <= manifest["top_n"] and manifest["everyone"]:
            fallback = read_table(self._run.list_file(list_name, "fallback.parquet"))
            files = (self._run.list_folder(list_name) / part_name(index) for index in shards)
            tables = [table for file in files for table in read_rows(file, columns.USER, asked.filter(known))]
        else:
            fallback, tables = self._model.lists(list_name, shards, asked.filter(known), n)
        tables.append(for_unknown_users(fallback, unknown if unknown_users == "fallback" else unknown[:0]))
        table = pa.concat_tables(tables)
        table = table.filter(table[columns.RANK].to_numpy() <= n)  # an expression would run on Arrow's threads
        return table.take(pc.sort_indices(pc.index_in(as_text(table[columns.USER]), asked)))

    def recommend_for(self, ratings: Any, n: int = 10, *, list_name: str | None = None) -> pa.Table:
        """Lists for histories that the model has not seen, such as a visitor's first few ratings.

        Args:
            ratings: Item ids, which count as likes; a mapping from item id to overall rating; or a pandas, Polars or
                Arrow frame with `item_id` and any of `user_id`, `overall`, the criteria and `time`, or with the
                columns of the job's input. Items that the run does not know are passed over.
            n: The length of a list.
            list_name: One of the job's `named_lists`; by default the main list.

        Returns:
            An Arrow table like that of `recommend`. `user_id` is null unless the ratings have one.

        Raises:
            InputError: The ratings cannot be read, or the model has a vector for each user and so knows no others.
        """
        self._manifest(list_name)
        return self._model.lists_for(list_name, ratings, _length(n))

    def predict(self, users: Iterable[Any], items: Iterable[Any], *, list_name: str | None = None) -> pa.Table:
        """The predicted ratings and the score of some pairs.

        Args:
            users, items: Equally many ids, taken in pairs. One id alone goes with each of the others.
            list_name: The list whose score is wanted; by default the main one.

        Returns:
            An Arrow table with a row for each pair, in order: the ids, a `predicted_*` column for the overall rating
            and for each criterion, and `score`. An unknown user gets the item's usual ratings and its fallback score.
            The figures of an unknown item are null.

        Raises:
            InputError: The numbers of users and items differ.
        """
        self._manifest(list_name)
        user_ids, item_ids = self._user_ids(users), self._item_ids(items)
        if 1 in (len(user_ids), len(item_ids)):
            count = len(user_ids) * len(item_ids)
            user_ids, item_ids = (ids * count if len(ids) == 1 else ids for ids in (user_ids, item_ids))
        if len(user_ids) != len(item_ids):
            raise InputError(f"There are {len(user_ids):,} users and {len(item_ids):,} items. Give them in pairs.")
        return self._model.predict(list_name, pa.array(user_ids, pa.string()), pa.array(item_ids, pa.string()))

    def explain(self, user: Any, item: Any, n: int = 5, *, list_name: str | None = None) -> "Explanation":
        """Why an item has its score for a user.

        Args:
            user, item: Their ids.
            n: How many of the user's items to name.
            list_name: The list whose score is wanted; by default the main one.

        Returns:
            The `score`, its `parts`, which add up to it, and the user's `items` that add most.

        Raises:
            InputError: The item is unknown.
        """
        self._manifest(list_name)
        return self._model.explain(list_name, self._user_ids([user])[0], int(self._places([item])[0]), _length(n))

    def similar(self, items: Iterable[Any], n: int = 10) -> pa.Table:
        """The items most like each of some items.

        Args:
            items: One item id, or several.
            n: How many each gets, among those that the main list may hold.

        Returns:
            An Arrow table with `item_id`, `similar_item_id`, `rank` and `score`.

        Raises:
            InputError: An item is unknown, or the model has no item vectors.
        """
        return self._model.similar(self._places(items), _length(n))

    def item_vectors(self) -> pa.Table:
        """Every item's vector. Its dot product with a user's is the model's part of the score, before any bias.

        Returns:
            An Arrow table with `item_id` and `vector`.

        Raises:
            InputError: The model has no item vectors.
        """
        return self._model.item_vectors()

    def user_vectors(self, users: Iterable[Any]) -> pa.Table:
        """Some users' vectors.

        Args:
            users: One user id, or several.

        Returns:
            An Arrow table with `user_id` and `vector`, in the order given.

        Raises:
            InputError: A user is unknown, or the model has no vectors.
        """
        return self._model.user_vectors(pa.array(self._user_ids(users), pa.string()))

    def ratings(self, user: Any) -> pa.Table:
        """What a user has rated.

        Args:
            user: Their id.

        Returns:
            An Arrow table, newest first, with `item_id`, `item_name`, and whichever of `time`, `overall` and the
            criteria the run has kept. It is empty for an unknown user.
        """
        shard, row = self._shard_of(user)
        rows, info = np.flatnonzero(shard.user == row), self._graph.info
        times = {}
        if shard.time is not None:
            rows = rows[np.argsort(shard.time[rows], kind="stable")[::-1]]
            times[columns.TIME] = pa.array(
                shard.time[rows], pa.timestamp("s", "UTC"), mask=shard.time[rows] == UNKNOWN_TIME
            )
        items = self._graph.items.take(shard.item[rows])
        table = {columns.ITEM: from_text(items[columns.ITEM].combine_chunks(), id_type(info.item_type))}
        values = {} if shard.values is None else dict(zip(info.views, shard.values[rows].T, strict=True))
        values = {view: pa.array(found, from_pandas=True) for view, found in values.items()}
        return pa.table(table | {columns.ITEM_NAME: items[columns.ITEM_NAME]} | times | values)

    def criterion_importance(self, user: Any) -> dict[str, float]:
        """How much each criterion drives a user's overall ratings, shrunk toward everyone's.

        Args:
            user: Their id. An unknown user gets everyone's.

        Returns:
            Shares that add up to 1, by criterion. It is empty where the overall rating follows no criterion.
        """
        shard, row = self._shard_of(user)
        if shard.values is None or not self._graph.info.criteria or not len(shard.user):
            return {}
        weights = np.maximum(criterion_weights(shard, np.array([row]))[0], 0)
        shares = (weights / weights.sum()).tolist() if weights.sum() > 1e-6 else []
        return dict(zip(self._graph.info.criteria, shares, strict=False))

    def length_of(self, list_name: str | None = None) -> int:
        """The stored length of a list.

        Args:
            list_name: One of the job's `named_lists`; by default the main list.

        Raises:
            InputError: There is no such list.
        """
        return self._manifest(list_name)["top_n"]

    def item_names(self, items: Iterable[Any]) -> list[str | None]:
        """Look up the names of items.

        Args:
            items: Item ids.

        Returns:
            Each one's name, or None where the item is unknown or the input gave no name.
        """
        known = self._graph.items
        places = pc.index_in(pa.array(self._item_ids(items), pa.string()), known[columns.ITEM])
        return known[columns.ITEM_NAME].take(places).to_pylist()

    def _manifest(self, name: str | None) -> dict[str, Any]:
        if name is not None and name not in self.list_names:
            raise InputError(
                f"Run {self.run_id} has no list {name}. Its named lists: {', '.join(self.list_names) or 'none'}."
            )
        return self._main if name is None else self._main["named"][name]

    def _user_ids(self, users: Any) -> list[str]:
        return spell_ids(_several(users), id_type(self._graph.info.user_type))

    def _item_ids(self, items: Any) -> list[str]:
        return spell_ids(_several(items), id_type(self._graph.info.item_type))

    def _places(self, items: Any) -> np.ndarray:
        ids = pa.array(self._item_ids(items), pa.string())
        places = pc.index_in(ids, self._graph.items[columns.ITEM])
        if places.null_count:
            raise InputError(f"Run {self.run_id} has no item {ids.filter(places.is_null())[0].as_py()!r}.")
        return places.to_numpy()

    def _shard_of(self, user: Any) -> tuple[Shard, int]:
        """A user's shard and row, which is -1 for an unknown user."""
        ids = pa.array(self._user_ids([user]), pa.string())
        index = int(shard_of(hash_ids(ids), self._graph.info.shards)[0])
        row = -1 if ids[0].as_py() == ERASED else pc.index(self._graph.user_ids(index), ids[0]).as_py()
        return self._graph.shard(index), row

    @cached_property
    def _model(self) -> "ServedModel":
        from mccr_dist.serving.model import ServedModel  # it imports torch, which stored lists do not need

        return ServedModel(self._run)


def _several(ids: Any) -> Iterable[Any]:
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        return ids.to_pylist()
    return [ids] if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) else ids


def _length(n: int) -> int:
    if n < 1:
        raise InputError("n must be at least 1.")
    return n
