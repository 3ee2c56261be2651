"""Adam's step on plain tensors. Torch's optimiser classes would spend seconds importing its compiler."""

import torch
from torch import Tensor
from torch.optim.adam import adam

BETAS = (0.9, 0.99)
MOMENTS = ("exp_avg", "exp_avg_sq")


def adam_step(weights: Tensor, gradient: Tensor, state: dict[str, Tensor], learning_rate: float, decay: float) -> None:
    """Update `weights` in place, and `state`: the `MOMENTS` and the `step`. An empty one is filled in."""
    if not state:
        state |= {name: torch.zeros_like(weights) for name in MOMENTS} | {"step": weights.new_zeros(())}
    adam(
        [weights],
        [gradient],
        [state[MOMENTS[0]]],
        [state[MOMENTS[1]]],
        [],
        [state["step"]],
        fused=True,
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=learning_rate,
        weight_decay=decay,
        eps=1e-8,
        maximize=False,
    )
