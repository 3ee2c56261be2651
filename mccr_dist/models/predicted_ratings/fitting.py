"""Fitting by alternating least squares.

A sweep is two rounds of tasks. In the first, each group of shards fits its users and sums what they say of the items.
In the second, each block of items adds up the groups' sums and is solved. The groups and blocks follow from the data
alone, so rounding does not depend on the engine. The ratings and the sums stay with the engine.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.data.shards import GraphInfo
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.models.base import Dataset, in_turn
from mccr_dist.models.predicted_ratings import cpu, gpu
from mccr_dist.models.predicted_ratings.arrays import FACTORS, Ratings, sums_width
from mccr_dist.models.predicted_ratings.model import RatingModel

SWEEPS = 8
FEW_SWEEPS = 3
"""For a fit that has no factors, or that starts from another."""
# The baseline shrinks each effect by itself, as if it had this many more ratings at the mean.
BASELINE_RIDGE = 5.0
# A group is worth its task, and its sums for every item, only with this many ratings: in all, and for each item.
GROUP_RATINGS, GROUP_RATINGS_PER_ITEM, MOST_GROUPS = 1 << 21, 16, 64
BLOCK_ITEMS = 1 << 16
KEPT_RATINGS = 1 << 25
"""Up to this many ratings are read once and kept. More would take too much memory, and are read in every sweep."""

_Group = list[Ratings] | list[int]
"""Some shards' ratings, or else their indices."""


def fit_ratings(data: Dataset, snapshots: list[Snapshot], baseline: bool = False) -> list[RatingModel]:
    """A model for each snapshot, which goes on from the one before. With one group, a single task fits them all.

    The `baseline` is a mean and two effects for each column by itself.
    """
    device = torch.device(data.device)
    if len(_groups(data.graph.info)) == 1:
        return next(data.map(_fit_each, [snapshots], baseline, device))
    return _fit_each(snapshots, baseline, device, data.map, data.keep)


def _fit_each(
    snapshots: list[Snapshot],
    baseline: bool,
    device: torch.device,
    run: Callable[..., Iterator[Any]] = in_turn,
    keep: Callable[..., Iterator[Any]] = in_turn,
) -> list[RatingModel]:
    fitted: list[RatingModel] = []
    for snapshot in snapshots:
        fitted.append(_fit(snapshot, baseline, fitted[-1] if fitted else None, device, run, keep))
    return fitted


def _fit(
    snapshot: Snapshot,
    baseline: bool,
    start: RatingModel | None,
    device: torch.device,
    run: Callable[..., Iterator[Any]],
    keep: Callable[..., Iterator[Any]],
) -> RatingModel:
    info = snapshot.graph.info
    groups, moments, pairs = zip(
        *keep(_read, _groups(info), snapshot, sum(info.shard_ratings) <= KEPT_RATINGS), strict=True
    )
    model = _first_model(info, np.sum(moments, 0), baseline)
    sweeps = SWEEPS if model.factors.shape[1] else FEW_SWEEPS
    if start is not None and start.factors.shape == model.factors.shape:
        model, sweeps = replace(start, scale=model.scale), FEW_SWEEPS
    blocks = min(-(-info.items // BLOCK_ITEMS), len(groups))
    for _ in range(sweeps * model.scale[1].any()):
        sums, squares = zip(*keep(_sweep, groups, snapshot, model, device), strict=True)
        solved = run(_solve, range(blocks), blocks, sums, model, device)
        effects, factors, item_moments, rated = zip(*solved, strict=True)
        del sums
        model = replace(model, effects=np.concatenate(effects), factors=np.concatenate(factors))
        if not baseline:
            user_moments, residuals = np.sum(squares, 0)
            model = replace(
                model,
                item_prior=_covariance(np.sum(item_moments, 0) / max(sum(rated), 1)),
                user_prior=_covariance(user_moments / info.users),
                noise=_covariance(residuals / np.maximum(sum(pairs), 1)),
            )
    return model


def _groups(info: GraphInfo) -> list[list[int]]:
    count = sum(info.shard_ratings) // max(GROUP_RATINGS, GROUP_RATINGS_PER_ITEM * info.items)
    count = max(min(count, info.shards, MOST_GROUPS), 1)
    return [list(range(first, info.shards, count)) for first in range(count)]


def _first_model(info: GraphInfo, moments: np.ndarray, baseline: bool) -> RatingModel:
    (count, first, second), views, limits = moments, len(info.views), info.summary["views"].values()
    mean = first / np.maximum(count, 1)
    deviation = np.sqrt(np.maximum(second / np.maximum(count, 1) - mean**2, 0))
    deviation[deviation < 1e-6 * np.abs(mean)] = 0
    scale = np.array([mean, deviation, [one["low"] for one in limits], [one["high"] for one in limits]])
    width = 0 if baseline or not deviation.any() else FACTORS
    factors = np.random.default_rng(0).normal(0, 0.2, (info.items, width)).astype(np.float32)
    prior = np.eye(views) / BASELINE_RIDGE
    return RatingModel(scale, np.zeros((info.items, views), np.float32), factors, prior, np.eye(views), prior)


def _covariance(estimate: np.ndarray) -> np.ndarray:
    """The nearest matrix that can be inverted. Missing ratings and constant columns may leave one that cannot."""
    values, vectors = np.linalg.eigh((estimate + estimate.T) / 2)
    return (vectors * np.maximum(values, 1e-4)) @ vectors.T


def _read(shards: list[int], snapshot: Snapshot, keeping: bool) -> tuple[_Group, np.ndarray, np.ndarray]:
    """The group, the count, sum and sum of squares of each column, and the ratings that each pair of columns shares."""
    views, kept = len(snapshot.graph.info.views), []
    moments, pairs = np.zeros((3, views)), np.zeros((views, views))
    for ratings in _ratings(shards, snapshot):
        cpu.add_moments(ratings.values.numpy(), moments, pairs)
        kept += [ratings] * keeping
    return kept or shards, moments, pairs


def _ratings(group: _Group, snapshot: Snapshot) -> Iterator[Ratings]:
    return (one if isinstance(one, Ratings) else Ratings.of(snapshot, snapshot.graph.shard(one)) for one in group)


def _sweep(group: _Group, snapshot: Snapshot, model: RatingModel, device: torch.device) -> tuple[Tensor, np.ndarray]:
    items, views = model.effects.shape
    sums = torch.zeros(items, sums_width(views, model.factors.shape[1]), device=device)
    return sums, np.sum([_steps(device).sweep(ratings, model, sums) for ratings in _ratings(group, snapshot)], 0)


def _solve(
    block: int, blocks: int, sums: tuple[Tensor, ...], model: RatingModel, device: torch.device
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """A block's effects and factors, and its rated items' second moments and number."""
    first, *others = (one.tensor_split(blocks)[block] for one in sums)
    total, views = first.to(device).clone(), len(model.noise)
    for other in others:
        total += other.to(device)
    effects, factors, moments = _steps(device).fit_items(total, model)
    rated = int(total[:, 2 * views : 3 * views].any(1).sum())
    return effects, factors, moments - (len(total) - rated) * model.item_prior, rated


def _steps(device: torch.device) -> ModuleType:
    return cpu if device.type == "cpu" else gpu
