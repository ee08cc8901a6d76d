"""Compiled models beside compact state, any optimizer, resuming, and code that they call."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from problem import Net, joined_loss, movement, stock_training
from support import (
    Calls,
    assert_same,
    gradients,
    prepare,
    relative_error,
    tolerance,
    true_gradients,
    with_sgd,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import halfstep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]
ADAMW = partial(torch.optim.AdamW, lr=1e-3, eps=1e-4)  # or rounding decides the first steps' signs


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def compiled(model, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, backend=counter, fullgraph=True), counter


def moved(make, precision, backend="aot_eager", **options):
    """After four steps of two batches, which one graph has served."""
    model = Net()
    run = prepare(model, make(model.parameters()), precision, clip_norm=0.5, **options)
    call, counter = compiled(model, backend)
    for seed in range(8):
        run.backward(joined_loss(call, seed))
        assert seed % 2 == 0 or run.step().applied
    assert counter.frame_count == 1
    return movement(run.export()), run


@pytest.mark.parametrize(
    ("precision", "memory", "backend"),
    [
        ("bf16", "min", "aot_eager"),
        pytest.param("fp16", None, "aot_eager", marks=pytest.mark.long),
        pytest.param("bf16", "min", "inductor", marks=pytest.mark.long),
    ],
)
def test_compact_state_learns_as_fp32_does(precision, memory, backend):
    found, run = moved(ADAMW, precision, backend, state="compact", memory=memory)
    assert relative_error(found, stock_training(4, 2, ADAMW)[0]) < 0.05
    held = [t for entry in run._given[1].state.values() for t in entry.values()]
    count = sum(each.numel() for each in found.values())
    assert count < sum(t.nbytes for t in held if torch.is_tensor(t)) < 3 * count  # of 8


@pytest.mark.parametrize(
    ("make", "precision", "backend"),
    [
        (partial(torch.optim.RMSprop, lr=1e-4, eps=1e-4, momentum=0.5), "bf16", "aot_eager"),
        pytest.param(
            partial(torch.optim.Adafactor, lr=1e-3), "fp16", "aot_eager", marks=pytest.mark.long
        ),
        pytest.param(
            partial(torch.optim.Adadelta, lr=0.1), "bf16-mixed", "aot_eager", marks=pytest.mark.long
        ),
        pytest.param(torch.optim.Adadelta, "bf16", "inductor", marks=pytest.mark.long),
    ],
)
def test_other_optimizers_learn_as_in_fp32(make, precision, backend):
    found, _ = moved(make, precision, backend)
    assert relative_error(found, stock_training(4, 2, make)[0]) < 0.05


@pytest.mark.long
def test_an_optimizer_calls_the_compiled_model_from_its_closure():
    def trained(precision):
        model = call = Net()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        run = precision and prepare(model, optimizer, precision)
        if run:
            call, counter = compiled(model)

        def closure():
            optimizer.zero_grad()
            loss = joined_loss(call, 0)
            run.backward(loss) if run else loss.backward()
            return loss

        (run or optimizer).step(closure)
        assert not run or counter.frame_count == 1
        return movement(run.export() if run else model.state_dict())

    assert relative_error(trained("fp16"), trained(None)) < 0.02


def with_every_kind_of_state(seed, precision, make, state):
    torch.manual_seed(seed)
    middle = nn.Linear(67, 67, bias=False), nn.BatchNorm1d(67), nn.Tanh(), nn.Dropout(0.2)
    model = nn.Sequential(nn.Linear(8, 67), *middle, nn.Linear(67, 1))
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = halfstep.LossScaler(init_scale=8, growth_interval=2, enabled="fp16" in precision)
    options = {"state": state, "scheduler": scheduler, "scaler": scaler, "clip_norm": 0.5}
    return prepare(model, optimizer, precision, **options), model


def train(run, model, seeds):
    for seed in seeds:
        run.backward(joined_loss(model, seed))
        if seed % 2:
            run.step()
    return run.state_dict()


@pytest.mark.parametrize(
    ("settings", "stop", "backend"),
    [
        (("fp16", ADAMW, "compact"), 3, "aot_eager"),  # between two micro-batches
        pytest.param(
            ("fp16", torch.optim.RMSprop, "exact"), 4, "aot_eager", marks=pytest.mark.long
        ),
        pytest.param(("bf16", ADAMW, "exact"), 3, "inductor", marks=pytest.mark.long),
    ],
)
def test_resuming_is_bit_for_bit(settings, stop, backend, tmp_path):
    run, model = with_every_kind_of_state(0, *settings)
    call, counter = compiled(model, backend)
    train(run, call, range(stop))
    run.save(tmp_path / "run.pt")
    end, graphs = train(run, call, range(stop, 8)), counter.frame_count

    run.load(tmp_path / "run.pt")
    assert_same(train(run, call, range(stop, 8)), end)
    assert counter.frame_count == graphs > 0

    torch.compiler.reset()
    fresh, model = with_every_kind_of_state(1, *settings)
    fresh.load(tmp_path / "run.pt")
    assert_same(train(fresh, compiled(model, backend)[0], range(stop, 8)), end)


def test_code_that_a_graph_break_leaves_uncompiled_reads_its_tensors_properties():
    def forward(model, x):
        for layer in model.layers:  # a break in a loop leaves the whole function to Python
            x = layer(x)
            torch._dynamo.graph_break()
            seen.append((x.shape, x.device, x.dtype, x.ndim, x.requires_grad, x.T.shape))
        return x

    model, seen = Calls(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(2))), []
    prepare(model)
    assert_same(torch.compile(model, backend="eager")(torch.ones(3, 4)), model(torch.ones(3, 4)))
    assert seen == [((3, 4), torch.device("cpu"), torch.bfloat16, 2, True, (4, 3))] * 4


def test_a_product_in_a_custom_backward_breaks_no_graph(arithmetic):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, matrix):
            ctx.save_for_backward(matrix)
            return F.linear(x, matrix)

        @staticmethod
        def backward(ctx, grad):
            (matrix,) = ctx.saved_tensors
            return (F.linear(grad, matrix.T) + grad @ matrix) / 2, None

    matrix = torch.randn(1, 8).bfloat16()
    model = Calls(lambda m, x: Product.apply(m.layer(x), matrix), layer=nn.Linear(8, 8))
    plain = copy.deepcopy(model)
    joined_loss(lambda x: F.linear(plain.layer(x), matrix.float()), 0).backward()
    run = with_sgd(model, "bf16")
    found = true_gradients(run, model, joined_loss(compiled(model)[0], 0))
    assert relative_error(found, gradients(plain)) < tolerance("bf16")


def test_a_custom_backward_can_switch_the_casts_off():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            with torch.autocast("cpu", enabled=False):
                return grad @ matrix

    matrix, model = torch.randn(8, 8), Calls(lambda m, x: Product.apply(x), w=torch.ones(1))
    prepare(model)
    x = torch.ones(2, 8, requires_grad=True)
    compiled(model)[0](x).sum().backward()
    assert relative_error(x.grad, torch.ones(2, 8) @ matrix) < 1e-6
