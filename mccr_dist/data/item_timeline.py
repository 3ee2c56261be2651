"""Every item's ratings over time, in blocks of items.

An entry holds an item's running totals at the end of a period in which it was rated, so its state at any moment is one
search away. The blocks are mapped from their files, so a process reads the entries that it needs, and holds none.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mccr_dist.data.timeline import Clock
from mccr_dist.jit import AHEAD, cached_jit, prefetch
from mccr_dist.store import Location
from mccr_dist.store.formats import from_stored, map_arrays, read_arrays, write_arrays

POINTS = 100
HALF_LIVES = np.array([1 / 16, 1 / 4, 1, 4, 16])
"""In windows. An item's *recent* ratings are those under the fourth."""
SAMPLE_ITEMS = 1 << 18
"""With more items than this, a sample of about so many stands for all at each moment of training.

It must be many times a micro-batch's negatives. An item outside it is only ever pushed up, which spoils the model.
"""
_RECENT = 4
_SEARCHES = 32


@dataclass(frozen=True)
class ItemState:
    """Some items at a moment.

    Attributes:
        counts: [items, views + 1], the likes in each view and then the ratings.
        sums: [items, 6], the sum of the overall ratings, each from 0 to `POINTS` along the scale, and then the count of
            the ratings under each of the `HALF_LIVES`.
        span: [items, 2], the periods of the first and the last rating.
    """

    counts: np.ndarray
    sums: np.ndarray
    span: np.ndarray

    @property
    def ratings(self) -> np.ndarray:
        return self.counts[:, -1]

    @property
    def recent(self) -> np.ndarray:
        return self.sums[:, _RECENT]

    @property
    def latest(self) -> np.ndarray:
        """The ratings under a half-life of a quarter of a window."""
        return self.sums[:, 2]

    @classmethod
    def joined(cls, parts: list["ItemState"]) -> "ItemState":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Block:
    """The entries of a range of items, which count from 0 here. Item i has those from `starts[i]`, by rising `period`.

    `counts` and `sums` are as in `ItemState`. The sample of the k-th training moment is the `sample_items` from
    `sample_starts[k]`, with the `sample_chances` that they had of being in it.
    """

    starts: np.ndarray
    period: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    sample_starts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    sample_items: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    sample_chances: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @classmethod
    def of(
        cls, clock: Clock, size: int, item: np.ndarray, period: np.ndarray, counts: np.ndarray, points: np.ndarray
    ) -> "Block":
        """From rows in any order, each with its `counts` [rows, views + 1] and `points`."""
        middles = clock.ages(len(clock.ends))
        fading = np.exp2((middles[:, None] - middles)[:, :, None].clip(max=0) / HALF_LIVES).astype(np.float32)
        keys = (item.astype(np.int64) << 10 | period) << 32 | np.arange(len(item))
        keys.sort()
        distinct = np.count_nonzero(np.diff(keys >> 32, prepend=-1))
        block = cls(
            np.zeros(size + 1, np.int64),
            np.empty(distinct, np.int16),
            np.zeros((distinct, counts.shape[1]), np.int32),
            np.zeros((distinct, 1 + len(HALF_LIVES)), np.float32),
        )
        _accumulate(keys, counts, points.astype(np.float32), fading, *block._entries)
        return block

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @property
    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.period, self.counts, self.sums

    def state(self, clock: Clock, moment: int) -> ItemState:
        """An item with no rating yet is taken to be new, and long idle."""
        state, items = self.blank_state(self.size), np.arange(self.size)
        self.fill(state, items, items, moment, _fading(clock, moment))
        return state

    def blank_state(self, items: int, only_counts: bool = False) -> ItemState:
        others = 0 if only_counts else items
        counts, sums = np.zeros((items, self.counts.shape[1]), "i4"), np.zeros((others, self.sums.shape[1]), "f4")
        return ItemState(counts, sums, np.zeros((others, 2), np.int16))

    def fill(self, state: ItemState, items: np.ndarray, places: np.ndarray, moment: int, fading: np.ndarray) -> None:
        _state_at(items, places, moment, fading, *self._entries, state.counts, state.sums, state.span)

    def decayed(self, weights: np.ndarray, views: np.ndarray) -> np.ndarray:
        """[items, k]: the counts in each of k `views` before a moment, under k `weights` [moment, k]."""
        return _weighted_counts(weights, views % self.counts.shape[1], self.starts, self.period, self.counts)

    def with_samples(self, clock: Clock, all_items: int, seed: int) -> "Block":
        """An item's chance follows the root of its recent ratings, as that of being a negative does, above a floor."""
        items, chances = [], []
        for moment in clock.training_moments.tolist():
            state = self.state(clock, moment)
            total = np.exp2(-clock.ages(moment) / HALF_LIVES[_RECENT - 1]) @ np.diff(clock.elapsed)[:moment]
            shares = 0.8 * np.sqrt(state.recent / max(total * all_items, 1e-30)) + 0.2 / all_items
            chance = (SAMPLE_ITEMS * shares).clip(max=1).astype(np.float32) * (state.ratings > 0)
            draws = np.random.default_rng([seed, moment]).random(self.size, np.float32)
            items.append(np.flatnonzero(draws < chance).astype(np.int32))
            chances.append(chance[items[-1]])
        starts = np.cumsum([0, *map(len, items)])
        return Block(*self._entries, starts, np.concatenate(items), np.concatenate(chances))


@dataclass(frozen=True)
class Timeline:
    """The timeline in a graph's folder. Nothing that is worked out for a moment reads a later period."""

    folder: Location
    items: int
    _blocks: dict[int, Block] = field(default_factory=dict, init=False, compare=False)

    def __reduce__(self) -> tuple[type["Timeline"], tuple[Location, int]]:
        return Timeline, (self.folder, self.items)

    @cached_property
    def _index(self) -> dict[str, np.ndarray]:
        """An earlier release stored each period's own counts here, and had no blocks."""
        stored = read_arrays(self.folder / "timeline.safetensors")
        if "firsts" in stored:
            return stored
        sizes = np.bincount(stored["period"], stored["counts"][:, -1], len(stored["ends"]))
        return stored | {"elapsed": np.append(0, np.cumsum(sizes)), "firsts": np.array([0, self.items])}

    @cached_property
    def clock(self) -> Clock:
        return Clock(self._index["ends"], self._index["elapsed"], int(self._index["training_periods"][0]))

    @property
    def blocks(self) -> range:
        return range(len(self._index["firsts"]) - 1)

    def block(self, index: int) -> Block:
        if index not in self._blocks and "period" in self._index:
            rows = (self._index[name] for name in ("item", "period", "counts", "points"))
            self._blocks[index] = Block.of(self.clock, self.items, *rows)
        elif index not in self._blocks:
            self._blocks[index] = from_stored(Block, map_arrays(self._block_file(index)))
        return self._blocks[index]

    def state(self, moment: int, items: np.ndarray, only_counts: bool = False) -> ItemState:
        """It costs what these items cost."""
        firsts, state = self._index["firsts"], self.block(0).blank_state(len(items), only_counts)
        keys = np.sort(items.astype(np.int64) << 32 | np.arange(len(items)))
        bounds, fading = np.searchsorted(keys, firsts << 32), _fading(self.clock, moment)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            own = keys[bounds[index] : bounds[index + 1]]
            self.block(index).fill(state, (own >> 32) - firsts[index], own & 0xFFFF_FFFF, moment, fading)
        return state

    def latest_state(self, with_validation: bool) -> ItemState:
        """That of all items, now or at the validation cut. It is stored, and so reads no block."""
        if "period" in self._index:
            return self.block(0).state(self.clock, self.clock.now(with_validation))
        return from_stored(ItemState, read_arrays(self._state_file(with_validation)))

    @cached_property
    def _all_items(self) -> np.ndarray:
        return np.arange(self.items, dtype=np.int32)

    def sample(self, moment: int) -> tuple[np.ndarray, np.ndarray]:
        """Items that stand for all at a moment, and for how many each stands."""
        place = np.flatnonzero(self.clock.training_moments == moment)
        if not len(place) or not len(self.block(0).sample_starts):
            return self._all_items, np.broadcast_to(np.float32(1), self.items)
        items, chances = [], []
        for first, block in zip(self._index["firsts"].tolist(), map(self.block, self.blocks), strict=False):
            chosen = slice(*block.sample_starts[place[0] : place[0] + 2])
            items.append(block.sample_items[chosen] + first)
            chances.append(block.sample_chances[chosen])
        return np.concatenate(items), 1 / np.concatenate(chances)

    def decayed(
        self, moment: int, half_lives: np.ndarray, views: np.ndarray, run: Callable[..., Iterator[Any]] | None
    ) -> np.ndarray:
        """[items, k]: the counts in k `views`, with weights that halve over k `half_lives`. `run` maps over blocks."""
        weights = np.exp2(-np.minimum(self.clock.ages(moment)[:, None] / half_lives, 100))
        if run is None:
            return np.concatenate([_decayed(index, self, weights, views) for index in self.blocks])
        return np.concatenate(list(run(_decayed, self.blocks, self, weights, views)))

    def write_block(self, index: int, block: Block) -> None:
        write_arrays(self._block_file(index), vars(block))

    def write(self, clock: Clock, firsts: np.ndarray, at_cut: ItemState, now: ItemState) -> None:
        """`firsts` [blocks + 1] are the items at which the blocks start."""
        for with_validation, state in enumerate((at_cut, now)):
            write_arrays(self._state_file(bool(with_validation)), vars(state))
        index = {"ends": clock.ends, "elapsed": clock.elapsed, "training_periods": np.array([clock.cut])}
        write_arrays(self.folder / "timeline.safetensors", index | {"firsts": firsts})

    def _block_file(self, index: int) -> Location:
        return self.folder / f"timeline-{index:05}.safetensors"

    def _state_file(self, with_validation: bool) -> Location:
        return self.folder / ("now.safetensors" if with_validation else "cut.safetensors")


def _fading(clock: Clock, moment: int) -> np.ndarray:
    """[moment, 6]: what is left at the moment of `ItemState.sums` as they were in each period."""
    return np.exp2(-clock.ages(moment)[:, None] / np.append(np.inf, HALF_LIVES)).astype(np.float32)


def _decayed(index: int, timeline: Timeline, weights: np.ndarray, views: np.ndarray) -> np.ndarray:
    return timeline.block(index).decayed(weights, views).clip(min=0)  # a like may be taken back when it weighs less


@cached_jit
def _accumulate(
    keys: np.ndarray,
    own_counts: np.ndarray,
    own_points: np.ndarray,
    fading: np.ndarray,
    starts: np.ndarray,
    period: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill in the entries, from sorted `keys` of item, period and row. `fading` is [to period, from period, 5]."""
    entry, before = -1, -1
    for key in keys:
        place, row = key >> 32, key & 0xFFFF_FFFF
        if place != before:
            entry += 1
            period[entry] = place & 1023
            starts[(place >> 10) + 1] += 1
            if place >> 10 == before >> 10:
                for view in range(counts.shape[1]):
                    counts[entry, view] = counts[entry - 1, view]
                sums[entry, 0] = sums[entry - 1, 0]
                for k in range(1, sums.shape[1]):
                    sums[entry, k] = sums[entry - 1, k] * fading[period[entry], period[entry - 1], k - 1]
            before = place
        for view in range(counts.shape[1]):
            counts[entry, view] += own_counts[row, view]
        sums[entry, 0] += own_points[row]
        for k in range(1, sums.shape[1]):
            sums[entry, k] += own_counts[row, -1]
    for item in range(len(starts) - 1):
        starts[item + 1] += starts[item]


@cached_jit
def _last_entries(items: np.ndarray, moment: int, starts: np.ndarray, period: np.ndarray) -> np.ndarray:
    """Each item's last entry before the moment, or -1. Many searches go in step, so that their reads overlap."""
    entries, left = np.empty(len(items), np.int64), np.empty(len(items), np.int64)
    for first in range(0, len(items) if len(period) else 0, _SEARCHES):
        places, longest = range(np.uint64(first), np.uint64(min(first + _SEARCHES, len(items)))), 0
        for place in places:
            start = starts[np.uint64(items[place])]
            entries[place], left[place] = min(start, len(period) - 1), starts[np.uint64(items[place] + 1)] - start
            longest = max(longest, left[place])
        while longest > 1:
            for place in places:
                half = left[place] >> 1
                entries[place] += half & -np.int64(period[np.uint64(entries[place] + half)] < moment)
                left[place] -= half
            longest -= longest >> 1
        for place in places:
            entries[place] |= -np.int64((left[place] == 0) | (period[np.uint64(entries[place])] >= moment))
    return entries if len(period) else np.full(len(items), -1)


@cached_jit
def _state_at(
    items: np.ndarray,
    places: np.ndarray,
    moment: int,
    fading: np.ndarray,
    starts: np.ndarray,
    period: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    own_counts: np.ndarray,
    own_sums: np.ndarray,
    span: np.ndarray,
) -> None:
    """Fill in the items' `places` in a state of zeros. One with no rows of `own_sums` gets only its counts."""
    entries = _last_entries(items, moment, starts, period)
    for index, entry in enumerate(entries):
        place, coming = np.uint64(places[index]), max(entries[min(index + AHEAD, len(entries) - 1)], 0)
        prefetch(counts, coming)
        for view in range(counts.shape[1] if entry >= 0 else 0):
            own_counts[place, view] = counts[np.uint64(entry), view]
        if len(own_sums):
            prefetch(sums, coming)
            span[place, 0] = moment - 1
            if entry >= 0:
                span[place, 0], span[place, 1] = period[starts[items[index]]], period[entry]
                for k in range(sums.shape[1]):
                    own_sums[place, k] = sums[np.uint64(entry), k] * fading[np.uint16(period[entry]), k]


@cached_jit
def _weighted_counts(
    weights: np.ndarray, views: np.ndarray, starts: np.ndarray, period: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    found = np.zeros((len(starts) - 1, len(views)))
    for item in range(len(found)):
        for entry in range(starts[item], starts[item + 1]):
            if period[entry] >= len(weights):
                break
            for k, view in enumerate(views):
                before = counts[entry - 1, view] if entry > starts[item] else 0
                found[item, k] += (counts[entry, view] - before) * weights[period[entry], k]
    return found
