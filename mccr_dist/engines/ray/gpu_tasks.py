"""Tasks that score with a network do so on a GPU, although the driver, which builds the scorers, may have none."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from mccr_dist.engines.ray.nested import parts_of, rebuilt


def holds_network(value: Any) -> bool:
    """Whether there is a torch module among these dataclasses, lists, tuples and dicts."""
    return "torch" in sys.modules and (_is_network(value) or any(map(holds_network, parts_of(value).values())))


def run_on_gpu(function: Callable[..., Any], item: Any, shared: tuple[Any, ...]) -> bytes:
    """The pickled result. Each network moves to the GPU with the tensors beside it, as the local engine has them."""
    import torch

    class FromHost(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL) if on_gpu else NotImplemented

    result = function(item, *_moved(shared, beside_network=False, done={}))
    FromHost(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(result)
    return buffer.getvalue()


def _moved(value: Any, beside_network: bool, done: dict[int, Any]) -> Any:
    import torch

    if id(value) not in done:
        parts = parts_of(value)
        if _is_network(value) or (beside_network and isinstance(value, torch.Tensor)):
            done[id(value)] = value.to("cuda")
        else:
            beside_network = beside_network or any(map(_is_network, parts.values()))
            moved = {key: _moved(part, beside_network, done) for key, part in parts.items()}
            done[id(value)] = rebuilt(value, moved)
    return done[id(value)]


def _is_network(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].nn.Module)
