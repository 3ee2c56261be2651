"""Ratings that a caller hands over, as a shard that a stored model can score."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.data import views
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.errors import InputError
from mccr_dist.frames import is_frame, to_arrow
from mccr_dist.store.id_types import id_type, spell_ids


def history_shard(ratings: Any, graph: GraphStore) -> tuple[Shard, pa.Array]:
    """The shard, and its users' ids: one null where the ratings name no user. Unknown items are passed over.

    Args:
        ratings: Item ids, which count as likes; a mapping from item id to overall rating; or a frame with the
            columns of the job's input or of the lists.
        graph: The run's graph.

    Raises:
        InputError: A frame has no column of item ids, or a rating is no number or is off its scale.
    """
    table, info = _table(ratings), graph.info
    source = info.summary["source"]
    given = {columns.USER: source["columns"]["user"], columns.ITEM: source["columns"]["item"]} | source["criteria"]
    given |= {columns.OVERALL: source["columns"]["overall"], columns.TIME: source["columns"]["time"]}

    def column(name: str) -> pa.ChunkedArray | None:
        return next((table[one] for one in (name, given.get(name)) if one in table.column_names), None)

    if (items := column(columns.ITEM)) is None:
        raise InputError(f"The ratings need a column {columns.ITEM}, but have {', '.join(table.column_names)}.")
    spelled = pa.array(spell_ids(items.to_pylist(), id_type(info.item_type)), pa.string())
    item = pc.index_in(spelled, graph.items[columns.ITEM]).fill_null(-1).to_numpy().astype(np.int32)
    ids, user = pa.nulls(1, id_type(info.user_type)), np.zeros(len(table), np.int32)
    if (users := column(columns.USER)) is not None:
        coded = users.combine_chunks().dictionary_encode(null_encoding="encode")
        ids, user = coded.dictionary, coded.indices.to_numpy()
    scales = info.summary["views"]
    values = np.column_stack([_values(column(view), view, scales[view], len(table)) for view in info.views])

    keys = (user.astype(np.int64) << 32 | item)[::-1]  # of a repeated pair, the last row stands
    rows = len(table) - 1 - np.unique(keys, return_index=True)[1]
    rows = rows[item[rows] >= 0]
    user, values, everything = user[rows], values[rows], np.ones(len(rows), bool)
    time, cuts = _times(column(columns.TIME), len(table))[rows], [scales[view]["threshold"] for view in info.views]
    masks = views.view_masks(list(values.T), cuts, user, everything, time if info.timed else None)
    masks |= np.uint64(column(columns.OVERALL) is None)
    span = scales[columns.OVERALL]["high"] - scales[columns.OVERALL]["low"]
    lift = np.nan_to_num(values[:, 0] - views.user_means(values[:, 0], user, everything)) / np.float32(span or 1)
    distribution = views.criterion_distribution(views.degrees(user, masks, len(ids), len(info.views)))
    return Shard(user, item[rows], masks, np.zeros(len(rows), np.uint8), lift, distribution, time, values), ids


def _table(ratings: Any) -> pa.Table:
    if is_frame(ratings):
        return to_arrow(ratings)
    try:
        if isinstance(ratings, Mapping):
            return pa.table({columns.ITEM: list(ratings), columns.OVERALL: list(ratings.values())})
        return pa.table({columns.ITEM: [ratings] if isinstance(ratings, str | bytes) else list(ratings)})
    except (TypeError, pa.ArrowException) as error:
        raise InputError(f"Give the ratings as item ids, a mapping to ratings, or a frame ({error}).") from error


def _values(cells: pa.ChunkedArray | None, view: str, scale: Mapping[str, Any], count: int) -> np.ndarray:
    try:
        values = (
            np.full(count, np.nan, np.float32) if cells is None else cells.cast(pa.float32(), safe=False).to_numpy()
        )
    except pa.ArrowException as error:
        raise InputError(f"The ratings of {view} are not all numbers ({error}).") from error
    if ((values < np.float32(scale["low"])) | (values > np.float32(scale["high"]))).any():
        raise InputError(f"The ratings of {view} must be from {scale['low']:g} to {scale['high']:g}, as in training.")
    return values


def _times(cells: pa.ChunkedArray | None, count: int) -> np.ndarray:
    """A rating with no time is taken to be of now."""
    now = np.iinfo(np.int64).max
    if cells is None:
        return np.full(count, now)
    try:
        if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
            cells = cells.cast(pa.timestamp("s", getattr(cells.type, "tz", None)), safe=False)
        return cells.cast(pa.int64(), safe=False).fill_null(now).to_numpy()
    except pa.ArrowException as error:
        raise InputError(f"The times must be Unix seconds, timestamps or ISO dates ({error}).") from error
