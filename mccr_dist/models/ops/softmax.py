"""The denominator of the sampled softmax. Each group of users has its own negatives.

With one draw for all users, most items of a large catalogue would be pushed down seldom and hard, and training would
soon get worse. Several draws cost the same products, and reach every item far more often.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mccr_dist.models.ops.sparse import Pairs

_MASKED = -1e4
# Smaller exponentials change no sum, and would end in denormal numbers, which are slow.
_NEGLIGIBLE = -30


@dataclass(frozen=True)
class SharedNegatives:
    """Liked pairs, each against the negatives of its user's group. The groups follow one another in every tensor.

    `items` [negatives] are their positions, `correction` their log-Q terms, and `rated` [2, n] the (user, negative)
    pairs to leave out, counted within the group. `sizes` holds each group's users, negatives and rated pairs.
    By default there is one group, whose negatives are the first items.
    """

    pairs: Pairs
    weights: Tensor
    correction: Tensor
    rated: Tensor
    items: Tensor | None = None
    sizes: tuple[list[int], list[int], list[int]] | None = None

    def log_denominators(self, users: Tensor, items: Tensor, bias: Tensor | None) -> Tensor:
        """[users]: the log of each user's summed exp(score + correction) over their negatives."""
        count = len(self.correction)
        negatives = torch.arange(count, device=items.device) if self.items is None else self.items
        shift = self.correction if bias is None else self.correction + bias.index_select(0, negatives)
        sizes = self.sizes or ([len(users)], [count], [self.rated.shape[1]])
        return _LogSumExp.apply(users, items, shift, negatives, self.rated, sizes)


class _LogSumExp(torch.autograd.Function):
    """One [users, negatives] buffer per group serves both passes."""

    @staticmethod
    def forward(
        context: Any, users: Tensor, items: Tensor, shift: Tensor, negatives: Tensor, rated: Tensor, sizes: Any
    ) -> Tensor:
        context.save_for_backward(users, items)
        context.groups, results = [], []
        parts = users.split(sizes[0]), negatives.split(sizes[1]), shift.split(sizes[1]), rated.split(sizes[2], 1)
        for members, chosen, offsets, masked in zip(*parts, strict=True):
            logits = torch.addmm(offsets, members, items.index_select(0, chosen).T).float()
            logits[masked[0], masked[1]] = _MASKED
            largest = logits.amax(1, keepdim=True)
            weights = logits.sub_(largest).clamp_(min=_NEGLIGIBLE).exp_()
            totals = weights.sum(1)
            context.groups.append((chosen, weights, totals))
            results.append(totals.log() + largest[:, 0])
        return torch.cat(results)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        users, items = (tensor.float() for tensor in context.saved_tensors)
        for_users, for_items, for_shift = [], torch.zeros_like(items), []
        sizes = [len(weights) for _, weights, _ in context.groups]
        for (chosen, weights, totals), members, slopes in zip(
            context.groups, users.split(sizes), gradient.split(sizes), strict=True
        ):
            rates = (slopes / totals)[:, None]
            for_users.append((weights @ items.index_select(0, chosen)).mul_(rates))
            for_items.index_add_(0, chosen, weights.T @ (members * rates))
            for_shift.append((rates.T @ weights)[0])
        return torch.cat(for_users), for_items, torch.cat(for_shift), None, None, None
