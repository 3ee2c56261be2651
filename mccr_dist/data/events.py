"""What the kinds of a pair's rows make of it. A pair's *marks* are bits that each row can set and none clears."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config import Job

WANTED, KEPT_OUT, EVENT = 1, 2, 4
"""The pair has a row of a kind that counts as a hit; of one that keeps it out of a list; and one that is an event."""
FIRST_KIND = 3
"""From this bit on, the marks say which of the kinds that have a view the pair has had."""
MOST_KINDS = 8


@dataclass(frozen=True)
class EventRules:
    """The kinds that have a view, that count as a hit, and that keep an item out of a list. None stands for all."""

    views: Collection[str] = ()
    hits: Collection[str] | None = None
    keep_out: Collection[str] | None = None

    @classmethod
    def of(cls, job: Job, views: Collection[str]) -> "EventRules":
        return cls(views, job.input.hits, job.keep_out)

    @property
    def are_plain(self) -> bool:
        return not self.views and self.hits is None and self.keep_out is None

    def marks(self, table: pa.Table) -> np.ndarray | None:
        """The marks that each cleaned row sets by itself; None where they would say nothing."""
        names = table.column_names
        if self.are_plain and columns.RATED not in names:
            return None
        rated = (table[columns.RATED] if columns.RATED in names else table[columns.OVERALL].is_valid()).to_numpy()
        kinds = table[columns.KIND] if columns.KIND in names else pa.chunked_array([pa.nulls(len(table), pa.string())])
        event = kinds.is_valid().to_numpy() & ~rated

        def among(chosen: Collection[str]) -> np.ndarray:
            return pc.is_in(kinds, pa.array(chosen, pa.string())).to_numpy() | rated & (columns.RATING in chosen)

        marks = event * np.uint16(EVENT)
        marks |= (rated | event if self.hits is None else among(self.hits)) * np.uint16(WANTED)
        marks |= np.uint16(KEPT_OUT) if self.keep_out is None else among(self.keep_out) * np.uint16(KEPT_OUT)
        for bit, kind in enumerate(self.views, FIRST_KIND):
            marks |= among([kind]) * np.uint16(1 << bit)
        return marks
