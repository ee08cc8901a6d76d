"""Give a 16-bit pass the random numbers of the fp32 pass, which torch does not."""

from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.containers import map_nested
from halfstep.ops.casts import cast_call, operands
from halfstep.tensors import HALF

_DRAWS = {
    *("bernoulli", "bernoulli_", "native_dropout", "normal", "normal_", "uniform_", "exponential_"),
    *("rand", "rand_like", "randn", "randn_like", "cauchy_", "log_normal_"),
}


class DrawsInFp32(internals.TorchDispatchMode):
    """Runs the random operations in fp32, and rounds what they return."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "overloadpacket", None), "__name__", "")
        if name not in _DRAWS or "out" in kwargs:
            return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or next((tensor.dtype for tensor in operands(args)), None)
        if dtype not in HALF:
            return func(*args, **kwargs)
        wide, named = cast_call(args, kwargs, torch.float32)
        result = func(*wide, **{**named, "dtype": torch.float32} if "dtype" in named else named)
        if name.endswith("_"):
            return args[0].copy_(result)

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return map_nested(rounded, result)
