"""Adam and the running average on chosen rows of a table: in torch for any device, and in one pass for a CPU.

A row may have sat out some steps. Adam would have gone on moving it, by the tail of its momentum, which is nine tenths
of a gradient's whole effect; and the weight decay would have shrunk it. Skipping both would make rare rows learn ten
times slower, and never forget. So a row is first caught up, in closed form.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mccr_dist.jit import cached_fast_jit
from mccr_dist.params.adam import BETAS, EPSILON, Step

_CHUNK_ROWS = 1 << 18


class Rows(NamedTuple):
    """A table, with its running average, Adam's moments and the sum of the step's gradients. Each is [rows, d]."""

    weights: Tensor
    average: Tensor
    first: Tensor
    second: Tensor
    gradient: Tensor


def update_rows(
    name: str, rows: Rows, places: Tensor, idle: Tensor, shares: Tensor, slope: Tensor, step: Step, steps: int
) -> Tensor:
    """Catch rows up on their `idle` steps, take `step` after Adam's `steps` so far, and set their gradients to zero.

    `idle` and `shares` go with `places`. A row's gradient gains its share of `slope` [d]. Returns the sum [d] of the
    rows' changes, weighted by their shares.
    """
    factors = _idle_factors(step, step.decay(name), steps, 1, idle)
    if rows.weights.is_cuda:
        return _update_in_torch(name, rows, places, idle, shares, slope, step, steps, factors)
    corrected = step.learning_rate / (1 - BETAS[0] ** (steps + 1)), (1 - BETAS[1] ** (steps + 1)) ** -0.5
    constants = np.array([1 - BETAS[0], 1 - BETAS[1], *corrected, EPSILON, step.decay(name), step.rate()], np.float32)
    arrays = (one.numpy() for one in (*rows, places, idle, shares, slope, factors))
    return torch.from_numpy(_update(*arrays, constants))


def catch_up_rows(name: str, rows: Rows, idle: Tensor, step: Step, steps: int) -> None:
    """Catch every row up on its `idle` steps, the last of which was `step` and completed Adam's `steps` so far."""
    factors = _idle_factors(step, step.decay(name), steps, 0, idle)
    if rows.weights.is_cuda:
        for counts, *chunk in zip(*(one.split(_CHUNK_ROWS) for one in (idle, *rows[:4])), strict=True):
            _catch_up_in_torch(factors.index_select(0, counts), *chunk)
    else:
        _catch_up(*(one.numpy() for one in (*rows[:4], idle, factors)))


def _idle_factors(step: Step, decay: float, steps: int, back: int, idle: Tensor) -> Tensor:
    """[idle steps, 9]: what `_catch_up_in_torch` needs to bring a row to `steps`, which ended `back` before `step`.

    The moments' decay and the momentum's tail are exact while the weight decay is small beside a row's past gradients.
    The weight decay itself is one implicit step, w / (1 + its sum), which cannot overshoot zero.
    """
    (beta1, beta2), rate = BETAS, step.learning_rate
    fading, tail, averaged_tail, pushes, lag, kept = beta1 / math.sqrt(beta2), 0.0, 0.0, 0.0, 0.0, 1.0
    factors = [(1.0, 0.0, 1.0, 0.0, 0.0, 0.0, EPSILON, 0.0, 0.0)]
    for count in range(1, 1 + int(idle.max()) if len(idle) else 0):
        earliest = steps - count + 1  # the idle step that each sum gains
        push = 1 / (1 - beta1**earliest)
        size = push * math.sqrt(1 - beta2**earliest)
        kept *= 1 - step.rate(back + count - 1)
        tail, averaged_tail = fading * (size + tail), fading * (size * (1 - kept) + averaged_tail)
        pushes, lag = pushes + push, beta1 * (push + lag)
        first, second, shrink = beta1**count, beta2**count, rate * decay * (pushes - lag) * math.sqrt(1 - beta2**steps)
        moments = first, (1 - first) * decay, second, (1 - second) * decay**2
        moves = rate * tail * math.sqrt(second), shrink, shrink + EPSILON
        factors.append((*moments, *moves, 1 - kept, averaged_tail / tail))
    return torch.tensor(factors, dtype=torch.float32).to(idle.device)


def _catch_up_in_torch(factors: Tensor, weights: Tensor, average: Tensor, first: Tensor, second: Tensor) -> None:
    keep_first, add_first, keep_second, add_second, tail, shrink, floor, to_old, to_new = factors[:, :, None].unbind(1)
    second.mul_(keep_second).addcmul_(weights * add_second, weights)
    fall = (first * tail).addcmul_(weights, shrink).div_(second.sqrt().add_(floor))
    average.addcmul_(weights - average, to_old).addcmul_(fall, to_new, value=-1)
    weights.sub_(fall)
    first.mul_(keep_first).addcmul_(weights, add_first)


def _update_in_torch(
    name: str,
    rows: Rows,
    places: Tensor,
    idle: Tensor,
    shares: Tensor,
    slope: Tensor,
    step: Step,
    steps: int,
    factors: Tensor,
) -> Tensor:
    moved = torch.zeros_like(slope)
    for chosen, counts, parts in zip(*(one.split(_CHUNK_ROWS) for one in (places, idle, shares)), strict=True):
        weights, average, first, second, gradient = chunk = [table.index_select(0, chosen) for table in rows]
        before = weights.clone()
        if len(factors) > 1:
            _catch_up_in_torch(factors.index_select(0, counts), weights, average, first, second)
        step.apply(name, weights, gradient.addr_(parts, slope), first, second, slope.new_full((), steps))
        average.lerp_(weights, step.rate())
        gradient.zero_()
        moved -= parts @ before.sub_(weights)
        for table, updated in zip(rows, chunk, strict=True):
            table.index_copy_(0, chosen, updated)
    return moved


@cached_fast_jit
def _catch_up_row(
    weights: np.ndarray, average: np.ndarray, first: np.ndarray, second: np.ndarray, row: int, factors: np.ndarray
) -> None:
    keep_first, add_first, keep_second, add_second, tail, shrink, floor, to_old, to_new = factors
    for j in range(weights.shape[1]):
        weight, mean, momentum = weights[row, j], average[row, j], first[row, j]
        square = keep_second * second[row, j] + add_second * weight * weight
        fall = (tail * momentum + shrink * weight) / (np.sqrt(square) + floor)
        weights[row, j], average[row, j] = weight - fall, mean + to_old * (weight - mean) - to_new * fall
        first[row, j], second[row, j] = keep_first * momentum + add_first * (weight - fall), square


@cached_fast_jit
def _catch_up(
    weights: np.ndarray,
    average: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    idle: np.ndarray,
    factors: np.ndarray,
) -> None:
    for row in range(len(idle)):
        if idle[row]:
            _catch_up_row(weights, average, first, second, row, factors[idle[row]])


@cached_fast_jit
def _update(
    weights: np.ndarray,
    average: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    gradient: np.ndarray,
    places: np.ndarray,
    idle: np.ndarray,
    shares: np.ndarray,
    slope: np.ndarray,
    factors: np.ndarray,
    constants: np.ndarray,
) -> np.ndarray:
    to_first, to_second, size, correction, epsilon, decay, rate = constants
    moved, before = np.zeros(len(slope)), np.empty_like(slope)
    for index in range(len(places)):
        row, share = places[index], shares[index]
        for j in range(len(slope)):
            before[j] = weights[row, j]
        if idle[index]:
            _catch_up_row(weights, average, first, second, row, factors[idle[index]])
        for j in range(len(slope)):
            weight, mean, momentum, square = weights[row, j], average[row, j], first[row, j], second[row, j]
            pull = gradient[row, j] + share * slope[j] + decay * weight
            momentum += to_first * (pull - momentum)
            square += to_second * (pull * pull - square)
            weight -= size * momentum / (np.sqrt(square) * correction + epsilon)
            weights[row, j], average[row, j] = weight, mean + rate * (weight - mean)
            first[row, j], second[row, j], gradient[row, j] = momentum, square, 0
        for j in range(len(slope)):
            moved[j] += share * (weights[row, j] - before[j])
    return moved.astype(np.float32)
