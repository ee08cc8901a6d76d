"""Random programs give autograd's own gradients, to the bit, whatever is kept."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from torch import nn

import halfstep
from halfstep.memory.regions import region_of

SIDE = 4


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(square)
        return square * x

    @staticmethod
    def backward(ctx, grad):
        assert ctx.saved_tensors[0].shape == grad.shape  # a second access must work too
        return 3 * ctx.saved_tensors[0] * grad


def through_numpy(m, a, b):
    scratch = b.detach().clone()
    scratch.numpy()[0] += 1
    return a * scratch


def set_row(m, a, b):
    a[1] = b[2] * 2
    return a


def fill_in_halves(m, a, b):
    out = torch.empty_like(a)
    out[:2], out[2:] = a[2:].cos(), b[:2]
    return out.sin()


def count_calls(m, a, b):
    before = a + m.counter
    m.counter += 1
    return (before * (m.counter + 0)).sin()


def edit_data(m, a, b):
    result = (a + b).exp()
    result.data.round_()
    return result


STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: (a @ b).tanh(),
    lambda m, a, b: a.sin(),
    lambda m, a, b: a.softmax(0),
    lambda m, a, b: a.t(),
    lambda m, a, b: a[1:2].expand(SIDE, SIDE) * b,
    lambda m, a, b: a.flatten().flip(0).view(SIDE, SIDE),
    lambda m, a, b: a.detach() * b,
    lambda m, a, b: torch.cat([a, b]).cos().chunk(2)[1].clone(),
    lambda m, a, b: a.sort(1).values,
    lambda m, a, b: a.bfloat16().sigmoid().float(),
    lambda m, a, b: a[torch.tensor([0, 0, 3, 1])],
    lambda m, a, b: a.index_add(0, torch.tensor([0, 0, 3, 1]), b).sin(),
    lambda m, a, b: torch.complex(a, b).conj().exp().imag * 0.1,
    lambda m, a, b: m.linear(a),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a * m.linear.weight,
    lambda m, a, b: a.add_(b.clone()),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: (a[:, :2].mul_(2), a)[1],
    lambda m, a, b: (a + 1).t_().sin(),
    lambda m, a, b: a * torch.add(b.detach(), 1, out=torch.empty(0)),
    lambda m, a, b: F.dropout(a, 0.5),
    lambda m, a, b: F.rrelu(a, training=True),
    lambda m, a, b: a * torch.randn_like(b),
    lambda m, a, b: a * torch.rand(SIDE, generator=m.generator),
    lambda m, a, b: a * torch.zeros(SIDE).uniform_(generator=m.generator),
    lambda m, a, b: (a * m.python.random()).sin(),
    lambda m, a, b: a.sin() if b.sum() > 0 else a.cos(),
    lambda m, a, b: Cube.apply(a.tanh()),
    lambda m, a, b: m.inner(a),
    set_row,
    fill_in_halves,
    count_calls,
    through_numpy,
    edit_data,
]


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.linear, self.norm = nn.Linear(SIDE, SIDE), nn.BatchNorm1d(SIDE)
        self.inner = nn.Sequential(nn.Tanh(), nn.Linear(SIDE, SIDE), nn.Dropout(), nn.GELU())
        self.register_buffer("counter", torch.zeros(()))
        self.generator, self.python = torch.Generator().manual_seed(1), random.Random(2)

    def forward(self, x, y):
        values = [x, y, x * y]
        for step, first, second in self.steps:
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            values.append(STEPS[step](self, a, b))
        return {"last": values[-1] * 1, "some": values[2::3]}


class AnyChoice:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def wants_timings(self):
        return False

    def keeps_all(self, region):
        return False

    def before_verifying(self):
        return lambda alive, scratch: None

    def watch(self, replayer):
        pass

    def choose(self, region, replayer, saved):
        for share in (self.random.random(), 0.2):  # the second round is a later eviction
            replayer.drop({v for v in replayer.sizes if self.random.random() < share})


def outcome(steps, calls, backwards, wrap):
    torch.manual_seed(0)
    model = Program(steps)
    wrap(model)
    leaf = torch.randn(SIDE, SIDE, requires_grad=True)
    shared = leaf * 1
    loss = 0
    for _ in range(calls):
        out = model(shared, shared.t() if len(steps) % 2 else leaf + 1)
        loss = loss + out["last"].sum() + sum(each.mean() for each in out["some"])
    for remaining in reversed(range(backwards)):
        loss.backward(retain_graph=bool(remaining))
    grads = [t.grad for t in (leaf, *model.parameters()) if t.grad is not None]
    states = [torch.get_rng_state(), model.generator.get_state()]
    return [loss.detach(), *grads, *model.buffers(), *states]


@pytest.mark.slow
@settings(max_examples=share_of(500))
@given(
    steps=st.lists(
        st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 3), st.integers(0, 5)), max_size=12
    ),
    calls=st.integers(1, 3),  # the first is verified, which leaves little to choose
    backwards=st.integers(1, 2),
    choice=st.none() | st.integers(0, 1000),
    nested=st.booleans(),
)
def test_gradients_are_bit_identical(steps, calls, backwards, choice, nested):
    def wrap(model):
        halfstep.recompute(model)
        region_of(model).chooser = None if choice is None else AnyChoice(choice)
        if nested:
            halfstep.recompute(model.inner)

    try:
        expected = outcome(steps, calls, backwards, lambda model: None)
    except RuntimeError:
        return  # autograd itself refuses the program
    for ours, theirs in zip(outcome(steps, calls, backwards, wrap), expected, strict=True):
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()
