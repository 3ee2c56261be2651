"""The item-item model's part of the score."""

from dataclasses import replace
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.models.base import Dataset
from mccr_dist.models.item_item import kernels
from mccr_dist.models.item_item.scorer import ItemItem
from mccr_dist.ranking.ranker import Ranker, floored_counts
from mccr_dist.ranking.scorer import Scorer, Scores, UserBatch, with_values

STANDARD_ITEMS = 12_000
"""Its scores and the model's are brought to one scale as if there were at most this many items."""
RESHAPING = ("sharpening", "flattening")
"""The entries of a blend that change the weights themselves."""
_covariances: WeakKeyDictionary[Scorer, dict[int, Tensor]] = WeakKeyDictionary()


def beside_model(ranker: Ranker, users: UserBatch, taste: Scores) -> Scores:
    """Its weighted part of the score. Each user's scores are standardised, and then either brought to the spread of
    their `taste` or, by time, taken as evidence that multiplies an item's odds."""
    item_item = cast(ItemItem, ranker.others["item_item"])
    covered = min(item_item.covered, STANDARD_ITEMS)
    damping = ranker.popularity - 1 if ranker.model.exposure is None else 0

    def unweighted() -> scipy.sparse.csr_matrix:
        found = item_item.score(users).sparse
        assert found is not None
        values = found.data * (floored_counts(users) ** damping).numpy().take(found.indices) if damping else found.data
        values = kernels.standardised(found.indptr, values, covered)
        if item_item.by_time:
            torch.from_numpy(values).clamp_(min=0).div_(2).log1p_()
        else:
            values *= _spread(ranker.model, taste, covered).cpu().numpy().repeat(np.diff(found.indptr))
        return with_values(found, values)

    sparse = users.latest((item_item, ranker.model, damping), unweighted)
    return Scores.plain(users, sparse=sparse).times(ranker.weights["item_item"])


def reshaped(ranker: Ranker, data: Dataset) -> Ranker:
    """With the weights in the blend's form; in a task, since the driver may not have the model's vectors."""
    if not any(map(ranker.weights.get, RESHAPING)):
        return ranker
    item_item = cast(ItemItem, ranker.others["item_item"])
    weights = with_values(item_item.weights, next(data.map(_reshaped, [None], ranker)))
    return replace(ranker, others=ranker.others | {"item_item": replace(item_item, weights=weights)})


def _reshaped(_: None, ranker: Ranker) -> np.ndarray:
    item_item, vectors = cast(ItemItem, ranker.others["item_item"]), ranker.model.item_vectors
    if flattening := ranker.weights.get("flattening"):
        item_item = item_item.flattened(flattening)
    if sharpening := ranker.weights.get("sharpening"):
        assert vectors is not None
        item_item = item_item.sharpened(vectors, sharpening)
    return item_item.weights.data


def _spread(model: Scorer, scores: Scores, head: int) -> Tensor:
    """Each user's standard deviation over the first items, filtered or not, so that a filter reorders nothing."""
    vectors = scores.users if scores.offset is None else functional.pad(scores.users, (0, 1), value=1)
    if head not in (known := _covariances.setdefault(model, {})):
        items = scores.items[:head]
        items = items if scores.offset is None else torch.cat([items, scores.offset[:head, None]], 1)
        centred = items - items.mean(0)
        known[head] = centred.T @ centred / len(items)
    return ((vectors @ known[head]) * vectors).sum(1).clamp(min=1e-12).sqrt()
