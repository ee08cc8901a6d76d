"""What the schedule needs of the place where tensors wait."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from halfstep.offload.placement import Kind, Placement


class Store(Protocol):
    """Holds tensors outside the memory that the budget counts. They can be used at any time.

    So `prefetch`, `fetch` and `release` change speed and memory, and never a value. They take views
    too, and pass over what the store does not hold.

    Attributes:
        in_flight: How many blocks are on their way, beside the one that computes.
        borrowed: The weights that can wait where they are, with no copy.
        device: Of the tensors that it holds.
        shelf: A store on the CPU that takes the optimizer's moments and frozen blocks in its place.
    """

    in_flight: int
    device: torch.device

    @property
    def borrowed(self) -> Container[Tensor]: ...

    @property
    def shelf(self) -> "Store | None": ...

    def open(self, weights: Sequence[Tensor], most: Callable[[], Placement]) -> None:
        """For each set of models. Refuses a place that cannot serve. `most`: if all left."""

    def reserve(self, placement: Placement) -> None:
        """Make sure of the room for it, or raise."""

    def zeros(
        self, kind: Kind, like: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> Tensor:
        """A new tensor in the store: laid out as `empty_like` would, or contiguous in `shape`."""

    def adopt(self, tensor: Tensor, kind: Kind, *, final: bool = False) -> None:
        """Take it in, in place. `final`: nothing is expected to write to it again."""

    def restore(self, tensor: Tensor, kind: Kind | None = None) -> bool:
        """Give it ordinary memory again, in place. Returns False if that has to wait."""

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is the store's, also while it has been fetched."""

    def is_unwritten(self, tensor: Tensor) -> bool:
        """Whether it was adopted as `final`, and certainly has not been written since."""

    def prefetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        """They will be used soon. It never waits."""

    def fetch(self, tensors: Iterable[Tensor], *, write: bool = False) -> None:
        """They are used now."""

    def arrive(self) -> None:
        """A forward has returned. Code that may write to any weight follows."""

    def release(self, tensors: Iterable[Tensor]) -> None:
        """Free the memory that they take."""

    def settle(self) -> None:
        """Set-up, a backward or an update has ended, perhaps by an error, or an update begins."""

    def check(self) -> None:
        """Raise if a value has been lost."""

    def check_can_write(self) -> None:
        """Raise if an update could fail halfway."""

    def close(self) -> None:
        """What it still holds stays valid."""
