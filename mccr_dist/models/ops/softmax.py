"""The denominator of the sampled softmax. Each group of users has its own negatives.

With one draw for all users, most items of a large catalogue would be pushed down seldom and hard, and training would
soon get worse. Several draws cost the same products, and reach every item far more often.
"""

from collections.abc import Sequence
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

    def log_denominators(self, users: list[Tensor], items: list[Tensor], bias: Tensor | None) -> Tensor:
        """[users]: the log of each user's summed exp(score + correction) over their negatives.

        The vectors come in parts, whose dot products add up.
        """
        count = len(self.correction)
        negatives = torch.arange(count, device=self.correction.device) if self.items is None else self.items
        shift = self.correction if bias is None else self.correction + bias.index_select(0, negatives)
        sizes = self.sizes or ([len(users[0])], [count], [self.rated.shape[1]])
        return _LogSumExp.apply(shift, negatives, self.rated, sizes, *users, *items)


class _LogSumExp(torch.autograd.Function):
    """One [users, negatives] buffer per group serves both passes."""

    @staticmethod
    def forward(context: Any, shift: Tensor, negatives: Tensor, rated: Tensor, sizes: Any, *vectors: Tensor) -> Tensor:
        users, items = vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :]
        context.groups, context.shapes, results = [], [part.shape for part in items], []
        members = zip(*(part.split(sizes[0]) for part in users), strict=True)
        parts = members, negatives.split(sizes[1]), shift.split(sizes[1]), rated.split(sizes[2], 1)
        for group, chosen, offsets, masked in zip(*parts, strict=True):
            own, drawn = _joined(group), _joined([part.index_select(0, chosen) for part in items])
            logits = (own @ drawn.T).float().add_(offsets)
            logits[masked[0], masked[1]] = _MASKED
            largest = logits.amax(1, keepdim=True)
            weights = logits.sub_(largest).clamp_(min=_NEGLIGIBLE).exp_()
            totals = weights.sum(1)
            context.groups.append((chosen, own.detach().float(), drawn.float(), weights, totals))
            results.append(totals.log() + largest[:, 0])
        return torch.cat(results)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        widths, sizes = [width for _, width in context.shapes], [len(group[1]) for group in context.groups]
        for_users, for_items = (
            gradient.new_empty(len(gradient), sum(widths)),
            [*map(gradient.new_zeros, context.shapes)],
        )
        for_shift = []
        for (chosen, own, drawn, weights, totals), slopes, for_own in zip(
            context.groups, gradient.split(sizes), for_users.split(sizes), strict=True
        ):
            rates = (slopes / totals)[:, None]
            torch.mm(weights, drawn, out=for_own).mul_(rates)
            for total, part in zip(for_items, (weights.T @ (own * rates)).split(widths, 1), strict=True):
                total.index_add_(0, chosen, part.contiguous())
            if context.needs_input_grad[0]:
                for_shift.append((rates.T @ weights)[0])
        return torch.cat(for_shift) if for_shift else None, None, None, None, *for_users.split(widths, 1), *for_items


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim=1)
