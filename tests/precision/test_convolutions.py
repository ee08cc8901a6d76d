"""Convolutions in wide arithmetic: which calls our kernel serves, and that they act as torch's."""

import copy
import itertools
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    Calls,
    assert_exact_and_reported,
    assert_same,
    compute_dtype,
    prepare,
    relative_error,
    with_threads,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep import internals

OURS, UNUSUAL = "halfstep's", "torch's (unusual shapes or options)"
IMAGES, FILTERS = (2, 3, 7, 6), (4, 3, 3, 3)


@pytest.fixture(autouse=True)
def _wide(monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    monkeypatch.setattr(internals, "cpu_suits_our_kernels", lambda: True)


@pytest.fixture
def run(stored):
    return prepare(nn.Identity(), None, stored)


def whole_numbers(*shapes):
    """Small ones, with which 16 bits are exact."""
    return [torch.randint(-1, 2, shape).float().requires_grad_() for shape in shapes]


def options(func, *args, **kwargs):
    return lambda *tensors: func(*tensors, *args, **kwargs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("function", "shapes", "route"),
    [
        (options(F.conv2d, (2, 1), [1], (1, 2), 1), [IMAGES, FILTERS, (4,)], OURS),
        (lambda x, w, b: F.conv2d(bias=b, weight=w, input=x), [IMAGES, FILTERS, (4,)], OURS),
        (options(F.conv2d, padding="same", dilation=(1, 3)), [IMAGES, FILTERS], OURS),
        (options(F.conv2d, padding="valid", stride=2), [IMAGES, FILTERS], OURS),
        (lambda *two: F.conv2d(*two).relu_(), [IMAGES[1:], FILTERS], OURS),
        (options(F.conv1d, 2, 3), [(2, 3, 9), (4, 3, 2), (4,)], OURS),
        (options(F.conv_transpose1d, 3, 1, 2, 1, 2), [(2, 4, 9), (4, 3, 2), (3,)], OURS),
        (options(F.conv_transpose2d, stride=2), [(2, 4, 3, 3), (4, 3, 1, 1), (3,)], OURS),
        (options(F.conv2d, padding="same"), [IMAGES, (4, 3, 2, 2)], UNUSUAL),
        (
            options(F.conv_transpose1d, output_padding=1, dilation=2),
            [(2, 4, 9), (4, 3, 2)],
            UNUSUAL,
        ),
        (F.conv2d, [(0, 3, 7, 6), FILTERS], UNUSUAL),
        (options(F.conv2d, groups=3), [IMAGES, (3, 1, 3, 3)], "torch's (groups)"),
        (F.conv3d, [(*IMAGES, 2), (*FILTERS, 1)], "torch's (3 dimensions)"),
        (lambda x, w: F.conv2d(x.double(), w.double()), [IMAGES, FILTERS], "torch's (not dense"),
    ],
)
def test_each_spelling_is_right_and_reported(function, shapes, route, run):
    assert_exact_and_reported(
        function, whole_numbers(*shapes), 1, run, f"wide convolution: {route}"
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.conv2d, [IMAGES, (4, 2, 3, 3)]),
        (F.conv2d, [IMAGES, (4, 3, 9, 3)]),
        (F.conv2d, [IMAGES, FILTERS, (3,)]),
        (F.conv2d, [IMAGES[2:], FILTERS]),
        (F.conv1d, [IMAGES, FILTERS]),
        (F.conv_transpose2d, [IMAGES, FILTERS]),
        (options(F.conv2d, stride=0), [IMAGES, FILTERS]),
        (options(F.conv2d, stride=(1, 1, 1)), [IMAGES, FILTERS]),
        (options(F.conv2d, padding=-1), [IMAGES, FILTERS]),
        (options(F.conv2d, padding="full"), [IMAGES, FILTERS]),
        (options(F.conv2d, padding="same", stride=2), [IMAGES, FILTERS]),
    ],
)
def test_a_wrong_call_gets_torchs_error(function, shapes, run):
    with pytest.raises(RuntimeError) as stock:
        function(*whole_numbers(*shapes))
    with run.autocast(), pytest.raises(RuntimeError) as ours:
        function(*whole_numbers(*shapes))
    assert str(ours.value) == str(stock.value)


def channels_last(tensor):
    return tensor.new_empty(len(tensor), *tensor.shape[2:], tensor.shape[1]).movedim(-1, 1)


def sliced(tensor):
    return channels_last(tensor.repeat_interleave(2, -1))[..., ::2]


@pytest.mark.parametrize("func", [F.conv1d, F.conv2d, F.conv_transpose1d, F.conv_transpose2d])
def test_the_output_has_torchs_layout(func, run, stored):
    def convolve(dtype, channels, side, taps, of_input, of_weight):
        filters = (channels, 5) if "transpose" in func.__name__ else (5, channels)
        input = of_input(torch.empty(2, channels, *[side] * dimensions, dtype=dtype))
        weight = of_weight(torch.empty(*filters, *[taps] * dimensions, dtype=dtype))
        return func(input, weight, padding=taps // 2)

    dimensions, layouts = int(func.__name__[-2]), (torch.clone, channels_last)
    for case in itertools.product((1, 8), (1, 6), (1, 3), (*layouts, sliced), layouts):
        with run.autocast():
            found = convolve(compute_dtype(stored), *case)
        expected = convolve(torch.float32, *case)
        assert found.shape == expected.shape
        assert found.stride() == expected.stride() or case[1] == 1  # both layouts are the same


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_what_the_wanted_gradients_need_is_kept(wanted, run, stored):
    leaves = whole_numbers(IMAGES, FILTERS, (4,))
    given = [
        (t if i in wanted else t.detach()).to(compute_dtype(stored)) for i, t in enumerate(leaves)
    ]
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in given[:2]]
    with run.autocast():
        loss = F.conv2d(*given).sum()
    del given
    assert [each() is not None for each in memory] == [1 in wanted, 0 in wanted]
    asked = [leaves[i] for i in wanted]
    assert_same(
        torch.autograd.grad(loss, asked), torch.autograd.grad(F.conv2d(*leaves).sum(), asked)
    )


def test_batched_gradients_and_transforms(run):
    def convolve(*given):
        with run.autocast():
            return F.conv1d(*given, stride=2).float()

    given = tuple(whole_numbers((1, 2, 7), (3, 2, 3), (3,)))
    expected = torch.autograd.functional.jacobian(options(F.conv1d, stride=2), given)
    assert_same(torch.autograd.functional.jacobian(convolve, given, vectorize=True), expected)
    assert_same(torch.func.jacrev(convolve, (0, 1, 2))(*given), expected)


def test_a_gradient_penalty_behind_a_frozen_layer(run):
    def penalty_gradient(context):
        with context():
            out = F.conv1d(F.conv1d(input, first, bias, padding=1), frozen.detach())
        (slope,) = torch.autograd.grad(out.sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), first)

    input, first, bias, frozen = whole_numbers((2, 2, 5), (3, 2, 3), (3,), (2, 3, 1))
    assert (
        relative_error(penalty_gradient(run.autocast), penalty_gradient(torch.enable_grad)) < 0.01
    )


def test_a_weight_that_is_replaced_before_backward_is_not_misread(run, stored):
    input, weight = (t.detach().to(compute_dtype(stored)) for t in whole_numbers(IMAGES, FILTERS))
    with run.autocast():
        loss = F.conv2d(input.requires_grad_(), weight).sum()
    expected = torch.autograd.grad(loss, input, retain_graph=True)
    weight.data = weight.data.float()
    assert_same(torch.autograd.grad(loss, input, retain_graph=True), expected)
    weight.data = weight.data[:2].to(input.dtype)
    with pytest.raises(RuntimeError, match="Do not assign"):
        torch.autograd.grad(loss, input, retain_graph=True)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        torch.autograd.grad(loss, input)


@pytest.mark.parametrize("func", [F.conv2d, F.conv_transpose2d])
def test_torch_counts_the_same_flops(func, run):
    given, counts = whole_numbers(IMAGES, (3, 3, 2, 3), (3,)), []
    for context in (torch.enable_grad, run.autocast):
        with FlopCounterMode(display=False) as counter, context():
            func(*given, stride=2).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_network_has_fp32s_gradients_and_the_same_bits_when_it_is_replayed(layout):
    def block(*layers):
        return nn.Sequential(
            *(m for layer in layers for m in (layer, nn.GroupNorm(2, 16), nn.SiLU()))
        )

    original = nn.Sequential(
        block(nn.Conv2d(3, 16, 7, 2, 3), nn.Conv2d(16, 16, 1)),
        block(nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding="same", dilation=2)),
        block(nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.Conv2d(16, 16, 3, padding_mode="reflect")),
    ).to(memory_format=layout)
    images, found = torch.randn(4, 3, 40, 40), []
    for memory in (None, "min"):
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = halfstep.prepare(model, optimizer, precision="bf16", memory=memory)
        run.backward(model(images).square().mean())
        found.append([weight.grad for weight in model.parameters()])
        assert run.report().operations == (f"wide convolution: {OURS}",)
    original(images).square().mean().backward()
    assert_same(*found)
    assert relative_error(found[0], [weight.grad for weight in original.parameters()]) < 0.02


def general(stride, padding, transposed):
    return options(torch.convolution, None, [stride], [padding], [1], transposed, [0], 1)


def in_channels_last(func, *args):
    return lambda x, w: func(x.contiguous(memory_format=torch.channels_last), w, *args)


SMALL_IMAGES = [
    (options(F.conv1d, None, 2, 1), [(2, 64, 1), (40, 64, 3)]),
    (options(F.conv1d, stride=4, padding=1), [(2, 16, 3), (32, 16, 3)]),
    (options(F.conv1d, stride=np.int64(2), padding=np.int64(1)), [(64, 1), (40, 64, 3)]),
    (options(F.conv2d, padding="same", groups=2), [(2, 16, 2, 3), (16, 8, 4, 3)]),
    (options(F.conv2d, None, 2, (0, 1), (1, 2), 2), [(1, 48, 6, 1), (32, 24, 4, 1)]),
    (options(F.conv3d, None, (2, 2, 3), (3, 0, 2)), [(2, 16, 3, 7, 7), (32, 16, 4, 3, 5)]),
    (options(F.conv2d, None, 2, 1), [(2, 32, 16, 1), (32, 32, 3, 3)]),
    (options(F.conv2d, None, (3, 4), (1, 2), 1, 8), [(1, 8, 20, 3), (8, 1, 3, 3)]),
    (options(F.conv3d, None, 1, (2, 1, 1), 1, 24), [(3, 24, 4, 2, 2), (24, 1, 5, 3, 2)]),
    (options(F.conv_transpose1d, None, 3, 1, 1), [(1, 16, 1), (16, 32, 3)]),
    (options(F.conv_transpose3d, None, 1, (2, 0, 0)), [(2, 64, 3, 5, 1), (64, 32, 5, 1, 1)]),
    (options(F.conv3d, None, (2, 4, 2), (3, 0, 0)), [(3, 8, 4, 4, 6), (32, 8, 4, 4, 3)]),
    (in_channels_last(F.conv2d, None, (1, 4), (1, 0)), [(2, 16, 8, 4), (16, 16, 3, 4)]),
    (in_channels_last(F.conv2d, None, (1, 2), "valid", 1, 2), [(3, 2, 30, 2), (6, 1, 1, 2)]),
    (in_channels_last(F.conv_transpose2d, None, (1, 2)), [(2, 3, 20, 1), (3, 1, 7, 5)]),
    (in_channels_last(F.conv2d, None, 2), [(2, 3, 32, 32), (16, 3, 1, 1)]),
    (general(2, 1, False), [(2, 64, 1), (40, 64, 3)]),
    (general(2, 1, True), [(3, 16, 1), (16, 40, 3)]),
]
WIDE_MARGINS = [
    (options(F.conv1d, None, 4, 20), [(2, 2, 400), (16, 2, 41)]),
    (options(F.conv1d, None, 3, 20), [(2, 8, 67), (32, 8, 21)]),
    (options(F.conv1d, None, 2, 24, 6, 2), [(2, 32, 88), (32, 16, 9)]),
    (options(F.conv2d, None, (2, 3), (0, 24), (1, 6), 16), [(2, 16, 2, 79), (16, 1, 1, 7)]),
    (options(F.conv_transpose1d, None, 3, 26, 0, 2, 26), [(3, 32, 53), (32, 16, 3)]),
    (options(F.conv2d, None, (2, 1), (6, 1), 1, 16), [(1, 16, 65, 8), (16, 1, 13, 3)]),
    (options(F.conv2d, None, (2, 1), (4, 0), 1, 16), [(1, 16, 67, 8), (16, 1, 13, 1)]),
    (options(F.conv2d, None, 1, (20, 0), 1, 16), [(1, 16, 109, 8), (16, 1, 41, 1)]),
]


class Paddings(TorchDispatchMode):
    """What torch's convolutions are asked to pad. That in fp64 is not oneDNN's."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.asked += args[4] if args[0].dtype is not torch.float64 else [0]
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("casts", [True, False])
@pytest.mark.parametrize(("function", "shapes"), SMALL_IMAGES + WIDE_MARGINS)
def test_shapes_that_onednn_gets_wrong_are_right(function, shapes, casts, arithmetic):
    """On some CPUs, torch alone crashes on these or gives wrong numbers."""
    exact = [each.detach().double().requires_grad_() for each in whole_numbers(*shapes)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in exact]
    guard = nullcontext() if casts else torch.autocast("cpu", enabled=False)
    with Paddings() as seen, prepare(nn.Identity(), None, "bf16").autocast(), guard:
        out = function(*narrow)
    assert not any(seen.asked)
    assert seen.asked or arithmetic == "wide"
    found = [out, *torch.autograd.grad(out.sum(), narrow)]
    expected = [out := function(*exact), *torch.autograd.grad(out.sum(), exact)]
    assert_same(found, [each.bfloat16() for each in expected])
    assert found[0].is_contiguous() == out.is_contiguous()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernels", ["numba", "reference"])
@pytest.mark.parametrize(("function", "shapes"), SMALL_IMAGES + WIDE_MARGINS)
def test_such_shapes_are_right_under_a_gradient_penalty(function, shapes, kernels, monkeypatch):
    def slopes(out, leaves):
        first = torch.autograd.grad(out.sum(), leaves, create_graph=True)
        return [*first, *torch.autograd.grad(first[0].sum(), leaves[1])]

    monkeypatch.setenv("HALFSTEP_KERNELS", kernels)
    exact = [each.detach().double().requires_grad_() for each in whole_numbers(*shapes)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in exact]
    with prepare(nn.Identity(), None, "bf16").autocast():
        out = function(*narrow)
    assert_same(slopes(out, narrow), [each.bfloat16() for each in slopes(function(*exact), exact)])


def dense_with_channels_last(tensor, dim=None):
    """The channels come last. Any `dim`, of size 1, has a stride that says otherwise."""
    dense = channels_last(tensor).copy_(tensor)
    if dim is None:
        return dense
    return dense.as_strided(dense.shape, [*dense.stride()[:dim], 1, *dense.stride()[dim + 1 :]])


def grouped(func, *, input=None, weight=None, batched=True, **named):
    """`input` and `weight` say which dimension has the misleading stride."""

    def convolve(x, w, at_risk):
        if at_risk:
            x, w = dense_with_channels_last(x, input), dense_with_channels_last(w, weight)
        return func(x if batched else x[0], weight=w, groups=3, **named)

    return convolve


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (grouped(F.conv2d, input=0), [(1, 12, 6, 6), (12, 4, 1, 1)]),
        (grouped(F.conv2d, batched=False), [(1, 12, 6, 6), (12, 4, 1, 1)]),
        (grouped(F.conv2d, input=3), [(2, 12, 6, 1), (12, 4, 1, 1)]),
        (grouped(F.conv2d, input=0, stride=4), [(1, 12, 16, 4), (12, 4, 4, 4)]),
        (grouped(F.conv2d, weight=3), [(2, 12, 6, 6), (12, 4, 3, 1)]),
        (grouped(F.conv3d, weight=2), [(2, 12, 4, 4, 4), (12, 4, 1, 3, 2)]),
        (grouped(F.conv_transpose2d, weight=2, stride=2), [(2, 12, 5, 4), (12, 4, 1, 2)]),
    ],
)
def test_a_misleading_stride_changes_no_number(function, shapes, arithmetic):
    exact = [each.detach().double().requires_grad_() for each in whole_numbers(*shapes)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in exact]
    expected = function(*exact, at_risk=False)
    slope = torch.randint_like(expected, -1, 2)

    def convolve():
        with prepare(nn.Identity(), None, "bf16").autocast():
            out = function(*narrow, at_risk=True)
        return [out, *torch.autograd.grad(out, narrow, slope.bfloat16())]

    found = with_threads(1, convolve)  # with more, torch gives a 1x1 filter to oneDNN
    wanted = [expected, *torch.autograd.grad(expected, exact, slope)]
    assert_same(found, [each.bfloat16() for each in wanted])


WRONG_IN_16_BITS = [
    (options(F.conv2d, None, 1, 2, 2), [(3, 17, 8, 35), (5, 17, 3, 3)]),
    (options(F.conv2d, None, 1, 2, 2), [(3, 17, 4, 35), (5, 17, 3, 3)]),
    (options(F.conv2d, None, 1, "same", (2, 1), 16), [(3, 16, 8, 33), (16, 1, 3, 3)]),
    (options(F.conv3d, None, 1, (0, 4, 3), (2, 2, 3)), [(1, 72, 3, 7, 37), (3, 72, 1, 5, 3)]),
    (options(F.conv_transpose2d, None, 1, 2, 0, 1, 2), [(2, 32, 9, 40), (32, 17, 3, 3)]),
    (
        options(torch.convolution, None, [1], [2], [2], False, [0], 1),
        [(3, 24, 8, 35), (8, 24, 3, 3)],
    ),
    (options(F.conv_transpose2d, None, 1, 0, 1, 1, 2), [(1, 3, 32, 32), (3, 16, 15, 15)]),
    (options(F.conv_transpose1d, None, 2, 0, 2, 2, 6), [(17, 16, 232), (16, 16, 9)]),
    (options(F.conv2d, None, 1, (1, 10), 1, 4), [(2, 4, 5, 89), (4, 1, 2, 21)]),
    (options(F.conv2d, None, 1, (0, 27), 1, 20), [(1, 20, 23, 84), (20, 1, 1, 55)]),
]


@pytest.mark.parametrize(("function", "shapes"), WRONG_IN_16_BITS)
def test_shapes_that_torch_gets_wrong_in_16_bits_are_right(function, shapes, arithmetic):
    """With native bf16, torch alone gives garbage for six, poor sums for two, and hangs on two."""
    exact = [each.detach().double().abs().requires_grad_() for each in whole_numbers(*shapes)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in exact]
    with prepare(nn.Identity(), None, "bf16").autocast():
        out = function(dense_with_channels_last(narrow[0]), narrow[1])
    found = [out, *torch.autograd.grad(out.sum(), narrow)]
    expected = [out := function(*exact), *torch.autograd.grad(out.sum(), exact)]
    assert_same(found, [each.bfloat16() for each in expected])


def test_torch_pads_any_other_image_itself(arithmetic):
    with Paddings() as seen, prepare(nn.Identity(), None, "bf16").autocast():
        F.conv2d(*whole_numbers((2, 8, 5, 5), (8, 4, 3, 3)), None, 2, 1, 1, 2)
    assert seen.asked == [1, 1]


def test_a_compiled_graph_pads_only_a_small_image(arithmetic):
    model, paddings = nn.Conv1d(64, 40, 3, 2, 1, bias=False), []

    def note(graph, _):
        calls = graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten.convolution.default
        )
        paddings.extend(node.args[4] for node in calls)
        return make_boxed_func(graph)

    prepare(model, None, "bf16")
    torch.compiler.reset()
    model.compile(backend=aot_autograd(fw_compiler=note), dynamic=True, fullgraph=True)
    for length in (9, 12, 2, 1):
        assert model(torch.randn(2, 64, length)).shape == (2, 40, (length + 1) // 2)
    assert paddings == [[1], [0], [0]]


UPSAMPLERS = [
    (options(F.conv_transpose1d, None, 8, 4), [(2, 16, 32), (16, 8, 16)]),
    (options(F.conv_transpose2d, None, (1, 2), (4, 3), (0, 1), 8), [(3, 16, 9, 6), (16, 1, 7, 1)]),
    (options(F.conv_transpose2d, None, 2, 1), [(2, 8, 2, 2), (8, 8, 4, 4)]),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # NumPy's integers break the graph
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        *UPSAMPLERS,
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in SMALL_IMAGES + WIDE_MARGINS + WRONG_IN_16_BITS
        ),
    ],
)
def test_the_compiler_reads_a_call_as_eager_mode_does(function, shapes, arithmetic):
    model = Calls(lambda _, *tensors: function(*tensors))
    prepare(model, None, "bf16")
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    exact = [each.detach().double().requires_grad_() for each in whole_numbers(*shapes)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in exact]
    found = [out := model(*narrow).bfloat16(), *torch.autograd.grad(out.sum(), narrow)]
    expected = [out := function(*exact), *torch.autograd.grad(out.sum(), exact)]
    assert_same(found, [each.bfloat16() for each in expected])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_upsampler_is_right_at_every_length(backend, arithmetic):
    model = nn.Sequential(nn.ConvTranspose1d(16, 8, 16, stride=8, padding=4))
    for weight in model.parameters():
        weight.data.random_(-1, 2)
    exact = copy.deepcopy(model).double()
    prepare(model, torch.optim.SGD(model.parameters(), 0.1), "bf16")
    torch.compiler.reset()
    model.compile(backend=backend, dynamic=True, fullgraph=True)
    for length in (32, 5, 2, 1):
        (input,) = whole_numbers((2, 16, length))
        out, wanted = model(input), exact(input.double())
        assert_same(out, wanted.float())
        slope = torch.randint_like(out, -1, 2)
        found = torch.autograd.grad(out, [input, *model.parameters()], slope)
        expected = torch.autograd.grad(wanted, [input, *exact.parameters()], slope.double())
        assert_same([each.double() for each in found], [each.double() for each in expected])
