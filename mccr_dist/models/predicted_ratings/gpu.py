"""The steps of `cpu` in torch. They run on the device of the `sums` that they are given."""

import numpy as np
import torch
from torch import Tensor

from mccr_dist.models.predicted_ratings.arrays import FACTOR_RIDGE, FACTORS, PAIRS, Parameters, Ratings

# The most numbers in one batch of systems of equations.
_CELLS = 1 << 24


def sweep(ratings: Ratings, model: Parameters, sums: Tensor) -> np.ndarray:
    device, users = sums.device, len(ratings.offsets) - 1
    offsets, item, recency, values = (one.to(device) for one in vars(ratings).values())
    (mean, inverse, loadings), item_effects, item_factors = (
        torch.tensor(one, device=device) for one in (model.columns, model.effects, model.factors)
    )
    user, known, item = torch.repeat_interleave(offsets.diff()), (~values.isnan()).float(), item.long()
    item_effects, item_factors, weights = item_effects[item], item_factors[item], known * recency[:, None]

    def by_user(terms: Tensor) -> Tensor:
        return terms.new_zeros((users, terms.shape[1])).index_add_(0, user, terms)

    residuals = ((values - mean) * inverse - item_effects).nan_to_num()
    effects, moments = _shrink(by_user(torch.cat([weights * residuals, weights, known], 1)), model.user_prior, model)
    residuals = (residuals - effects[user]) * known
    unexplained, equations = residuals + item_effects, []
    if model.factors.shape[1]:
        targets = residuals @ loadings / (known @ loadings.square()).clamp(min=0.25)
        factors = _solve(by_user(_equations(item_factors, targets)))[user]
        unexplained -= (factors * item_factors).sum(1, keepdim=True) * loadings
        equations.append(_equations(factors, targets))
    sums.index_add_(0, item, torch.cat([weights * unexplained, weights, known, *equations], 1))
    return torch.stack([moments, (residuals.T @ residuals).double()]).cpu().numpy()


def fit_items(sums: Tensor, model: Parameters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    totals, equations = sums.tensor_split([3 * len(model.noise)], 1)
    effects, moments = _shrink(totals, model.item_prior, model)
    factors = _solve(equations) if model.factors.shape[1] else equations
    return effects.cpu().numpy(), factors.cpu().numpy(), moments.cpu().numpy()


def _equations(vectors: Tensor, targets: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(FACTORS, FACTORS, device=vectors.device)
    return torch.cat([vectors[:, rows] * vectors[:, columns], vectors * targets[:, None]], 1)


def _shrink(totals: Tensor, covariance: np.ndarray, model: Parameters) -> tuple[Tensor, Tensor]:
    prior, noise = (torch.tensor(one, dtype=torch.float64, device=totals.device) for one in (covariance, model.noise))
    effects, moments = [], len(totals) * prior
    for block in totals.split(_CELLS // prior.numel()):
        sums, weights, counts = block.double().tensor_split(3, 1)
        shared = torch.maximum(counts[:, None], counts[:, :, None]).clamp(min=1e-6)
        system = prior + noise / shared + torch.diag_embed(1e6 * (counts < 1))
        gains = torch.linalg.solve(system, prior.expand_as(system)).mT
        means = (gains @ (sums / weights.clamp(min=1e-9))[:, :, None])[:, :, 0]
        moments += means.T @ means - gains.sum(0) @ prior
        effects.append(means.float())
    return torch.cat(effects), moments


def _solve(equations: Tensor) -> Tensor:
    order = torch.arange(FACTORS, device=equations.device)
    rows, columns = torch.maximum(order, order[:, None]), torch.minimum(order, order[:, None])
    places, ridge, factors = rows * (rows + 1) // 2 + columns, FACTOR_RIDGE * (rows == columns), []
    for block in equations.split(_CELLS // FACTORS**2):
        factors.append(torch.linalg.solve(block[:, places] + ridge, block[:, PAIRS:, None])[:, :, 0])
    return torch.cat(factors)
