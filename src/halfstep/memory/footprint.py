"""What a step holds besides its activations. `stepping/footprint.py` counts it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Footprint(NamedTuple):
    """The bytes of a step apart from its activations."""

    parameters: int
    buffers: int
    masters: int
    moments: int
    to_come: int  # masters and moments that the first update will make
    gradients: int
    update: int  # temporaries
    in_fp32: tuple[int, int, int]  # the parameters, the moments and the gradients
    widening: int  # beyond the gradients in fp32, while one is converted
    accumulating: bool  # whether there are gradients now
    tensors: Sequence[Tensor]  # the weights, buffers and state that exist
    gathered: int = 0  # room for FSDP's whole weights and gradients, and its buffers
    smallest: "Footprint | None" = None  # the same, once all is offloaded that can be
    headroom: int = 0  # of the budget, in which no activation is to be kept
    averages: int = 0  # the moving averages' own weights and buffers
    reserved: int = 0  # of the headroom, which the heap's free blocks may not take either
    absent: int = 0  # of the parameters and gradients: room that is empty between two passes

    @property
    def weights(self) -> int:
        """Buffers count twice, since a skipped step needs their old values."""
        return self.parameters + 2 * self.buffers

    @property
    def state(self) -> int:
        """The master weights, the optimizer's state and the averages, once they all exist."""
        return self.masters + self.moments + self.to_come + self.averages

    @property
    def accumulated(self) -> int:
        """The gradients, when several backward calls add up. Sums of 24 bits take less."""
        return self.in_fp32[2] + self.widening

    @property
    def existing(self) -> int:
        """What there is between two passes."""
        gradients = self.gradients * self.accumulating
        state = self.masters + self.moments + self.averages
        return self.parameters + self.buffers + state + gradients - self.absent

    @property
    def fixed(self) -> int:
        """What is counted all through a pass."""
        return self.weights + self.state + self.gathered + self.summed * self.has_all_gradients

    @property
    def has_all_gradients(self) -> bool:
        """Whether `fixed` counts them. FSDP makes its shards where no meter sees it."""
        return self.accumulating or bool(self.gathered)

    @property
    def summed(self) -> int:
        """The gradients, as the backward of this pass will leave them."""
        return self.accumulated if self.accumulating else self.gradients

    @property
    def at_update(self) -> int:
        """All that the optimizer's step holds. No batch is small enough to need less."""
        return self.weights + self.state + self.summed + self.update
