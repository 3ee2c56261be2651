"""Ratings that a caller hands over, read by the job's own reader into shards that a stored model can score."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mccr_dist import columns, ratings
from mccr_dist.data import splits
from mccr_dist.data.events import EventRules
from mccr_dist.data.pairs import Rows
from mccr_dist.data.shards import Excerpt, Shard
from mccr_dist.errors import InputError
from mccr_dist.ratings.formats import Cells, Source
from mccr_dist.ratings.plan import FilePlan
from mccr_dist.ratings.roles import Roles
from mccr_dist.ratings.text import Span
from mccr_dist.ratings.times import Spelling, day_orders, has_day_numbers, parse_times
from mccr_dist.ratings.values import decoded
from mccr_dist.serving.arguments import BadArgument
from mccr_dist.serving.history_forms import HistoryColumns, HistoryForms
from mccr_dist.serving.stored import Group, StoredRun
from mccr_dist.store import Location
from mccr_dist.store.id_types import as_text

_NOW = np.iinfo(np.int64).max
_LIKES = ratings.Scale(1, 1, 1, "counts")


@dataclass(frozen=True)
class Histories:
    """The `users` whom some ratings name, or one null, and their ratings in groups as the run has them."""

    users: pa.Array
    shards: list[tuple[Group, Shard]]


@dataclass(frozen=True)
class _InMemory(Source):
    format = "frame"
    cells: Cells = field(compare=False)

    def sample(self, more: Sequence[Self] = ()) -> Cells:
        return self.cells

    def cut(self, size: int, piece_bytes: int) -> list[Span]:
        return [Span()]

    def read(
        self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = (), more: Sequence[Self] = ()
    ) -> Iterator[Cells]:
        yield self.cells


class HistoryReader:
    """Reads ratings under a run's input settings, scales and thresholds."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored, self._info = stored, stored.graph.info
        self._summary = summary = self._info.summary
        self._settings = stored.job.input.model_copy(update={"drop_users": []})
        self._rules = EventRules.of(stored.job, self._info.kinds)
        self._forms = HistoryForms(summary["source"], stored.item_type)
        self._cuts = [summary["views"][view]["threshold"] for view in self._info.views]
        self._scales = {view: ratings.Scale(one["low"], one["high"], 0) for view, one in summary["views"].items()}
        self._rated = summary["source"]["columns"]["overall"] is not None
        overall = self._scales[columns.OVERALL]
        if self._rated and overall.low == overall.high == 1:
            self._scales[columns.OVERALL] = _LIKES

    def read(self, given: Any) -> Histories:
        """Items that the run does not know are passed over.

        Raises:
            BadArgument: The ratings have no item ids, or a rating or a time cannot be read.
        """
        try:
            found = self._forms.columns(given)
            users, owners = pa.nulls(1, self._stored.user_type), np.zeros(len(found.roles["item"]), np.int32)
            groups = [Group(None, np.zeros(1, int), np.zeros(1, int))]
            if "user" in found.roles:
                coded = decoded(found.roles["user"]).dictionary_encode(null_encoding="encode")
                users, owners = coded.dictionary, coded.indices.to_numpy()
                groups = self._stored.locate(as_text(users).fill_null("").to_pylist())
            table = self._as_given(found) or self._cleaned(found, owners)
        except pa.ArrowException as error:
            raise BadArgument(f"The ratings cannot be read ({error}).") from error
        return Histories(users, [(group, self._shard(table, found, group)) for group in groups])

    def _as_given(self, found: HistoryColumns) -> pa.Table | None:
        """Most visitors have distinct ids with plain ratings on the scale, or none. The reader would change nothing."""
        settings, items, given = self._settings, found.roles["item"], found.roles.get("overall")
        if found.is_frame or found.criteria or found.roles.keys() - {"item", "overall"}:
            return None
        if settings.event_weights or settings.drop_items or settings.not_rated or len(items.unique()) < len(items):
            return None
        scale, values = self._scales[columns.OVERALL], np.full((len(self._cuts), len(items)), np.nan, np.float32)
        if given is None:
            values[0] = 1
        elif given.type == pa.float64() and ((scale.low <= (plain := given.to_numpy())) & (plain <= scale.high)).all():
            values[0] = plain
        else:
            return None
        ids = {columns.USER: np.zeros(len(items), np.int64), columns.ITEM: items}
        return pa.table(ids | dict(zip(self._info.views, values, strict=True)))

    def _cleaned(self, found: HistoryColumns, owners: np.ndarray) -> pa.Table:
        """The table that the job would make of these rows, with each user's number as their id."""
        cells = found.roles | {"user": pa.array(owners)}
        places = {role: place for place, role in enumerate(cells)}
        criteria = {view: place for place, view in enumerate(found.criteria, len(cells))}
        rows = Cells(dict(enumerate([*cells.values(), *found.criteria.values()])), np.arange(1, len(owners) + 1))
        names = ("user", "item", "overall", "time", "item_name", "event", "count")
        roles = Roles(**{role: places.get(role) for role in names}, criteria=criteria)  # type: ignore[arg-type]
        source = _InMemory(Location("the ratings"), (*cells, *criteria), rows)
        file = FilePlan(source, roles, self._spelling(cells.get("time")))
        scales = self._scales if "overall" in cells else self._scales | {columns.OVERALL: _LIKES}
        fractions = {view: scale.high for view, scale in scales.items()}
        # Where the job met times that it could not use, it took them for missing; else they are a mistake.
        needs_time = "time" in cells and not (found.is_frame and (self._summary.get("times") or {}).get("missing", 1))
        piece, text = ratings.Piece(0, Span()), pa.string()
        plan = ratings.ReadPlan(
            self._settings, [file], [piece], self._info.views, text, text, needs_time, fractions, []
        )
        try:
            batch = next(ratings.read_piece(plan, piece))
            cleaned = ratings.clean(batch.table, plan, scales)
        except InputError as error:
            raise BadArgument(str(error)) from error
        for rejects in filter(len, (batch.rejects, cleaned.rejects)):
            self._refuse(rejects, found.is_frame and len(cleaned.history) > 0)
        return cleaned.history

    def _spelling(self, times: pa.Array | None) -> Spelling:
        """The job's, unless it has a `date_format` that these times are not in."""
        if times is None:
            return Spelling()
        known, date_format = self._summary.get("time_spelling", {}), self._settings.date_format
        if date_format and not len(parse_times(times, Spelling(date_format)).unreadable):
            return Spelling(date_format)
        if (day_first := known.get("day_first")) is None and len(orders := day_orders(times) - {None}) == 1:
            day_first = True in orders
        return Spelling(None, day_first, known["day_numbers"] if known else has_day_numbers(times))

    def _refuse(self, rejects: pa.Table, as_the_job: bool) -> None:
        """A frame may hold the very rows that the job rejected, so it loses rows for the same causes as the job did."""
        for row in rejects.to_pylist():
            cause = row["reason"].partition(": ")[0]
            if cause == "no item id" or (as_the_job and cause in self._summary["reasons"]):
                continue
            view = cause.partition(" is ")[0]
            scale = self._scales.get(view)
            fix = (
                f" The ratings of {view} must be from {scale.low:g} to {scale.high:g}, as in training." if scale else ""
            )
            raise BadArgument(f"In row {row['position']:,} of the ratings, {row['reason']}.{fix}")

    def _shard(self, table: pa.Table, found: HistoryColumns, group: Group) -> Shard:
        """The ratings of a group's users. Those that the run has stored keep their part in its split."""
        owners, item = table[columns.USER].to_numpy().astype(np.int64), table[columns.ITEM].to_pylist()
        user = np.searchsorted(group.places, owners).astype(np.int32)
        item = self._stored.item_places(item).astype(np.int32)
        rows = np.flatnonzero((group.places.take(user, mode="clip") == owners) & (item >= 0))
        rows = rows[np.lexsort((item[rows], user[rows]))]
        user, item, role = user[rows], item[rows], np.full(len(rows), splits.TRAINING, np.uint8)
        when, later = np.full(len(rows), _NOW), splits.later_rows(table)
        if "time" in found.roles:
            when = splits.times(table, int(time.time()) + splits.CLOCK_SLACK_SECONDS)
            when = splits.without_hours(when, tuple(self._summary.get("import_hours", ())))
            when = splits.in_order(when, later)[rows]
        if group.shard is not None:
            own = self._stored.ratings(group.shard).of_users(group.rows)
            keys = [one.astype(np.int64) << 32 | other for one, other in ((user, item), (own.user, own.item))]
            stored = np.isin(*keys)
            role[stored] = own.role[np.searchsorted(keys[1], keys[0][stored])]
        if later is not None and self._info.timed:
            clock = self._stored.graph.timeline.clock
            role[later[rows] & (role == splits.TRAINING) & (clock.period_of(when) >= clock.cut)] = splits.VALIDATION

        values = [table[view].to_numpy()[rows] for view in self._info.views]
        marks, overall = self._rules.marks(table), self._scales[columns.OVERALL]
        marks = None if marks is None else marks[rows]
        if liked := self._rated and "overall" not in found.roles:
            values[0] = np.full(len(rows), overall.high, np.float32)
        weight = table[columns.WEIGHT].to_numpy()[rows] if self._weighted(table) else None
        shard = Rows(user, item, role, when, values, weight, marks).shard(
            len(group.places), self._cuts, overall.high - overall.low or 1, self._info.timed, not self._rules.are_plain
        )
        if liked and shard.values is not None:  # they are likes, but say nothing of how the user rates
            shard.values[:, 0] = np.nan
        return Excerpt(**vars(shard), rows=group.rows)

    def _weighted(self, table: pa.Table) -> bool:
        return columns.WEIGHT in table.column_names and columns.WEIGHT not in self._info.views
