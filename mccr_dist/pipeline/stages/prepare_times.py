"""Whether a run's ratings can be split by time, and where."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mccr_dist.config.data import SplitSettings
from mccr_dist.data.splits import TimeSketch, time_quantiles
from mccr_dist.data.timeline import PERIODS, window_share
from mccr_dist.errors import InputError

LEAST_PERIODS = 8
LEAST_RETURNING_SHARE = 0.05
"""Of the newest ratings, at least this share must be of a user and an item that were seen before."""


@dataclass(frozen=True)
class TimePlan:
    """`ends` are those of the periods, and the validation rows follow `cut`, which is one of them.

    `obstacle` says why the times cannot order the ratings, if they cannot.
    """

    ends: np.ndarray
    cut: int
    obstacle: str | None
    summary: dict[str, Any]

    @classmethod
    def of(cls, sketches: list[TimeSketch], split: SplitSettings) -> "TimePlan | None":
        """None where no rating has a time.

        Raises:
            InputError: The split needs times, and there are none.
        """
        rows, missing, future = (sum(getattr(one, name) for one in sketches) for name in ("rows", "missing", "future"))
        if missing + future == rows and split.kind == "time":
            raise InputError("The split by time needs times, and no rating has a usable one. Use split.kind: random.")
        if missing == rows:
            return None
        share = min(split.share, window_share(rows)) if split.kind == "auto" else split.share
        ends = np.unique(time_quantiles(sketches, np.append(np.arange(1, PERIODS + 1) / PERIODS, 1 - share)))
        cut = time_quantiles(sketches, np.array([1 - share]))[0]
        if share and cut == ends[-1] and len(ends) > 1:  # the last day alone holds more than the share
            cut = ends[-2]
        obstacle = None
        if missing + future > rows / 2:
            obstacle = f"{missing + future:,} of the {rows:,} ratings have no usable time"
        elif np.searchsorted(ends, cut) + 1 < LEAST_PERIODS:
            obstacle = "nearly all ratings have the same few times"
        elif cut < time_quantiles(sketches, np.array([(1 - share) / 2]))[0]:
            obstacle = "most ratings have the very last time"
        first, last = min(one.first for one in sketches), int(ends[-1])
        known = {"first": first, "last": last} if missing + future < rows else {"first": None, "last": None}
        return cls(ends, int(cut), obstacle, known | {"missing": missing + future, "future": future})

    @property
    def warnings(self) -> list[str]:
        """For a run that goes by these times."""
        future = self.summary["future"]
        counts = {"have no time": self.summary["missing"] - future, "are dated in the future": future}
        return [f"{count:,} ratings {what}, and count as the oldest" for what, count in counts.items() if count]
