"""Putting tensors in Ray's object store so that the tasks of a node share one copy, as they do of NumPy arrays."""

import sys
import warnings
from typing import Any

import numpy as np
import ray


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
