"""`scale_loss`, the optimizer under amp, and the loss scalers."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dot, loss_of, mlp, relative_error, tolerance
from torch import nn

from halfstep.compat.apex import amp
from halfstep.compat.apex.amp import _amp_state
from halfstep.compat.apex.optimizers import FusedAdam, FusedSGD
from halfstep.compat.apex.parallel.LARC import LARC

HALF, FLOAT = torch.float16, torch.float32
LEVELS = ["O0", "O1", "O2", "O3"]


class Mixed(nn.Module):
    """Its gradients are small whole numbers, which every dtype holds exactly."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.narrow = nn.Parameter(torch.tensor([3.0, 4.0]).half())

    def forward(self, factor=1.0):
        return (self.wide + 2 * self.narrow.float()).sum() * factor


def start(level, kind=torch.optim.SGD, model=None, **options):
    model = model or Mixed()
    optimizer = kind(model.parameters(), lr=0.25, momentum=0.5)
    _amp_state.allow_incoming_model_not_fp32 = True
    options = {"cast_model_type": False, "verbosity": 0, "max_loss_scale": 64.0, **options}
    return amp.initialize(model, optimizer, opt_level=level, **options)


def backward(loss, optimizers, spoil=None, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()
        if spoil is not None:
            spoil.grad[0] = torch.inf


def grads(optimizer):
    return [None if p.grad is None else p.grad[0].item() for p in amp.master_params(optimizer)]


def values(model):
    return [p.tolist() for p in model.parameters()]


CLEARERS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "to none": lambda model, optimizer: optimizer.zero_grad(set_to_none=True),
    "model": lambda model, optimizer: model.zero_grad(),
    "zeros": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "data": lambda model, _: [p.grad.data.zero_() for p in model.parameters()],
}


def lazy_sgd(*args, **kwargs):
    return FusedSGD(*args, **kwargs, materialize_master_grads=False)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("clear", CLEARERS.values(), ids=CLEARERS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD, lazy_sgd])
@pytest.mark.sampled
def test_training_with_two_losses_and_a_skip_matches_plain_torch(level, clear, kind):
    reference = Mixed()
    plain = torch.optim.SGD(reference.parameters(), lr=0.25, momentum=0.5)
    for _ in range(3):
        plain.zero_grad()
        reference(3).backward()
        plain.step()
    model, optimizer = start(level, kind, num_losses=2, loss_scale="dynamic")
    _amp_state.loss_scalers[1]._loss_scale = 4
    backward(model(7), optimizer)  # cleared without a step
    for spoil in (None, model.narrow, None, model.wide, None):
        clear(model, optimizer)
        backward(model(1), optimizer, spoil)
        backward(model(2), optimizer, loss_id=1)
        if spoil is None:
            assert grads(optimizer) == [3, None if (level, kind) == ("O2", lazy_sgd) else 6]
        assert optimizer._amp_stash.already_patched == (spoil is not None)
        optimizer.step()
    assert values(model) == values(reference)
    assert amp.state_dict() == {
        "loss_scaler0": {"loss_scale": 16.0, "unskipped": 1},
        "loss_scaler1": {"loss_scale": 4.0, "unskipped": 5},
    }


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_any_order_of_delayed_passes_and_scales_adds_up(level):
    for delays in itertools.product([False, True], repeat=3):
        model, optimizer = start(level, num_losses=2)
        _amp_state.loss_scalers[1]._loss_scale = 4.0
        for index, delay in enumerate((*delays, False)):
            backward(model(2**index), optimizer, loss_id=index % 2, delay_unscale=delay)
            assert optimizer._amp_stash.params_have_scaled_gradients == delay
        assert grads(optimizer) == [15, 30], delays


def test_a_step_on_delayed_gradients_is_refused():
    model, optimizer = start("O2")
    backward(model(), optimizer, delay_unscale=True)
    assert model.wide.grad[0] == 64
    assert not optimizer._amp_stash.lazy_init_called
    with pytest.raises(RuntimeError, match="delay_unscale"):
        optimizer.step()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_earlier_gradients_wait_outside_the_block(level):
    model, optimizer = start(level)
    backward(model(), optimizer)
    assert model.narrow.grad[0] == (128 if level == "O2" else 2)
    with pytest.raises(KeyError), amp.scale_loss(model(), (optimizer,)) as scaled:
        assert model.wide.grad is model.narrow.grad is None
        scaled.backward()
        raise KeyError
    assert grads(optimizer) == [1, 2]
    backward(model.wide.sum(), optimizer)
    assert grads(optimizer) == [2, 2]
    model.zero_grad()
    backward(model.wide.sum(), optimizer)
    assert grads(optimizer) == [1, None]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_weight_in_two_optimizers_is_unscaled_once_and_takes_both_steps(level):
    model = Mixed()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.25) for _ in range(2)]
    _amp_state.allow_incoming_model_not_fp32 = True
    amp.initialize(model, optimizers, True, level, False, loss_scale=8, verbosity=0)
    backward(model(), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert values(model) == [[0.5, 1.5], [2, 3]]


def test_a_skip(capsys):
    (model, optimizer), (_, other) = start("O2"), start("O2", num_losses=2, verbosity=1)
    before = values(model)
    backward(model(), optimizer, model.narrow, loss_id=1)
    backward(model(), optimizer, model.narrow, loss_id=0)
    backward(model(), optimizer, model.narrow, loss_id=1)
    capsys.readouterr()
    with pytest.raises(RuntimeError, match="closure"):
        optimizer.step(model)
    assert optimizer.step() is None
    assert capsys.readouterr().out == (
        "Gradient overflow.  Skipping step, loss scaler 1 reducing loss scale to 16.0\n"
    )
    assert (values(model), dict(optimizer.state), grads(optimizer)[1]) == (before, {}, None)
    assert model.narrow.grad is not None
    assert not other._amp_stash.already_patched


def test_what_is_no_overflow():
    model, optimizer = start("O1")
    backward(model() + torch.inf, optimizer)
    backward(model(), optimizer, model.wide, delay_overflow_check=True)
    backward(model(), optimizer)  # the infinity is among the gradients set aside
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 64.0, "unskipped": 2}
    with pytest.raises(IndexError):
        backward(model(), optimizer, loss_id=1)
    model, optimizer = start("O2", loss_scale=2)
    backward(model(), optimizer, model.wide)
    optimizer.step()
    assert model.wide.isinf().any()


def test_a_static_scale_of_one_is_a_shortcut_until_it_is_assigned():
    model, optimizer = start("O0")
    backward(model(), optimizer)
    scaler = _amp_state.loss_scalers[0]
    assert (scaler._unskipped, optimizer._amp_stash.lazy_init_called) == (0, False)
    scaler._loss_scale = 4
    with amp.scale_loss(torch.ones(3).half(), optimizer) as scaled:
        assert (scaled.dtype, scaled.tolist()) == (FLOAT, [4, 4, 4])
    assert (scaler._unskipped, grads(optimizer)) == (1, [1, 2])


@given(st.lists(st.booleans(), max_size=12), st.sampled_from([None, 0.75]), st.integers(1995, 1999))
def test_the_dynamic_rule(overflows, floor, good):
    model, optimizer = start("O0", loss_scale="dynamic", min_loss_scale=floor, max_loss_scale=3.3)
    scaler, scale = _amp_state.loss_scalers[0], 3.3
    for overflow in overflows:
        scaler._unskipped = good
        backward(model(), optimizer, model.wide if overflow else None)
        good = 0 if overflow else good + 1
        if overflow:
            scale = max(scale / 2, floor or 0)
        elif good == 2000:
            scale, good = min(scale * 2, 3.3), 0
        assert (scaler.loss_scale(), scaler._unskipped) == (scale, good)
        good = good or 1999


def test_loading_the_scalers(capsys):
    start("O2", num_losses=2)
    entries = [{"loss_scale": 2.0**n, "unskipped": n} for n in (1, 2, 3)]
    state = dict(zip(("loss_scaler7", "loss_scaler0", "loss_scaler1"), entries, strict=True))
    with pytest.raises(RuntimeError, match="other"):
        amp.load_state_dict({**state, "other": 1})
    assert capsys.readouterr().out.count("\n") == 2
    destination = {}
    assert amp.state_dict(destination) is destination
    assert destination == {"loss_scaler0": entries[0], "loss_scaler1": entries[1]}


def test_masters_take_the_place_of_trainable_fp16_weights():
    model = Mixed()
    model.frozen = nn.Parameter(torch.ones(1).half(), requires_grad=False)
    model, optimizer = start("O2", model=model)
    stash = optimizer._amp_stash
    model.narrow.data.fill_(5)
    assert not stash.lazy_init_called
    wide, master, frozen = amp.master_params(optimizer)
    assert (wide is model.wide, frozen is model.frozen, master.is_leaf) == (True, True, True)
    assert (master.dtype, master.tolist()) == (FLOAT, [5, 5])
    assert stash.fp16_groups[0][0] is stash.all_fp16_params[0] is model.narrow
    assert stash.fp32_from_fp16_groups[0][0] is stash.all_fp32_from_fp16_params[0] is master
    assert stash.fp32_from_fp32_groups[0][0] is stash.all_fp32_from_fp32_params[0] is wide
    with pytest.raises(RuntimeError, match="closure"):
        optimizer.step(model)
    model.frozen.requires_grad_()
    backward(model() + model.frozen.sum(), optimizer)
    optimizer.step()
    assert (model.frozen.item(), master.grad) == (0.75, None)
    optimizer.zero_grad()
    assert model.wide.grad.tolist() == model.narrow.grad.tolist() == [0, 0]
    before = values(model)
    optimizer.step()  # momentum must not act on the zeros
    assert values(model) == before


def test_loads_and_edits_reach_the_masters_and_back():
    model, optimizer = start("O2")
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    master = optimizer.param_groups[0]["params"][1]
    model.load_state_dict({"wide": torch.ones(2), "narrow": torch.ones(2)})
    assert master.tolist() == [1, 1]
    master.data.copy_(torch.tensor([1.0001, 8.0]))
    optimizer._master_params_to_model_params()
    with torch.no_grad():
        model.narrow.clamp_(max=2)
    optimizer.step()
    assert master.tolist() == [pytest.approx(1.0001, abs=1e-7), 2]
    assert model.narrow.tolist() == [1, 2]


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("load_first", [False, True])
def test_optimizer_state_keeps_its_bits_with_masters(level, load_first):
    def make():
        model = nn.Linear(2, 1)
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = make()
    (model(torch.ones(2)) * 1e-4).backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    model, optimizer = make()
    if load_first:
        optimizer.load_state_dict(saved)
    amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    if not load_first:
        optimizer.load_state_dict(saved)
    optimizer.zero_grad()
    found = optimizer.state_dict()["state"]
    if level == "O2":
        torch.testing.assert_close(found, saved["state"], rtol=0, atol=0)
    else:
        assert (found[0]["exp_avg"].dtype, found[0]["step"].dtype) == (HALF, FLOAT)


@pytest.mark.parametrize("level", LEVELS)
def test_adding_a_group(level):
    (model, optimizer), extra = start(level), Mixed()
    for error, group in [
        (AssertionError, [extra.wide]),
        (TypeError, {"params": {extra.wide}}),
        (TypeError, {"params": nn.Parameter(torch.ones(1).double())}),
        (ValueError, {"params": model.narrow}),
    ]:
        with pytest.raises(error):
            optimizer.add_param_group(group)
    optimizer.add_param_group({"params": extra.parameters(), "lr": 1})
    assert optimizer.param_groups[1]["params"][1].dtype is (FLOAT if level == "O2" else HALF)
    backward(model() + extra(), optimizer)
    optimizer.step()
    assert values(extra) == [[0, 1], [1, 2]]


def test_other_dtypes_are_refused_at_set_up():
    model, optimizer = start("O1", model=Mixed().bfloat16())
    with pytest.raises(TypeError, match="bfloat16"):
        backward(model(), optimizer)


@pytest.mark.parametrize("early", [False, True])
def test_schedulers_made_before_or_after_do_not_complain_of_a_skip(early):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if early else None
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    backward(model(torch.ones(1)), optimizer, model.bias)
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("level", LEVELS)
def test_larc_under_amp_steps_as_it_does_alone(level):
    def larc(*args, **kwargs):
        return LARC(torch.optim.SGD(*args, **kwargs))

    reference = Mixed()
    reference().backward()
    larc(reference.parameters(), lr=0.25).step()
    model, optimizer = start(level, larc)
    optimizer.zero_grad()
    backward(model(), optimizer)
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients_add_up(level):
    model, optimizer = start(level, model=nn.Embedding(3, 1, sparse=True), cast_model_type=None)
    for _ in range(2):
        backward(model(torch.tensor([0, 0, 2])).sum(), optimizer)
    assert next(amp.master_params(optimizer)).grad.to_dense().tolist() == [[4], [0], [2]]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.sampled
def test_a_restored_convolutional_model_goes_on_alike(level, load_first, arithmetic):
    def make(saved=None):
        model = nn.Sequential(nn.Conv2d(3, 6, 3, 1, 1), nn.ReLU(), nn.BatchNorm2d(6))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        if saved and load_first:
            model.load_state_dict(saved)
        amp.initialize(model, optimizer, opt_level=level, num_losses=2, verbosity=0)
        if saved and not load_first:
            model.load_state_dict(saved)
        return model, optimizer

    def train(model, optimizer, x, loss_id=0):
        optimizer.zero_grad()
        output = model(x)
        backward(output.mean(), optimizer, loss_id=loss_id)
        optimizer.step()
        return output

    first, batches = make(), torch.randn(6, 16, 3, 24, 24)
    for x in batches[:3]:
        train(*first, x)
    second = make(first[0].state_dict())
    for x in batches[3:]:
        assert torch.equal(train(*first, x), train(*second, x, 1))


@pytest.mark.parametrize("level", LEVELS)
def test_a_delayed_pass_does_not_count_an_earlier_overflow_again(level):
    models = [Mixed(), Mixed()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.25) for model in models]
    _amp_state.allow_incoming_model_not_fp32 = True
    options = {"cast_model_type": False, "loss_scale": "dynamic", "max_loss_scale": 64.0}
    amp.initialize(models, optimizers, opt_level=level, verbosity=0, **options)
    backward(models[0](), optimizers[0], spoil=models[0].wide)
    for delayed in (True, False):
        backward(models[0]() + models[1](), optimizers, delay_unscale=delayed)
    for optimizer in optimizers:
        optimizer.step()
    assert [model.wide.tolist() for model in models] == [[1.0, 2.0], [0.5, 1.5]]
    assert _amp_state.loss_scalers[0].loss_scale() == 32


def test_o3_with_torchs_adam_is_torch_in_fp16_and_fused_adam_keeps_its_moments():
    def moved(kind, level=None, dtype=FLOAT, **options):
        model = dot(0.0, size=32).to(dtype)
        optimizer = kind(model.parameters(), lr=2**-7, **options)
        if level:
            amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=64)
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.tensor(2**-9, dtype=dtype))  # its second moment underflows fp16
            backward(loss, optimizer) if level else loss.backward()
            optimizer.step()
        return model.w[0].item()

    true, stock = (moved(torch.optim.Adam, dtype=dtype, fused=True) for dtype in (FLOAT, HALF))
    assert moved(torch.optim.Adam, "O3", fused=True) == stock < 2 * true
    assert moved(FusedAdam, "O3") == pytest.approx(true, rel=1e-3)
    assert moved(torch.optim.Adam, "O2", fused=True) == pytest.approx(true, rel=1e-3)


class Lookahead(torch.optim.Optimizer):
    """As most are written: without `Optimizer.__init__`, and editing through `.data`."""

    def __init__(self, inner, edited=None, through_data=True):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, {}
        self.edited = edited or self.param_groups[0]["params"]
        self.through_data, self.steps = through_data, 0

    def zero_grad(self):
        self.inner.zero_grad()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        if not self.steps:
            self.slow = [weight.float().clone() for weight in self.edited]
        self.inner.step()
        self.steps += 1
        for weight, slow in zip(self.edited, self.slow, strict=True) if self.steps % 3 == 0 else ():
            (weight.data if self.through_data else weight).copy_(slow.lerp_(weight.float(), 0.5))


def moved_by_lookahead(level, given="wrapper", on_model=False, through_data=True, copy_back=False):
    model = mlp()
    inner = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    wrapper = Lookahead(inner, list(model.parameters()) if on_model else None, through_data)
    optimizer = wrapper if given == "wrapper" else inner
    amp.initialize(model, optimizer, bool(level), level, verbosity=0, loss_scale=64)
    for seed in range(10):
        wrapper.zero_grad()
        backward(loss_of(model, seed), optimizer)
        wrapper.step()
        if copy_back:
            optimizer._master_params_to_model_params()
    return {key: value - mlp().state_dict()[key] for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"given": "inner", "copy_back": True},
        {"given": "inner", "on_model": True, "through_data": False},
    ],
)
def test_lookahead_on_masters_trains_as_in_fp32(options):
    found, expected = moved_by_lookahead("O2", **options), moved_by_lookahead(None)
    assert relative_error(found, expected) < tolerance("fp16")


def test_the_state_inside_a_wrapper_keeps_its_bits_and_follows_the_masters():
    trained, model = dot(), dot()
    saved = torch.optim.Adam(trained.parameters())
    trained(1e-4).backward()
    saved.step()
    wrapper = Lookahead(torch.optim.Adam(model.parameters()))
    amp.initialize(model, wrapper, opt_level="O2", verbosity=0)
    wrapper.load_state_dict(saved.state_dict())
    (master,) = amp.master_params(wrapper)
    torch.testing.assert_close(wrapper.inner.state[master], saved.state[trained.w], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": "inner"}, "ran with the old values"),
        ({"given": "inner", "through_data": False}, "ran with the old values"),
        ({"given": "inner", "on_model": True}, "undoes the edit"),
        ({"on_model": True, "through_data": False}, "undoes the edit"),
    ],
)
def test_an_edit_that_parts_weights_from_masters_is_warned_of(options, message):
    with pytest.warns(UserWarning, match=message):
        moved_by_lookahead("O2", **options)


def test_edits_that_lose_nothing_are_not_warned_of():
    model, optimizer = start("O2")
    for _ in range(3):
        optimizer.zero_grad()
        model.narrow.data.add_(1)  # as adversarial training perturbs a weight for one pass
        backward(model(), optimizer)
        model.narrow.data.sub_(1)
        for master in amp.master_params(optimizer):  # a decay of the program's own
            master.data.mul_(0.5)
        optimizer.step()
    assert model.narrow.tolist() == [-1, -0.875]


def test_an_edit_that_is_taken_back_before_the_step_keeps_small_updates():
    model = dot()
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-14)  # too little to move fp16 from 1
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0, loss_scale=8)
    for _ in range(32):
        optimizer.zero_grad()
        backup = model.w.detach().clone()
        for _ in range(2):  # the passes of adversarial training
            model.w.detach().add_(0.1)
            backward(model(1.0), optimizer)
        model.w.detach().copy_(backup)
        optimizer.step()
    assert model.w.item() == 1 - 64 * 2**-14
