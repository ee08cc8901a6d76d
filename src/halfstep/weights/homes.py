"""Where a parameter's tensors are made, and where they wait between uses."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Home:
    """Ordinary memory. Offloading gives each parameter another, in which zeros take no memory.

    The methods that make zeros return None where the tensor belongs in ordinary memory.
    """

    def is_away(self) -> bool:
        """Whether the weight is out of memory between uses."""
        return False

    def device_of(self, weight: Tensor) -> torch.device:
        """Where it computes. One that waits in a file for a GPU is a CPU tensor meanwhile."""
        return weight.device

    def for_weight(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Zeros that are laid out as `empty_like` would."""
        return None

    def for_gradient(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The same for a gradient's sum."""
        return None

    def for_state(
        self, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        """The same for a master's extra or a moment. With `shape` they are contiguous."""
        return None

    def shelves_moments(self) -> bool:
        """Whether the moments are CPU tensors in a folder, though the weight is a device's."""
        return False

    def for_moment(
        self, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor | None:
        """As `for_state`, but on the CPU if they are shelved."""
        return None

    def unshelve_moments(self) -> None:
        """For an optimizer's own code, which needs them on the weight's device."""

    def put_away(self) -> None:
        """After a use outside a pass and the update: free the memory of all that is placed away."""


IN_MEMORY = Home()
