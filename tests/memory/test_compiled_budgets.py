"""A budget in bytes around compiled code, held against torch's allocator."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak
from support import assert_same, true_gradients, with_sgd
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from halfstep.memory.sizes import parse_size

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]
ROWS, WIDTH = 2048, 32


@pytest.fixture(autouse=True)
def _fresh_compiler():
    tracer = sys.gettrace()
    yield
    torch.compiler.reset()
    assert sys.gettrace() is tracer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """With `spread`, its peak is in a part of forward that has no backward."""

    def __init__(self, spread=0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.spread = nn.ModuleList(Block() for _ in range(2)), spread

    def forward(self, x):
        if self.spread:
            x = x + (x @ x[: self.spread].T).softmax(-1) @ x[: self.spread]
        for block in self.blocks:
            x = block(x)
        return x


def compile_as(way, model, backend):
    if way == "blocks":
        for block in model.blocks:
            block.compile(backend=backend, fullgraph=True)
    elif way == "in place":
        model.compile(backend=backend)
    elif way == "in a function":
        return torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    else:
        return torch.compile(model, backend=backend, fullgraph=True)
    return model


class Job:
    def __init__(self, memory, way="whole", backend="aot_eager", **options):
        self.model, self.counter = Model(**options), CompileCounterWithBackend(backend)
        self.run = with_sgd(self.model, "bf16", memory=memory)
        self.call = compile_as(way, self.model, self.counter)

    def loss(self, rows=ROWS):
        x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))
        out = self.call(x)
        return out.square().mean()

    def step(self, rows=ROWS):
        self.run.backward(self.loss(rows))
        self.run.step()


def needed(job, rows=ROWS):
    before = job.run.export()
    with pytest.raises(torch.OutOfMemoryError, match="at least") as caught:
        job.step(rows)
    assert_same(job.run.export(), before)
    return parse_size(re.search(r"at least (\S+ \w+)", str(caught.value))[1], torch.device("cpu"))


@pytest.mark.parametrize(
    ("way", "backend", "spread"),
    [
        ("whole", "aot_eager", 1024),
        ("blocks", "aot_eager", 0),
        ("in a function", "aot_eager", 0),
        pytest.param("in place", "aot_eager", 1024, marks=pytest.mark.long),
        pytest.param("whole", "inductor", 1024, marks=pytest.mark.long),
        pytest.param("blocks", "inductor", 0, marks=pytest.mark.long),
        pytest.param("in a function", "inductor", 0, marks=pytest.mark.long),
    ],
)
def test_the_size_that_a_refusal_names_is_enough_and_not_far_more(
    way, backend, spread, monkeypatch
):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # a budget leaves out oneDNN's buffers
    size = needed(Job("1MiB", way, backend, spread=spread))
    torch.compiler.reset()
    job = Job(size, way, backend, spread=spread)
    job.step()
    graphs = job.counter.frame_count
    assert 0.7 * size < allocator_peak(job.step) <= size
    assert job.counter.frame_count == graphs > 0


def test_a_measured_pass_has_the_bits_of_any_other():
    job = Job("1GiB", "blocks")
    first = true_gradients(job.run, job.model, job.loss())
    assert job.counter.frame_count > 0
    assert_same(true_gradients(job.run, job.model, job.loss()), first)


@pytest.mark.parametrize("way", ["whole", "in a function"])
def test_a_larger_batch_is_measured_again(way):
    job = Job("4MiB", way)
    for rows in (256, 300, 200):
        job.step(rows)
    assert needed(job, 4096) > 4 << 20
    job.step(300)
    assert job.counter.frame_count == 2


@pytest.mark.parametrize("way", ["whole", pytest.param("in a function", marks=pytest.mark.long)])
def test_a_pass_far_over_the_budget_is_stopped(way):
    job = Job("1MiB", way)
    with pytest.raises(torch.OutOfMemoryError, match="stopped before"):
        job.step(40_000)
    job.step(64)


def test_a_compiled_evaluation_is_measured():
    job = Job("2MiB", spread=1024)
    with torch.no_grad(), pytest.warns(UserWarning, match="evaluation pass"):
        job.loss()
    assert job.counter.frame_count == 1


def test_code_that_shows_no_buffers_is_not_passed_in_silence():
    from torch._dynamo.backends.common import aot_autograd

    def interpreted(graph, _):
        call = lambda args: torch.fx.Interpreter(graph).boxed_run(args)  # noqa: E731
        call._boxed_call = True
        return call

    job = Job("1GiB", backend=aot_autograd(fw_compiler=interpreted))
    with pytest.warns(UserWarning, match="cannot measure a compiled model") as caught:
        job.step()
    assert caught[0].filename == __file__
