"""The part of an item's vector that it shares with its kind."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mccr_dist.data.shards import GraphInfo, GraphStore
from mccr_dist.store.formats import Arrays


class Categories(nn.Module):
    """A vector for each category of the catalogue. They start at zero, and row 0 stands for no category."""

    of_items: Tensor

    def __init__(self, sizes: GraphInfo, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 + sizes.categories, dim))
        self.register_buffer("of_items", torch.zeros(sizes.items, sizes.categories_per_item, dtype=torch.int32))

    def forward(self) -> Tensor:
        """[items, d]: the mean over each item's categories."""
        return functional.embedding_bag(self.of_items, self.weight, mode="mean", padding_idx=0)


def carry_categories(stored: Arrays, source: GraphStore, graph: GraphStore, moved: Arrays) -> None:
    """Fill in the categories of an encoder for `graph`, each with its vector under the same name in `source`."""
    names, of_items = graph.categories
    moved["categories.of_items"][:] = of_items
    if "categories.weight" in stored:
        rows = {name: row for row, name in enumerate(source.categories[0], 1)}
        moved["categories.weight"][1:] = stored["categories.weight"][np.array([rows.get(name, 0) for name in names])]
