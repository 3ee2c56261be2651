"""Equations 7 and 8 before the activation: the overall view plus the others, weighted by attention and gates.

As torch operations this makes dozens of passes over [views, n, d], so a CPU takes one compiled pass instead.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mccr_dist.jit import cached_fast_jit


def mix_plainly(views: Tensor, keys: Tensor | None, gates: Tensor, criteria: int) -> tuple[Tensor, ...]:
    """The mixed vectors [n, d], the attention [criteria, n], and then each view by itself.

    `views` is [views, n, d] and `gates` [views - 1, d]. The attention's query is view 0 times `keys` [d, d];
    without those, the criteria weigh the same. Views past the criteria have weight 1.
    """
    overall, *others = views
    query = torch.zeros_like(overall) if keys is None else overall @ keys
    attention = (views[1 : 1 + criteria] * query).sum(2).sigmoid().softmax(0)
    weights = torch.cat([attention, attention.new_ones(len(gates) - criteria, len(query))])
    gated = (view * weight[:, None] * gate for view, weight, gate in zip(others, weights, gates, strict=True))
    return sum(gated, overall), attention.detach(), overall, *others


def mix(views: Tensor, keys: Tensor | None, gates: Tensor, criteria: int) -> tuple[Tensor, ...]:
    """`mix_plainly`, fast."""
    if (
        views.device.type != "cpu"
        or not views.dtype == gates.dtype == torch.float32
        or torch.is_autocast_enabled("cpu")
    ):
        return mix_plainly(views, keys, gates, criteria)
    return _Mix.apply(views, keys, gates, criteria)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _Mix(torch.autograd.Function):
    """It hands the views on too, so that all their gradients are added up in one tensor."""

    @staticmethod
    def forward(context: Any, views: Tensor, keys: Tensor | None, gates: Tensor, criteria: int) -> tuple[Tensor, ...]:
        query = torch.zeros_like(views[0]) if keys is None else views[0] @ keys
        mixed, squashed = torch.empty(query.shape), torch.empty(len(query), criteria)
        weights = torch.ones(len(query), len(gates))
        _forward(*_arrays(views, query, gates, squashed, weights, mixed))
        context.save_for_backward(views, query, gates, squashed, weights, keys)
        attention = weights[:, :criteria].T
        context.mark_non_differentiable(attention)
        context.set_materialize_grads(False)
        return mixed, attention, *views.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, _: Any, *own: Tensor | None) -> tuple[Tensor | None, ...]:
        views, query, gates, squashed, weights, keys = context.saved_tensors
        for_views, for_query, for_gates = torch.empty(views.shape), torch.zeros(query.shape), torch.zeros(gates.shape)
        gradient = torch.zeros(query.shape) if gradient is None else gradient
        _backward(*_arrays(views, query, gates, squashed, weights, gradient, for_views, for_query, for_gates))
        for total, part in zip(for_views, own, strict=True):
            if part is not None:
                total += part
        if keys is None:
            return for_views, None, for_gates, None
        for_views[0].addmm_(for_query, keys.T)
        return for_views, views[0].T @ for_query, for_gates, None


@cached_fast_jit
def _forward(
    views: np.ndarray, query: np.ndarray, gates: np.ndarray, squashed: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    dim, criteria = query.shape[1], squashed.shape[1]
    for node in range(len(query)):
        total = 0.0
        for k in range(criteria):
            logit = np.float32(0)
            for j in range(dim):
                logit += views[k + 1, node, j] * query[node, j]
            squashed[node, k] = 0.5 + 0.5 * np.tanh(0.5 * logit)
            weights[node, k] = np.exp(squashed[node, k])
            total += weights[node, k]
        for k in range(criteria):
            weights[node, k] /= total
        for j in range(dim):
            out[node, j] = views[0, node, j]
        for k in range(len(gates)):
            weight = weights[node, k]
            for j in range(dim):
                out[node, j] += weight * gates[k, j] * views[k + 1, node, j]


@cached_fast_jit
def _backward(
    views: np.ndarray,
    query: np.ndarray,
    gates: np.ndarray,
    squashed: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    for_views: np.ndarray,
    for_query: np.ndarray,
    for_gates: np.ndarray,
) -> None:
    dim, criteria = query.shape[1], squashed.shape[1]
    for_weights = np.empty(len(gates), np.float32)
    for node in range(len(query)):
        for j in range(dim):
            for_views[0, node, j] = gradient[node, j]
        expected = np.float32(0)
        for k in range(len(gates)):
            weight, total = weights[node, k], np.float32(0)
            for j in range(dim):
                product = gradient[node, j] * views[k + 1, node, j]
                total += product * gates[k, j]
                for_gates[k, j] += product * weight
            for_weights[k] = total
            if k < criteria:
                expected += weight * total
        for k in range(len(gates)):
            weight, for_logit = weights[node, k], np.float32(0)
            if k < criteria:
                for_logit = np.float32(
                    weight * (for_weights[k] - expected) * squashed[node, k] * (1 - squashed[node, k])
                )
            for j in range(dim):
                for_views[k + 1, node, j] = gradient[node, j] * weight * gates[k, j] + for_logit * query[node, j]
            for j in range(dim):
                for_query[node, j] += for_logit * views[k + 1, node, j]
