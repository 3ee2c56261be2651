"""What `kernels` does, in torch, with the weights on a GPU."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class DeviceWeights:
    """A CSR matrix of `size` rows. `keys` are its entries' places in rising order, as row x size + column, and `sums`
    the weights at those."""

    size: int
    starts: Tensor
    columns: Tensor
    weights: Tensor
    keys: Tensor
    sums: Tensor

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_matrix, device: torch.device) -> "DeviceWeights":
        starts, columns, weights = (
            torch.tensor(one).to(device) for one in (matrix.indptr, matrix.indices, matrix.data)
        )
        size, starts, columns = matrix.shape[0], starts.long(), columns.long()
        return cls(size, starts, columns, weights, *_summed(_owners(starts) * size + columns, weights))

    def product(self, offsets: np.ndarray, items: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
        users, liked, strengths = _owners(self._put(offsets).long()), self._put(items).long(), self._put(values)
        first, last = (self.starts[(liked + end).clamp(max=self.size)] for end in (0, 1))
        likes = torch.repeat_interleave(last - first)
        entries = torch.arange(len(likes), device=likes.device) + (last - (last - first).cumsum(0))[likes]
        keys, sums = _summed(users[likes] * self.size + self.columns[entries], strengths[likes] * self.weights[entries])
        ends = torch.searchsorted(keys, torch.arange(len(offsets), device=keys.device) * self.size)
        return tuple(one.cpu().numpy() for one in (sums, (keys % self.size).int(), ends.int()))

    def credit(self, offsets: np.ndarray, rated: np.ndarray, values: np.ndarray, listed: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros((len(rated), listed.shape[1]), np.float32)
        items = self._put(listed)[_owners(self._put(offsets))]
        wanted = self._put(rated).long()[:, None] * self.size + items
        places = torch.searchsorted(self.keys, wanted).clamp(max=len(self.keys) - 1)
        present = (self.keys[places] == wanted) & (items >= 0) & (items < self.size)
        return (self.sums[places] * present * self._put(values)[:, None]).cpu().numpy()

    def dots(self, vectors: Tensor) -> np.ndarray:
        pairs = zip(_owners(self.starts).split(_PAIRS_AT_ONCE), self.columns.split(_PAIRS_AT_ONCE), strict=True)
        return torch.cat([(vectors[rows] * vectors[columns]).sum(1) for rows, columns in pairs]).cpu().numpy()

    def _put(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self.weights.device)


def _owners(offsets: Tensor) -> Tensor:
    """Each entry's row."""
    return torch.repeat_interleave(offsets.diff())


def _summed(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    distinct, places = keys.unique(return_inverse=True)
    return distinct, values.new_zeros(len(distinct)).index_add_(0, places, values)
