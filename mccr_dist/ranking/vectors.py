"""Embeddings as plain vectors whose dot product is the whole raw score, the item's bias included."""

import torch
from torch import Tensor

from mccr_dist.model.encoder import Embeddings


def item_vectors(items: Embeddings, view: int = 0) -> Tensor:
    bias = items.offsets(view)
    return items.vectors(view) if bias is None else torch.cat([items.vectors(view), bias[:, None]], dim=1)


def user_vectors(users: Embeddings, items: Embeddings, view: int, rows: Tensor) -> Tensor:
    vectors = users.vectors(view, rows)
    return vectors if items.bias is None else torch.cat([vectors, vectors.new_ones(len(vectors), 1)], dim=1)
