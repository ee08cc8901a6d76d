"""`memory="min"` does as well as placing `recompute` by hand."""

import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak, assert_same, gradients
from support import Calls
from torch import nn

import halfstep
from halfstep.memory import search


class Wrapped(nn.Module):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.conv = nn.Conv1d(*sizes, **options)

    def forward(self, x):
        return F.gelu(self.conv(x))


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Residual(16), Residual(16)

    def forward(self, x):
        return self.second(self.first(x))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 3), nn.ModuleList(Residual(16) for _ in range(3))

    def forward(self, x):
        shares = self.router(x).softmax(-1).split(1, -1)
        return sum(share * expert(x) for share, expert in zip(shares, self.experts, strict=True))


def front_end():
    return Stack(Wrapped(16 if i else 1, 16, 3, stride=2) for i in range(6))


def stages():
    widths = [16, 14, 12, 10, 8, 6, 4, 2]
    pairs = itertools.pairwise(widths)
    return [nn.Sequential(Residual(a), Residual(a), Residual(a), nn.Linear(a, b)) for a, b in pairs]


def looped():
    return Calls(lambda m, x: m.block(m.block(m.block(m.block(x)))), block=Halves())


SOUND, TOKENS = (2, 1, 4096), (1024, 16)
# The model, the shape of its input, and the names of what a careful user would wrap.
MODELS = {
    "wrapped layers": (lambda: [front_end(), nn.Conv1d(16, 2, 1)], SOUND, r"0\.layers\.\d"),
    "beside a flat head": (
        lambda: [front_end(), *(nn.Conv1d(16, 16, 1) for _ in range(4))],
        SOUND,
        r"0\.layers\.\d",
    ),
    "seven stages": (stages, TOKENS, r"\d\.[012]"),
    "a block in a loop": (lambda: [looped(), nn.Linear(16, 2)], TOKENS, r"0\.block"),
    "halves of few blocks": (lambda: [Halves(), Halves()], TOKENS, r"\d\.(first|second)"),
}


@pytest.fixture(autouse=True)
def _small_blocks_are_cut(monkeypatch):
    monkeypatch.setattr(search, "_WORTH_A_CUT", 1 << 16)


def measured(model, x, **options):
    """The peak of a pass, and its gradients."""
    run = halfstep.prepare(model, torch.optim.SGD(model.parameters()), precision="fp32", **options)
    return allocator_peak(lambda: run.backward(model(x).square().mean())), gradients(model)


@pytest.mark.parametrize("name", MODELS)
def test_min_does_as_well_as_a_careful_hand(name):
    build, shape, chosen = MODELS[name]
    model, x = nn.Sequential(*build()), torch.randn(shape, requires_grad=True)
    plain, by_hand = copy.deepcopy(model), copy.deepcopy(model)
    for key, module in list(by_hand.named_modules()):
        if re.fullmatch(chosen, key):
            halfstep.recompute(module)
    (ours, found), (wanted, _) = measured(model, x, memory="min"), measured(by_hand, x)
    everything, expected = measured(plain, x)
    assert ours <= 1.05 * wanted < everything
    assert_same(found, expected)


def test_a_flat_stack_is_cut_where_its_resolution_changes():
    layers = [nn.Conv1d(16 if i else 1, 16, 3, stride=2) for i in range(9)]
    flat = nn.Sequential(*(each for layer in layers for each in (layer, nn.GELU())))
    pairs = (nn.Sequential(copy.deepcopy(layer), nn.GELU()) for layer in layers)
    by_hand, x = nn.Sequential(*map(halfstep.recompute, pairs)), torch.randn(SOUND)
    assert measured(flat, x, memory="min")[0] <= 1.05 * measured(by_hand, x)[0]


def names(model):
    return {found.name: len(found.cuts) for found in search.find_regions(model).values()}


def test_a_layer_with_experts_stays_whole():
    assert names(Stack([Mixture(), Mixture()])).keys() == {"layers.0", "layers.1"}


def test_only_the_last_blocks_of_a_deep_stack_are_cut():
    assert list(names(Stack(Halves() for _ in range(7))).values()) == [0, 0, 0, 2, 2, 2, 2]


def test_adapters_do_not_turn_layers_into_blocks():
    def adapted():
        base = nn.Linear(16, 16).requires_grad_(False)
        return Calls(None, base=base, a=nn.Linear(16, 2), b=nn.Linear(2, 16))

    blocks = [Calls(None, q=adapted(), k=adapted(), v=adapted(), o=adapted()) for _ in range(3)]
    assert names(nn.Sequential(*(Stack([block]) for block in blocks))).keys() == {"0", "1", "2"}


def test_a_budget_keeps_its_plan_when_a_batch_is_too_small_to_be_cut():
    model = nn.Sequential(nn.Linear(16, 16), Halves(), Halves())
    optimizer = torch.optim.SGD(model.parameters())
    run = halfstep.prepare(model, optimizer, precision="fp32", memory="2MiB")
    peaks = []
    for rows in (1024, 1024, 1000, 1000):
        x = torch.randn(rows, 16)
        peaks.append(allocator_peak(lambda x=x: run.backward(model(x).square().mean())))
        run.step()
    assert 1.2 * peaks[0] < min(peaks[1:]) <= max(peaks) <= 2 << 20
