"""NeuMF (He et al., "Neural Collaborative Filtering", WWW 2017).

Departures: it is trained by BPR or CPR, as in CPR's paper, and not from pretrained halves. Its MLP is narrow, since
every pair of a user and an item passes through it.
"""

import torch
from torch import Tensor, nn

from mccr_dist.research.comparators.network import Batch, DenseNetwork, NetworkModel

HIDDEN = 16


class NeuMfNetwork(DenseNetwork):
    """A weighted dot product, plus an MLP over embeddings of its own."""

    def build(self) -> None:
        self.add_tables("factors")
        self.add_tables("inputs", width=HIDDEN)
        self.gains = nn.Parameter(torch.ones(self.settings.dim))
        self.from_user, self.from_item = (nn.Linear(HIDDEN, HIDDEN) for _ in range(2))
        self.tower = nn.Sequential(nn.ReLU(), nn.Linear(HIDDEN, HIDDEN // 2), nn.ReLU(), nn.Linear(HIDDEN // 2, 1))

    def mlp(self, users: Tensor, items: Tensor) -> Tensor:
        own, theirs = self.both("inputs")
        return self.tower(self.from_user(own[users]) + self.from_item(theirs[items]))[..., 0]

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        own, theirs = self.both("factors")
        return torch.einsum("...d,...d->...", own[users] * self.gains, theirs[items]) + self.mlp(users, items)

    def loss(self, batch: Batch) -> Tensor:
        own, theirs = self.both("factors")
        return batch.ranking_loss(
            lambda pairs: pairs.dots(own * self.gains, theirs) + self.mlp(pairs.users, pairs.items)
        )


class NeuMf(NetworkModel):
    network = NeuMfNetwork
    variant = (("loss.row_l2", 0.08),)
