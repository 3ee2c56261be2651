"""CFM (Fan et al., "Predicting ratings in multi-criteria recommender systems via a collective factor model", 2021).

Departure: unrated pairs are drawn as ratings of 0, without which a model of ratings cannot rank a whole catalogue.
"""

import torch
from torch import Tensor, nn

from mccr_dist.research.comparators.network import Batch, FactorNetwork, NetworkModel
from mccr_dist.research.comparators.ratings import Ratings
from mccr_dist.research.comparators.terms import squared_error


class CfmNetwork(FactorNetwork):
    """Factors for every column. The overall rating is its own factors' part plus a weighted sum of the criteria."""

    def build(self) -> None:
        self.views = range(len(self.sizes.views))
        self.add_tables(*(f"view{view}" for view in self.views))
        self.weights = nn.Parameter(torch.full((len(self.views) - 1,), 1 / len(self.views)))

    def factors(self, ratings: Ratings) -> tuple[Tensor, Tensor]:
        users, items = zip(*(self.both(f"view{view}") for view in self.views), strict=True)
        weighted = [weight * table for weight, table in zip(self.weights, users[1:], strict=True)]
        return torch.cat([users[0], *weighted], dim=1), torch.cat(items, dim=1)

    def loss(self, batch: Batch) -> Tensor:
        pairs, values = batch.with_unrated()
        parts = torch.stack([pairs.dots(*self.both(f"view{view}")) for view in self.views], dim=1)
        overall = parts[:, 0] + parts[:, 1:] @ self.weights
        return squared_error(overall, values[:, 0]) + len(self.weights) * squared_error(parts[:, 1:], values[:, 1:])


class Cfm(NetworkModel):
    network = CfmNetwork
    variant = (("loss.row_l2", 0.03),)
