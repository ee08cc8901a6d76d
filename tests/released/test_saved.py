"""What release 0.1.0 wrote still loads, and goes on as it would have. See `write_samples.py`."""

import copy
import json
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
from memory.watching import Alive
from released import programs as p
from support import assert_same, relative_error, tolerance
from torch import nn

import halfstep
from halfstep.compat.apex import amp, fp16_utils
from halfstep.compat.fairscale.nn.checkpoint.checkpoint_activations import disable_checkpointing
from halfstep.compat.fairseq.modules.checkpoint_activations import unwrap_checkpoint
from halfstep.integrations.lightning import TrainerPrecision

EXPECTED = torch.load(p.DATA / "expected.pt")
ALL = [*p.BEFORE, *p.AFTER]


def load(name, weights_only=False):
    return torch.load(p.DATA / f"{name}.pt", weights_only=weights_only)


def assert_close(found, expected, atol=5e-7):
    """By default, a few roundings of fp32. Lost low bits are a hundred times that."""
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)


def in_stock_fp32(make, batches, start=torch.float32, clip_norm=None):
    """The weights of a `linear` that plain torch has trained, from values rounded to `start`."""
    model = p.linear().to(start).float()
    optimizer = make(model)
    for batch in batches:
        p.exact_loss(model, batch).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    return p.flat(model.parameters())


def assert_learns_like(model, plain, precision="fp32", dtype=torch.float32):
    """From the same weights, a few steps move both models alike."""
    start = p.flat(plain.parameters())
    assert_same(p.flat(model.parameters()), start)
    moves = []
    for each, given in ((model, dtype), (plain, torch.float32)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.25)
        for batch in p.AFTER:
            p.net_loss(each, batch, dtype=given).backward()
            optimizer.step()
            optimizer.zero_grad()
        moves.append(p.flat(each.parameters()) - start)
    assert relative_error(*moves) < 2 * tolerance(precision)


def recomputes(model):
    """Whether a `net` holds next to nothing for backward, where a plain one holds two layers."""
    rows = 8192
    x = p.wave(rows, 8, phase=0)
    with Alive() as alive:
        output = model(x)
    # One layer's worth in the model's dtype is allowed for: the cast of its input.
    layer = rows * 8 * next(model.parameters()).element_size()
    return alive.now() - output.nbytes < 1.75 * layer


def test_a_policy_is_the_same_value_and_takes_effect():
    policy = load("policy")
    assert policy == p.policy() and hash(policy) == hash(p.policy())
    assert repr(policy) == repr(p.policy())
    model, plain = p.norm_net(), p.norm_net()
    run = halfstep.prepare(model, p.sgd(model), precision=policy, scaler=p.scaler())
    seen = []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    step = p.run_steps(run, model, [0], p.net_loss)
    assert [model[i].weight.dtype for i in (0, 1, 3)] == [torch.float16, *[torch.float32] * 2]
    assert seen == [torch.float32]
    p.net_loss(plain, 0).backward()
    norm = p.flat(weight.grad for weight in plain.parameters()).norm().item()
    assert step.applied and step.grad_norm == pytest.approx(norm, rel=tolerance("fp16"))


@pytest.mark.parametrize("stage", ["between_steps", "unscaled", "overflowed", "stepped"])
def test_a_scaler_with_its_optimizer_goes_on_from_any_point_of_a_step(stage):
    scaler, model, optimizer, gradients = load(f"scaler_{stage}")
    assert scaler.get_scale() == 32
    if stage == "between_steps":
        p.scaled_steps(scaler, model, optimizer, [3])
    else:
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        with pytest.raises(RuntimeError, match="already"):
            scaler.unscale_(optimizer)
        with pytest.raises(RuntimeError, match="already") if stage == "stepped" else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    scales = p.scaled_steps(scaler, model, optimizer, p.AFTER[1:])
    assert scales == ([32, 128, 128] if stage == "overflowed" else [128, 256, 256])
    taken = [batch for batch in ALL if (stage, batch) != ("overflowed", 3)]
    assert_close(p.flat(model.parameters()), in_stock_fp32(p.sgd, taken))


@pytest.mark.parametrize("name", ["scaler_after_a_skip", "scaler_state"])
def test_a_scaler_keeps_its_schedule_and_counts_its_skips_on(name):
    scaler, model = load(name), p.linear()
    if name == "scaler_state":
        state, scaler = scaler, halfstep.LossScaler()
        scaler.load_state_dict(state)
    optimizer = p.sgd(model)
    assert p.scaled_steps(scaler, model, optimizer, range(3), range(3)) == [8, 8, 2]
    with pytest.raises(FloatingPointError, match="5 steps"):
        p.scaled_steps(scaler, model, optimizer, [0], [0])


@pytest.mark.parametrize(("name", "scale"), [("scaler_after_a_skip", 256), ("scaler_disabled", 1)])
def test_a_scaler_serves_a_run(name, scale):
    model, precision = p.linear(), "bf16" if scale == 1 else "fp16"
    run = halfstep.prepare(model, p.sgd(model), precision=precision, scaler=load(name))
    assert p.run_steps(run, model, ALL).loss_scale == scale
    assert_close(p.masters(run, model), in_stock_fp32(p.sgd, ALL))


@pytest.mark.parametrize("precision", p.DTYPES)
@pytest.mark.parametrize("kind", p.OWN)
def test_an_exact_optimizer_goes_on_like_stock_fp32(kind, precision):
    model, optimizer = load(f"{kind}_{precision}_exact")
    assert type(optimizer) is type(p.OWN[kind][0](p.linear()))
    assert model.weight.dtype is p.DTYPES[precision]
    p.plain_steps(model, optimizer, p.AFTER)
    run = halfstep.prepare(model, optimizer, precision=precision)
    assert_close(p.masters(run, model), in_stock_fp32(p.OWN[kind][1], ALL, p.DTYPES[precision]))


def assert_compact_close(found, expected):
    """Another CPU may round a rare value the other way. Lost state would change nearly all."""
    assert ((found - expected).abs() < 5e-7).float().mean() > 0.9
    assert_close(found, expected, atol=2e-3)


@pytest.mark.parametrize("precision", p.DTYPES)
@pytest.mark.parametrize("kind", p.OWN)
def test_a_compact_optimizer_goes_on_as_it_did(kind, precision):
    model, optimizer = load(name := f"{kind}_{precision}_compact")
    p.plain_steps(model, optimizer, p.AFTER)
    assert {"exp_avg_codes", "momentum_codes"} & optimizer.state_dict()["state"][0].keys()
    run = halfstep.prepare(model, optimizer, precision=precision)
    assert_compact_close(p.digest(run.export().values()), EXPECTED[name])


@pytest.mark.parametrize("order", ["model_first", "optimizer_first", "before_prepare"])
@pytest.mark.parametrize("kind", ["exact", "compact", "unstepped"])
def test_stock_state_dicts_restore_masters_and_moments(stored, kind, order):
    weights, moments = load(name := f"stock_{stored}_{kind}", weights_only=True)
    assert ("master.0" in moments["state"]) == (kind == "unstepped")
    state = "compact" if kind == "compact" else "exact"
    model = nn.Linear(*reversed(weights["weight"].shape))
    optimizer = torch.optim.AdamW(model.parameters())
    stages = [
        lambda: halfstep.prepare(
            model, optimizer, precision=stored, state=state, scaler=p.scaler()
        ),
        lambda: model.load_state_dict(weights),
        lambda: optimizer.load_state_dict(moments),
    ]
    turns = {"model_first": (0, 1, 2), "optimizer_first": (0, 2, 1), "before_prepare": (1, 2, 0)}
    run = {index: stages[index]() for index in turns[order]}[0]
    before, after = EXPECTED[name]
    assert_same(p.digest(run.export().values()), before)
    p.run_steps(run, model, p.AFTER)
    check = assert_compact_close if kind == "compact" else assert_close
    check(p.digest(run.export().values()), after)


@pytest.mark.parametrize("stage", ["scaled", "unscaled"])
def test_a_run_saved_between_micro_batches_finishes_its_step(stage):
    run, model = p.full_run()
    expected = EXPECTED[f"run_{stage}"]
    assert run.load(p.DATA / f"run_{stage}.pt") == {"batch": 20}
    assert_same(p.masters(run, model), expected["before"])
    step = p.finish_step(run, model, stage == "unscaled")
    assert step.applied and step.loss_scale == 32
    assert step.grad_norm == pytest.approx(expected["grad_norm"], rel=tolerance("fp16"))
    p.run_steps(run, model, p.AFTER, p.net_loss)
    moves = [after - expected["before"] for after in (p.masters(run, model), expected["after"])]
    assert relative_error(*moves) < tolerance("fp16")
    assert relative_error(model[1].running_mean, expected["last_mean"]) < tolerance("fp16")
    assert expected["scaler"].items() <= run.scaler.state_dict().items()


def test_a_saved_step_that_then_overflows_gives_back_the_earlier_statistics():
    run, model = p.full_run()
    run.load(p.DATA / "run_scaled.pt")
    run.backward(p.net_loss(model, 21) * torch.inf)
    assert not run.step().applied
    assert_same(model[1].running_mean, EXPECTED["run_scaled"]["earlier_mean"])


@pytest.mark.parametrize("name", ["bf16", "fp16_min", "mixed", "wrapped"])
def test_a_prepared_model_is_a_plain_one_that_holds_the_masters(name):
    model = load(f"prepared_{name}")
    assert not recomputes(model)
    assert_learns_like(model, p.with_wrapper(p.net()) if name == "wrapped" else p.net())


def test_a_prepared_model_and_its_optimizer_can_be_prepared_again():
    model, optimizer = load("prepared_with_optimizer")
    run = halfstep.prepare(model, optimizer, precision="bf16")
    p.run_steps(run, model, p.AFTER)
    assert_close(p.masters(run, model), in_stock_fp32(p.adamw, ALL))


@pytest.mark.parametrize(
    "name",
    [
        *(f"recomputed{how}" for how in ("", "_offload", "_own_forward", "_wrapped")),
        *(f"{library}{how}" for library in ("fairseq", "fairscale") for how in ("", "_offload")),
        "prepared_recomputed",
        "later_recomputed",
    ],
)
def test_a_recomputed_model_still_recomputes(name):
    model = load(name)
    plain = p.with_wrapper(p.net()) if name.endswith(("own_forward", "wrapped")) else p.net()
    assert recomputes(model) and recomputes(copy.deepcopy(model)) and not recomputes(plain)
    assert_learns_like(model, plain)


def test_the_old_libraries_can_switch_their_wrappers_off():
    assert not recomputes(unwrap_checkpoint(load("fairseq")))
    with disable_checkpointing():
        assert not recomputes(load("fairscale"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("apex_o1", torch.float32), ("apex_o1_outputs", torch.float64)]
)
def test_an_o1_model_trains(name, dtype):
    model = load(name)
    assert model(torch.ones(2, 8)).dtype is dtype
    assert_learns_like(model, p.net())


@pytest.mark.parametrize(
    "name", ["o2", "o3", "o2_recomputed", "o2_then_recomputed", "later_o2_recomputed"]
)
def test_a_converted_apex_model_keeps_its_casts_and_hooks(name):
    model, plain = load(f"apex_{name}"), p.norm_net() if name == "o2" else p.net()
    assert model[0].weight.dtype is torch.float16
    assert model(p.wave(4, 8, phase=0)).dtype is torch.float32
    assert recomputes(model) == name.endswith("recomputed")
    state = model.state_dict()
    assert state["0.weight"].dtype is torch.float32
    assert_same(state["0.weight"], plain[0].weight.half().float())
    for each in (model, plain):
        each.load_state_dict(state)
    assert_learns_like(copy.deepcopy(model), plain, "fp16")
    with pytest.raises((RuntimeError, ValueError), match="amp"):
        halfstep.prepare(model)


@pytest.mark.parametrize("name", ["apex_fp16_model", "apex_network_to_half"])
def test_a_model_that_fp16_utils_converted_trains(name):
    assert_learns_like(load(name), p.net().half().float(), "fp16")


def test_apex_norms_train_like_those_of_torch():
    def stock():
        kinds = (nn.LayerNorm, nn.RMSNorm, nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)
        return nn.Sequential(*(kind(8, eps=0.01) for kind in kinds))

    assert_learns_like(load("apex_norms"), p.net(stock))


def test_apex_ddp_trains():
    with p.one_rank():
        assert_learns_like(load("apex_ddp"), p.net())


@pytest.mark.parametrize("whole", [True, False], ids=["pickle", "state_dict"])
@pytest.mark.parametrize("name", p.APEX)
def test_an_apex_optimizer_goes_on_as_it_did(name, whole):
    precision, make = p.APEX[name]
    if whole:
        model, optimizer = load(f"apex_{name}")
    else:
        model = p.linear().to(p.DTYPES[precision])
        optimizer = make(model)
        for each, state in zip((model, optimizer), load(f"apex_{name}_state", True), strict=True):
            each.load_state_dict(state)
    p.plain_steps(model, optimizer, p.AFTER)
    check = assert_compact_close if precision == "fp16" else assert_close
    check(p.flat(model.parameters()), EXPECTED[f"apex_{name}"])


def test_the_state_of_fp16_optimizer_restores_masters_and_scale():
    model = nn.Linear(8, 4).half()
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.AdamW(model.parameters()), verbose=False)
    for each, state in zip((model, optimizer), load("apex_fp16_optimizer", True), strict=True):
        each.load_state_dict(state)
    assert optimizer.loss_scale == 16
    p.fp16_optimizer_steps(model, optimizer, p.AFTER[:1])
    assert optimizer.loss_scale == 32
    p.fp16_optimizer_steps(model, optimizer, p.AFTER[1:])
    masters = p.flat(optimizer.param_groups[0]["params"])
    assert_close(masters, in_stock_fp32(p.adamw, ALL, torch.float16))


def test_an_amp_checkpoint_resumes_from_rounded_weights():
    weights, moments, scalers = load("apex_checkpoint", weights_only=True)
    model, plain = nn.Linear(8, 4), nn.Linear(8, 4)
    optimizer, stock = p.adamw(model), p.adamw(plain)
    plain.load_state_dict(weights)
    stock.load_state_dict(copy.deepcopy(moments))
    p.plain_steps(plain, stock, p.AFTER)
    with p.amp_initialized(model, optimizer, opt_level="O2"):
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        amp.load_state_dict(scalers)
        p.amp_steps(model, optimizer, p.AFTER)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 64, "unskipped": len(ALL)}}
        assert_close(p.flat(amp.master_params(optimizer)), p.flat(plain.parameters()))


def test_the_scalers_of_fp16_utils_keep_their_place_in_the_window():
    static, dynamic = load("apex_scalers")
    scales = []
    for overflow in (False, False, True):
        static.update_scale(overflow)
        dynamic.update_scale(overflow)
        scales.append((static.loss_scale, dynamic.loss_scale))
    assert scales == [(32, 16), (32, 64), (32, 16)]


def test_steps_have_their_values():
    steps = load("steps")
    assert [(step.applied, step.loss_scale) for step in steps] == [(1, 32), (0, 32), (1, 1)]
    for step, (_, norm, _) in zip(steps, EXPECTED["steps"], strict=True):
        assert isinstance(step, halfstep.Step) and f"applied={step.applied}" in repr(step)
        assert step.grad_norm == pytest.approx(norm, nan_ok=True)


def assert_holds(record, plain, expected):
    """Each recorded value is in `to_dict()` and under its attribute. There may be more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            part = record[key] if isinstance(record, dict) else getattr(record, key)
            assert_holds(part, plain[key], value)
    elif isinstance(expected, list):
        for parts in zip(record, plain, expected, strict=True):
            assert_holds(*parts)
    else:
        assert plain == expected
        assert record == expected or expected is None or isinstance(record, halfstep.Policy)


@pytest.mark.parametrize("name", ["report", "diagnosis"])
def test_a_record_has_its_values_and_shows_them(name, tmp_path):
    record = load(name)
    assert_holds(record, json.loads(json.dumps(record.to_dict())), EXPECTED[name])
    if name == "report":
        assert isinstance(record, halfstep.Report)
        assert record.regions and record.timeline and record.scale_history
        word = "fp16"
    else:
        assert isinstance(record, halfstep.Diagnosis)
        word = record.findings[0].message.split()[-1]
    record.save(tmp_path / "page.html")
    assert word in str(record) and word in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("trainer_precision", 32),
        ("trainer_precision_after_fit", 256),
        ("later_trainer_precision", 32),
    ],
)
def test_a_trainer_plugin_keeps_its_options(name, scale):
    plugin = load(name)
    task = p.fit(plugin, len(p.BEFORE))
    assert task.dtypes == {torch.float16} and plugin.scaler.get_scale() == scale
    assert_close(p.flat(task.parameters()), in_stock_fp32(p.adamw, p.BEFORE, clip_norm=0.5))


def test_a_later_run_file_restores_a_widened_weight_and_numpys_random_state():
    (run, pair), generator = p.with_teacher(), np.random.RandomState()
    generator.set_state(run.load(p.DATA / "later_run.pt")["random"])
    assert generator.rand() == np.random.RandomState(3).rand()
    assert_same(pair["teacher"].weight.detach(), p.wave(4, 8, phase=9))


def test_a_run_file_of_version_2_loads_onto_its_base_and_no_other():
    (run, pair), saved = p.with_teacher(), load("run_without_base", weights_only=True)
    assert (saved["version"], "teacher.weight" in saved["models"][0]) == (2, False)
    assert run.load(p.DATA / "run_without_base.pt") == 2
    assert_same(run.export()["student.weight"], p.wave(4, 8, phase=9))
    pair["teacher"].weight.data[0, 0] = 3
    with pytest.raises(ValueError, match=r"'teacher\.weight' is the first"):
        run.load(p.DATA / "run_without_base.pt")


def test_a_run_file_of_version_3_goes_on_with_its_average():
    (run, pair), saved = p.with_teacher(), load("run_with_average", weights_only=True)
    assert saved["version"] == 3
    run.load(p.DATA / "run_with_average.pt")
    average = run.average(lambda step: step / (step + 1))
    for batch in p.AFTER:
        run.backward(p.exact_loss(pair["student"], batch))
        run.step()
    each_step = [in_stock_fp32(p.sgd, ALL[: count + 1]) for count in range(len(ALL))]
    assert_close(p.flat(average["student"].parameters()), torch.stack(each_step).mean(0))


def test_a_later_pickle_of_an_optimizer_goes_on_like_stock_fp32():
    model, optimizer = load("later_adamw")
    p.plain_steps(model, optimizer, p.AFTER)
    assert_close(p.flat(model.parameters()), in_stock_fp32(p.adamw, ALL))


def test_a_trainer_checkpoint_resumes():
    plugin = TrainerPrecision("fp16", clip_norm=0.5)
    task = p.fit(plugin, len(ALL), resume_from=p.DATA / "trainer_checkpoint.pt")
    assert plugin.scaler.get_scale() == 256
    assert_close(p.flat(task.parameters()), in_stock_fp32(p.adamw, ALL, clip_norm=0.5))


def test_a_trainer_checkpoint_has_the_masters_that_no_optimizer_holds():
    path = p.DATA / "trainer_checkpoint_with_extras.pt"
    task = p.fit(TrainerPrecision("bf16"), 5, resume_from=path, task=p.WithSpare(0))
    saved = p.wave(4, 8, phase=9)
    assert torch.equal(task.spare[0], saved) and not torch.equal(saved, saved.bfloat16())
    assert torch.equal(task.spare[1], saved * 68 / 64)


def test_a_fabric_plugin_keeps_its_options():
    plugin, model = load("fabric_precision"), p.linear()
    fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin])
    wrapped, optimizer = fabric.setup(model, p.adamw(model))
    for batch in p.BEFORE:
        fabric.backward(p.exact_loss(wrapped, batch))
        optimizer.step()
    assert model.weight.dtype is torch.float16 and plugin.scaler.get_scale() == 32
    plugin.teardown()
    assert_close(p.flat(model.parameters()), in_stock_fp32(p.adamw, p.BEFORE, clip_norm=0.5))


def test_a_lite_plugin_scales_and_steps():
    plugin, model = load("lite_precision"), p.linear()
    optimizer = p.sgd(model)
    for batch in p.BEFORE:
        with plugin.forward_context():
            loss = p.exact_loss(model, batch)
        plugin.backward(loss, model)
        plugin.optimizer_step(optimizer)
        optimizer.zero_grad()
    assert plugin.state_dict()["scale"] == 32
    assert_close(p.flat(model.parameters()), in_stock_fp32(p.sgd, p.BEFORE))
