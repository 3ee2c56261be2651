"""Putting tensors in Ray's object store so that the tasks of a node share one copy, as they do of NumPy arrays."""

import sys
import warnings
from typing import Any

import numpy as np
import ray

from mccr_dist.engines.ray.nested import replaced


class Kept:
    """Stands for a tensor that stays in the object store, as number `index` of the arrays at `reference`."""

    def __init__(self, index: int, reference: Any = None) -> None:
        self.index, self.reference = index, reference


def without_tensors(value: Any) -> tuple[Any, list[np.ndarray]]:
    """The value with a `Kept` for each tensor that is not inside a module, and those tensors' arrays."""
    import torch

    arrays: list[np.ndarray] = []

    def take(tensor: torch.Tensor) -> Kept:
        arrays.append(tensor.numpy(force=True))
        return Kept(len(arrays) - 1)

    return replaced(value, torch.Tensor, take), arrays


def kept_at(value: Any, reference: Any) -> Any:
    """Say where the arrays of `without_tensors` are."""
    return replaced(value, Kept, lambda kept: Kept(kept.index, reference))


def with_tensors(value: Any) -> Any:
    return replaced(value, Kept, lambda kept: _tensor(ray.get(kept.reference)[kept.index]))


def share(value: Any) -> Any:
    """`ray.put`. Whoever gets the value must not write to its tensors."""
    torch = sys.modules.get("torch")
    if torch is None:
        return ray.put(value)
    ray.util.register_serializer(torch.Tensor, serializer=lambda tensor: tensor.numpy(force=True), deserializer=_tensor)
    try:
        return ray.put(value)
    finally:
        ray.util.deregister_serializer(torch.Tensor)


def _tensor(array: np.ndarray) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore"):  # that the array is read-only
        return torch.from_numpy(array)
