"""What Adam would have done to a row during the steps that did not read it, in closed form.

Such a row goes on moving, by the tail of its momentum, which is nine tenths of a gradient's whole effect; and the
weight decay shrinks it. Skipping both would make rare rows learn ten times slower, and never forget.
"""

import math

import torch
from torch import Tensor

from mccr_dist.params.adam import BETAS, EPSILON, Step


class IdleSteps:
    """Catches rows up until they have taken `steps` of Adam's steps, the last of which came `back` before `step`.

    The moments' decay and the momentum's tail are exact while the weight decay is small beside a row's past gradients.
    The weight decay itself is one implicit step, w / (1 + its sum), which cannot overshoot zero.
    """

    def __init__(self, step: Step, steps: int, back: int, device: torch.device) -> None:
        (beta1, beta2), rate = BETAS, step.learning_rate
        fading, corrected = beta1 / math.sqrt(beta2), math.sqrt(1 - beta2**steps)
        tail = averaged_tail = pushes = lag = 0.0
        kept = 1.0
        by_idle_steps = [(1.0, 1.0, 0.0, 0.0, 0.0, 0.0)]
        for idle in range(1, steps + 1):  # each sum gains the first idle step, whose number is `first`
            first = steps - idle + 1
            push = 1 / (1 - beta1**first)
            kept *= 1 - step.rate(back + idle - 1)
            size = push * math.sqrt(1 - beta2**first)
            tail, averaged_tail = fading * (size + tail), fading * (size * (1 - kept) + averaged_tail)
            pushes, lag = pushes + push, beta1 * (push + lag)
            moves = rate * tail * beta2 ** (idle / 2), rate * (pushes - lag) * corrected
            by_idle_steps.append((beta1**idle, beta2**idle, *moves, 1 - kept, averaged_tail / tail))
        self._by_last_step = torch.tensor(by_idle_steps[::-1], dtype=torch.float64)
        self._step, self._device = step, device
        self._factors: dict[str, Tensor] = {}

    def catch_up(
        self, name: str, last: Tensor, weights: Tensor, average: Tensor, first: Tensor, second: Tensor
    ) -> None:
        """Update some rows of a parameter in place, with their average and moments. Each has taken `last` steps."""
        factors = self._factors_of(name).index_select(0, last).unsqueeze(2).unbind(1)
        keep_first, add_first, keep_second, add_second, tail, shrink, floor, toward_old, toward_new = factors
        scratch = weights * add_second
        second.mul_(keep_second).addcmul_(scratch, weights)
        scale = torch.sqrt(second, out=scratch).add_(floor)
        fall = (first * tail).addcmul_(weights, shrink).div_(scale)
        average.addcmul_(torch.sub(weights, average, out=scratch), toward_old).addcmul_(fall, toward_new, value=-1)
        weights.sub_(fall)
        first.mul_(keep_first).addcmul_(weights, add_first)

    def _factors_of(self, name: str) -> Tensor:
        """[last step, 9], with the parameter's weight decay worked in."""
        if name not in self._factors:
            decay = self._step.decay(name)
            first, second, tail, pushes, *averages = self._by_last_step.unbind(1)
            moments = first, (1 - first) * decay, second, (1 - second) * decay**2
            columns = (*moments, tail, pushes * decay, pushes * decay + EPSILON, *averages)
            self._factors[name] = torch.stack(columns, dim=1).float().to(self._device)
        return self._factors[name]
