"""`recompute` changes memory and nothing else. The oracle is the same model, unwrapped."""

import copy
import ctypes
import gc
import io
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from memory.watching import Alive, activations_held, allocated, assert_same, gradients
from support import Calls
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.compat.fairscale.nn.checkpoint.checkpoint_activations import checkpoint_wrapper
from halfstep.memory.regions import is_recomputed, stop_recomputing, suspended


class Block(nn.Module):
    def __init__(self, middle=None, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.middle = middle or (lambda self, h: h)

    def forward(self, x):
        return x + self.down(F.gelu(self.middle(self, self.up(x))))


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 64), *middle, nn.GELU(), nn.Linear(64, 16))


def both(build, use, wrap=halfstep.recompute, keeps=0):
    """Compare what `use` returns and the gradients that it leaves, without and with the wrapper.

    The wrapper must free all activations but `keeps`, so that equal gradients show a replay.
    """
    results, held = [], []
    for wrapped in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = build()
        if wrapped:
            wrap(model)
        with activations_held(model) as counts:
            returned = use(model)
        results.append([returned, gradients(model), list(model.buffers()), torch.get_rng_state()])
        held.append(max(counts))
    assert_same(results[1], results[0])
    if keeps == "all":
        assert held[0] == held[1] > 0
    else:
        assert held[0] > held[1] == keeps


def replayed(model, *inputs, least=1024):
    """The model's output, for which backward will have to replay every activation."""
    with activations_held(model, least) as counts:
        out = model(*inputs)
    assert counts == [0] and out.requires_grad
    return out


def train(model, steps=2):
    for _ in range(steps):
        model(torch.randn(8, 16)).square().sum().backward()


def test_only_the_input_is_kept():
    model, x = halfstep.recompute(mlp()), torch.randn(256, 16)
    with Alive() as alive:
        out = model(x)
    assert alive.now() - out.nbytes < 256


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(64),
        lambda: nn.BatchNorm1d(64, momentum=None, affine=False),
        lambda: nn.Sequential(
            nn.Unflatten(1, (4, 16)), nn.InstanceNorm1d(4, track_running_stats=True), nn.Flatten()
        ),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)),
    ],
)
def test_statistics_move_once_and_in_forward(norm):
    def use(model):
        out = model(torch.randn(8, 16)) + model(torch.randn(8, 16))
        after_forward = [buffer.clone() for buffer in model.buffers()]
        out.square().sum().backward()
        model(torch.randn(8, 16))  # never followed by backward
        return after_forward

    both(lambda: mlp(norm()), use)


def test_frozen_statistics_may_move_before_backward():
    def use(model):
        out = model.eval()(torch.randn(8, 16))
        model.train()(torch.randn(8, 16))
        out.sum().backward()

    both(lambda: mlp(nn.BatchNorm1d(64)), use)


def test_counters_and_hooks_fire_once():
    def count(self, h):
        self.tokens += len(h)
        self.calls.append("forward")
        h.register_hook(lambda grad: self.calls.append("backward"))
        return h

    block = halfstep.recompute(Block(count))
    block.register_buffer("tokens", torch.zeros((), dtype=torch.long))
    block.calls = []
    block.down.register_forward_hook(lambda *_: block.calls.append("hook"))
    replayed(block, torch.randn(8, 16)).sum().backward()
    assert block.tokens == 8
    assert block.calls == ["forward", "hook", "backward"]


@pytest.mark.parametrize(
    "noise",
    [
        lambda self, h: F.dropout(h),
        lambda self, h: h * torch.rand(h.shape, generator=self.generator),
        lambda self, h: h * torch.empty_like(h).bernoulli_(generator=self.generator),
        lambda self, h: h * torch.tensor([random.random() for _ in range(64)]),
        lambda self, h: h * torch.from_numpy(np.random.rand(*h.shape)).float(),
        lambda self, h: F.scaled_dot_product_attention(*[h[None, None]] * 3, dropout_p=0.5)[0, 0],
    ],
)
def test_every_source_of_randomness_is_drawn_once(noise):
    def build():
        block = Block(noise)
        block.generator = torch.Generator().manual_seed(3)
        return block

    both(build, lambda model: (train(model), model.generator.get_state()))


@pytest.mark.parametrize("rows", [8, 512])
@pytest.mark.parametrize("kind", ["growing", "rebound", "in place", "through data"])
def test_caches_and_recurrent_state_are_written_once(kind, rows):
    def remember(self, h):
        mixed = h + self.state.sum(0)
        if kind == "growing":
            self.state = torch.cat([self.state, h[:1]])
        elif kind == "rebound":
            self.state = self.state + 1
        else:
            (self.state.data if kind == "through data" else self.state).add_(h.detach()[0])
        return mixed * (self.state + 0)[0]

    def use(model):
        model.state = torch.ones(rows, 64)
        model(model(torch.randn(8, 16))).sum().backward()
        return model.state

    both(lambda: Block(remember), use, keeps=int(kind in ("growing", "rebound")))  # the new state


@dataclass
class Parts:
    main: torch.Tensor
    rest: dict


class Nested(Block):
    def forward(self, batch, *, scale):
        out = super().forward(batch["pair"][0] * batch["pair"][1][0]) * scale
        return Parts(out, {"more": [None, 3, (out.sin(),)], "constant": torch.ones(1)})


@pytest.mark.parametrize("frozen_inputs", [False, True])
def test_any_nesting_of_arguments_and_outputs(frozen_inputs):
    def use(model):
        a, b = (torch.randn(8, 16, requires_grad=not frozen_inputs) for _ in range(2))
        out = model({"pair": (a, [b])}, scale=2.0)
        assert not out.rest["constant"].requires_grad
        (out.main.sum() + out.rest["more"][2][0].sum()).backward()
        return a.grad, b.grad

    both(Nested, use)


def test_retained_graphs_partial_gradients_and_double_backward():
    def use(model):
        x = torch.randn(8, 16, requires_grad=True)
        out = model(x).square().sum()
        (last,) = torch.autograd.grad(out, model[-1].weight, retain_graph=True)
        (slope,) = torch.autograd.grad(out, x, create_graph=True)
        out.backward(retain_graph=True)
        (slope.norm() + out).backward()
        return last, slope, x.grad

    both(lambda: mlp(nn.BatchNorm1d(64), nn.Dropout()), use)


def test_a_retained_graph_does_not_keep_what_was_replayed():
    model, x = halfstep.recompute(mlp()), torch.randn(256, 16)
    loss = replayed(model, x).sum()
    hidden = 256 * 64 * 4

    def work():
        torch.autograd.grad(loss, model[-1].weight, retain_graph=True)

    history = allocated(work)
    assert max(history) >= 2 * hidden and history[-1] < hidden


def test_backward_inside_a_region():
    def force(self, h):
        return torch.autograd.grad(h.sin().square().sum(), h, create_graph=True)[0]

    both(lambda: Block(force), train)


def test_nested_regions_keep_only_the_outer_input():
    def wrap(model):
        for part in (*model, model):
            halfstep.recompute(part)

    both(
        lambda: nn.Sequential(*(Block(lambda self, h: F.dropout(h)) for _ in range(3))), train, wrap
    )
    model, x = nn.Sequential(Block(), Block(), Block()), torch.randn(512, 16)
    wrap(model)
    with Alive() as alive:
        out = model(x)
    assert alive.now() - out.nbytes < x.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stock_outside", [False, True])
def test_beside_stock_checkpointing(reentrant, stock_outside):
    def inner(self, h):
        return h if stock_outside else checkpoint(F.dropout, h.sin(), use_reentrant=reentrant)

    def use(model):
        x = torch.randn(8, 16, requires_grad=True)
        out = checkpoint(model, x, use_reentrant=reentrant) if stock_outside else model(x)
        out.square().sum().backward()

    both(lambda: Block(inner), use)


@pytest.mark.parametrize("cache", [False, True])
def test_stock_autocast_with_a_weight_in_two_regions(cache):
    def build():
        first, second = Block(), Block()
        second.up.weight = first.up.weight
        return nn.Sequential(first, second)

    def use(model):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            out = model(torch.randn(8, 16))
        out.square().sum().backward()

    cached_casts = 3 if cache else 0  # of the weight matrices
    both(build, use, lambda model: [halfstep.recompute(block) for block in model], cached_casts)


def test_another_torch_function_mode_is_not_lost():
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result.bfloat16().float() if func is F.linear else result

    def use(model):
        with Rounding():
            out = model(torch.randn(8, 16))
        out.square().sum().backward()

    both(Block, use)


def test_custom_operators_run_once():
    calls = []

    @torch.library.custom_op("halfstep_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + random.random()

    noisy.register_autograd(lambda ctx, grad: grad)
    both(lambda: Block(lambda self, h: noisy(h)), train, keeps=1)
    assert len(calls) == 4


def poke(tensor, value):
    ctypes.c_float.from_address(tensor.data_ptr()).value = value


def test_what_a_foreign_kernel_fills_is_kept():
    def fill(self, h):
        scale = torch.empty(1)
        poke(scale, random.random())
        return h + scale

    both(lambda: Block(fill), train)


def test_what_a_foreign_kernel_edits_is_kept_and_reported():
    def edit(self, h):
        poke(h, 5.0)
        return h

    with pytest.warns(UserWarning, match="differs from its forward pass"):
        both(lambda: Block(edit), train, keeps=1)


def test_a_foreign_edit_that_starts_later_is_an_error():
    def edit(self, h):
        if self.started:
            poke(h, 5.0)
        return h

    block = halfstep.recompute(Block(edit))
    block.started = False
    train(block)
    block.started = True
    with pytest.raises(RuntimeError, match="other values than its forward pass"):
        train(block)


@pytest.mark.parametrize("rows", [8, 1024])
@pytest.mark.parametrize("target", ["input", "weight", "bias"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda t: t.detach().add_(1),
        lambda t: t.data.mul_(2),
        lambda t: np.random.default_rng(0).shuffle(t.detach().numpy()),
    ],
)
def test_an_edit_before_backward_gives_the_original_gradient_or_an_error(rows, target, edit):
    torch.manual_seed(0)
    plain, x = mlp().eval(), torch.randn(rows, 16)
    model = halfstep.recompute(Calls(lambda m, x: m.mlp(x * 2), mlp=copy.deepcopy(plain)))
    plain((x + 0) * 2).square().sum().backward()
    loss = replayed(model, x).square().sum()
    edit(x if target == "input" else getattr(model.mlp[0], target))
    try:
        loss.backward()
        model.state_dict()  # waits for the check of a replay on a device
    except RuntimeError as error:
        assert "modified" in str(error)
    else:
        assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "edit",
    [lambda x: x.data.copy_(x.roll(2, 1)), lambda x: x.data.neg_(), lambda x: x.data[-1].zero_()],
)
def test_edits_that_leave_sums_alone_are_caught(edit, kernels):
    x = torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(1024, 4)
    layer = halfstep.recompute(Calls(lambda m, x: m.layer(x.clone()), layer=nn.Linear(16, 4)))
    loss = layer(x).sum()
    edit(x)
    with pytest.raises(RuntimeError, match="other values than its forward pass"):
        loss.backward()
        layer.state_dict()


@pytest.mark.parametrize("noise", [F.dropout, lambda h: h * torch.randn(64) * torch.randint(9, ())])
def test_a_replay_never_moves_the_generator_that_other_threads_use(noise):
    block = halfstep.recompute(Block(lambda self, h: noise(h)))
    loss = replayed(block, torch.randn(8, 16)).sum()
    state, moved = torch.get_rng_state(), []

    def watch(frame, event, argument):
        if event == "return" and not torch.equal(torch.get_rng_state(), state):
            moved.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        loss.backward()
    finally:
        sys.setprofile(None)
    assert not moved


def test_forward_mode_and_batched_gradients():
    def use(model):
        x = torch.randn(8, 16, requires_grad=True)
        with forward_ad.dual_level():
            out, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones(8, 16))))
        batch = torch.randn(3, 8, 16)
        rows = torch.autograd.grad(model(x), x, batch, is_grads_batched=True)
        (out * tangent).sum().backward()
        return rows

    both(lambda: mlp(nn.Dropout()), use, keeps=5)  # saved-tensor hooks do not see tangents


def test_jagged_tensors():
    def use(model):
        x = torch.nested.nested_tensor([torch.randn(n, 16) for n in (3, 5)], layout=torch.jagged)
        model(x).values().square().sum().backward()

    both(mlp, use, keeps="all")  # the tape cannot replay operations on a subclass


def test_a_pickle_from_the_first_release_still_opens():
    model = torch.load(Path(__file__).parent / "data" / "recomputed.pt", weights_only=False)
    assert all(map(is_recomputed, model))
    x = torch.randn(4, 2)
    expected = F.linear(F.linear(x, *model[0].parameters()), *model[1].parameters())
    assert torch.equal(model(x), expected)


def test_a_shallow_copy_runs_itself():
    layer = halfstep.recompute(nn.Dropout())
    other = copy.copy(layer).eval()
    assert is_recomputed(other) and layer.training
    assert torch.equal(other(torch.ones(64)), torch.ones(64))


@pytest.mark.parametrize("wrap", [halfstep.recompute, checkpoint_wrapper])
def test_a_replica_computes_with_its_own_weights(wrap):
    model, plain, x = wrap(mlp()), mlp(), torch.randn(8, 16)
    replica = model._replicate_for_data_parallel()
    for name, layer in plain.named_children():  # as DataParallel gives it layers of its own
        setattr(replica, name, copy.deepcopy(layer))
    out = replayed(replica, x)
    assert torch.equal(out, plain(x)) and not torch.equal(out, model(x))
    out.square().sum().backward()
    plain(x).square().sum().backward()
    assert_same([gradients(layer) for layer in replica], [gradients(layer) for layer in plain])
    assert all(weight.grad is None for weight in model.parameters())


def test_an_edit_that_autograd_refuses_is_refused():
    block = halfstep.recompute(Block(lambda self, h: h.sigmoid().add_(1)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(block)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    def use(model):
        for _ in range(3):
            model(torch.randn(5, 32, 16))[0].square().sum().backward()

    both(lambda: layer(16, 16, num_layers=2, dropout=0.3), use)


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_copy_is_independent_and_still_recomputed(duplicate, prepared):
    model = nn.Sequential(mlp())
    names = [name for name, _ in model.named_parameters()]
    assert halfstep.recompute(model[0]) is model[0]
    assert type(model[0]) is nn.Sequential
    assert [name for name, _ in model.named_parameters()] == names == list(model.state_dict())
    if prepared:
        halfstep.prepare(model, torch.optim.SGD(model.parameters()), precision="bf16", memory="min")
    other = duplicate(duplicate(model))
    assert is_recomputed(other[0]) and is_recomputed(model[0])
    replayed(other, torch.randn(8, 16)).sum().backward()
    assert all(p.grad is not None and p.dtype is torch.float32 for p in other.parameters())
    assert all(p.grad is None for p in model.parameters())
    stop_recomputing(other[0])
    assert vars(other[0]).keys() == vars(mlp()).keys()


@pytest.mark.parametrize("ending", ["no backward", "backward", "exception"])
def test_nothing_outlives_the_graph(ending):
    def middle(self, h):
        if ending == "exception":
            raise KeyboardInterrupt
        return F.dropout(h).relu_()

    model = halfstep.recompute(nn.Sequential(halfstep.recompute(Block(middle)), Block()))
    gc.disable()
    try:
        with Alive() as alive:
            try:
                out = model(torch.randn(64, 16, requires_grad=True) * 1).sum()
            except KeyboardInterrupt:
                out = None
        assert alive.now() < 64 * 64 * 4  # no hidden activation
        if ending == "backward":
            out.backward()
        del out
        assert alive.now() == 0
    finally:
        gc.enable()
    assert not torch._C._len_torch_dispatch_stack()


def test_without_gradients_or_when_suspended_it_is_a_plain_call():
    modes = []
    block = halfstep.recompute(
        Block(lambda self, h: (modes.append(torch._C._len_torch_dispatch_stack()), h)[1])
    )
    for context in (torch.no_grad, torch.inference_mode, suspended, torch.enable_grad):
        with context():
            block(torch.randn(8, 16))
    assert modes == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": torch.sin}, "needs an eager torch.nn.Module"),
        ({"module": nn.ModuleList()}, "one by one"),
        ({"module": nn.ReLU(), "offload": "cpu"}, "True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        halfstep.recompute(**arguments)


@pytest.mark.parametrize("memory", ["min", "1GiB"])
def test_another_librarys_kernel_in_python_keeps_its_autocast(memory):
    library = torch.library.Library("halfstep_tests", "FRAGMENT")
    library.define("project(Tensor x) -> Tensor")
    library.impl("project", lambda x: (x @ x.t()).float(), "CompositeExplicitAutograd")

    class Projects(nn.Linear):
        def forward(self, x):
            self.found = torch.ops.halfstep_tests.project(x)
            return super().forward(self.found)

    x, model = torch.randn(8, 8), nn.Sequential(Projects(8, 8))
    halfstep.prepare(model, precision="bf16-mixed", memory=memory)
    model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model[0].found, torch.ops.halfstep_tests.project(x))
    assert not torch.equal(model[0].found, x @ x.t())
    library._destroy()


class Tagged(torch.autograd.Function):
    """Reads and writes the Python side of what it has saved, as fused linear layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, d_out):
        x, weight = ctx.saved_tensors
        d_weight = d_out.T @ x * getattr(x, "factor", 1) * getattr(weight, "factor", 1)
        weight.grad = d_weight if weight.grad is None else weight.grad + d_weight
        weight.visits = getattr(weight, "visits", 0) + isinstance(weight, nn.Parameter)
        return d_out @ weight, None


class OwnParameter(nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [nn.Parameter, OwnParameter])
@pytest.mark.parametrize("nested", [False, True])
def test_a_function_gets_the_attributes_and_the_grad_of_what_it_saved(kind, nested):
    def middle(self, h):
        h = h.tanh()
        h.factor = 3
        return Tagged.apply(h, self.weight)

    def build():
        block = Block(middle)
        block.weight = kind(torch.randn(64, 64) / 8)
        block.weight.factor = 5
        return mlp(nn.Linear(64, 16), block, nn.Linear(16, 64))

    def use(model):
        train(model)
        assert model[2].weight.visits == 2 and model[2].weight.grad is not None

    def wrap(model):
        halfstep.recompute(model)
        if nested:
            halfstep.recompute(model[2])

    both(build, use, wrap)
