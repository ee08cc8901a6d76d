"""Gradient sums of 24 bits for compact state: a bf16 `.grad`, and an int8 that continues its bits.

The format is that of a compact master weight. `.grad` is always the sum, rounded, and it is all
that the user and the update see: the remainder only keeps small terms from getting lost.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep import internals
from halfstep.kernels.formats import COMPACT_EXTRA
from halfstep.kernels.pages import in_huge_pages
from halfstep.weights import masters


class Remainders:
    """A remainder lives as long as its gradient does, and until something else edits that.

    Whoever adds to a sum writes both tensors equally often, so their versions stay in step.
    """

    def __init__(self) -> None:
        self._held = WeakIdKeyDictionary()

    def of(self, grad: Tensor) -> Tensor | None:
        low, facts = self._held.get(grad, (None, None))
        if low is None or facts == _facts(grad, low):
            return low
        del self._held[grad]
        return None

    def ensure(self, grad: Tensor) -> Tensor:
        if (low := self.of(grad)) is None:
            low = in_huge_pages(torch.empty_like(grad, dtype=COMPACT_EXTRA)).zero_()
            self._held[grad] = low, _facts(grad, low)
        return low

    def whole(self, grad: Tensor) -> Tensor:
        """The sum in fp32, or the gradient itself if that is all there is."""
        low = self.of(grad)
        return grad if low is None else masters.read(grad, low)

    def split(self, whole: Tensor) -> Tensor | None:
        """The gradient of which this is the `whole`, if 24 bits hold it."""
        grad = torch.empty_like(whole, dtype=torch.bfloat16)
        low = torch.empty_like(whole, dtype=COMPACT_EXTRA)
        masters.write(grad, low, whole)
        if not torch.equal(masters.read(grad, low), whole):
            return None
        self._held[grad] = low, _facts(grad, low)
        return grad

    def drop(self, grad: Tensor | None) -> None:
        if grad is not None:
            self._held.pop(grad, None)


def _facts(grad: Tensor, low: Tensor) -> tuple[object, ...]:
    edits = internals.version(grad) - internals.version(low)
    place = internals.storage_id(grad), grad.storage_offset()  # offloading changes its address
    return edits, place, grad.dtype, grad.shape, grad.stride()
