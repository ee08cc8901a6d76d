"""Ask many tensors at once whether they still have the form that they had."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.internals.assumptions import assumption


def form_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many values, which is true only for tensors that are like these.

    That is in class, device, dtype, layout, sizes and strides. It holds none of the tensors.
    """
    _check_guards()
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@assumption("the compiler's guards tell tensors of different forms apart")
def _check_guards() -> bool:
    def square(**options: Any) -> Tensor:
        return torch.zeros(2, 2, **{"dtype": torch.float32, "device": "cpu", **options})

    is_alike, plain = form_check([square()]), square()
    others = [square(dtype=torch.int32), square(device="meta"), plain.t(), plain[:1], None]
    others += [plain.to_sparse(), plain._neg_view(), torch.nn.Parameter(plain, False)]
    return is_alike(plain) and not any(map(is_alike, others))
