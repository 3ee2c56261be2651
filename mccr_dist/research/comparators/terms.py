"""Loss terms that several comparators share."""

import torch
from torch import Tensor


def squared_error(predicted: Tensor, values: Tensor) -> Tensor:
    """The mean over the values that are not NaN."""
    known = ~values.isnan()
    return ((predicted - values.nan_to_num()).square() * known).sum() / known.sum().clamp(min=1)


def all_squared_scores(users: Tensor, items: Tensor) -> Tensor:
    """The sum of (u . i)^2 over all pairs, from two d x d matrices."""
    return ((users.T @ users) * (items.T @ items)).sum()


def distance_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Szekely's measure of dependence between two sets of vectors [n, d] for the same nodes, from 0 to 1."""

    def centred_distances(rows: Tensor) -> Tensor:
        lengths = rows.square().sum(1)
        distances = ((lengths + lengths[:, None] - 2 * rows @ rows.T).clamp(min=0) + 1e-8).sqrt()
        return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()

    one, other = centred_distances(first), centred_distances(second)
    spread = (one.square().mean() * other.square().mean() + 1e-20).sqrt()
    return torch.sqrt((one * other).mean().clamp(min=0) / spread + 1e-8)
