"""What apex's programs import beside amp."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from halfstep.compat import amp_C
from halfstep.compat.apex import fp16_utils, normalization, parallel
from halfstep.compat.apex.fp16_utils import FP16_Optimizer
from halfstep.compat.apex.multi_tensor_apply import multi_tensor_applier as apply
from halfstep.compat.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from halfstep.compat.apex.parallel.LARC import LARC

HALF, FLOAT = torch.float16, torch.float32


def problem(steps=4):
    start = [torch.randn(5, 3), torch.randn(7), torch.zeros(2)]
    return start, [[torch.randn_like(w) for w in start] for _ in range(steps)]


def trained(make, start, gradients, dtype=FLOAT):
    weights = [nn.Parameter(w.to(dtype, copy=True)) for w in start]
    optimizer = make(weights)
    for step in gradients:
        for weight, grad in zip(weights, step, strict=True):
            weight.grad = grad.to(dtype, copy=True)
        optimizer.step()
    return [w.detach() for w in weights], optimizer


@pytest.mark.parametrize("decoupled", [True, False])
def test_fused_adam_is_torchs_with_a_group_added_later(decoupled, kernels):
    def make(kind, **options):
        def build(weights):
            optimizer = kind(weights[:1], lr=0.1, weight_decay=0.1, **options)
            optimizer.add_param_group({"params": weights[1:]})
            return optimizer

        return build

    task = problem()
    found, optimizer = trained(make(FusedAdam, adam_w_mode=decoupled), *task)
    assert_close(
        found, trained(make(torch.optim.AdamW if decoupled else torch.optim.Adam), *task)[0]
    )
    state = optimizer.state_dict()
    assert (state["param_groups"][1]["step"], set(state["state"][0])) == (
        4,
        {"exp_avg", "exp_avg_sq"},
    )
    assert copy.deepcopy(optimizer).adam_w_mode == decoupled
    optimizer.zero_grad()
    assert optimizer.param_groups[0]["params"][0].grad is None


def test_fused_adam_without_bias_correction(kernels):
    start, [grads] = problem(1)
    found, _ = trained(lambda w: FusedAdam(w, 0.1, False), start, [grads])
    assert_close(found[0], start[0] - 0.1 * 0.1 * grads[0] / (0.001**0.5 * grads[0].abs() + 1e-8))


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_fused_adam_on_16_bit_weights(dtype):
    task = [torch.ones(3)], [[torch.ones(3)]] * 100
    stalled, optimizer = trained(lambda w: FusedAdam(w, 1e-4), *task, dtype)
    moved, _ = trained(
        lambda w: FusedAdam(w, 1e-4, capturable=True, master_weights=True), *task, dtype
    )
    assert_close([*stalled, *moved], [torch.full((3,), x, dtype=dtype) for x in (1, 0.99)])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_dict()["state"][0]["exp_avg_sq"].dtype is FLOAT


@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
def test_what_the_fused_optimizers_refuse(kind):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2).to_sparse()
    with pytest.raises(RuntimeError, match="AMSGrad"):
        kind([weight], amsgrad=True)
    with pytest.raises(RuntimeError, match="sparse"):
        kind([weight]).step()
    with pytest.raises(RuntimeError, match="capturable"):
        FusedAdam([weight], master_weights=True)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_lamb_follows_its_formula(decay):
    start, gradients = problem()
    names = ("adam_w_mode", "grad_averaging", "use_nvlamb", "bias_correction")
    for flags in itertools.product([False, True], repeat=4):
        decoupled, averaging, always, corrected = flags
        ws = [w.double() for w in start]
        ms, vs = [0] * 3, [0] * 3
        for t, gs in enumerate(gradients, 1):
            norm = torch.cat([g.flatten() for g in gs]).norm().item()
            for i, g in enumerate(gs):
                g = g.double() / max(1, norm / 2) + (0 if decoupled else decay * ws[i])
                ms[i] = 0.9 * ms[i] + (0.1 if averaging else 1) * g
                vs[i] = 0.999 * vs[i] + 0.001 * g * g
                m, v = ms[i] / (1 - corrected * 0.9**t), vs[i] / (1 - corrected * 0.999**t)
                u = m / (v.sqrt() + 1e-6) + (decay * ws[i] if decoupled else 0)
                ratio = ws[i].norm() / u.norm() if (decay or always) and ws[i].any() else 1
                ws[i] = ws[i] - 0.01 * ratio * u
        options = dict(zip(names, flags, strict=True), weight_decay=decay, max_grad_norm=2)
        found, _ = trained(lambda w, o=options: FusedLAMB(w, 0.01, **o), start, gradients)
        assert_close(found, [w.float() for w in ws])


def test_the_lamb_function_is_one_step_of_the_optimizer():
    start, [grads] = problem(1)
    expected, _ = trained(FusedLAMB, start, [grads])
    flag = torch.zeros(1, dtype=torch.int32)
    norm, _ = apply(amp_C.multi_tensor_l2norm, flag, [grads], False)
    lists = [grads, start, *([torch.zeros_like(w) for w in start] for _ in range(2))]
    apply(amp_C.multi_tensor_lamb, flag, lists, 1e-3, 0.9, 0.999, 1e-6, 1, 1, 0.01, 1, 1, norm, 1.0)
    assert_close(start, expected)


def test_fused_sgd():
    task, options = problem(), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    found, optimizer = trained(lambda w: FusedSGD(w, **options), *task)
    assert_close(found, trained(lambda w: torch.optim.SGD(w, **options), *task)[0])
    optimizer.zero_grad()
    assert not optimizer.param_groups[0]["params"][0].grad.any()
    weight, velocity = task[0][0], 0
    for grads in task[1]:
        velocity = 0.9 * velocity + grads[0]
        weight = weight - 0.1 * (velocity + 0.1 * weight)
    assert_close(
        trained(lambda w: FusedSGD(w, **options, wd_after_momentum=True), *task)[0][0], weight
    )


@pytest.mark.parametrize(("clip", "lr"), [(True, 0.1), (True, 0.001), (False, 0.1)])
def test_larc_follows_its_formula(clip, lr):
    start, [grads] = problem(1)
    found, optimizer = trained(
        lambda w: LARC(torch.optim.SGD(w, lr, weight_decay=0.1), clip=clip), start, [grads]
    )
    w, g = start[0], grads[0]
    rate = 0.02 * w.norm() / (g.norm() + 0.1 * w.norm() + 1e-8)
    assert_close(found[0], w - lr * (min(rate / lr, 1) if clip else rate) * (g + 0.1 * w))
    assert_close(found[2], -lr * grads[2])
    assert optimizer.state_dict()["param_groups"][0]["weight_decay"] == 0.1


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_fused_norms(name, affine):
    ours = getattr(normalization, f"Fused{name}")([3, 4], elementwise_affine=affine)
    stock, x = getattr(nn, name)([3, 4], 1e-5, affine), torch.randn(2, 3, 4) / 100
    assert_close(ours.state_dict(), stock.state_dict())
    for weight in stock.parameters():
        nn.init.normal_(weight)
    ours.load_state_dict(stock.state_dict())
    assert not isinstance(ours, type(stock))
    assert_close(ours(x), stock(x))
    assert_close(ours(x.half()), stock(x.half().float()).half())
    assert getattr(normalization, f"MixedFused{name}")(4)(x.half()).dtype is FLOAT


@pytest.mark.parametrize(("source", "target"), list(itertools.product([HALF, FLOAT], repeat=2)))
def test_multi_tensor_functions(source, target):
    xs, ys = ([torch.randn(n).to(source) for n in (5, 70000)] for _ in range(2))
    outs, flag = [torch.empty_like(x, dtype=target) for x in xs], torch.zeros(1, dtype=torch.int32)
    apply(amp_C.multi_tensor_scale, flag, [xs, outs], 0.3)
    assert_close(outs, [(x.float() * 0.3).to(target) for x in xs])
    apply(amp_C.multi_tensor_axpby, flag, [xs, ys, outs], 2, 3, -1)
    assert_close(outs[1], (2 * xs[1].double() + 3 * ys[1].double()).to(target))
    total, each = apply(amp_C.multi_tensor_l2norm, flag, [xs], True)
    assert_close(each, torch.stack([x.double().norm() for x in xs]).float())
    assert_close(total, each.norm().view(1))
    assert apply(amp_C.multi_tensor_l2norm, flag, [xs], False)[1].numel() == flag.item() == 0
    ys[1][-1] = torch.nan
    for side, expected in ((0, 0), (1, 1), (-1, 1)):
        apply(amp_C.multi_tensor_axpby, flag.zero_(), [xs, ys, outs], 2, 3, side)
        assert flag.item() == expected
    apply(amp_C.multi_tensor_scale, flag.zero_(), [ys, outs], 1)
    apply(amp_C.multi_tensor_scale, flag, [xs, outs], 1)
    assert flag.item() == 1
    with pytest.raises(RuntimeError, match="size"):
        apply(amp_C.multi_tensor_scale, flag, [xs, outs[::-1]], 1)


def test_sync_batch_norm_in_one_process():
    stock = nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3))
    x = torch.randn(4, 3, 5)
    stock(x)
    given = copy.deepcopy(stock)
    old, ours = given[0].weight, parallel.convert_syncbn_model(given)
    assert [type(m) for m in ours] == [parallel.SyncBatchNorm, nn.InstanceNorm1d]
    assert ours[0].weight is not old
    assert_close(ours(x), stock(x))
    assert_close(ours.state_dict(), stock.state_dict())
    fused = parallel.SyncBatchNorm(3, channel_last=True, fuse_relu=True)
    assert_close(fused(x.mT, x.mT), (nn.BatchNorm1d(3)(x) + x).relu().mT)
    assert parallel.create_syncbn_process_group(0) is None


@pytest.mark.parametrize("convert", [fp16_utils.network_to_half, fp16_utils.FP16Model])
def test_converting_a_network(convert, arithmetic):
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False))
    x = torch.randn(8, 3)
    expected, model = network(x), convert(network)
    assert [t.dtype for t in (network[0].bias, network[1].bias, network[2].running_var)] == [
        HALF,
        FLOAT,
        HALF,
    ]
    assert next(iter(model.state_dict())) in ("1.0.weight", "network.0.weight")
    assert_close(model(x), expected.half(), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(flat):
    model = nn.Linear(2, 2).half()
    expected = [w.detach() - 1 for w in model.parameters()]
    weights, masters = fp16_utils.prep_param_lists(model, flat)
    model(torch.ones(2).half()).sum().backward()
    fp16_utils.model_grads_to_master_grads(weights, masters, flat)
    torch.optim.SGD(masters, lr=1).step()
    fp16_utils.master_params_to_model_params(weights, masters, flat)
    assert (len(masters), masters[0].dtype) == (1 if flat else 2, FLOAT)
    assert_close(weights, expected)


def test_the_legacy_scalers():
    scaler, weight, scales = fp16_utils.DynamicLossScaler(4, 4, 2), nn.Parameter(torch.ones(1)), []
    for factor in (1, 1, 1, torch.inf, torch.inf, torch.nan, 1, 1):
        weight.grad = None
        scaler.backward(weight * factor)
        scaler.update_scale(scaler.has_overflow([weight]))
        scales.append(scaler.loss_scale)
    assert scales == [4, 16, 16, 4, 1, 1, 1, 4]
    assert fp16_utils.LossScaler(8).loss_scale == 8


def wrapped(kind=torch.optim.Adam, **options):
    torch.manual_seed(1)
    model = nn.Linear(2, 1).half()
    inner = kind(model.parameters(), **options)
    return model, FP16_Optimizer(inner, 1, True, {"init_scale": 64}, verbose=False)


def test_fp16_optimizer_accumulates_clips_and_skips():
    (model, optimizer), x = wrapped(), torch.ones(2).half()
    before = model.bias.item()
    optimizer.backward(model(x) * 1e4)
    optimizer.backward(model(x))
    assert (optimizer.overflow, optimizer.loss_scale, optimizer.clip_master_grads(1)) == (
        True,
        32,
        -1,
    )
    optimizer.step()
    assert model.bias.item() == before
    optimizer.zero_grad()
    optimizer.backward(model(x))
    optimizer.backward(model(x), update_master_grads=False)
    optimizer.update_master_grads()
    assert optimizer.clip_master_grads(1) == pytest.approx(12**0.5)
    optimizer.step()
    assert optimizer.fp32_from_fp16_groups[0][1].item() == pytest.approx(before - 1e-3)


def test_fp16_optimizer_resumes_exactly():
    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.backward(model(torch.ones(2).half()) ** 2)
            optimizer.step()
        return optimizer.param_groups[0]["params"]

    first, second, file = wrapped(), wrapped(), io.BytesIO()
    train(*first)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file), strict=True):
        part.load_state_dict(state)
    assert_close(train(*second), train(*first), rtol=0, atol=0)


def test_fp16_optimizer_evaluates_a_closure_until_it_is_finite():
    model, optimizer = wrapped(torch.optim.LBFGS)
    optimizer.loss_scale = 2.0**20

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(torch.ones(2).half()).float(), torch.tensor([3.0]))
        optimizer.backward(loss)
        return loss

    assert optimizer.step(closure) > 1
    assert closure() < 1e-4
