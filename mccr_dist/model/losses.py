"""The losses of one micro-batch. Positions count from the start of its seed users and seed items."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.config.model import LossSettings
from mccr_dist.model.encoder import Blocks, Embeddings, Encoder, mean
from mccr_dist.model.sparse import Pairs

_MASKED = -1e4
# Smaller exponentials change no sum, and would end in denormal numbers, which are slow.
_NEGLIGIBLE = -30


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
class SharedNegatives:
    """Liked pairs against one set of negatives, which are the first seed items.

    `correction` [negatives] is the log-Q term, and `rated` [2, n] lists the (user, negative) pairs to leave out.
    """

    pairs: Pairs
    weights: Tensor
    correction: Tensor
    rated: Tensor


@dataclass(frozen=True)
class MicroBatch:
    """`comparisons` has a list per view; that of view 0 is empty where `softmax` takes its place.

    `factors` [users, criteria] are the back-door factors, `popularity` [items] is PDA's, and `contrasted` holds the
    positions of the users and of the items in the contrastive loss.
    """

    blocks: Blocks
    softmax: SharedNegatives | None
    comparisons: list[list[Comparisons]]
    factors: Tensor
    popularity: Tensor | None
    contrasted: tuple[Tensor, Tensor]
    examples: int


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


class _LogSumExp(torch.autograd.Function):
    """logsumexp(users @ items.T + shift) over each user's unmasked items, in one [users, items] buffer."""

    @staticmethod
    def forward(context: Any, users: Tensor, items: Tensor, shift: Tensor, masked: Tensor) -> Tensor:
        logits = torch.addmm(shift, users, items.T).float()
        logits[masked[0], masked[1]] = _MASKED
        largest = logits.amax(1, keepdim=True)
        weights = logits.sub_(largest).clamp_(min=_NEGLIGIBLE).exp_()
        totals = weights.sum(1)
        context.save_for_backward(users.float(), items.float(), weights, totals)
        return totals.log() + largest[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        users, items, weights, totals = context.saved_tensors
        rates = (gradient / totals)[:, None]
        return (weights @ items).mul_(rates), weights.T @ (users * rates), (rates.T @ weights)[0], None


def softmax_loss(batch: SharedNegatives, users: Embeddings, items: Embeddings) -> Tensor:
    """Each liked item against an estimate of the sum over all items that its user has not rated."""
    count = len(batch.correction)
    bias = items.offsets(0)
    shift = batch.correction if bias is None else batch.correction + bias[:count]
    rest = _LogSumExp.apply(users.overall, items.overall[:count], shift, batch.rated).index_select(0, batch.pairs.users)
    return _weighted_mean(functional.softplus(rest - _raw_scores(batch.pairs, users, items, 0)), batch.weights)


def contrastive_loss(whole: Tensor, view: Tensor, temperature: float) -> Tensor:
    """Equation 13, for each node [n]."""
    logits = functional.normalize(whole, dim=1) @ functional.normalize(view, dim=1).T / temperature
    return functional.cross_entropy(logits, torch.arange(len(whole), device=whole.device), reduction="none")


def loss_terms(encoder: Encoder, batch: MicroBatch, settings: LossSettings) -> dict[str, Tensor]:
    """The weighted terms of equation 14, but for the penalty on the parameters, which the optimiser applies."""
    users, items = encoder(batch.blocks)

    def scores(pairs: Pairs, view: int) -> Tensor:
        found = _raw_scores(pairs, users, items, view)
        if batch.popularity is not None and not view:
            return (functional.elu(found) + 1) * batch.popularity[pairs.items]
        if settings.kind != "cpr" and encoder.settings.negative_slope != 1:
            found = functional.leaky_relu(found, encoder.settings.negative_slope)
        return found * batch.factors[pairs.users, view - 1] if view else found

    def view_loss(view: int) -> Tensor:
        groups = batch.comparisons[view]
        return comparison_loss(groups, [scores(group.pairs, view) for group in groups])

    terms = {"overall": view_loss(0) if batch.softmax is None else softmax_loss(batch.softmax, users, items)}
    if len(batch.comparisons) > 1:
        terms["criteria"] = settings.criteria_weight * mean([view_loss(k) for k in range(1, len(batch.comparisons))])
    sides = [(side, nodes) for side, nodes in zip((users, items), batch.contrasted, strict=True) if side.criteria]
    if settings.contrastive_weight and sides:
        total = sum(
            contrastive_loss(side.overall[nodes], view[nodes], settings.temperature).sum()
            for side, nodes in sides
            for view in side.criteria
        )
        terms["contrastive"] = torch.as_tensor(
            settings.contrastive_weight * total / max(sum(len(nodes) for _, nodes in sides), 1)
        )
    return terms


def _raw_scores(pairs: Pairs, users: Embeddings, items: Embeddings, view: int) -> Tensor:
    if view and users.criteria and users.scale is not None:
        dots = pairs.dots(users.criteria[view - 1], items.vectors(view)) * users.scale[pairs.users, 0]
    else:
        dots = pairs.dots(users.vectors(view), items.vectors(view))
    bias = items.offsets(view)
    return dots if bias is None else dots + bias.index_select(0, pairs.items)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-12)
