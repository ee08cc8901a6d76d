"""O1's rules for the methods of `torch.Tensor`."""

import torch

from halfstep.compat.apex.amp.lists import torch_overrides

MODULE = torch.Tensor


def _methods(functions: list[str], more: str = "") -> list[str]:
    return [name for name in (*more.split(), *functions) if hasattr(MODULE, name)]


FP16_FUNCS = _methods(torch_overrides.FP16_FUNCS, "__matmul__")
FP32_FUNCS = _methods(torch_overrides.FP32_FUNCS, "__ipow__ __pow__ __rpow__ cpu")
CASTS = _methods(
    torch_overrides.CASTS,
    """__add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__
    __div__ __rdiv__ __idiv__ __truediv__ __rtruediv__ __itruediv__
    __eq__ __ne__ __ge__ __gt__ __le__ __lt__""",
)
SEQUENCE_CASTS = _methods(torch_overrides.SEQUENCE_CASTS)
