"""The process group, or the lack of one."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device) -> "Ranks":
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over all ranks. Every rank must call this, in the same order."""
        values = values.to(self.device)
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank the next `sent[rank]` rows. Returns the `received[rank]` rows from each, in turn."""
        if self.size == 1:
            return values
        result = values.new_empty(sum(received), *values.shape[1:])
        distributed.all_to_all_single(result, values.contiguous(), received, sent)
        return result

    def scatter_slices(self, slices: list[Tensor]) -> list[Tensor]:
        """Send each other rank its slice of a tensor, and return this rank's slice of each of theirs.

        The caller's sum of those is a reduce-scatter, for which gloo would all-reduce the whole tensor.
        """
        received = {other: torch.empty_like(slices[self.rank]) for other in self._others()}
        _exchange({other: slices[other] for other in received}, received)
        return list(received.values())

    def gather_slices(self, slices: list[Tensor]) -> None:
        """An all-gather in place: overwrite each other rank's slice of a tensor with that rank's own."""
        others = self._others()
        _exchange(dict.fromkeys(others, slices[self.rank]), {other: slices[other] for other in others})

    def _others(self) -> list[int]:
        return [(self.rank + shift) % self.size for shift in range(1, self.size)]

    def all_gather(self, value: int) -> list[int]:
        """Every rank's value."""
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        return self.all_reduce(values).tolist()


def _exchange(sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
    """Both are by rank. Nothing is copied on the way."""
    transfers = [distributed.P2POp(distributed.irecv, rows, rank) for rank, rows in received.items() if len(rows)]
    transfers += [distributed.P2POp(distributed.isend, rows, rank) for rank, rows in sent.items() if len(rows)]
    for transfer in distributed.batch_isend_irecv(transfers) if transfers else ():
        transfer.wait()
