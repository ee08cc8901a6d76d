"""How a 16-bit weight and one extra tensor hold an fp32 master, in plain torch.

bf16: the extra is the low half of the master's bits, as int16. The weight is the high half,
rounded to nearest with ties away from zero, so `(weight << 16) + extra` is the master.
fp16: the extra is the master itself.

Users may edit a weight without telling us, so reading never trusts the extra: whatever it holds,
the master that comes out rounds to the weight.
"""

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
EXTRA_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
FP16_MAX = 65504.0


def round_to(dtype: torch.dtype, master: Tensor) -> Tensor:
    """The weight that stands for `master`."""
    if dtype is torch.float16:  # saturates, so that a finite master never has an infinite weight
        return torch.where(master.isinf(), master, master.clamp(-FP16_MAX, FP16_MAX)).half()
    return ((_bits(master) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)


def read_master(weight: Tensor, extra: Tensor | None) -> Tensor:
    """A new fp32 tensor."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    if weight.dtype is torch.float16:
        unedited = round_to(torch.float16, extra).view(torch.int16) == weight.view(torch.int16)
        return torch.where(unedited, extra, weight.float())
    # A stale remainder would turn a pruned zero, or an infinity, into NaN.
    stale = (weight == 0) | (~weight.isfinite() & (extra > 0))
    return (weight.float().view(torch.int32) + extra.masked_fill(stale, 0)).view(torch.float32)


def write_master(weight: Tensor, extra: Tensor | None, master: Tensor) -> None:
    if extra is None:
        weight.copy_(master)
        return
    extra.copy_(master if weight.dtype is torch.float16 else _bits(master))
    weight.copy_(round_to(weight.dtype, master))


def blank_extra(weight: Tensor) -> Tensor:
    """The extra that makes the master equal to the weight."""
    if weight.dtype is torch.float16:
        return weight.float()
    return torch.zeros_like(weight, dtype=torch.int16)


def _bits(master: Tensor) -> Tensor:
    # Rounding would carry some NaN payloads into the sign bit, and give a zero.
    return master.masked_fill(master.isnan(), torch.nan).view(torch.int32)
