"""A stand-in for a GPU, which shows where the product would mix devices. All data stays in host memory."""

import inspect
import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

GPU = torch.device("cuda")
UPLOADED = weakref.WeakSet()


class Misplaced(AssertionError):
    pass


class StandInGpu(TorchFunctionMode):
    """Keeps the set of storages that would be on the GPU, and judges the calls that the product makes itself."""

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in UPLOADED

    def place(self, result):
        for tensor in tensors_in(result):
            UPLOADED.add(tensor.untyped_storage())
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        caller = inspect.currentframe().f_back.f_globals["__name__"]
        ours = caller.startswith("mccr_dist") or caller == "torch.overrides"
        if name == "__get__" and ours and self.holds(args[0]):
            answers = {"device": GPU, "is_cuda": True}
            return answers.get(function.__self__.__name__) or self.place(function(*args))
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            target = next((torch.device(one) for one in args[1:] if isinstance(one, str | torch.device)), None)
            if name == "cpu" or target is not None:
                upload = name == "to" and target.type == "cuda"
                copy = args[0] if upload == self.holds(args[0]) else args[0].clone()
                return self.place(copy) if upload else copy
        if name != "_parse_to" and str(kwargs.get("device")).startswith("cuda"):
            return self.place(function(*args, **kwargs | {"device": "cpu"}))

        given = tensors_in((args, kwargs))
        there = [self.holds(tensor) for tensor in given]
        if ours and any(there):
            mixed = any(tensor.dim() and not held for tensor, held in zip(given, there, strict=True))
            lenient = name == "copy_" or (name == "__getitem__" and there[0])  # CUDA allows these
            if (mixed and not lenient and name not in ("__set__", "__deepcopy__")) or name in ("numpy", "__array__"):
                raise Misplaced(f"{name} would fail on a GPU")
        result = function(*args, **kwargs)
        return self.place(result) if any(there) and name not in ("copy_", "__set__") else result


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
