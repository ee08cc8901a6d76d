"""The compact format loses little, and nothing on average."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same, relative_error

import halfstep
from halfstep.kernels import formats, moments

DRAWS = 4096


def bits(count, step=1, seed=0):
    return moments.draw(seed, torch.tensor(float(step)), 0, count)


def through_24_bits(master, dtype, random=None):
    weight = torch.empty_like(master, dtype=dtype)
    extra = formats.blank_extra(weight, compact=True)
    formats.write_master(weight, extra, master, random)
    return formats.read_master(weight, extra)


def test_random_bits_are_balanced_and_unrelated():
    streams = [bits(1 << 16, step, seed) for step, seed in ((1, 0), (2, 0), (1, 1), (2, 1))]
    streams.append(streams[0].roll(1))
    signs = torch.stack([(s >> bit & 1) * 2.0 - 1 for s in streams for bit in range(32)])
    assert signs.mean(1).abs().max() < 0.02
    assert (signs @ signs.T / signs.shape[1] - torch.eye(len(signs))).abs().max() < 0.02


@given(value=st.floats(-65504, 65504, width=32))
def test_a_master_is_rounded_to_a_neighbour_without_bias(value, stored):
    value = value if abs(value) > 1e-37 else 0.0
    master = torch.full((DRAWS,), value)
    pitch = abs(value) * 2.0**-15
    if stored == "fp16":
        pitch = max(abs(value) * 2.0**-18, 2.0**-32) if abs(value) >= 2.0**-25 else 2.0**-25
    errors = through_24_bits(master, DTYPES[stored], bits(DRAWS)).double() - value
    assert errors.abs().max() <= pitch
    assert errors.mean().abs() <= 0.05 * pitch
    nearest = through_24_bits(master, DTYPES[stored])
    assert (nearest.double() - value).abs().max() <= pitch / 2
    assert_same(through_24_bits(nearest, DTYPES[stored], bits(DRAWS)), nearest)


@pytest.mark.parametrize("stale", [-128, -1, 0, 127])
def test_any_remainder_leaves_any_weight_as_it_is(stored, stale):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(DTYPES[stored])
    extra = torch.full_like(weight, stale, dtype=torch.int8)
    master = formats.read_master(weight, extra)
    assert_same(master.isnan(), weight.isnan())
    assert not master[weight == 0].any()
    again = torch.empty_like(weight)
    formats.write_master(again, extra, master)
    assert_same(again, weight)


@given(st.integers(-18, 10), st.integers(0, 28), st.integers(0, 99))
def test_moments_are_rounded_without_bias_whatever_their_range(top, decades, seed):
    torch.manual_seed(seed)
    root = 10 ** torch.empty(64).uniform_(max(top - decades, -18), top)
    root[:3] = 0
    mean, square = root * torch.empty(64).uniform_(-3, 3), root.square()
    packed = moments.encode([mean.repeat(DRAWS), square.repeat(DRAWS)], bits(64 * DRAWS))
    means, squares = (m.view(DRAWS, 64).double() for m in moments.read(packed, 0, 64 * DRAWS))
    assert not means[:, :3].any() and not squares[:, :3].any()
    ratios, slips = (squares / square)[:, 3:], ((means - mean) / root)[:, 3:]
    binades = (square.max().double() / square[3:].min()).log2()
    assert (ratios - 1).abs().max() <= min(1, (binades + 1) / 126)
    assert (ratios.mean(0) - 1).abs().max() < 0.03
    assert slips.abs().max() < 0.2
    assert slips.mean(0).abs().max() < 0.005


def trained(kind, state, gradients, **options):
    """Yields the weight and the optimizer after each step. `state=None` is torch's own, in fp64."""
    dtype = torch.float32 if state else torch.float64
    weight = torch.nn.Parameter(torch.zeros(gradients(0).shape, dtype=dtype))
    options = {**options, "state": state} if state else options
    optimizer = getattr(halfstep.optim if state else torch.optim, kind)([weight], **options)
    for step in range(10**9):
        weight.grad = gradients(step).to(dtype)
        optimizer.step()
        yield weight.detach().double().clone(), optimizer.state[weight]


def after(steps, *arguments, **options):
    return next(x for step, x in enumerate(trained(*arguments, **options)) if step == steps - 1)


def random(step, shape=(64, 128)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(step))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"betas": (0.9, 0.95), "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
@pytest.mark.sampled
def test_the_path_is_torchs(kind, options, kernels):
    found, expected = (after(60, kind, s, random, **options)[0] for s in ("compact", None))
    assert relative_error(found, expected) < 0.04


def test_gradients_of_any_size_in_one_group_all_get_their_step():
    sizes = 10 ** torch.empty(64, 128).uniform_(-20, 10)
    found, expected = (
        after(30, "AdamW", state, lambda step: sizes * (1 + random(step) / 2))[0]
        for state in ("compact", None)
    )
    ratios = (found / expected)[sizes > 1e-18]
    assert ratios.min() > 0.4 and ratios.max() < 2.5
    assert ratios.mean() == pytest.approx(1, abs=0.1)  # one over a noisy root is a little high


def test_a_second_moment_decays_beside_steady_neighbours():
    def gradients(step):
        grad = torch.ones(1024, 64)
        grad[:, 5] = 0.5 if step < 500 else 0
        return grad

    _, state = after(2500, "AdamW", "compact", gradients)
    names = ("exp_avg_codes", "exp_avg_scales", "exp_avg_sq_codes", "exp_avg_sq_grids")
    squares = moments.read([state[name] for name in names], 0, 1024 * 64)[1].view(1024, 64)
    assert squares[:, 5].mean() == pytest.approx(0.25 * (1 - 0.999**500) * 0.999**2000, rel=0.03)
    assert squares[:, 6].mean() == pytest.approx(1 - 0.999**2500, rel=0.02)


@pytest.mark.parametrize("beta2", [0.9, 0.95, 0.999])
def test_a_rarely_seen_row_takes_no_large_step(beta2):
    def gradients(step):  # rows of 24, so that rare and common ones share groups
        rows = torch.arange(200)[:, None]
        rare = ((step + rows) % 150 == 0) * 10.0 ** -(rows % 7)
        return random(step, (200, 24)) * torch.where(rows % 2 == 0, 10.0, rare)

    options = {"lr": 1.0, "betas": (0.9, beta2), "weight_decay": 0}
    paths = zip(
        range(400),
        *(trained("AdamW", s, gradients, **options) for s in ("compact", None)),
        strict=False,
    )
    ours, exact = (
        torch.stack(side).diff(dim=0)
        for side in zip(*((a[0], b[0]) for _, a, b in paths), strict=True)
    )
    assert (ours.abs() <= 2 * exact.abs() + 0.5).all()
    assert relative_error(ours[:, 1::2], exact[:, 1::2]) < 0.25


def test_updates_far_below_the_masters_last_bit_add_up(stored):
    weight = torch.nn.Parameter(torch.ones(8192, dtype=DTYPES[stored]))
    optimizer = halfstep.optim.SGD([weight], lr=2.0**-21, state="compact")
    weight.grad = -torch.ones_like(weight)
    for _ in range(200):
        optimizer.step()
    remainder = optimizer.state_dict()["state"][0][f"{stored}_remainder8"]
    moved = formats.read_master(weight.detach(), remainder).double() - 1
    assert moved.mean() == pytest.approx(200 * 2.0**-21, rel=0.03)


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_gradient_leaves_its_neighbours_alone(kind, bad, kernels):
    def gradients(value):
        return lambda step: random(step).index_fill_(1, torch.tensor(7), value if step == 0 else 0)

    options = {"momentum": 0.9} if kind == "SGD" else {}
    found, expected = (after(3, kind, "compact", gradients(x), **options) for x in (bad, 0.0))
    assert_same(found[1], expected[1])
    assert_same(found[0][:, 8:], expected[0][:, 8:])
