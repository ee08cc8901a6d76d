"""Loops that were written for `GradScaler` run on `run.scaler`, and are compared with it."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import simulated
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak
from support import (
    Calls,
    assert_same,
    compute_dtype,
    dot,
    gradients,
    loss_of,
    mlp,
    prepare,
    relative_error,
    tolerance,
    unchanged,
)
from torch import nn

import halfstep

ONE = torch.ones(1)
SETTINGS = {"init_scale": 64.0, "growth_interval": 2}
momentum = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def ours(model, optimizers, precision, **options):
    scaler = halfstep.LossScaler(**SETTINGS, enabled="fp16" in precision)
    return halfstep.prepare(model, optimizers, precision=precision, scaler=scaler, **options)


def stock_scaler(precision):
    return torch.amp.GradScaler("cpu", **SETTINGS, enabled="fp16" in precision)


def single(precision, model=None, kind=momentum, **options):
    model = model or mlp()
    optimizer = kind(model.parameters())
    return ours(model, optimizer, precision, **options), model, optimizer


def iterate(model, optimizer, scaler, seeds, calls=1):
    for seed in seeds:
        for call in range(calls):
            scaler.scale(loss_of(model, 10 * seed + call)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def seen_in(model):
    return [grad.float() for grad in gradients(model).values()]


# Each loop trains two models with an optimizer each, and yields tensors that it has read.


def accumulating_and_clipping(a, b, first, second, scaler):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.8)
    for step in range(5):
        second.param_groups[0]["lr"] = 0.1 / (1 + step)
        for call in range(3):
            scaler.scale((loss_of(a, call) + loss_of(b, step + call)) / 3).backward()
        scaler.unscale_(first)
        yield nn.utils.clip_grad_norm_(a.parameters(), 0.1).float()
        yield from (grad / scaler.get_scale() for grad in seen_in(b))
        scaler.step(first), scaler.step(second)
        yield from seen_in(a) + seen_in(b)
        scaler.update()
        scheduler.step()
        first.zero_grad(), second.zero_grad()


def zeroing_in_place(a, b, first, second, scaler):
    for step in range(5):
        loss = loss_of(a, step) + (loss_of(b, step) if step % 2 == 0 else 0)  # momentum goes on
        first.zero_grad(set_to_none=False), second.zero_grad(set_to_none=False)
        scaler.scale(loss).backward()
        scaler.step(first), scaler.step(second)
        scaler.update()
        yield from seen_in(a)


def adversarial(a, b, first, second, scaler, updates=1):
    for step in range(5):
        x = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
        fake = a(x).repeat(1, 2)
        second.zero_grad()
        scaler.scale(F.softplus(b(fake.detach()) - b(x)).mean()).backward()
        scaler.step(second)
        if updates == 2:
            scaler.update()
        first.zero_grad()
        scaler.scale(F.softplus(-b(fake)).mean()).backward()
        scaler.unscale_(first)
        yield from seen_in(a)
        scaler.step(first)
        scaler.update()


def adversarial_with_two_updates(*arguments):
    return adversarial(*arguments, updates=2)


def unscaling_between_backward_calls(a, b, first, second, scaler):
    for step in range(3):
        for model, optimizer in ((a, first), (b, second)):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            scaler.unscale_(optimizer)
        yield from seen_in(a) + seen_in(b)
        scaler.step(first), scaler.step(second)
        scaler.update(4.0**step)


def several_losses(a, b, first, second, scaler):
    def in_place(x, y):
        total = torch.zeros(())
        total += scaler.scale(x)
        total += scaler.scale(y)
        total /= 2
        total.backward()

    ways = [
        lambda x, y: (scaler.scale(x).backward(retain_graph=True), scaler.scale(x + y).backward()),
        lambda x, y: (scaler.scale(x) / 4 - 2 * -scaler.scale(y) + 1).backward(),
        lambda x, y: sum(scaler.scale([x, y])).backward(),
        lambda x, y: torch.stack(scaler.scale((x, y))).mul(torch.tensor([1, 3])).mean().backward(),
        lambda x, y: torch.autograd.backward(scaler.scale([x, y])),
        lambda x, y: torch.autograd.backward(scaler.scale([x * ONE, y]), [3 * ONE, None]),
        lambda x, y: scaler.scale(torch.stack([x, y])).backward(torch.tensor([2.0, 0.5])),
        lambda x, y: torch.Tensor.backward(scaler.scale(x) * y),
        lambda x, y: scaler.scale(x + y).backward(inputs=[a[0].weight, b[4].bias]),
        in_place,
    ]
    for step, backward in enumerate(ways):
        backward(loss_of(a, step), loss_of(b, step))
        scaler.step(first), scaler.step(second)
        scaler.update(16.0)
        yield from seen_in(a) + seen_in(b)
        a.zero_grad(), b.zero_grad()


def gradient_penalty(a, b, first, second, scaler):
    for step in range(4):
        first.zero_grad()
        loss = loss_of(a, step)
        slopes = torch.autograd.grad(scaler.scale(loss), list(a.parameters()), create_graph=True)
        penalty = sum((slope.float() / scaler.get_scale()).square().sum() for slope in slopes)
        scaler.scale(loss + penalty.sqrt()).backward()
        scaler.step(first)
        scaler.update()
        yield from seen_in(a)


def assigning_gradients(a, b, first, second, scaler):
    for step in range(4):
        weights, scaled = list(a.parameters()), scaler.scale(loss_of(a, step))
        if step == 1:
            first.zero_grad()
            scaled.backward()
        else:
            for weight, grad in zip(weights, torch.autograd.grad(scaled, weights), strict=True):
                weight.grad = grad.to(weight.grad_dtype or grad.dtype)
        scaler.step(first)
        scaler.update()
        yield from seen_in(a)


def reading_an_inputs_gradient(a, b, first, second, scaler):
    x = torch.ones(3, 8, requires_grad=True)
    scaler.scale(a(x).square().sum()).backward()
    yield x.grad / scaler.get_scale()
    scaler.step(first)
    scaler.update()


def overflowing(a, b, first, second, scaler):
    """In one optimizer, hidden by an edit, and in one that is unscaled and never steps."""
    for step in range(5):
        factor = torch.inf if step % 2 and scaler.is_enabled() else 1
        scaler.scale(loss_of(a, step) * factor + loss_of(b, step)).backward()
        scaler.unscale_(first)
        for weight in a.parameters():
            weight.grad.nan_to_num_(0, 0, 0)
        if step != 3:
            scaler.step(first)
        scaler.step(second)
        scaler.update()
        yield torch.tensor(scaler.get_scale() / 64)
        a.zero_grad(), b.zero_grad()


LOOPS = [
    accumulating_and_clipping,
    zeroing_in_place,
    adversarial,
    adversarial_with_two_updates,
    unscaling_between_backward_calls,
    several_losses,
    gradient_penalty,
    assigning_gradients,
    reading_an_inputs_gradient,
    overflowing,
]


class OwnCode(torch.optim.SGD):
    """A subclass is not fused."""


def two_models():
    a, b = mlp(0), mlp(1)
    return a, b, momentum(a.parameters()), OwnCode(b.parameters(), lr=0.05, momentum=0.9)


def moved(states):
    starts = [mlp(seed).state_dict() for seed in range(2)]
    return [s[name] - start[name] for s, start in zip(states, starts, strict=True) for name in s]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_reads_and_learns_what_it_does_in_stock_fp32(loop, precision):
    plain, theirs = two_models(), stock_scaler(precision)
    expected = list(loop(*plain, theirs))
    parts = two_models()
    run = ours(parts[:2], parts[2:], precision)
    found = list(loop(*parts, run.scaler))

    limit = 2 * tolerance(precision)
    assert relative_error(found, expected) < limit
    assert relative_error(moved(run.export()), moved([m.state_dict() for m in plain[:2]])) < limit
    assert theirs.state_dict().items() <= run.scaler.state_dict().items()


def test_gradients_that_add_up_over_several_updates_follow_the_scale(precision):
    """Torch's own scaler gets these wrong, so the oracle is a disabled one."""

    def loop(a, b, first, second, scaler):
        for step in range(6):
            scaler.scale(loss_of(a, step) + loss_of(b, step)).backward()
            for optimizer in (first, second)[: 1 + (step == 5)]:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()

    loop(*(plain := two_models()), stock_scaler("fp32"))
    parts = two_models()
    run = ours(parts[:2], parts[2:], precision)
    loop(*parts, run.scaler)
    expected = moved([model.state_dict() for model in plain[:2]])
    assert relative_error(moved(run.export()), expected) < tolerance(precision)
    assert run.scaler.get_scale() == (512 if "fp16" in precision else 1)


@pytest.mark.sampled
@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("state", ["exact", "compact"])
def test_the_bits_are_those_of_the_bare_loop(precision, state, calls):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Linear(512, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options = {"state": state, "memory": "min", "clip_norm": 0.5, "scheduler": scheduler}
        return ours(model, optimizer, precision, **options), model, optimizer

    (bare, twin, _), (run, model, optimizer) = build(), build()
    for seed in range(4):
        for call in range(calls):
            bare.backward(loss_of(twin, 10 * seed + call))
        bare.step()
    with torch.autocast("cpu", compute_dtype(precision), enabled=precision != "fp32"):
        iterate(model, optimizer, run.scaler, range(4), calls)
    assert_same(run.state_dict(), bare.state_dict())
    assert run.report().steps == 4


def test_many_uses_of_a_weight_add_up_in_fp32():
    model = Calls(lambda m, x: sum((m.w * x).sum() for _ in range(320)), w=torch.ones(1))
    run, model, _ = single("bf16", model)
    (run.scaler.scale(model(ONE)) / 2).backward()
    assert model.w.grad == 160  # a bf16 sum of halves stops at 128


def test_gradients_that_share_memory_are_unscaled_once():
    model = Calls(
        lambda m, x: (m.a.view(1, 4) + m.b.view(1, 4)) @ x, a=ONE.repeat(4), b=ONE.repeat(4)
    )
    run, model, optimizer = single("fp16-mixed", model)
    run.scaler.scale(model(torch.ones(4))).backward()
    model.b.grad = model.a.grad.view(4)
    run.scaler.unscale_(optimizer)
    assert model.a.grad.tolist() == model.b.grad.tolist() == [1] * 4


@pytest.mark.parametrize("kind", [momentum, partial(torch.optim.LBFGS, max_iter=3)])
@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
def test_a_closure(precision, kind):
    def steps(model, optimizer, scaler):
        def closure():
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(model)).backward()
            return loss

        for _ in range(3):
            yield scaler.step(optimizer, closure).detach()
            scaler.update()

    plain = mlp()
    expected = list(steps(plain, kind(plain.parameters()), stock_scaler("fp32")))
    run, model, optimizer = single(precision, kind=kind)
    assert relative_error(list(steps(model, optimizer, run.scaler)), expected) < 0.01


def saved(*parts):
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("writer", ["stock", "halfstep"])
def test_the_loops_own_checkpoint_resumes(precision, writer):
    run, model, optimizer = single(precision, kind=torch.optim.AdamW)
    scaler, export = run.scaler, run.export
    if writer == "stock":
        model, scaler = mlp(), stock_scaler(precision)
        optimizer, export = torch.optim.AdamW(model.parameters()), model.state_dict
    iterate(model, optimizer, scaler, range(3))
    states, start = saved(model, optimizer, scaler), copy.deepcopy(export())
    resumed, *parts = single(precision, mlp(1), torch.optim.AdamW)
    for part, state in zip((*parts, resumed.scaler), states, strict=True):
        part.load_state_dict(state)
    iterate(model, optimizer, scaler, range(3, 6))
    iterate(*parts, resumed.scaler, range(3, 6))

    found, expected = ([s[k] - start[k] for k in start] for s in (resumed.export(), export()))
    assert relative_error(found, expected) <= (tolerance(precision) if writer == "stock" else 0)
    assert resumed.scaler.get_scale() == scaler.get_scale()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("after", ["backward", "one unscale", "both unscales", "update"])
def test_the_run_can_be_saved_within_an_iteration(precision, after):
    def until_saving(a, b, first, second, scaler):
        scaler.scale(loss_of(a) + loss_of(b)).backward()
        for optimizer in (first, second)[: {"backward": 0, "one unscale": 1}.get(after, 2)]:
            scaler.unscale_(optimizer)
        if after == "update":
            scaler.step(first), scaler.step(second), scaler.update()

    def go_on(a, b, first, second, scaler):
        if after == "update":
            scaler.scale(loss_of(a, 1) + loss_of(b, 1)).backward()
        scaler.step(first), scaler.step(second), scaler.update()

    parts, others = two_models(), two_models()
    run, resumed = (ours(each[:2], each[2:], precision) for each in (parts, others))
    until_saving(*parts, run.scaler)
    resumed.load_state_dict(run.state_dict())
    if after == "update":  # as the loop does next. The one that resumes starts after that
        parts[2].zero_grad(), parts[3].zero_grad()
    go_on(*parts, run.scaler), go_on(*others, resumed.scaler)
    assert_same(resumed.export(), run.export())


def test_the_two_styles_mix(precision):
    (bare, twin, _), (run, model, optimizer) = single(precision), single(precision)
    for seed in range(4):
        bare.backward(loss_of(twin, seed))
        bare.step()
        loss = loss_of(model, seed)
        run.backward(loss) if seed % 2 else run.scaler.scale(loss).backward()
        run.unscale() if seed == 1 else run.scaler.unscale_(optimizer)
        if seed < 2:
            run.scaler.step(optimizer), run.scaler.update(), optimizer.zero_grad()
        else:
            run.step()
    assert_same(run.state_dict(), bare.state_dict())


class Language(nn.Module):
    def __init__(self, width, words):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        block = lambda: nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width))  # noqa: E731
        self.blocks = nn.Sequential(*(block() for _ in range(4)))

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids)))


@pytest.mark.parametrize(
    ("precision", "sizes", "tokens", "options", "calls"),
    [
        ("bf16", (256, 64), 8, {}, 1),
        ("fp16", (256, 64), 8, {}, 2),
        ("fp16-mixed", (256, 64), 8, {}, 1),
        ("bf16", (16, 16), 1024, {"memory": "3MiB"}, 2),
        ("bf16", (16, 8192), 1024, {}, 1),
    ],
    ids=["weights", "fp32 sums", "unscaling", "a budget", "deferred logits"],
)
def test_the_peak_is_that_of_the_bare_loop(precision, sizes, tokens, options, calls):
    if simulated.is_running():
        pytest.skip("it measures the host's allocator")
    ids = torch.arange(tokens) % sizes[1]

    def peak(style):
        model = Language(*sizes)

        def work():
            optimizer, run = torch.optim.AdamW(model.parameters()), None
            if style != "stock":
                limit = 1.0 if style == "bare" else None
                run = ours(model, optimizer, precision, clip_norm=limit, **options)
            scaler = run.scaler if run else stock_scaler("fp32")
            for _ in range(3):
                for _ in range(calls):
                    with torch.autocast("cpu", compute_dtype(precision), enabled=style == "scaler"):
                        loss = F.cross_entropy(model(ids), ids)
                    run.backward(loss) if style == "bare" else scaler.scale(loss).backward()
                if style == "bare":
                    run.step()
                    continue
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

        return allocator_peak(work)

    found, bare = peak("scaler"), peak("bare")
    assert found < 1.01 * bare
    if tokens > 8:
        assert found < peak("stock") / 2


def test_a_budget_counts_the_fp32_that_unscaled_fp16_gradients_take():
    def work():
        run, _, optimizer = single("fp16", model, torch.optim.AdamW, memory="1GiB")
        iterate(model, optimizer, run.scaler, range(3))
        planned.append(run.report().planned_peak)

    model, planned = nn.Sequential(nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(40))), []
    model.append(nn.Linear(64, 4))
    peak = allocator_peak(work)
    assert planned[0] == pytest.approx(peak, rel=0.03)


@pytest.mark.slow
def test_a_compiled_model():
    plain = mlp()
    iterate(plain, momentum(plain.parameters()), stock_scaler("fp16"), range(4), calls=2)
    run, model, optimizer = single("fp16")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    iterate(compiled, optimizer, run.scaler, range(1), calls=2)
    with torch.compiler.set_stance("fail_on_recompile"):
        iterate(compiled, optimizer, run.scaler, range(1, 4), calls=2)
    torch.compiler.reset()
    found, expected = (moved([each, each])[:4] for each in (run.export(), plain.state_dict()))
    assert relative_error(found, expected) < tolerance("fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_long_loop_that_edits_gradients_through_data_gets_no_warning(precision):
    run, model, optimizer = single(precision, kind=torch.optim.AdamW)
    scaler, scheduler = run.scaler, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for step in range(20):
        scaler.scale(loss_of(model, step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())
        if step % 2:
            scaler.unscale_(optimizer)
        for weight in model.parameters():
            weight.grad.data.mul_(0.9)
        scaler.step(optimizer), scaler.update(1024.0), scheduler.step(), optimizer.zero_grad()
        saved(optimizer, scaler)


def test_clipping_without_unscaling_gets_a_warning():
    if simulated.is_running():
        pytest.skip("there, torch's clipping moves no version counter")
    run, model, optimizer = single("fp16-mixed")
    run.scaler.scale(loss_of(model)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.warns(UserWarning, match=r"scaler\.unscale_"):
        run.scaler.step(optimizer)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_fp16_from_the_loops_autocast_alone_gets_a_warning(precision):
    model = mlp()
    run = halfstep.prepare(model, momentum(model.parameters()), precision=precision)
    with torch.autocast("cpu", torch.float16):
        output = model(torch.ones(2, 8))
        loss = (output @ output.T).float().sum()
    with pytest.warns(UserWarning, match="computed in fp16"):
        run.scaler.scale(loss).backward()


def test_a_scaled_loss_prints_and_saves_as_a_tensor(stored):
    run, model, _ = single(stored, dot(3.0))
    scaled, value = run.scaler.scale(model(ONE)), 3 * run.scaler.get_scale()
    assert (f"{scaled:.1f}", repr(scaled)[:7], scaled.item()) == (f"{value}", "tensor(", value)
    for each in (pickle.loads(pickle.dumps(scaled.detach())), copy.deepcopy(scaled.detach())):
        assert type(each) is torch.Tensor and each == value
    scaled.retain_grad()
    with torch.no_grad(), run.autocast():
        scaled.backward()
    assert (scaled.grad, run.step().grad_norm) == (1, 1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda scale, x, y: (scale(x) + y).backward(),
        lambda scale, x, y: torch.stack([y, scale(x)]).sum().backward(),
        lambda scale, x, y: torch.autograd.backward([scale(x), y]),
        lambda scale, x, y: (scale(x) * scale(y)).backward(),
        lambda scale, x, y: (y / scale(x)).backward(),
        lambda scale, x, y: (1 / scale(x)).backward(),
        lambda scale, x, y: (scale(x) / scale(x).detach()).backward(),
        lambda scale, x, y: (scale(x).sqrt() / 2 + scale(y)).backward(),
        lambda scale, x, y: scale(x).clamp_(max=10).backward(),
        lambda scale, x, y: scale(scale(x)).backward(),
    ],
)
def test_what_loses_the_scale_is_refused_only_if_there_is_one(spoil):
    run, model, _ = single("fp16")
    with unchanged(run), pytest.raises(RuntimeError, match="Compute the whole loss first"):
        spoil(run.scaler.scale, loss_of(model, 0), loss_of(model, 1))
    (run, model, _), plain = single("fp32"), mlp()
    spoil(run.scaler.scale, loss_of(model, 0), loss_of(model, 1))
    spoil(lambda loss: loss, loss_of(plain, 0), loss_of(plain, 1))
    assert relative_error(gradients(model), gradients(plain)) < tolerance("fp32")


def test_a_scaled_loss_that_leaves_its_class_behind_is_refused():
    run, model, optimizer = single("fp16")
    total = torch.zeros(1)
    total[0] = run.scaler.scale(loss_of(model))
    total.backward()
    with pytest.raises(RuntimeError, match="did not come from a backward of this run"):
        run.scaler.step(optimizer)
    with pytest.raises(ValueError, match="second time"):
        run.backward(run.scaler.scale(loss_of(model)) / 2)


def test_a_loss_that_was_scaled_before_the_scale_moved():
    run, model, _ = single("fp16", dot())
    scaled = run.scaler.scale(model(3 * ONE))
    run.scaler.update(8.0)
    with pytest.raises(RuntimeError, match="another step"):
        (scaled + run.scaler.scale(model(ONE))).backward()
    scaled.backward()
    assert model.w.grad == 24


def test_another_optimizer_is_refused(precision):
    run, model, optimizer = single(precision)
    other = mlp(1)
    run.scaler.scale(loss_of(model) + loss_of(other)).backward()
    for stranger in (momentum(other.parameters()), momentum(model.parameters())):
        with unchanged(run), pytest.raises(RuntimeError, match="Pass all optimizers"):
            run.scaler.step(stranger)
    with unchanged(run), pytest.raises(TypeError, match="only a closure"):
        run.scaler.step(optimizer, loss=1)
    assert_same(other.state_dict(), mlp(1).state_dict())


@pytest.mark.parametrize("call", ["unscale_", "step"])
@pytest.mark.filterwarnings("ignore:The run is saved between")
def test_a_missing_update_is_refused_and_can_be_made_up_for(precision, call):
    (run, model, optimizer), (whole, *parts) = single(precision), single(precision)
    iterate(*parts, whole.scaler, range(3))
    scaler = run.scaler
    iterate(model, optimizer, scaler, range(1))
    scaler.scale(loss_of(model, 10)).backward()
    scaler.step(optimizer), optimizer.zero_grad()
    scaler.scale(loss_of(model, 20)).backward()
    with unchanged(run), pytest.raises(RuntimeError, match=r"Call scaler\.update\(\)"):
        getattr(scaler, call)(optimizer)
    scaler.update(), scaler.step(optimizer), scaler.update()
    assert relative_error(run.export(), whole.export()) < 1e-6


@pytest.mark.filterwarnings("ignore:The run is saved between")
def test_other_calls_out_of_order_are_refused():
    run, model, optimizer = single("fp16")
    scaler = run.scaler
    with unchanged(run), pytest.raises(RuntimeError, match="no step"):
        scaler.update()
    with unchanged(run), pytest.raises(RuntimeError, match="no gradients"):
        scaler.step(optimizer)
    scaler.scale(loss_of(model)).backward()
    scaler.unscale_(optimizer)
    with unchanged(run), pytest.raises(RuntimeError, match="already unscaled"):
        scaler.unscale_(optimizer)
    with unchanged(run), pytest.raises(RuntimeError, match=r"after scaler\.unscale_"):
        scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    with unchanged(run), pytest.raises(ValueError, match="scale"):
        scaler.update(torch.nan)
    scaler.update()


def test_too_many_skips_raise_from_update(precision):
    model, scaler = dot(), halfstep.LossScaler(max_skips=3, enabled="fp16" in precision)
    optimizer = momentum(model.parameters())
    run = halfstep.prepare(model, optimizer, precision=precision, scaler=scaler)
    with pytest.raises(FloatingPointError, match=r"steps in a row.*'w'"):
        for step in range(1, 5):  # a GPU's count comes a step late
            assert run.report().skipped_steps == step - 1
            optimizer.zero_grad()
            scaler.scale(model(ONE * torch.nan)).backward()
            scaler.step(optimizer), scaler.update()
    assert run.export()["w"] == 1 and run.report().skipped_steps == step >= 3


@pytest.mark.parametrize("kind", [partial(torch.amp.GradScaler, "cpu"), halfstep.LossScaler])
@pytest.mark.parametrize("style", ["run.backward", "both scalers", "its own step"])
def test_a_foreign_scaler_is_noticed(kind, style):
    (run, model, optimizer), foreign = single("bf16-mixed"), kind()
    scaled = (foreign.scale(loss_of(model)) / 2 + foreign.scale(loss_of(model, 1)) / 2).mean()
    if style == "its own step":
        scaled.backward()
        with pytest.raises(RuntimeError, match=r"scaler = run\.scaler"):
            foreign.step(optimizer)
        return
    with pytest.warns(UserWarning, match=r"scaler = run\.scaler"):
        run.backward(scaled) if style == "run.backward" else run.scaler.scale(scaled).backward()


@pytest.mark.parametrize(("size", "steps"), [(1.0, 1), (1e-6, 2)])
def test_a_grad_scaler_before_a_plain_backward_is_noticed(size, steps):
    (run, model, _), foreign = single("bf16"), torch.amp.GradScaler("cpu")
    with pytest.warns(UserWarning, match="65536 times too large"):
        for _ in range(steps):
            foreign.scale(size * loss_of(model)).backward()
            run.step()


def test_a_grad_scaler_for_another_model_is_no_fault():
    (run, model, _), other, foreign = single("bf16"), mlp(1), torch.amp.GradScaler("cpu")
    optimizer = momentum(other.parameters())
    for _ in range(3):
        foreign.scale(loss_of(other)).backward()
        loss_of(model).backward()
        assert run.step().applied
        foreign.step(optimizer), foreign.update(), optimizer.zero_grad()


def test_runs_that_share_a_scaler():
    plain, parts, scaler = two_models(), two_models(), halfstep.LossScaler(**SETTINGS)
    runs = [prepare(parts[i], parts[2 + i], "fp16", scaler=scaler) for i in range(2)]
    theirs = stock_scaler("fp16")
    expected = list(unscaling_between_backward_calls(*plain, theirs))
    found = list(unscaling_between_backward_calls(*parts, scaler))
    assert relative_error(found, expected) < tolerance("fp16")
    with unchanged(runs[0]), pytest.raises(RuntimeError, match="several runs"):
        scaler.scale(loss_of(parts[0]) + loss_of(parts[1])).backward()


@pytest.mark.parametrize("how", ["detached", "dropped", "copied", "lent to a plan"])
def test_a_scaler_is_on_its_own_once_it_is(how):
    scaler, model = halfstep.LossScaler(**SETTINGS), mlp()
    optimizer = momentum(model.parameters())
    if how == "lent to a plan":
        halfstep.plan(model, lambda: loss_of(model), optimizer, precision="fp16", scaler=scaler)
    else:
        run = halfstep.prepare(model, optimizer, precision="fp16", scaler=scaler)
        iterate(model, optimizer, scaler, range(1))
    if how == "detached":
        run.detach()
    elif how == "copied":
        scaler = pickle.loads(pickle.dumps(scaler))
    elif how == "dropped":
        weight, run, model, optimizer = weakref.ref(model[0].weight), None, None, None
        gc.collect()
        assert weight() is None
    alone, plain = mlp(), mlp()
    iterate(alone, momentum(alone.parameters()), scaler, range(2))
    iterate(plain, momentum(plain.parameters()), stock_scaler("fp32"), range(2))
    assert_same(alone.state_dict(), plain.state_dict())


def test_the_scaler_works_without_a_name_for_the_run():
    model = dot()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scaler = prepare(model, optimizer, "fp16").scaler
    gc.collect()
    scaler.scale(model(ONE)).backward()
    scaler.step(optimizer)
    assert model.w == 0.5
