"""The two 16-bit formats, over every bit pattern, against torch's own conversions."""

import pytest
import torch
from support import assert_same, compute_dtype

from halfstep.kernels import Kernels, Slot, formats
from halfstep.kernels.rules.sgd import SGD

PATTERNS = torch.arange(-(2**15), 2**15).to(torch.int16)


def subtract(weight, extra, amount):
    rule = SGD(1.0, 0.0, 0.0, 0.0, False)
    slot = Slot(weight, extra, amount, [], None)
    Kernels().update(rule, [slot], torch.tensor(1.0), torch.tensor(True))


def stored_by_kernel(master, dtype):
    weight = torch.zeros_like(master, dtype=dtype)
    extra = formats.blank_extra(weight)
    subtract(weight, extra, -master)
    return weight, extra


def test_every_gradient_is_read_exactly(stored, kernels):
    values, weight = PATTERNS.view(compute_dtype(stored)), torch.zeros(2**16)
    subtract(weight, None, values)
    assert_same(weight, -values.float())


def test_fp16_rounds_as_torch_does_at_and_around_every_tie(kernels):
    values = PATTERNS[2**15 :][:0x7C00].view(torch.float16).float()
    ties = (values[1:] + values[:-1]) / 2
    master = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    master = torch.cat([master, -master, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    assert_same(stored_by_kernel(master, torch.float16), (master.half(), master))


@pytest.mark.parametrize("low", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_a_bf16_weight_and_its_remainder_are_the_master(low, kernels):
    master = (PATTERNS.int() << 16 | low).view(torch.float32)
    weight, extra = stored_by_kernel(master, torch.bfloat16)
    away_from_zero = (master.view(torch.int32) | (low == 0x8000)).view(torch.float32)
    assert_same(weight, away_from_zero.bfloat16())
    subtract(weight, extra, torch.zeros_like(master))  # has the kernel read what it wrote
    expected = master.masked_fill(master.abs().double() < 2**-134, 0)
    assert_same(formats.read_master(weight, extra), expected)


@pytest.mark.parametrize("old", [1.003, -0.999, 3e-6, 1 + 2**-8])
def test_any_edit_of_a_weight_survives_a_stale_extra(old, stored, kernels):
    edited = PATTERNS.view(compute_dtype(stored))
    edited = edited[~edited.isnan()]
    weight, extra = stored_by_kernel(torch.full(edited.shape, old), edited.dtype)
    weight.copy_(edited)
    subtract(weight, extra, torch.zeros(edited.shape))
    assert_same(weight, edited)
    assert formats.read_master(weight, extra)[edited == 0].tolist() == [0, 0]
