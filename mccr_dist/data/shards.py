"""The stored graph: a manifest, the items, and each shard's users and edges."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from mccr_dist import columns
from mccr_dist.data.events import KEPT_OUT, WANTED
from mccr_dist.data.item_timeline import Timeline
from mccr_dist.data.splits import TRAINING, UNUSED, VALIDATION
from mccr_dist.data.views import in_view
from mccr_dist.errors import DamagedFile
from mccr_dist.store import Location
from mccr_dist.store.formats import from_stored, read_arrays, read_manifest, read_table, write_arrays, write_table

LATER = "later_"
_STATE = ("masks", "lift", "values", "weight", "marks")


@dataclass(frozen=True)
class Shard:
    """Every rating of some users, sorted by user and item. Users count from 0 within the shard, items globally.

    `lift` is how far an overall rating is above its user's mean, as a share of the scale, and `distribution`
    [users, criteria] is each user's criterion distribution. Both come from training rows only. `time` is in
    Unix seconds, and `values` [ratings, views] are the ratings themselves, NaN where missing. A graph of an earlier
    release has neither, and ratings without times have no `time`. `weight` is there where the job weights events.
    Under a split by time, `period` and `place` spare `History` working them out. `marks` are there where kinds of
    event matter; see `events`.

    A pair of a user and an item has one entry, with the time and the role of its first row and all else as it stands
    after its last. Its later rows are in the arrays named `later_`, by pair and time: the index of the `pair`, the
    row's `role` and `time`, whether it is a `hit`, and the pair's entries as they stood before it.
    """

    user: np.ndarray
    item: np.ndarray
    masks: np.ndarray
    role: np.ndarray
    lift: np.ndarray
    distribution: np.ndarray
    time: np.ndarray | None = None
    values: np.ndarray | None = None
    weight: np.ndarray | None = None
    period: np.ndarray | None = None
    place: np.ndarray | None = None
    marks: np.ndarray | None = None
    later_pair: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    later_role: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    later_time: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    later_hit: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    later_masks: np.ndarray | None = None
    later_lift: np.ndarray | None = None
    later_values: np.ndarray | None = None
    later_weight: np.ndarray | None = None
    later_marks: np.ndarray | None = None

    @classmethod
    def unrated(cls, users: int, criteria: int) -> "Shard":
        """Users who have rated nothing."""
        user, item, masks, role, lift = (np.empty(0, kind) for kind in ("i4", "i4", "u8", "u1", "f4"))
        distribution, values = np.zeros((users, criteria), np.float32), np.empty((0, 1 + criteria), np.float32)
        return cls(user, item, masks, role, lift, distribution, np.empty(0, np.int64), values)

    @property
    def users(self) -> int:
        return len(self.distribution)

    def visible(self, with_validation: bool) -> np.ndarray:
        """The edges that a model may see."""
        return self.role != UNUSED if with_validation else self.role == TRAINING

    def as_of(self, with_validation: bool, time: int | None = None) -> "Shard":
        """With the pairs that were known at the validation cut, or else at a `time`, as they were then."""
        if not len(self.later_pair) or (with_validation and time is None):
            return self
        if time is None or self.time is None:
            return self._before((self.later_role == VALIDATION) & (self.role != VALIDATION)[self.later_pair])
        return self._before((self.later_time > time) & (self.time <= time)[self.later_pair])

    def _before(self, undone: np.ndarray) -> "Shard":
        """Without the effect of the marked later rows, which must be the last of their pairs."""
        if not len(rows := np.flatnonzero(undone)):
            return self
        rows = rows[np.diff(self.later_pair[rows], prepend=-1) > 0]
        state = {name: array.copy() for name in _STATE if (array := getattr(self, name)) is not None}
        for name, array in state.items():
            array[self.later_pair[rows]] = getattr(self, LATER + name)[rows]
        return replace(self, **state)

    @property
    def at_first(self) -> "Shard":
        """With each pair as its first row left it."""
        return self._before(np.ones(len(self.later_pair), bool))

    @property
    def last_time(self) -> np.ndarray | None:
        """The time of each pair's last row."""
        if self.time is None or not len(self.later_pair):
            return self.time
        np.maximum.at(time := self.time.copy(), self.later_pair, self.later_time)
        return time

    def hits(self, view: int = 0) -> np.ndarray:
        """Marks the pairs that are liked in a view, and have a row of a kind that the lists are for."""
        liked = in_view(self.masks, view)
        return liked if self.marks is None else liked & (self.marks & WANTED != 0)

    @property
    def listable(self) -> np.ndarray:
        """Marks the pairs that may be in their user's list all the same. A dislike never may."""
        if self.marks is None:
            return np.zeros(len(self.user), bool)
        return (self.marks & KEPT_OUT == 0) & in_view(self.masks, 0)

    @property
    def only_new(self) -> "Shard":
        """The same, where a list may hold nothing that its user has."""
        marks = {name: one | KEPT_OUT for name in ("marks", "later_marks") if (one := getattr(self, name)) is not None}
        return replace(self, **marks)

    def matrix(self, edges: np.ndarray, items: int) -> scipy.sparse.csr_matrix:
        """The chosen edges as ones in [users, items]."""
        chosen = np.flatnonzero(edges)
        offsets = np.searchsorted(self.user.take(chosen), np.arange(self.users + 1, dtype=np.int32))
        return scipy.sparse.csr_matrix(
            (np.ones(offsets[-1], np.float32), self.item.take(chosen), offsets), shape=(self.users, items)
        )

    def liked(self, with_validation: bool, items: int, weights: np.ndarray | None = None) -> scipy.sparse.csr_matrix:
        """The overall likes, each as its own weight times its one of `weights`."""
        then = self.as_of(with_validation)
        edges = self.visible(with_validation) & in_view(then.masks, 0)
        liked = self.matrix(edges, items)
        liked.data *= then.weights(edges) if weights is None else then.weights(edges) * weights
        return liked

    def weights(self, edges: np.ndarray) -> np.ndarray:
        """Those of the marked edges."""
        return np.ones(np.count_nonzero(edges), np.float32) if self.weight is None else self.weight[edges]

    def rated(self, with_validation: bool, items: int) -> scipy.sparse.csr_matrix:
        """What a list must leave out."""
        edges = (self.role != VALIDATION) | with_validation
        return self.matrix(edges if self.marks is None else edges & ~self.as_of(with_validation).listable, items)

    def truth(self, items: int, view: int = 0) -> scipy.sparse.csr_matrix:
        """The validation items that are liked in a view, with those that the user had, may be listed and had again."""
        edges = (self.role == VALIDATION) & self.hits(view)
        if self.marks is not None:
            then, again = self.as_of(False), self.later_pair[self.later_hit & (self.later_role == VALIDATION)]
            edges[again] |= ((self.role == TRAINING) & then.listable & in_view(then.masks, view))[again]
        return self.matrix(edges, items)

    @property
    def stored_rows(self) -> np.ndarray:
        """Each user's row in the shard as it is stored."""
        return np.arange(self.users)

    def of_users(self, rows: np.ndarray) -> "Excerpt":
        """Only the users in these rows, in that order. It costs what their own ratings cost."""
        first, last = np.searchsorted(self.user, np.array([rows, rows + 1], self.user.dtype))
        user = np.repeat(np.arange(len(rows), dtype=self.user.dtype), last - first)
        edges = np.arange(len(user)) + (last - np.cumsum(last - first))[user]
        own: dict[str, Any] = {"user": user, "distribution": self.distribution[rows], "rows": self.stored_rows[rows]}
        start, stop = np.searchsorted(self.later_pair, np.array([first, last], np.int32))
        owner = np.repeat(np.arange(len(rows)), stop - start)
        later = np.arange(len(owner)) + (stop - np.cumsum(stop - start))[owner]
        own |= {name: one[later] for name, one in vars(self).items() if name.startswith(LATER) and one is not None}
        own["later_pair"] = (own["later_pair"] - (last - np.cumsum(last - first))[owner]).astype(np.int32)
        others = (name for name, array in vars(self).items() if array is not None and name not in own)
        return Excerpt(**own, **{name: getattr(self, name).take(edges, axis=0) for name in others})


@dataclass(frozen=True, kw_only=True)
class Excerpt(Shard):
    """Some users of a stored shard, counted from 0. They score as in the whole shard, where they have `rows`."""

    rows: np.ndarray

    @property
    def stored_rows(self) -> np.ndarray:
        return self.rows


@dataclass(frozen=True)
class GraphInfo:
    """The manifest. Items are indexed by falling count of recent training ratings, and users by shard and then by hash.

    A `timed` graph is split by time, and has a timeline. A `valued` one keeps the ratings' values.
    The `unrated_items` are those that only the catalogue has, and they come last. `shard_judges` counts each
    shard's users who like a validation item. `kinds` are the kinds of event that have a view.
    """

    views: list[str]
    items: int
    shard_users: list[int]
    shard_ratings: list[int]
    user_type: str
    item_type: str
    mean_distribution: list[float]
    summary: dict[str, Any]
    seconds: float
    timed: bool = False
    valued: bool = False
    unrated_items: int = 0
    categories: int = 0
    categories_per_item: int = 0
    shard_judges: list[int] | None = None
    kinds: list[str] = field(default_factory=list)

    @property
    def rated_items(self) -> int:
        return self.items - self.unrated_items

    @property
    def users(self) -> int:
        return sum(self.shard_users)

    @property
    def training_ratings(self) -> int:
        return self.summary.get("training", sum(self.shard_ratings))

    @property
    def shards(self) -> int:
        return len(self.shard_users)

    @property
    def criteria(self) -> list[str]:
        return self.views[1:]


@dataclass(frozen=True)
class GraphStore:
    """A graph's folder. It reads only what is asked for."""

    folder: Location

    def __reduce__(self) -> tuple[type["GraphStore"], tuple[Location]]:
        return GraphStore, (self.folder,)

    @property
    def manifest(self) -> Location:
        return self.folder / "manifest.json"

    @cached_property
    def info(self) -> GraphInfo:
        content = read_manifest(self.manifest)
        if content is None:
            raise DamagedFile(f"{self.manifest} is missing. Run `mccr prepare` first.")
        return from_stored(GraphInfo, content)

    @cached_property
    def items(self) -> pa.Table:
        """Each item's id, as a string, and its name."""
        return read_table(self.folder / "items.parquet")

    @cached_property
    def catalogue(self) -> pa.Table:
        """A row for each item, in their order. It is null for one that the catalogue lacks."""
        return read_table(self.folder / "catalogue.parquet")

    @cached_property
    def categories(self) -> tuple[list[str], np.ndarray]:
        """See `catalogue.categories_of`."""
        if not self.info.categories:
            return [], np.zeros((self.info.items, 0), np.int32)
        names = read_table(self.folder / "categories.parquet")["name"].to_pylist()
        return names, read_arrays(self.folder / "categories.safetensors")["items"]

    @cached_property
    def _degrees(self) -> dict[str, np.ndarray]:
        return read_arrays(self.folder / "degrees.safetensors")

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.folder, self.info.items)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """For what a process works out once from the whole graph."""
        return {}

    def item_degrees(self, with_validation: bool) -> np.ndarray:
        """[items, views + 1], over all shards; see `views.degrees`."""
        return self._degrees["all" if with_validation else "training"]

    def first_user(self, index: int) -> int:
        return sum(self.info.shard_users[:index])

    def shard(self, index: int) -> Shard:
        return from_stored(Shard, read_arrays(self.folder / f"edges-{index:05}.safetensors"))

    def user_ids(self, index: int) -> pa.Array:
        return read_table(self.folder / f"users-{index:05}.parquet")[columns.USER].combine_chunks()

    def likes(self, with_validation: bool) -> Iterator[scipy.sparse.csr_matrix]:
        """Each shard's overall likes [users, items], in turn."""
        return (self.shard(index).liked(with_validation, self.info.items) for index in range(self.info.shards))

    def all_user_ids(self) -> pa.ChunkedArray:
        return pa.chunked_array([self.user_ids(index) for index in range(self.info.shards)])

    def item_places(self, other: "GraphStore") -> np.ndarray:
        """Each item's index in another graph, or -1."""
        return pc.index_in(self.items[columns.ITEM], other.items[columns.ITEM]).fill_null(-1).to_numpy()

    def user_places(self, other: "GraphStore") -> np.ndarray:
        """Each user's index in another graph, or -1."""
        return pc.index_in(self.all_user_ids(), other.all_user_ids()).fill_null(-1).to_numpy()

    def write_shard(self, index: int, shard: Shard, user_ids: pa.Array) -> None:
        arrays = {name: array for name, array in vars(shard).items() if array is not None}
        arrays = {name: array for name, array in arrays.items() if len(array) or not name.startswith(LATER)}
        write_arrays(self.folder / f"edges-{index:05}.safetensors", arrays)
        write_table(self.folder / f"users-{index:05}.parquet", pa.table({columns.USER: user_ids}))

    def write_catalogue(self, catalogue: pa.Table, categories: list[str], of_items: np.ndarray) -> None:
        write_table(self.folder / "catalogue.parquet", catalogue)
        write_table(self.folder / "categories.parquet", pa.table({"name": pa.array(categories, pa.string())}))
        write_arrays(self.folder / "categories.safetensors", {"items": of_items})

    def write_items(self, items: pa.Table, training_degrees: np.ndarray, all_degrees: np.ndarray) -> None:
        write_table(self.folder / "items.parquet", items)
        write_arrays(self.folder / "degrees.safetensors", {"training": training_degrees, "all": all_degrees})
