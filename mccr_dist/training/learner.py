"""The weights, their running average and the optimiser: what a step changes and a checkpoint holds."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mccr_dist.config import Job
from mccr_dist.config.model import LossSettings
from mccr_dist.params.adam import adam_step
from mccr_dist.params.checkpoints import Version
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.service import ParameterService, Pusher
from mccr_dist.store.formats import Arrays
from mccr_dist.training.tables import ShardedTables, WholeTables
from mccr_dist.training.task import shards_tables

TERMS = ("overall", "criteria", "contrastive")


class Batch(Protocol):
    @property
    def examples(self) -> int: ...

    def losses(self, model: Any, settings: LossSettings) -> dict[str, Tensor]:
        """Some of the `TERMS`, and always the first."""


class _Objective(nn.Module):
    """The loss terms as a module's output, for DDP. Without a batch they are zero, so an idle rank keeps step."""

    def __init__(self, encoder: nn.Module, settings: LossSettings) -> None:
        super().__init__()
        self.encoder = encoder
        self._settings = settings

    def forward(self, batch: Batch | None) -> Tensor:
        if batch is None:
            any_one = max(self.parameters(), key=lambda parameter: parameter.requires_grad)
            return any_one[:0].sum().expand(len(TERMS))
        terms = batch.losses(self.encoder, self._settings)
        zero = terms["overall"].new_zeros(())
        return torch.stack([terms.get(name, zero).float() for name in TERMS])


class Learner:
    """`model` is trained, `average` follows it, and `best` is the average as it was at the best validation.

    A model is a module with the `penalty` and the `shardable` of an `Encoder`.
    """

    def __init__(self, model: Any, job: Job, ranks: Ranks) -> None:
        self.tables = ShardedTables(model, ranks) if shards_tables(job, model) else WholeTables()
        self.model = self.tables.split_off(model).to(ranks.device)
        self.tables.settle(self.model)
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self._job, self._ranks = job, ranks
        self._moments: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._objective: nn.Module = _Objective(self.model, job.loss)
        if ranks.size > 1 and any(parameter.requires_grad for parameter in self.model.parameters()):
            self._objective = DistributedDataParallel(
                self._objective, find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
            )
        capable = ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._mixed = job.train.precision == "bfloat16" or (job.train.precision == "auto" and capable)

    def step(self, batches: Sequence[Batch], per_step: int, averaged: int) -> Tensor:
        """Learn from this rank's part of a step; returns its part of the step's loss terms, still on the device.

        `averaged` is how many steps the average already holds.
        """
        total = torch.zeros(len(TERMS), device=self._ranks.device)
        work = self.tables.rounds([*batches], per_step)
        for index, batch in enumerate(work):
            shared = self._objective if isinstance(self._objective, DistributedDataParallel) else None
            with shared.no_sync() if shared and index < len(work) - 1 else nullcontext():
                total += self._learn(batch, self._ranks.size / per_step) / per_step  # DDP divides by the ranks
        self._update(max(1 - self._job.train.averaging, 1 / (averaged + 1)))
        return total

    def _learn(self, batch: Batch | None, scale: float) -> Tensor:
        with self.tables.lent(self.model, batch):
            with torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=self._mixed):
                terms = self._objective(batch)
            if terms.requires_grad:
                (terms.sum() * scale).backward()
        return terms.detach()

    @torch.no_grad()
    def _update(self, rate: float) -> None:
        """Apply the gradients, and move the average toward the weights by `rate`."""
        for (name, current), mean in zip(self.model.named_parameters(), self.average.parameters(), strict=True):
            if current.grad is not None:
                self._adam(name, current, current.grad, self._moments[name])
                current.grad = None
            mean.lerp_(current, rate)
        self.tables.update(self._adam, rate)

    def _adam(self, name: str, weights: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> None:
        decay = 2 * self.model.penalty(name, self._job.loss)
        adam_step(weights, gradient, state, self._job.train.learning_rate, decay)

    def validated(self) -> Any:
        """The model that a validation judges."""
        return self.tables.validated(self.average)

    def keep_as_best(self) -> None:
        self.best.load_state_dict(self.average.state_dict())
        self.tables.copy("average", "best")

    def return_to_best(self) -> None:
        self.tables.copy("best", "model", "average")
        self._load(self.best)

    def start_again(self, model: nn.Module) -> None:
        """Forget all but the best model."""
        self._load(self.tables.split_off(model))
        self._moments.clear()

    def _load(self, model: nn.Module) -> None:
        self.model.load_state_dict(model.state_dict())
        self.average.load_state_dict(model.state_dict())
        self.tables.settle(self.model)

    def checksum(self) -> int:
        """A CRC of the trained weights, to compare replicas by."""
        checksum = 0
        for parameter in self.model.parameters():
            checksum = zlib.crc32(parameter.detach().cpu().numpy().data, checksum)
        return self.tables.checksum(checksum)

    def state(self) -> Arrays:
        """Everything, by `model/`, `average/`, `best/` or `adam/KIND/` and the parameter's name. Not a copy."""
        tensors = {
            f"{role}/{name}": tensor
            for role, encoder in self._encoders().items()
            for name, tensor in encoder.state_dict().items()
        }
        for name, moments in self._moments.items():
            for kind, tensor in moments.items():
                tensors[f"adam/{kind}/{name}"] = torch.atleast_1d(tensor)
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def save(self, pusher: Pusher, version: int, notes: dict[str, Any], keep: int) -> None:
        """Hand this rank's part of a checkpoint to the parameter service. `keep` is a version that must stay."""
        self.tables.save(pusher, version, self.state(), notes, keep)

    def load(self, service: ParameterService, version: int) -> Version:
        """Take up a checkpoint. It involves no other rank, since it may raise DamagedFile on only some."""
        found = self.tables.load(service, version)
        self.restore(found.arrays)
        return found

    def loaded(self) -> None:
        """Called on all ranks, once all have loaded the same checkpoint."""
        self.tables.settle(self.model)

    def restore(self, state: Arrays) -> None:
        for role, encoder in self._encoders().items():
            encoder.load_state_dict({name: torch.tensor(state[f"{role}/{name}"]) for name in encoder.state_dict()})
        self._moments.clear()
        for key, array in state.items():
            if key.startswith("adam/"):
                _, kind, name = key.split("/")
                self._moments[name][kind] = torch.tensor(array[0] if kind == "step" else array).to(self._ranks.device)

    def _encoders(self) -> dict[str, nn.Module]:
        return {"model": self.model, "average": self.average, "best": self.best}
