"""Moments in one byte an element, in plain torch. docs/compact.md gives the format.

Three choices keep the rounding harmless:

- Every grid has a power-of-two pitch, so it stays put while a group's values drift. On a grid that
  follows the group's maximum, each step would add a whole rounding error to a slow average.
- A second moment is its fp32 bit pattern, cut as short as the group's range demands. The error is
  relative, so a small entry beside a large one never becomes zero.
- Adam's first moment is stored in units of its own second moment's root. A rounding error then
  moves the step by a small part of the learning rate, however the group's gradients differ.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

GROUP = 64
TOO_LARGE = 254 << 23  # the bits of 2**127. What is not below it is stored as zero
FINEST, COARSEST = 8, 23  # how many low bits of a second moment are dropped
LEAST_SCALE = 17  # as an exponent field; 2**16 over the scale must be finite
# Added to a float's bits, they carry into its exponent if it exceeds 127 or 252 times a power of 2.
PAST_127, PAST_252 = 0x1FFFF, 0x3FFFF

# The multipliers of Chris Wellons's "lowbias32" hash, as int32.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B - 2**32

_DTYPES = (torch.int8, torch.float32, torch.uint8, torch.float32)


def layout(size: int, moments: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Shapes and dtypes: the first moment's codes and scales, the second's codes and grids."""
    groups = -(-size // GROUP)
    return list(zip([(groups, GROUP), (groups,)] * moments, _DTYPES, strict=False))


def blank(size: int, moments: int, device: torch.device) -> list[Tensor]:
    """Zeros."""
    return [torch.zeros(shape, dtype=kind, device=device) for shape, kind in layout(size, moments)]


def read(packed: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """The fp32 moments of the elements [start, stop), where `start` begins a group."""
    if not packed:
        return []
    codes, scales, *second = _groups(packed, start, stop)
    moments = [codes.float() * scales[:, None]]
    if second:
        levels, grids = second[0].int(), second[1].view(torch.int32)[:, None]
        bits = (grids & ~31) + ((levels - 1) << (grids & 31))
        bits = bits.masked_fill(levels == 0, 0)
        moments = [moments[0] * _power(_root_exponent(bits)), bits.view(torch.float32)]
    return [moment.flatten()[: stop - start] for moment in moments]


def encode(moments: Sequence[Tensor], noise: Tensor | None = None) -> list[Tensor]:
    """Pack flat fp32 moments; rounding to nearest without `noise`."""
    if not moments:
        return []
    mean, *squares = map(_padded, moments)
    noise = None if noise is None else _padded(noise)
    second: list[Tensor] = []
    if squares:
        bits = squares[0].view(torch.int32)
        unfit = (bits < 0) | (bits >= TOO_LARGE)
        bits, *second = _encode_squares(bits.masked_fill(unfit, 0), noise)
        mean = mean.masked_fill(unfit, 0) * _power(254 - _root_exponent(bits))
    sizes = mean.abs().view(torch.int32)
    unfit = sizes >= TOO_LARGE
    largest = sizes.masked_fill(unfit, 0).amax(1, keepdim=True)
    exponent = (((largest + PAST_127) >> 23) - 6).clamp(min=LEAST_SCALE)
    fixed = (mean.masked_fill(unfit, 0) * _power(254 + 16 - exponent)).int()
    codes = (fixed + (0x8000 if noise is None else noise >> 4 & 0xFFFF)) >> 16
    return [codes.to(torch.int8), _power(exponent).flatten(), *second]


def write(
    packed: Sequence[Tensor], start: int, new: Sequence[Tensor], wanted: Tensor | None = None
) -> None:
    """Put what `encode` made in place, from element `start` on; unless `wanted` is false."""
    for whole, part in zip(packed, new, strict=True):
        old = whole[start // GROUP :][: len(part)]
        old.copy_(part if wanted is None else torch.where(wanted, part, old))


def draw(seed: int, step: Tensor, start: int, stop: int) -> Tensor:
    """Noise for stochastic rounding, for elements [start, stop) of the tensor that has `seed`.

    It is a hash of counters, so every back end, rank and resumed run draws the same. Of an
    element's 32 bits, its second moment uses those from the top, its first moment bits 19 to 4,
    and its master those at the bottom.
    """
    places = torch.arange(start, stop, device=step.device).to(torch.int32)
    return mix(places + key_of(seed, step))


def key_of(seed: int | Tensor, step: Tensor) -> Tensor:
    return mix(mix(step.to(torch.int32)) + seed)


def seed_from(seed: int, step: int, start: int) -> int:
    """The seed that gives a slice from `start` on the noise that it has in the whole tensor."""
    counts = torch.tensor(step, dtype=torch.int32, device="cpu")
    bits = (int(key_of(seed, counts)) + start) % 2**32
    # `mix` backwards. A shift by less than half the word takes two rounds to undo.
    bits = (bits ^ bits >> 16) * pow(SECOND_MULTIPLIER, -1, 2**32) % 2**32
    bits = (bits ^ bits >> 15 ^ bits >> 30) * pow(FIRST_MULTIPLIER, -1, 2**32) % 2**32
    return ((bits ^ bits >> 16) - int(mix(counts)) + 2**31) % 2**32 - 2**31


def mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16) & 0xFFFF


def _encode_squares(bits: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rounded bits, the codes and the grids."""
    high = bits.amax(1, keepdim=True)
    low = torch.where(bits == 0, high, bits).amin(1, keepdim=True)
    spread = (high - low).float().view(torch.int32)
    shift = (((spread + PAST_252) >> 23) - 134).clamp(FINEST, COARSEST)
    base = low >> shift << shift
    fraction = 1 << 30 if noise is None else noise >> 1 & 0x7FFFFFFF
    rounded = (bits + (fraction >> (31 - shift))) >> shift << shift
    codes = (((rounded - base) >> shift) + 1).masked_fill(bits == 0, 0)
    return rounded, codes.to(torch.uint8), (base | shift).view(torch.float32).flatten()


def _root_exponent(bits: Tensor) -> Tensor:
    return ((bits >> 23) + 127) >> 1


def _power(exponent_field: Tensor) -> Tensor:
    return (exponent_field << 23).view(torch.float32)


def _groups(packed: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    return [tensor[start // GROUP : -(-stop // GROUP)] for tensor in packed]


def _padded(flat: Tensor) -> Tensor:
    missing = -len(flat) % GROUP
    return (torch.nn.functional.pad(flat, (0, missing)) if missing else flat).reshape(-1, GROUP)
