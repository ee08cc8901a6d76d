"""The private calls that spare the tape and its replays some layers of the dispatcher."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from halfstep.internals.assumptions import assumption

# Within this no graph is built, and a view is no more than sizes and strides on a storage.
below_autograd: Callable[[], AbstractContextManager[None]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)

# Quicker than `version`. Autograd never saves an inference tensor, for which this would raise.
saved_version: Callable[[Tensor], int] = operator.attrgetter("_version")

# `detach` of a plain tensor that no dispatch mode sees, in half the time of switching them off.
detach_unseen: Callable[[Tensor], Tensor] = functools.partial(Tensor._make_subclass, Tensor)

# What `torch.nn.functional.silu` calls.
silu: Callable[[Tensor], Tensor] = torch._C._nn.silu  # type: ignore[attr-defined]

# The operator behind `Tensor.to`, which always copies.
to_copy: Callable[..., Tensor] = torch.ops.aten._to_copy.default


@assumption("a tensor that is detached unseen shares its version counter")
def check_detaching() -> bool:
    original = torch.zeros(1, device="cpu")
    alias = detach_unseen(original)
    original.add_(1)
    return alias._version == original._version == 1
