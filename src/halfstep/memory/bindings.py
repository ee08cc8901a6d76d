"""Torch's own Python functions for the commonest operators, which take the host half the time.

Each takes its operator's arguments as a dispatch mode gets them, and below autograd runs the same
kernel. Given plain tensors and no keywords, it returns one plain tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.internals.replays import silu, to_copy


def _to_copy(source: Tensor | float, **options: Any) -> Tensor:
    if len(options) == 1 and (dtype := options.get("dtype")) and isinstance(source, Tensor):
        return source.to(dtype, copy=True)
    return to_copy(source, **options)


BINDINGS: dict[str, Callable[..., Any]] = {
    "aten.t.default": Tensor.t,
    "aten.view.default": Tensor.view,
    "aten._unsafe_view.default": Tensor.view,
    "aten.transpose.int": Tensor.transpose,
    "aten.permute.default": Tensor.permute,
    "aten.unsqueeze.default": Tensor.unsqueeze,
    "aten.expand.default": Tensor.expand,
    "aten.select.int": Tensor.select,
    "aten.mm.default": torch.mm,
    "aten.bmm.default": torch.bmm,
    "aten.addmm.default": torch.addmm,
    "aten.add.Tensor": torch.add,
    "aten.sub.Tensor": torch.sub,
    "aten.mul.Tensor": torch.mul,
    "aten.div.Tensor": torch.div,
    "aten.neg.default": torch.neg,
    "aten.pow.Tensor_Scalar": torch.pow,
    "aten.rsqrt.default": torch.rsqrt,
    "aten.mean.dim": torch.mean,
    "aten.relu.default": torch.relu,
    "aten.tanh.default": torch.tanh,
    "aten.sigmoid.default": torch.sigmoid,
    "aten.gelu.default": F.gelu,
    "aten.silu.default": silu,
    "aten._to_copy.default": _to_copy,
    "aten.clone.default": torch.clone,
}
