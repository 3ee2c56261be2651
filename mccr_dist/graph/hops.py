"""Passing messages along a list of edges: in one compiled pass on a CPU, and with `embedding_bag` on a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mccr_dist.jit import AHEAD, cached_fast_jit, prefetch


@dataclass(frozen=True)
class Hop:
    """The messages into `size` nodes at one layer.

    Attributes:
        receivers, senders: [edges], the positions of their ends.
        masks: [edges], with bit k set where the edge counts in view k.
        weights: [views, edges], or [1, edges] where all views have the same.
        relative: For each view, whether it is summed as its difference from view 0, since views mostly overlap.
            The senders must then have one vector for all views.
    """

    receivers: Tensor
    senders: Tensor
    masks: Tensor
    weights: Tensor
    size: int
    relative: tuple[bool, ...] = (False,)

    @classmethod
    def single(cls, receivers: Tensor, senders: Tensor, weights: Tensor, size: int) -> "Hop":
        """With one view."""
        return cls(receivers.int(), senders.int(), torch.ones_like(receivers).long(), weights.detach()[None], size)

    def __call__(self, messages: list[Tensor]) -> Tensor:
        """From the senders' vectors (one [senders, d], or one per view) to weighted sums [views, receivers, d]."""
        return self.keeping(messages, 0)[0]

    def keeping(self, messages: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The sums, and the first `count` rows of the first message, for a caller that goes on to use those.

        On a CPU both gradients are then added up in one tensor, where a slice would bring a second of the full size.
        """
        if messages[0].device.type != "cpu":
            return self.plainly(messages), messages[0][:count]
        sent = messages[0] if len(messages) == 1 else torch.cat(messages)
        stride = len(messages[0]) if len(messages) > 1 else 0
        return _Aggregate.apply(sent.to(torch.promote_types(sent.dtype, torch.float32)), self, stride, count)

    def plainly(self, messages: list[Tensor]) -> Tensor:
        """The same in torch, on any device."""
        if not len(self.senders):
            return messages[0][:0].sum() + messages[0].new_zeros(len(self.relative), self.size, messages[0].shape[1])
        receivers, order = self.receivers.sort(stable=True)
        offsets = torch.searchsorted(receivers, torch.arange(self.size, dtype=torch.int32, device=order.device))
        senders, masks, weights, sums = self.senders[order].long(), self.masks[order], self.weights[:, order], []
        for view in range(len(self.relative)):
            sent = messages[view % len(messages)]
            scaled = (weights[view % len(weights)] * (masks >> view & 1)).to(sent.dtype)
            sums.append(functional.embedding_bag(senders, sent, offsets, mode="sum", per_sample_weights=scaled))
        return torch.stack(sums)

    def _edges(self) -> tuple[Any, ...]:
        relative = sum(flag << view for view, flag in enumerate(self.relative))
        return *(one.numpy() for one in (self.receivers, self.senders, self.masks, self.weights)), np.int64(relative)


class _Aggregate(torch.autograd.Function):
    """View k's messages start at row k x `stride`."""

    @staticmethod
    def forward(context: Any, sent: Tensor, hop: Hop, stride: int, count: int) -> tuple[Tensor, Tensor]:
        context.saved = hop, stride, sent.shape
        sums = sent.new_zeros(len(hop.relative), hop.size, sent.shape[1])
        _forward(*hop._edges(), stride, sent.detach().contiguous().numpy(), sums.numpy())
        for view in np.flatnonzero(hop.relative):
            sums[view] += sums[0]
        return sums, sent.detach()[:count]

    @staticmethod
    def backward(context: Any, gradient: Tensor, for_kept: Tensor) -> tuple[Tensor, None, None, None]:
        hop, stride, shape = context.saved
        gradient = gradient.contiguous()
        first = gradient[0].clone() if any(hop.relative) else gradient[0]
        for view in np.flatnonzero(hop.relative):
            first += gradient[view]
        for_sent = gradient.new_empty(shape)
        for_sent[: len(for_kept)], for_sent[len(for_kept) :] = for_kept, 0
        _backward(*hop._edges(), stride, first.numpy(), gradient.numpy(), for_sent.numpy())
        return for_sent, None, None, None


@cached_fast_jit
def _forward(
    receivers: np.ndarray,
    senders: np.ndarray,
    masks: np.ndarray,
    weights: np.ndarray,
    relative: np.int64,
    stride: int,
    sent: np.ndarray,
    sums: np.ndarray,
) -> None:
    width, every, first = sent.shape[1], (1 << len(sums)) - 1, sums[0]
    for edge in range(len(masks)):
        coming = min(edge + AHEAD, len(masks) - 1)
        prefetch(sent, senders[coming])
        if receivers[coming] != receivers[coming - 1]:
            prefetch(first, receivers[coming])
        counted, view = (masks[edge] ^ (relative & -(masks[edge] & 1))) & every, 0
        while counted:
            if counted & 1:
                weight = weights[min(view, len(weights) - 1), edge] * np.float32((masks[edge] >> view & 1) * 2 - 1)
                receiver, sender = np.uint64(receivers[edge]), np.uint64(senders[edge] + view * stride)
                for j in range(width):
                    sums[np.uint64(view), receiver, j] += weight * sent[sender, j]
            counted, view = counted >> 1, view + 1


@cached_fast_jit
def _backward(
    receivers: np.ndarray,
    senders: np.ndarray,
    masks: np.ndarray,
    weights: np.ndarray,
    relative: np.int64,
    stride: int,
    first: np.ndarray,
    gradient: np.ndarray,
    for_sent: np.ndarray,
) -> None:
    """`first` is view 0's gradient, with those of the views that are relative to it."""
    width, every = for_sent.shape[1], (1 << len(gradient)) - 1
    for edge in range(len(masks)):
        receiver, coming = np.uint64(receivers[edge]), min(edge + AHEAD, len(masks) - 1)
        prefetch(for_sent, senders[coming])
        if receivers[coming] != receivers[coming - 1]:
            prefetch(first, receivers[coming])
        if masks[edge] & 1:
            weight, sender = weights[0, edge], np.uint64(senders[edge])
            for j in range(width):
                for_sent[sender, j] += weight * first[receiver, j]
        counted, view = ((masks[edge] ^ (relative & -(masks[edge] & 1))) & every) >> 1, 1
        while counted:
            if counted & 1:
                weight = weights[min(view, len(weights) - 1), edge] * np.float32((masks[edge] >> view & 1) * 2 - 1)
                sender = np.uint64(senders[edge] + view * stride)
                for j in range(width):
                    for_sent[sender, j] += weight * gradient[np.uint64(view), receiver, j]
            counted, view = counted >> 1, view + 1
