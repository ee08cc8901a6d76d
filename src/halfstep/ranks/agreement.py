"""The one collective of a step, which gives every rank the same norm and the same verdict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import devices


class Total(NamedTuple):
    """What all ranks have found together."""

    squares: Tensor
    finite: Tensor
    failed: Tensor  # whether any rank has met an error


class Ranks:
    """The processes that share a run. Empty until DDP or FSDP enlists its process group."""

    def __init__(self) -> None:
        self.groups: list[Any] = []  # one, or one for each dimension of a mesh
        self.device = torch.device("cpu")
        self._copies: set[Tensor] = set()
        # Held, or gloo's thread would free them: that needs the GIL, and aborts an exiting process.
        self._latest: list[Any] = []

    def enlist(self, groups: Sequence[Any], device: torch.device, copies: Sequence[Tensor]) -> None:
        """`copies`: the weights whose gradients another rank has too, and counts in the norm."""
        members = [list(map(dist.get_process_group_ranks, each)) for each in (self.groups, groups)]
        if self.groups and members[0] != members[1]:
            raise ValueError(
                "The models of one run are spread over different process groups, so they cannot "
                "share a norm. Call halfstep.prepare once for each."
            )
        self.groups, self.device = list(groups), device
        self._copies.update(copies)

    def total(self, weights: Sequence[Tensor], squares: Tensor, finite: Tensor) -> Total:
        """Over all ranks, of each weight's sum of `squares` and of this rank's own verdict."""
        overflows = (squares * 0).sum()  # times zero, a copy adds nothing but an overflow
        if not self._copies.isdisjoint(weights):
            pairs = zip(weights, squares.unbind(), strict=True)
            squares = torch.stack([overflows, *(s for w, s in pairs if w not in self._copies)])
        zero = squares.new_zeros(())
        own = torch.stack([squares.sum() + overflows, (~finite).to(zero), zero])
        sums = self.sum(own).to(squares.device)
        return Total(sums[0], sums[1] == 0, sums[2] > 0)

    def report_failure(self) -> None:
        """In place of `total`, for a rank that cannot take the step."""
        self.sum(torch.tensor([torch.nan, 1, 1], dtype=torch.float64))

    def sum(self, values: Tensor) -> Tensor:
        self._latest.clear()
        narrow = values.dtype is torch.float64 and devices.lacks_fp64(self.device)
        for group in self.groups:
            if narrow:  # each rank's bits travel in a row of their own, and the host adds them
                rows = torch.zeros(group.size(), len(values), dtype=values.dtype, device="cpu")
                rows[group.rank()] = values
                values = self._reduce(rows.view(torch.int32), group).cpu().view(rows.dtype).sum(0)
            else:
                values = self._reduce(values, group)
        return values

    def _reduce(self, values: Tensor, group: Any) -> Tensor:
        values = values.to(self.device)
        self._latest.append(dist.all_reduce(values, group=group, async_op=True))
        self._latest[-1].wait()  # on a GPU only the stream waits
        return values

    def share(self, value: Any, group: Any) -> Any:
        """Rank 0's `value`."""
        box = [value]
        with devices.made_current(self.device):  # NCCL would send from the current device
            dist.broadcast_object_list(box, group=group, group_src=0, device=self.device)
        return box[0]
