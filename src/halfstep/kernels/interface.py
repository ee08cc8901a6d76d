"""What a back end is given, and what it must offer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class AdamRule(NamedTuple):
    """Kingma and Ba (2015); with `decoupled` decay, Loshchilov and Hutter (2019)."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    amsgrad: bool
    maximize: bool


class SGDRule(NamedTuple):
    """As `torch.optim.SGD`, where the `first` gradient becomes the momentum undampened."""

    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool
    first: bool


Rule = AdamRule | SGDRule


class Slot(NamedTuple):
    """The tensors of one parameter, all of one shape and on one device.

    Kernels work on raw memory and rely on this: a 16-bit weight has its extra, and the extra and
    the fp32 moments are laid out as `torch.empty_like(weight)` is.

    A slot with a `seed` is compact: its extra is int8, its moments are the contiguous tensors of
    `packing.layout` for the elements in that same order, and it has a step under any rule.
    """

    weight: Tensor
    extra: Tensor | None  # what completes a 16-bit weight to its master; see `formats`
    grad: Tensor
    moments: Sequence[Tensor]
    step: Tensor | None  # Adam's fp32 count, which the update advances
    seed: int | None = None  # tells this parameter's random bits from the others'


class Backend(Protocol):
    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """One fp64 sum a tensor, whatever the thread count. Finite exactly if the tensor is."""

    def update(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        """Step on `grad * multiplier`, unless `applied` is false. Gradients are only read.

        The slots are all exact or all compact.
        """
