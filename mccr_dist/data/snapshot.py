"""The ratings as they were known at one moment. Whatever is fitted reads them through this, and so sees no future."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mccr_dist.data.features import History, ItemState
from mccr_dist.data.shards import GraphStore, Shard
from mccr_dist.data.timeline import Clock


@dataclass(frozen=True)
class Snapshot:
    """A graph at the validation cut, or `with_validation` now, or at an `earlier` moment.

    A graph that is not split by time is a single period. So is any graph to a model that does not go `by_time`.
    """

    graph: GraphStore
    with_validation: bool
    by_time: bool = True
    earlier: int | None = None

    @cached_property
    def clock(self) -> Clock:
        return self.graph.timeline.clock if self.by_time and self.graph.info.timed else Clock.stopped()

    @property
    def moment(self) -> int:
        return self.clock.now(self.with_validation) if self.earlier is None else self.earlier

    def at(self, moment: int) -> "Snapshot":
        return replace(self, earlier=moment)

    @property
    def ages(self) -> np.ndarray:
        """Each period's age, in windows."""
        return self.clock.ages(self.moment)

    def history(self, shard: Shard) -> History:
        return History(shard, self.clock)

    def visible(self, history: History) -> np.ndarray:
        """Marks a shard's ratings that are in the snapshot."""
        return history.shard.visible(self.with_validation) & (history.period < self.moment)

    def weights(self, history: History, marked: np.ndarray, half_life: float) -> np.ndarray:
        """The weights of some visible ratings, which halve with every `half_life` windows of their age."""
        return np.exp2(-self.ages / half_life).astype(np.float32)[history.period[marked]]

    @cached_property
    def degrees(self) -> np.ndarray:
        """[items, views + 1]; see `views.degrees`."""
        if self.earlier is None:
            return self.graph.item_degrees(self.with_validation)
        return self.graph.timeline.degrees(self.earlier, self.graph.info.items)

    def decayed(self, half_life: float, view: int = -1) -> np.ndarray:
        """Each item's ratings, or its likes in a view, under `weights`."""
        if not self.clock.dated:
            return self.degrees[:, view]
        return self.graph.timeline.decayed(self.moment, self.graph.info.items, np.array([half_life]), view)[:, 0]

    def item_ages(self) -> np.ndarray:
        """The windows since each item's first rating; infinite where the ratings have no times to tell by."""
        if not self.clock.dated:
            return np.full(self.graph.info.items, np.inf)
        return self.ages[self.graph.timeline.spans(self.moment, self.graph.info.items)[0]]

    def item_state(self) -> ItemState:
        return ItemState.at(self.graph.timeline, self.moment, self.graph.info.items)
