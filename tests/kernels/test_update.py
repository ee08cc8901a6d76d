"""Every back end against the plain definition, and against torch.optim in fp64."""

import copy
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same

from halfstep.kernels import Kernels, Slot, cpu, formats, reference
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.sgd import SGD

YES, NO, HALF = torch.tensor(True), torch.tensor(False), torch.tensor(0.5)
pick, flags = st.sampled_from, st.booleans()
rates, decays, dtypes = pick([0.0, 1e-3, 0.1]), pick([0.0, 0.1]), pick(list(DTYPES.values()))
rules = st.one_of(
    st.builds(
        Adam,
        rates,
        st.tuples(pick([0.0, 0.9]), pick([0.5, 0.999])),
        pick([1e-8, 1e-3]),
        decays,
        *[flags] * 3,
    ),
    st.builds(
        SGD, rates, pick([0.0, 0.9]), pick([0.0, 0.3]), decays, pick([False]), flags, first=flags
    ),
    st.builds(SGD, rates, pick([0.9]), pick([0.0]), decays, pick([True]), flags, first=flags),
)
sizes = st.lists(pick([0, 1, 7, 65, 1023, 32769]), min_size=1, max_size=3)


def slot_for(rule, master, dtype, grad):
    weight = master.to(dtype, copy=True)
    extra = None if dtype is torch.float32 else formats.blank_extra(weight)
    formats.write_master(weight, extra, master)
    is_adam = isinstance(rule, Adam)
    moments = [torch.zeros_like(master) for _ in rule.kept()]
    return Slot(weight, extra, grad, moments, torch.zeros(()) if is_adam else None)


def master_of(slot):
    return formats.read_master(slot.weight, slot.extra)


def random_slots(rule, sizes, dtype, wide_grad):
    torch.manual_seed(0)
    grad_dtype = torch.float32 if wide_grad else dtype
    return [slot_for(rule, torch.randn(n), dtype, torch.randn(n).to(grad_dtype)) for n in sizes]


@given(rules, sizes, dtypes, flags)
def test_numba_follows_the_definition(rule, sizes, dtype, wide_grad):
    ours = random_slots(rule, sizes, dtype, wide_grad)
    theirs = copy.deepcopy(ours)
    for applied in (YES, NO, YES):
        cpu.update(rule, ours, HALF, applied)
        reference.update(rule, theirs, HALF, applied)
    for found, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(master_of(found), master_of(expected), rtol=3e-7, atol=1e-7)
        torch.testing.assert_close(found.moments, expected.moments, rtol=1e-6, atol=1e-7)
        assert_same((found.grad, found.step), (expected.grad, expected.step))


def stock_optimizer(rule, weights):
    options = asdict(rule)
    del options["first"]
    return getattr(torch.optim, type(rule).__name__)(weights, **options)


@given(rule=rules, sizes=sizes, dtype=dtypes, wide_grad=flags)
def test_the_update_is_torchs(rule, sizes, dtype, wide_grad, kernels):
    slots = random_slots(rule, sizes, dtype, wide_grad)
    exact = [master_of(slot).double() for slot in slots]
    optimizer = stock_optimizer(rule, exact)
    for step in range(3):
        for slot, weight in zip(slots, exact, strict=True):
            # Far from zero even after decay, where Adam's step is all rounding error.
            slot.grad.uniform_(2, 4).mul_(torch.randn(weight.shape).sign())
            weight.grad = slot.grad.double() / 2
        optimizer.step()
        now = replace(rule, first=step == 0)
        Kernels().update(now, slots, HALF, YES)
    found = [master_of(slot).double() for slot in slots]
    torch.testing.assert_close(found, exact, rtol=1e-6, atol=1e-6)


@given(sizes=sizes, dtype=pick([*DTYPES.values(), torch.float64]), stride=pick([1, 2]))
def test_sums_of_squares(sizes, dtype, stride, kernels):
    tensors = [(torch.randn(n) * 1e4).to(dtype)[::stride] for n in sizes]
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    torch.testing.assert_close(Kernels().sum_squares(tensors), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("place", [0, 32767, 32768, 40000])
def test_a_sum_is_finite_exactly_if_the_tensor_is(dtype, place, kernels):
    tensors = torch.full((4, 40001), torch.finfo(dtype).max, dtype=dtype)
    tensors[1:, place] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    assert Kernels().sum_squares(list(tensors)).isfinite().tolist() == [True, False, False, False]


def test_results_do_not_depend_on_the_thread_count(kernels):
    rule, results = Adam(0.1, (0.9, 0.99), 1e-8, 0.1, True, False, False), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            slots = random_slots(rule, [300_001, 5], torch.bfloat16, False)
            torch.set_num_threads(threads)
            Kernels().update(rule, slots, HALF, YES)
            results.append((slots, Kernels().sum_squares([slot.grad for slot in slots])))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:2])


def test_autograd_notices_an_update(kernels):
    rule = SGD(0.1, 0.0, 0.0, 0.0, False)
    (slot,) = random_slots(rule, [3], torch.bfloat16, False)
    loss = (slot.weight * torch.ones(3, requires_grad=True)).sum()
    Kernels().update(rule, [slot], HALF, YES)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
