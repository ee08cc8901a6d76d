"""The cast policy on an accelerator."""

import copy
import itertools

import pytest
import simulated
import torch
import torch.nn.functional as F
from torch import nn

import halfstep
from halfstep.ops import recurrent
from halfstep.precision import shortcuts, straight
from halfstep.precision.mode import CastMode

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Calls(nn.Module):
    def __init__(self, function, device="cuda"):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(1, device=device))

    def forward(self, *args):
        self.result = self.function(*args)  # as it is before it is widened


CALLS = {
    "linear": lambda x, y: F.linear(x, y[0], y[0, 0]),
    "conv1d": lambda x, y: F.conv1d(x, y),
    "conv2d": lambda x, y: F.conv2d(x[None], y[None]),
    "matmul": torch.matmul,
    "outer": lambda x, y: x[..., :1] @ y[:, :1],
    "bmm": torch.bmm,
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None]),
    "masked": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], y[0] > -1),
    "layer_norm": lambda x, y: F.layer_norm(x, (8,), y[0, 0], y[0, 1]),
    "group_norm": lambda x, y: F.group_norm(x, 2, y[0, 0], y[0, 1]),
    "pow": lambda x, y: x.abs().pow(1.5) + x.abs() ** y,
    "unary": lambda x, y: (x.exp() + 1).log().square().rsqrt().mean() + y.sum(1).softmax(0),
    "log_softmax": lambda x, y: F.log_softmax(x, 1) + F.softmax(y, 1, dtype=torch.bfloat16),
    "cat": lambda x, y: torch.cat((x, y)) + torch.stack([x, y]).flatten(0, 1),
    "slice": lambda x, y: x[..., 1:, None][0] * y[1, 2, 3],
}


def outcome(model, function, dtypes, casts):
    torch.manual_seed(0)
    device = model.weight.device.type
    inputs = [torch.randn(2, 8, 8).to(device, dtype).requires_grad_() for dtype in dtypes]
    model.function = torch.autocast(device, torch.bfloat16, enabled=casts)(function)
    model(*inputs)
    return model.result, *torch.autograd.grad(model.result.float().square().sum(), inputs)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_shortcut_changes_no_bit(device, monkeypatch):
    short, by_rule = Calls(None, device), Calls(None, device)
    halfstep.prepare(short, precision="bf16-mixed")
    monkeypatch.setattr(
        shortcuts.Shortcuts, "__init__", lambda self, *_: vars(self).update(by_name={})
    )
    halfstep.prepare(by_rule, precision="bf16-mixed")
    for name, *case in itertools.product(CALLS, itertools.product(DTYPES, DTYPES), (True, False)):
        found, wanted = (outcome(model, CALLS[name], *case) for model in (short, by_rule))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, msg=f"{name} {case}")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.dtype = nn.Parameter(torch.rand(8)), torch.float32

    def forward(self, x):
        wide = x.to(self.dtype)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True))).to(x.dtype)


class Branches(Norm):
    def forward(self, x):
        return x.mean(-1, keepdim=True) if x[0, 0] > 0 else x


class Delegates(Norm):
    def forward(self, x):
        return Branches.forward(self, x)


class Asks(Norm):
    def forward(self, x):
        return self.helper(x)

    helper = Branches.forward


@pytest.fixture
def through_the_mode(monkeypatch):
    seen, original = [], CastMode.__torch_function__

    def counting(self, func, *rest):
        seen.append(func)
        return original(self, func, *rest)

    monkeypatch.setattr(CastMode, "__torch_function__", counting)
    return seen


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_small_layers_leave_the_mode_and_give_the_same_bits(
    precision, through_the_mode, monkeypatch
):
    first = nn.Sequential(nn.Linear(8, 8), Norm(), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8))
    models, x = [first.cuda(), copy.deepcopy(first)], torch.randn(4, 8).cuda()
    halfstep.prepare(models[0], precision=precision)
    monkeypatch.setattr(straight, "attributes_read", lambda _: None)
    halfstep.prepare(models[1], precision=precision)
    # With a 16-bit `dtype` the norm needs the table, which torch's autocast does not follow.
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float32):
        results, calls = [], []
        for model in models:
            model[1].dtype = dtype
            through_the_mode.clear()
            output = model(x)
            calls.append(len(through_the_mode))
            results.append((output, *torch.autograd.grad(output.sum(), [*model.parameters()])))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert calls[0] < calls[1] / 3


@pytest.mark.parametrize("kind", [Branches, Delegates, Asks])
def test_a_layer_that_can_branch_stays_under_the_mode(kind):
    model, x = nn.Sequential(kind()).cuda(), torch.rand(4, 8).bfloat16().cuda()
    halfstep.prepare(model, precision="bf16")
    model(-x), model(-x)
    assert torch.equal(model(x), x.float().mean(-1, keepdim=True))


def test_an_unpack_hooks_own_product_is_not_cast():
    def gradient(unpack):
        def function(x):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
                return x.cumsum(0).softmax(-1)

        x = torch.linspace(0, 1, 64).view(8, 8).cuda().requires_grad_()
        run = halfstep.prepare(model := Calls(function), precision="bf16-mixed")
        model(x)
        run.backward(model.result.square().sum())
        return x.grad

    identity = torch.eye(8).cuda()
    assert torch.equal(gradient(lambda x: F.linear(x, identity)), gradient(torch.clone))


def test_a_function_that_is_patched_later_gets_the_table(monkeypatch):
    model, x = nn.Sequential(nn.GELU(), Calls(lambda x: x)).cuda(), torch.full((4,), 7.0).cuda()
    halfstep.prepare(model, precision="bf16")
    model(x.bfloat16()), model(x.bfloat16())
    monkeypatch.setattr(F, "gelu", lambda input, approximate: input.sigmoid())
    model(x.bfloat16())
    assert torch.equal(model[1].result, x.sigmoid())


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("moved", [True, False])
def test_host_arithmetic_in_a_model_on_the_device_keeps_its_bits(guarded, moved):
    def on_host():
        with torch.autocast("cuda", torch.bfloat16, enabled=not guarded):
            return torch.eye(3) @ torch.full((3, 3), 1001.0), torch.ones(257).bfloat16().sum()

    model = Calls(on_host, "cpu" if moved else "cuda")
    halfstep.prepare(model, precision="bf16-mixed")
    model.cuda()()
    assert model.result[0][0, 0] == 1001
    assert guarded or model.result[1].item() == 257


def test_a_model_on_both_devices_casts_on_both_unless_it_is_guarded():
    def on_host(enabled):
        with torch.autocast("cuda", torch.bfloat16, enabled=enabled):
            return (torch.eye(3) @ torch.eye(3)).dtype

    model = nn.Sequential(Calls(on_host, "cpu"))
    model.other = nn.Parameter(torch.ones(1, device="cuda"))
    halfstep.prepare(model, precision="bf16-mixed")
    for enabled, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        model(enabled)
        assert model[0].result is dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_broadcast_mask_is_not_made_whole(dtype):
    x = torch.randn(2, 8, 64, 8).bfloat16().cuda().requires_grad_()
    small = torch.randn(64, 64).to("cuda", dtype)
    small[0] = torch.finfo(dtype).min  # a row of padding
    mask = small.expand(2, 8, 64, 64)
    model = Calls(lambda: [F.scaled_dot_product_attention(x, x, x, mask) for _ in range(8)])
    halfstep.prepare(model, precision="bf16-mixed")
    with simulated.counting() as counted:
        model()
    assert counted.peak < 4 * mask.numel() * 2
    wanted = F.scaled_dot_product_attention(*[x.cpu().double()] * 3, mask.cpu().double())
    found = model.result[0].cpu().double()
    torch.testing.assert_close(found[:, :, 1:], wanted[:, :, 1:], atol=0.05, rtol=0.02)
    assert found.isfinite().all()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_sums_its_gradient_over_time_in_fp32(kind):
    model, x = kind(4, 4), torch.ones(600, 1, 4)
    exact = copy.deepcopy(model).double()
    exact(x.double())[0].sum().backward()
    run = halfstep.prepare(model.cuda(), precision="bf16")
    model(x.cuda())[0].sum().backward()
    found, wanted = model.bias_ih_l0.grad.cpu().double(), exact.bias_ih_l0.grad
    assert (found - wanted).norm() < 0.03 * wanted.norm()
    run.detach()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_keeps_its_memory_in_fp32(kind):
    def memory(cell, x, state=None):
        for _ in range(300):
            state = cell(x, state)
        (result := state[1] if kind is nn.LSTMCell else state).sum().backward()
        return result.detach().cpu().double(), cell.weight_ih.grad.cpu().double()

    cell, x = kind(4, 8), torch.ones(2, 4)
    cell.bias_ih.data[8:16] = 6
    expected = memory(copy.deepcopy(cell).double(), x.double())
    run = halfstep.prepare(cell.cuda(), precision="bf16-mixed")
    for found, wanted in zip(memory(cell, x.cuda()), expected, strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()
    run.detach()


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False, "proj_size": 2}, {"bidirectional": True}])
def test_recurrent_weights_arrive_in_the_buffer_that_torch_would_make(options, packed, monkeypatch):
    def flatten(layer):
        """The simulated device has no cuDNN. Like it, this changes the order and leaves gaps."""
        weights, end = list(layer.parameters())[::-1], 0
        if weights[0].is_cuda:
            buffer = weights[0].new_zeros(sum(w.numel() + 8 for w in weights))
            for weight in weights:
                weight.data = buffer[end : end + weight.numel()].view_as(weight).copy_(weight.data)
                end += weight.numel() + 8

    model, x = nn.LSTM(3, 4, 2, **options), torch.randn(5, 2, 3)
    exact = copy.deepcopy(model)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    wanted = [weight.storage_offset() for weight in model.cuda().parameters()]
    halfstep.prepare(model, precision="bf16")
    seen, laid_out = [], recurrent._laid_out
    monkeypatch.setattr(recurrent, "_laid_out", lambda *a: seen.append(laid_out(*a)) or seen[-1])
    recurrent._layout.cache_clear()
    for layer, steps in ((exact, x), (model, x.cuda())):
        given = nn.utils.rnn.pack_padded_sequence(steps, [5, 3]) if packed else steps
        output = layer(given)[0]
        (output.data if packed else output).square().sum().backward()
    recurrent._layout.cache_clear()
    assert [weight.storage_offset() for weight in seen[0]] == wanted
    assert len({weight.untyped_storage().data_ptr() for weight in seen[0]}) == 1
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 0.05 * theirs.grad.norm()


def test_attention_by_hand_holds_its_probabilities_once():
    scores, values = (torch.randn(16, 256, n).bfloat16().cuda().requires_grad_() for n in (256, 4))
    model = Calls(lambda: scores.softmax(-1) @ values)
    halfstep.prepare(model, precision="bf16-mixed")
    before = torch.cuda.memory_allocated()
    model()
    assert 4 <= (torch.cuda.memory_allocated() - before) / scores.numel() < 4.2
