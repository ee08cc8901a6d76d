"""How a 16-bit weight and one extra tensor hold an fp32 master, in plain torch.

Exact bf16: the extra is the low half of the master's bits, as int16. The weight is the high half,
rounded to nearest with ties away from zero, so `(weight << 16) + extra` is the master.
Exact fp16: the extra is the master itself.
Compact, for both: the extra is an int8 that continues the weight's bits by 8 in the same way.

Users may edit a weight without telling us, so reading never trusts the extra: whatever it holds,
the master that comes out rounds to the weight.
"""

import torch
from torch import Tensor

COMPACT_EXTRA = torch.int8
FP32, BF16, FP16 = range(3)  # how compiled kernels name the dtypes
KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
FP16_MAX = 65504.0

# As the bits of an fp32.
REBIAS = (127 - 15) << 23  # between the exponents of fp32 and fp16
FP16_SMALLEST_NORMAL = 113 << 23
FP16_LARGEST = 0x477FE000
INFINITY = 0x7F800000


def round_to(dtype: torch.dtype, master: Tensor) -> Tensor:
    """The weight that stands for `master`."""
    if dtype is torch.float16:  # saturates, so that a finite master never has an infinite weight
        return torch.where(master.isinf(), master, master.clamp(-FP16_MAX, FP16_MAX)).half()
    return ((_bits(master) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)


def read_master(weight: Tensor, extra: Tensor | None) -> Tensor:
    """A new fp32 tensor."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    if extra.dtype is COMPACT_EXTRA:
        if weight.dtype is torch.float16:
            return _read_compact_fp16(weight, extra)
        extra = extra.to(torch.int16) << 8
    elif weight.dtype is torch.float16:
        unedited = round_to(torch.float16, extra).view(torch.int16) == weight.view(torch.int16)
        return torch.where(unedited, extra, weight.float())
    # A stale remainder would turn a pruned zero, or an infinity, into NaN.
    stale = (weight == 0) | (~weight.isfinite() & (extra > 0))
    return (weight.float().view(torch.int32) + extra.masked_fill(stale, 0)).view(torch.float32)


def write_master(
    weight: Tensor, extra: Tensor | None, master: Tensor, noise: Tensor | None = None
) -> None:
    """A compact master is rounded by `noise`, or else to nearest."""
    if extra is None:
        weight.copy_(master)
    elif extra.dtype is not COMPACT_EXTRA:
        extra.copy_(master if weight.dtype is torch.float16 else _bits(master))
        weight.copy_(round_to(weight.dtype, master))
    elif weight.dtype is torch.float16:
        _write_compact_fp16(weight, extra, master, noise)
    else:
        long = (_bits(master) + (0x80 if noise is None else noise & 0xFF)) >> 8
        _split(weight, extra, long)


def blank_extra(weight: Tensor, *, compact: bool = False) -> Tensor:
    """The extra that makes the master equal to the weight."""
    if weight.dtype is torch.float16 and not compact:
        return weight.float()
    return torch.zeros_like(weight, dtype=COMPACT_EXTRA if compact else torch.int16)


def _read_compact_fp16(weight: Tensor, extra: Tensor) -> Tensor:
    long = ((weight.view(torch.int16) & 0x7FFF).int() << 8) + extra
    normal = ((long << 5) + REBIAS).view(torch.float32)
    size = torch.where(long < 1 << 18, long.float() * 2.0**-32, normal)
    plain = weight.float()
    return torch.where((plain == 0) | ~plain.isfinite(), plain, size.copysign(plain))


def _write_compact_fp16(
    weight: Tensor, extra: Tensor, master: Tensor, noise: Tensor | None
) -> None:
    bits = _bits(master)
    size = bits & 0x7FFFFFFF
    tiny = (size.clamp(max=FP16_SMALLEST_NORMAL).view(torch.float32) * 2.0**37).int()
    longer = torch.where(size < FP16_SMALLEST_NORMAL, tiny, size.clamp(max=FP16_LARGEST) - REBIAS)
    # A zero weight ignores its extra, so nothing lies between 0 and the least with a weight of 1.
    dropped = torch.where(longer < 1 << 12, 0xFFF, 0x1F).int()
    long = ((longer + (dropped + 1 >> 1 if noise is None else noise & dropped)) & ~dropped) >> 5
    long = long.masked_fill(size == INFINITY, 0x7C0000).masked_fill(size > INFINITY, 0x7E0000)
    _split(weight, extra, long | bits >> 8 & 0x800000)


def _split(weight: Tensor, extra: Tensor, long: Tensor) -> None:
    """Store a 24-bit master as a 16-bit weight and an int8 remainder."""
    extra.copy_(long)
    weight.copy_(((long + 0x80) >> 8).to(torch.int16).view(weight.dtype))


def _bits(master: Tensor) -> Tensor:
    # Rounding would carry some NaN payloads into the sign bit, and give a zero.
    return master.masked_fill(master.isnan(), torch.nan).view(torch.int32)
