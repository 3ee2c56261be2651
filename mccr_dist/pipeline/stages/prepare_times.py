"""Whether a run's ratings can be split by time, and where."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from mccr_dist.config.data import SplitSettings
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.splits import HOUR, TimeSketch, time_quantiles, weighted_times
from mccr_dist.data.timeline import PERIODS, UNKNOWN_TIME, window_share
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.store.publishing import published
from mccr_dist.store.runs import RunFolder

LEAST_PERIODS = 8
LEAST_RETURNING_SHARE = 0.05
"""Of the newest ratings, at least this share must be of a user and an item that were seen before."""
# An hour is a bulk import when it has this share of a window, this many ratings, and this many times as much as all
# but one of the hours with ratings around it.
_IMPORT_WINDOWS, _IMPORT_RATINGS, _IMPORT_FACTOR, _HOURS_AROUND = 0.25, 200, 10, 24
# A site that has gone by time keeps to it while its usable times fill so many validation shares.
_LEAST_SHARES = 3


def went_by_time(run: RunFolder, refreshes: str | None) -> bool | None:
    """Whether the run that this one follows did; None where there is none to tell by."""
    with suppress(DamagedFile, InputError):
        if earlier := RunFolder(run.output, refreshes) if refreshes else published(run.output):
            return GraphStore(earlier / "graph").info.timed
    return None


def bulk_imports(sketches: list[TimeSketch]) -> tuple[tuple[int, ...], int]:
    """The hours whose ratings bear the time at which they were loaded, and about how many ratings those are."""
    times, weights = weighted_times(sketches)
    hours, places = np.unique(times[times != UNKNOWN_TIME] // HOUR, return_inverse=True)
    if len(hours) <= LEAST_PERIODS:
        return (), 0
    counts, rows = np.bincount(places, weights[times != UNKNOWN_TIME]), round(weights.sum())
    found = []
    for index in np.flatnonzero(counts >= max(_IMPORT_WINDOWS * window_share(rows) * rows, _IMPORT_RATINGS)):
        around = np.append(counts[:index][-_HOURS_AROUND:], counts[index + 1 :][:_HOURS_AROUND])
        if counts[index] >= _IMPORT_FACTOR * np.sort(around)[-2]:
            found.append(index)
    return tuple(hours[found].tolist()), round(counts[found].sum())


@dataclass(frozen=True)
class TimePlan:
    """`ends` are those of the periods, and the validation rows follow `cut`, which is one of them.

    `obstacle` says why the times cannot order the ratings, if they cannot. The ratings in the hours of `imports`
    count as the oldest.
    """

    ends: np.ndarray
    cut: int
    obstacle: str | None
    summary: dict[str, Any]
    imports: tuple[int, ...] = ()

    @classmethod
    def of(cls, sketches: list[TimeSketch], split: SplitSettings, settled: bool = False) -> "TimePlan | None":
        """None where no rating has a time. A site that is `settled` on going by time puts up with worse times.

        Raises:
            InputError: The split needs times, and there are none.
        """
        rows, missing, future = (sum(getattr(one, name) for one in sketches) for name in ("rows", "missing", "future"))
        if missing + future == rows and split.kind == "time":
            raise InputError("The split by time needs times, and no rating has a usable one. Use split.kind: random.")
        if missing == rows:
            return None
        share = min(split.share, window_share(rows)) if split.kind == "auto" else split.share
        most_unusable = rows * (max(1 - _LEAST_SHARES * share, 0.5) if settled else 0.5)
        imports, imported = bulk_imports(sketches)
        if missing + future + imported > most_unusable:
            imports, imported = (), 0
        sketches = [one.without(imports) for one in sketches]
        ends = np.unique(time_quantiles(sketches, np.append(np.arange(1, PERIODS + 1) / PERIODS, 1 - share)))
        cut = time_quantiles(sketches, np.array([1 - share]))[0]
        if share and cut == ends[-1] and len(ends) > 1:  # the last day alone holds more than the share
            cut = ends[-2]
        obstacle = None
        if missing + future > most_unusable:
            obstacle = f"{missing + future:,} of the {rows:,} ratings have no usable time"
        elif np.searchsorted(ends, cut) + 1 < LEAST_PERIODS:
            obstacle = "nearly all ratings have the same few times"
        elif not settled and cut < time_quantiles(sketches, np.array([(1 - share) / 2]))[0]:
            obstacle = "most ratings have the very last time"
        first, last = min(one.first for one in sketches), int(ends[-1])
        known = {"first": first, "last": last} if missing + future < rows else {"first": None, "last": None}
        unusable = {"missing": missing + future, "future": future, "imported": imported}
        return cls(ends, int(cut), obstacle, known | unusable, imports)

    @property
    def warnings(self) -> list[str]:
        """For a run that goes by these times."""
        future = self.summary["future"]
        counts = {"have no time": self.summary["missing"] - future, "are dated in the future": future}
        counts["or so came within an hour, as in a bulk import"] = self.summary["imported"]
        return [f"{count:,} ratings {what}, and count as the oldest" for what, count in counts.items() if count]
