"""apex's other optimizers against their formulas in fp64, alone, under amp and under a scaler."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from support import assert_same, loss_of, mlp, relative_error
from torch import nn
from torch.testing import assert_close

import halfstep
from halfstep.compat import amp_C
from halfstep.compat.apex import amp
from halfstep.compat.apex.multi_tensor_apply import multi_tensor_applier as apply
from halfstep.compat.apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)

HALF, FLOAT = torch.float16, torch.float32
LR, DECAY, B1, B2 = 0.01, 0.1, 0.8, 0.95


class Formula:
    """Steps fp64 copies of some weights. `states` has a dict for each."""

    def __init__(self, weights, **options):
        self.weights = [weight.detach().double() for weight in weights]
        self.states, self.t = [{} for _ in self.weights], 0
        vars(self).update(options)

    def step(self, grads):
        self.t += 1
        self.norm = sum(g.double().square().sum() for g in grads if g is not None) ** 0.5
        for index, grad in enumerate(grads):
            if grad is not None:
                weight = self.weights[index]
                direction = self.direction(weight, grad.double(), self.states[index])
                self.weights[index] = weight - LR * direction

    def corrections(self):
        return [1 - beta**self.t if self.bias_correction else 1 for beta in (B1, B2)]


class Adagrad(Formula):
    adagrad_w_mode = False

    def direction(self, w, g, s):
        inner, outer = (0, DECAY * w) if self.adagrad_w_mode else (DECAY * w, 0)
        s["h"] = s.get("h", 0) + (g + inner) ** 2
        return (g + inner) / (s["h"].sqrt() + 1e-10) + outer


class NovoGrad(Formula):
    bias_correction = grad_averaging = True
    reg_inside_moment = init_zero = False
    norm_type = 2

    def direction(self, w, g, s):
        size = g.square().sum() if self.norm_type else g.abs().max()
        s["v"] = B2 * s.get("v", 0 if self.init_zero else size) + (1 - B2) * size
        first, second = self.corrections()
        divisor = (s["v"].sqrt() if self.norm_type else s["v"]) / second**0.5 + 1e-8
        term = g / divisor + DECAY * w if self.reg_inside_moment else g
        s["m"] = B1 * s.get("m", 0) + (1 - B1 if self.grad_averaging else 1) * term
        return s["m"] / first if self.reg_inside_moment else s["m"] / first / divisor + DECAY * w


class Adam(Formula):
    bias_correction = adam_w_mode = grad_averaging = True
    eps = 1e-8

    def direction(self, w, g, s):
        inner, outer = (0, DECAY * w) if self.adam_w_mode else (DECAY * w, 0)
        s["m"] = B1 * s.get("m", 0) + (1 - B1 if self.grad_averaging else 1) * (g + inner)
        s["v"] = B2 * s.get("v", 0) + (1 - B2) * (g + inner) ** 2
        first, second = self.corrections()
        return s["m"] / first / ((s["v"] / second).sqrt() + self.eps) + outer


class Lamb(Adam):
    eps = 1e-6

    def direction(self, w, g, s):
        u = super().direction(w, g / max(1, self.norm), s)
        return u * w.norm() / u.norm() if w.any() else u


FORMULAS = {
    FusedAdagrad: Adagrad,
    FusedNovoGrad: NovoGrad,
    FusedMixedPrecisionLamb: Lamb,
    FusedAdam: Adam,
}
NEW = [FusedAdagrad, FusedNovoGrad, FusedMixedPrecisionLamb]
WITH_MASTERS = {
    FusedAdam: lambda dtype: {"capturable": True, "master_weights": True},
    FusedMixedPrecisionLamb: lambda dtype: {"reduced_precision_dtype": dtype},
}


def make(kind, weights, **options):
    betas = {} if kind is FusedAdagrad else {"betas": (B1, B2)}
    return kind(weights, lr=LR, weight_decay=DECAY, **betas, **options)


def some_weights(dtype=FLOAT):
    values = [torch.randn(5, 3).t(), torch.randn(70), torch.zeros(2), torch.randn(())]
    return [nn.Parameter(value.to(dtype)) for value in values]


def step(optimizer, weights, grads):
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = None if grad is None else grad.clone()
    optimizer.step()


def like(weights):
    return [torch.randn(w.shape).to(w.dtype) for w in weights]


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def assert_follows(weights, formula, tolerance=1e-6):
    found = [weight.detach().double() for weight in weights]
    assert_close(found, formula.weights, rtol=tolerance, atol=tolerance)


def every(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


BOTH = (False, True)
OPTIONS = {
    FusedAdagrad: every(adagrad_w_mode=BOTH),
    FusedNovoGrad: every(
        bias_correction=BOTH,
        grad_averaging=BOTH,
        reg_inside_moment=BOTH,
        init_zero=BOTH,
        norm_type=(0, 2),
    ),
    FusedMixedPrecisionLamb: every(bias_correction=BOTH, grad_averaging=BOTH, adam_w_mode=BOTH),
}


@pytest.mark.parametrize("kind", NEW)
def test_each_follows_its_formula(kind, kernels):
    for options in OPTIONS[kind]:
        weights = some_weights()
        formula, optimizer = FORMULAS[kind](weights, **options), make(kind, weights[:1], **options)
        optimizer.add_param_group({"params": weights[1:]})
        for index in range(5):
            grads = like(weights)
            grads[1] = None if index in (0, 3) else grads[1]
            formula.step(grads)
            step(optimizer, weights, grads)
        assert_follows(weights, formula)


@pytest.mark.parametrize("dtype", [FLOAT, HALF, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", FORMULAS)
def test_a_state_dict_a_copy_and_a_pickle_go_on_with_the_same_bits(kind, dtype):
    options = WITH_MASTERS.get(kind, lambda _: {})(dtype)
    weights, fresh = some_weights(dtype), some_weights(dtype)
    optimizer, resumed = make(kind, weights, **options), make(kind, fresh, **options)
    for _ in range(3):
        step(optimizer, weights, like(weights))
    resumed.load_state_dict(saved(optimizer.state_dict()))
    for new, old in zip(fresh, weights, strict=True):  # the model comes second
        new.detach().copy_(old)
    others = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for grads in (like(weights), like(weights)):
        for each in (optimizer, *others):
            step(each, each.param_groups[0]["params"], grads)
    for each in others:
        assert_same(each.param_groups[0]["params"], weights)
        assert_same(each.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", NEW)
def test_under_amp_with_an_overflow_and_a_checkpoint(kind, level):
    def start(model):
        optimizer = make(kind, model.parameters())
        return amp.initialize(model, optimizer, opt_level=level, max_loss_scale=64, verbosity=0)

    def backward(seed, factor=1.0):
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model, seed) * factor, optimizer) as scaled:
            scaled.backward()

    model, optimizer = start(mlp())
    formula = FORMULAS[kind](amp.master_params(optimizer))
    for seed in range(6):
        if seed == 2:
            backward(seed, torch.inf)
            optimizer.step()
        if seed == 4:
            states = saved([model.state_dict(), optimizer.state_dict()])
            model, optimizer = start(mlp(seed=1))
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
            formula.weights = [value.double() for value in states[0].values()]  # rounded, under O2
        backward(seed)
        formula.step([master.grad for master in amp.master_params(optimizer)])
        optimizer.step()
        assert_follows(amp.master_params(optimizer), formula)
    assert_follows(model.parameters(), formula, 1e-3)


@pytest.mark.parametrize("kind", NEW)
def test_a_run_steps_them_on_its_masters(kind):
    model = mlp()
    formula = FORMULAS[kind](model.parameters())
    run = halfstep.prepare(model, make(kind, model.parameters()), precision="bf16")
    for seed in range(3):
        run.backward(loss_of(model, seed))
        formula.step([weight.grad for weight in model.parameters()])
        run.step()
    assert relative_error(list(run.export().values()), formula.weights) < 1e-6


@pytest.mark.parametrize("unscales_first", BOTH)
@pytest.mark.parametrize("kind", WITH_MASTERS)
def test_torchs_scaler_unscales_and_skips_within_the_step(kind, unscales_first):
    dtype = FLOAT if unscales_first else HALF  # `unscale_` refuses fp16
    weights = some_weights(dtype)
    formula, optimizer = FORMULAS[kind](weights), make(kind, weights, **WITH_MASTERS[kind](dtype))
    scaler = torch.amp.GradScaler(weights[0].device.type, init_scale=64.0)
    for factor in (torch.inf, 1, 1, torch.nan, 1):
        grads = like(weights)
        optimizer.zero_grad()
        loss = sum((w.float() * g.float()).sum() for w, g in zip(weights, grads, strict=True))
        scaler.scale(loss * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            formula.step(grads)
    assert (int(optimizer.param_groups[0]["step"]), scaler.get_scale()) == (3, 16)
    assert_follows(weights, formula, 1e-3 if dtype is HALF else 1e-6)
    means = [optimizer.state[weight]["exp_avg"] for weight in weights]
    assert relative_error(means, [state["m"] for state in formula.states]) < 1e-6


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
def test_mixed_precision_lamb_keeps_steps_that_16_bits_would_lose(dtype):
    def trained(**options):
        weight = nn.Parameter(torch.ones(3, dtype=dtype))
        optimizer = FusedMixedPrecisionLamb([weight], 1e-4, **options)
        for _ in range(100):
            step(optimizer, [weight], [torch.ones(3, dtype=dtype)])
        return weight.detach()

    assert_same(trained(), torch.ones(3, dtype=dtype))
    assert_same(trained(reduced_precision_dtype=dtype), torch.full((3,), 0.9999**100).to(dtype))


def test_mixed_precision_lambs_rates_and_counts_are_each_groups_own_tensors():
    weights = some_weights()
    optimizer = FusedMixedPrecisionLamb([{"params": [w]} for w in weights[:2]], lr=1.0, step=7)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.0, lambda _: 0.5])
    before = copy.deepcopy(weights)
    step(optimizer, weights, like(weights))
    scheduler.step()
    counts = [(group["lr"].item(), group["step"].tolist()) for group in optimizer.param_groups]
    assert counts == [(0, [8]), (0.5, [8])]
    assert [torch.equal(*pair) for pair in zip(weights[:2], before, strict=False)] == [True, False]


def test_novograd_loads_norms_that_are_vectors_in_the_group():
    weights = [nn.Parameter(torch.randn(4).to(dtype)) for dtype in (FLOAT, HALF, FLOAT)]
    optimizer = make(FusedNovoGrad, weights)
    step(optimizer, weights, like(weights))
    state, copies = saved(optimizer.state_dict()), copy.deepcopy(weights)
    norms = [state["state"][index].pop("grad_norm") for index in range(3)]
    state["param_groups"][0]["exp_avg_sq"] = [norms[1][None], torch.stack(norms[::2])]
    resumed, grads = make(FusedNovoGrad, copies), like(weights)
    resumed.load_state_dict(state)
    with pytest.raises(RuntimeError, match="3 norms for a group in which 2"):
        step(resumed, copies, [None, *grads[1:]])
    step(optimizer, weights, grads)
    step(resumed, copies, grads)
    assert_same(copies, weights)


def test_bad_settings():
    weights = some_weights()
    with pytest.raises(RuntimeError, match="norm_type"):
        FusedNovoGrad(weights, norm_type=1)
    with pytest.raises(TypeError, match="reduced_precision_dtype"):
        FusedMixedPrecisionLamb(weights, reduced_precision_dtype="fp16")
    for kind in (FusedNovoGrad, FusedMixedPrecisionLamb):
        with pytest.raises(RuntimeError, match="AMSGrad"):
            kind(weights, amsgrad=True)
    for kind in NEW:
        with pytest.raises(RuntimeError, match="sparse"):
            step(kind(weights[1:2]), weights[1:2], [torch.ones(70).to_sparse()])


def test_fused_sgd_takes_each_groups_rate():
    weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = FusedSGD([{"params": weights[:1], "lr": 0.5}], momentum=0.9)
    optimizer.add_param_group({"params": weights[1:2], "lr": 0.25})
    for each in (optimizer, copy.deepcopy(optimizer)):
        with pytest.raises(ValueError, match="no learning rate"):
            each.add_param_group({"params": weights[2:]})
    with pytest.raises(ValueError, match="no learning rate"):
        FusedSGD(weights)
    step(optimizer, weights, [torch.ones(2)] * 3)
    assert [weight[0].item() for weight in weights] == [0.5, 0.75, 1]


@pytest.mark.parametrize("options", every(adam_w_mode=BOTH, bias_correction=BOTH), ids=str)
def test_a_subclass_that_keeps_its_own_state_and_calls_the_kernel(options):
    class Own(FusedAdam):
        def step(self):
            (group,) = self.param_groups
            group["step"], weights = group.get("step", 0) + 1, group["params"]
            for weight in weights:  # one of them is not laid out as its moments are
                self.state[weight] = self.state[weight] or {
                    k: torch.zeros(weight.shape) for k in "mv"
                }
            lists = [[w.grad for w in weights], [w.data for w in weights]]
            lists += [[self.state[w][key] for w in weights] for key in "mv"]
            settings = group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode
            settings += int(group["bias_correction"]), group["weight_decay"]
            apply(self.multi_tensor_adam, self._dummy_overflow_buf, lists, *settings)

    weights = some_weights()
    formula, optimizer = Adam(weights, **options), make(Own, weights, **options)
    amp.init()
    for _ in range(3):
        formula.step(grads := like(weights))
        step(optimizer, weights, grads)
    assert_follows(weights, formula)
    assert Own.multi_tensor_adam is amp_C.multi_tensor_adam


def test_the_capturable_adam_functions_unscale_and_skip():
    weights = [weight.data for weight in some_weights(HALF)]
    masters, formula = [weight.float() for weight in weights], Adam(weights)
    moments = [[torch.zeros_like(master) for master in masters] for _ in range(2)]
    for overflow, count in ((0, 1), (1, 1), (0, 2)):
        grads, flag = like(weights), torch.tensor([overflow], dtype=torch.int32)
        lists = [[4 * grad for grad in grads], weights, *moments, masters]
        settings = torch.tensor(LR), B1, B2, 1e-8, torch.tensor([count]), 1, 1, DECAY
        apply(
            amp_C.multi_tensor_adam_capturable_master, flag, lists, *settings, torch.tensor([0.25])
        )
        if not overflow:
            formula.step(grads)
    assert_follows(masters, formula)
    assert_same(weights, [master.half() for master in masters])
    settings = LR, B1, B2, 1e-8, 1, 1, 1, 0
    apply(amp_C.multi_tensor_adam, flag, [[]] * 4, *settings)
    with pytest.raises(RuntimeError, match="float64"):
        apply(
            amp_C.multi_tensor_adam,
            flag,
            [[torch.ones(2).double()], [torch.ones(2)]] * 2,
            *settings,
        )


def as_pairs(tensors):
    return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("kind", [*FORMULAS, FusedLAMB])
def test_wide_weights_train_and_resume_beside_fp32_ones(kind, dtype, kernels):
    shapes = [(700, 401), (), (3,)]
    weights = [nn.Parameter(torch.randn(shape, dtype=dtype).t()) for shape in shapes]
    weights += some_weights()
    formula = FORMULAS.get(kind, Lamb)([weight.clone() for weight in as_pairs(weights)])
    optimizer = make(kind, weights)
    for _ in range(3):
        grads = [torch.randn(weight.shape, dtype=weight.dtype).conj() for weight in weights]
        formula.step(as_pairs(grads))
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
        state, optimizer = saved(optimizer.state_dict()), make(kind, weights)
        optimizer.load_state_dict(state)
    assert_follows(as_pairs(weights), formula)
    if dtype is not torch.complex64:  # the mixed LAMB's rate and count are fp32
        tolerance = 1e-8 if kind is FusedMixedPrecisionLamb else 1e-12
        assert relative_error(as_pairs(weights[:3]), formula.weights[:3]) < tolerance


@pytest.mark.parametrize("kind", WITH_MASTERS)
def test_a_scaler_unscales_and_skips_fp64_weights_too(kind):
    weights = [*some_weights(torch.float64), *some_weights(HALF)]
    formula = FORMULAS[kind]([weight.clone() for weight in weights])
    optimizer = make(kind, weights, **WITH_MASTERS[kind](HALF))
    scaler = torch.amp.GradScaler(weights[0].device.type, init_scale=64.0)
    for factor in (torch.inf, 1, torch.nan, 1):
        grads = like(weights)
        optimizer.zero_grad()
        loss = sum((w.double() * g).sum() for w, g in zip(weights, grads, strict=True))
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            formula.step(grads)
    assert relative_error(weights[:4], formula.weights[:4]) < 1e-8


@pytest.mark.parametrize("dtype", [FLOAT, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [FusedAdagrad, FusedNovoGrad])
def test_amp_cs_adagrad_and_novograd_follow_their_formulas(kind, dtype):
    for options in OPTIONS[kind]:
        weights = [weight.data for weight in some_weights(dtype)]
        formula = FORMULAS[kind]([w.clone() for w in weights], **{**options, "init_zero": True})
        moments, norms = [w.new_zeros(w.shape) for w in weights], torch.zeros(4, dtype=dtype)
        for count in (1, 2, 3):
            formula.step(grads := like(weights))
            if kind is FusedAdagrad:
                function = amp_C.multi_tensor_adagrad
                settings = LR, 1e-10, options["adagrad_w_mode"], DECAY
            else:
                function = amp_C.multi_tensor_novograd
                settings = norms, LR, B1, B2, 1e-8, count, options["bias_correction"], DECAY
                settings += options["grad_averaging"], not options["reg_inside_moment"]
                settings += (options["norm_type"],)
            apply(function, torch.zeros(1).int(), [grads, weights, moments], *settings)
        assert_follows(weights, formula, 1e-6 if dtype is FLOAT else 1e-12)


@pytest.mark.parametrize("late_decay", BOTH)
@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov"), [(0, 0, False), (B1, 0.3, False), (B1, 0, True)]
)
def test_amp_cs_sgd_is_torchs(momentum, dampening, nesterov, late_decay):
    weights = [weight.data for weight in some_weights(HALF)]
    masters, exact = [w.float() for w in weights], [w.double() for w in weights]
    momenta = [torch.full(weight.shape, torch.nan) for weight in weights]
    stock = torch.optim.SGD(exact, LR, momentum, dampening, 0 if late_decay else DECAY, nesterov)
    optimizer = FusedSGD(masters, LR)
    for index, overflow in enumerate((0, 1, 0, 0)):
        grads, flag = like(weights), optimizer._dummy_overflow_buf.fill_(overflow)
        lists = [[4 * grad for grad in grads], masters, momenta, weights]
        settings = DECAY, momentum, dampening, LR, nesterov, not index, late_decay, 0.25
        apply(optimizer.multi_tensor_sgd, flag, lists, *settings)
        if not overflow:
            for weight in exact if late_decay else ():
                weight.mul_(1 - LR * DECAY)
            step(stock, exact, [grad.double() for grad in grads])
    assert relative_error(masters, exact) < 1e-6
    assert_same(weights, [master.half() for master in masters])
    assert optimizer.multi_tensor_sgd is amp_C.multi_tensor_sgd
