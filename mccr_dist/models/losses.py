"""The losses of one micro-batch. Positions count from the start of its seed users and seed items."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.config.model import LossSettings
from mccr_dist.graph.wiring import Blocks
from mccr_dist.models.encoder import Embeddings, Encoder, mean
from mccr_dist.models.ops.softmax import SharedNegatives
from mccr_dist.models.ops.sparse import Pairs, all_dots

LEAST_PROPENSITY = 0.1
IMPUTED_WEIGHT = 0.2


@dataclass(frozen=True)
class Comparisons:
    """Rows of `size` liked pairs, each against as many unobserved ones: BPR for size 1, CPR for 2 and 3.

    `pairs` lists [2, rows, size], the liked pairs first. Only the `keep` hardest rows count.
    """

    pairs: Pairs
    size: int
    keep: int
    weights: Tensor


@dataclass(frozen=True)
class MicroBatch:
    """`comparisons` has a list per view; that of view 0 is empty where `softmax` takes its place.

    `factors` [users, criteria] are the back-door factors, `popularity` [items] is PDA's, and `contrasted` holds the
    positions of the users and of the items in the contrastive loss. `imputed` compares random items, for the doubly
    robust loss. `shares` weight each view's loss, and are below 1 where this is only a portion of a micro-batch.
    """

    blocks: Blocks
    softmax: SharedNegatives | None
    comparisons: list[list[Comparisons]]
    factors: Tensor
    popularity: Tensor | None
    contrasted: tuple[Tensor, Tensor]
    examples: int
    shares: tuple[float, ...]
    imputed: Comparisons | None = None

    def losses(self, encoder: Encoder, settings: LossSettings) -> dict[str, Tensor]:
        return loss_terms(encoder, self, settings)


def propensities(counts: np.ndarray, largest: float | None = None) -> np.ndarray:
    """Each item's chance of being seen: the root of its count over the largest, clipped from below."""
    return np.maximum(np.sqrt((counts / (largest or max(counts.max(), 1))).astype(np.float32)), LEAST_PROPENSITY)


def margins(scores: Tensor, size: int) -> Tensor:
    """o for each row: its liked pairs' mean score less its unobserved pairs'."""
    liked, unobserved = scores.view(2, -1, size)
    return (liked - unobserved).mean(1)


def comparison_loss(groups: list[Comparisons], scores: list[Tensor]) -> Tensor:
    """The weighted mean of -log sigmoid(o) over the kept rows."""
    losses, weights = [], []
    for group, group_scores in zip(groups, scores, strict=True):
        margin, weight = margins(group_scores, group.size), group.weights
        if group.keep < len(margin):
            margin, hardest = margin.topk(group.keep, largest=False, sorted=False)
            weight = weight[hardest]
        losses.append(functional.softplus(-margin))
        weights.append(weight)
    return _weighted_mean(torch.cat(losses), torch.cat(weights))


def imputed_error(group: Comparisons, scores: Tensor) -> Tensor:
    """The error that the doubly robust loss (Wang et al., ICML 2019) imputes to rows, as their weighted mean.

    That loss is this over random rows, plus the propensity-weighted true error less this over the liked ones.
    Departure: the imputation is not learned. It is the squared distance of sigmoid(o) from a tie.
    """
    return IMPUTED_WEIGHT * _weighted_mean((margins(scores, group.size) / 2).tanh().square(), group.weights)


def softmax_loss(batch: SharedNegatives, liked: Tensor, users: Embeddings, items: Embeddings) -> Tensor:
    """Each `liked` score against an estimate of the sum over all items that its user has not rated."""
    rest = batch.log_denominators(users.factors(), items.factors(), items.offsets(0))
    lead = liked - rest.index_select(0, batch.pairs.users)
    return _weighted_mean(functional.softplus(-lead), batch.weights)


def contrastive_loss(whole: Tensor, view: Tensor, temperature: float) -> Tensor:
    """Equation 13, for each node [n]."""
    logits = functional.normalize(whole, dim=1) @ functional.normalize(view, dim=1).T / temperature
    return functional.cross_entropy(logits, torch.arange(len(whole), device=whole.device), reduction="none")


def loss_terms(encoder: Encoder, batch: MicroBatch, settings: LossSettings) -> dict[str, Tensor]:
    """The weighted terms of equation 14, but for the penalty on the parameters, which the optimiser applies."""
    users, items = encoder(batch.blocks)

    lists = [(group.pairs, view) for view, groups in enumerate(batch.comparisons) for group in groups]
    lists += [(one.pairs, 0) for one in (batch.softmax, batch.imputed) if one is not None]
    raw = dict(zip((id(pairs) for pairs, _ in lists), _raw_scores(lists, users, items), strict=True))

    def scores(pairs: Pairs, view: int) -> Tensor:
        found = raw[id(pairs)]
        if batch.popularity is not None and not view:
            return (functional.elu(found) + 1) * batch.popularity[pairs.items]
        if settings.kind != "cpr" and encoder.settings.negative_slope != 1:
            found = functional.leaky_relu(found, encoder.settings.negative_slope)
        return found * batch.factors[pairs.users, view - 1] if view else found

    def view_loss(view: int) -> Tensor:
        if batch.softmax is not None and not view:
            return batch.shares[view] * softmax_loss(batch.softmax, raw[id(batch.softmax.pairs)], users, items)
        groups = batch.comparisons[view]
        return batch.shares[view] * comparison_loss(groups, [scores(group.pairs, view) for group in groups])

    terms = {"overall": view_loss(0)}
    if batch.imputed is not None:
        random, liked = (imputed_error(one, scores(one.pairs, 0)) for one in (batch.imputed, *batch.comparisons[0]))
        terms["overall"] = terms["overall"] + random - liked
    if len(batch.comparisons) > 1:
        terms["criteria"] = settings.criteria_weight * mean([view_loss(k) for k in range(1, len(batch.comparisons))])
    sides = [(side, nodes) for side, nodes in zip((users, items), batch.contrasted, strict=True) if side.criteria]
    if settings.contrasts and sides:
        sizes, dim = encoder.sizes, encoder.settings.dim  # a comparator may append columns that are not contrasted
        weight = settings.contrast(sizes.users + sizes.rated_items, sizes.training_ratings)
        total = sum(
            contrastive_loss(side.overall[nodes][:, :dim], view[nodes][:, :dim], settings.temperature).sum()
            for side, nodes in sides
            for view in side.criteria
        )
        terms["contrastive"] = torch.as_tensor(weight * total / max(sum(len(nodes) for _, nodes in sides), 1))
    return terms


def _raw_scores(lists: list[tuple[Pairs, int]], users: Embeddings, items: Embeddings) -> list[Tensor]:
    """Those of some lists of pairs, each in its view."""
    if not lists:
        return []
    pairs = [one for one, _ in lists]
    own = [users.criteria[view - 1] if view and users.criteria else users.overall for _, view in lists]
    if items.criteria:
        found = [one.dots(vectors, items.vectors(view)) for (one, view), vectors in zip(lists, own, strict=True)]
    else:
        found = all_dots(pairs, own, items.overall)
    for index, (one, view) in enumerate(lists):
        if view and users.criteria and users.scale is not None:
            found[index] = found[index] * users.scale[one.users, 0]
        if (bias := items.offsets(view)) is not None:
            found[index] = found[index] + bias.index_select(0, one.items)
    if users.exposure is None or items.exposure is None:
        return found
    exposures = all_dots(pairs, [users.exposure] * len(pairs), items.exposure)
    return [taste + exposure for taste, exposure in zip(found, exposures, strict=True)]


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-12)
