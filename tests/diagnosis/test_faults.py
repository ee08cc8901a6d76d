import copy
import math

import pytest
import torch
import torch.nn.functional as F
from diagnosis import planted
from diagnosis.planted import loss_of
from support import Calls, gradients, relative_error, true_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.cli.language_model import ByteTransformer, next_byte_loss


def diagnose(model, precision="fp16-mixed", **options):
    return halfstep.diagnose(model, lambda: loss_of(model), precision, **options)


def found(diagnosis):
    return [(finding.kind, finding.module) for finding in diagnosis.findings]


def worst_gradient(model, policy):
    """The largest error against stock fp32, in a real run at the first scale that does not skip."""
    plain, model = copy.deepcopy(model), copy.deepcopy(model)
    loss_of(plain).backward()
    for power in range(16, -1, -2):
        scaler = halfstep.LossScaler(init_scale=2.0**power)
        run = halfstep.prepare(model, precision=policy, scaler=scaler)
        ours = true_gradients(run, model, loss_of(model))
        run.detach()
        if all(grad.isfinite().all() for grad in ours.values()):
            return max(relative_error(ours[name], g) for name, g in gradients(plain).items())
    return math.inf


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16"])
@pytest.mark.parametrize(
    ("build", "kind", "module", "most_entries"),
    [
        (planted.forward_overflow, "forward_overflow", "3", 1),
        (planted.backward_overflow, "backward_overflow", "body.3", 2),
        (planted.underflow, "underflow", "3.branch", 1),
        (planted.residual_overflow, "residual_overflow", "2", 2),
        (planted.swallowed_overflow, "forward_overflow", "3", 1),
        (planted.rounding, "rounding", "2", 1),
    ],
)
@pytest.mark.sampled
def test_a_fault_is_named_and_cured(build, kind, module, most_entries, precision, arithmetic):
    model = build()
    diagnosis = diagnose(model, precision)
    assert found(diagnosis) == [(kind, module)]
    assert diagnosis.first_overflow == (module if "overflow" in kind else None)
    assert diagnosis.verified and 0 < len(diagnosis.policy.modules) <= most_entries
    assert worst_gradient(model, diagnosis.policy) < 0.05 < worst_gradient(model, precision)
    assert not diagnose(model, diagnosis.policy).findings


@pytest.mark.sampled
def test_a_healthy_model_is_clean(precision, arithmetic):
    model, windows = ByteTransformer(64, 2, 16), torch.randint(256, (4, 17))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    diagnosis = halfstep.diagnose(
        model, lambda: next_byte_loss(model, windows), precision, optimizer=optimizer
    )
    assert (diagnosis.findings, diagnosis.first_overflow) == ((), None)
    assert diagnosis.verified and diagnosis.policy == diagnosis.examined
    assert diagnosis.fp32_loss == pytest.approx(next_byte_loss(model, windows).item())


def test_the_ranges_are_those_of_the_tensors():
    model = nn.Sequential(planted.linear(1e-7), planted.linear(1e4))
    hidden = model[0](planted.batch())
    hidden.retain_grad()
    F.mse_loss(model[1](hidden), planted.batch().flip(0)).backward()
    diagnosis = diagnose(model)
    first = diagnosis.modules[0]
    assert [each.name for each in diagnosis.modules] == ["0", "1", ""]
    assert first.activations.high == pytest.approx(hidden.abs().max().item())
    assert first.activations.median == pytest.approx(hidden.abs().median().item(), rel=0.02)
    assert first.activations.underflow == (hidden.half() == 0).float().mean().item() > 0.1
    narrow = F.linear(planted.batch().half().float(), model[0].weight.half().float()).half()
    assert first.activations.error == pytest.approx(relative_error(narrow, hidden), rel=0.01)
    largest = hidden.grad.abs().max().item()
    assert first.gradients.headroom == pytest.approx(65504 / largest / diagnosis.loss_scale)
    assert first.weight_gradients.high == pytest.approx(model[0].weight.grad.abs().max().item())


def test_what_fails_in_fp32_too_is_told_apart(narrow):
    model, bad = planted.healthy(), planted.batch()
    bad[3, 5] = math.nan
    in_a_module = planted.chain(Calls(lambda m, x: x.log()))
    in_backward = planted.chain(Calls(lambda m, x: (x * 0).sqrt()))
    spoilt = planted.healthy()
    spoilt[2].weight.data[0, 0] = math.nan
    for subject, closure, expected in (
        (model, lambda: loss_of(model, bad), ("bad_input", "", None)),
        (model, lambda: model(planted.batch()).log().mean(), ("bad_loss", None, "log")),
        (model, lambda: F.mse_loss(model(planted.batch()), bad), ("bad_loss", None, "mse_loss")),
        (in_a_module, lambda: loss_of(in_a_module), ("nan_in_fp32", "2", "log")),
        (in_backward, lambda: loss_of(in_backward), ("nan_in_fp32", "2", "SqrtBackward")),
        (spoilt, lambda: loss_of(spoilt), ("bad_weights", "2", None)),
    ):
        diagnosis = halfstep.diagnose(subject, closure, narrow)
        assert [(f.kind, f.module, f.operation) for f in diagnosis.findings] == [expected]
        assert diagnosis.first_overflow is None and not diagnosis.verified
        assert "No choice of precision" in " ".join(str(diagnosis).split())


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("rate", [1e-11, 1e-4])
def test_a_learning_rate_is_stalled_if_a_real_step_moves_little(kind, rate):
    model = planted.healthy()
    optimizer = kind(model.parameters(), lr=rate)
    run = halfstep.prepare(model, optimizer, precision="bf16")
    kinds = [finding.kind for finding in diagnose(model, optimizer=optimizer).findings]
    before = run.export()
    run.backward(loss_of(model))
    run.step()
    moved = torch.cat([(value != before[key]).flatten() for key, value in run.export().items()])
    assert (moved.float().mean() < 0.5) == (rate < 1e-10)
    assert kinds == ["stalled"] * (rate < 1e-10)


def test_16_bit_weights_without_masters_stall_sooner():
    model = planted.healthy().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    closure = lambda: model(planted.batch().bfloat16()).float().square().mean()  # noqa: E731
    (finding,) = halfstep.diagnose(model, closure, "bf16", optimizer=optimizer).findings
    assert finding.kind == "stalled" and "masters" in finding.message


def test_an_overflow_that_the_scaler_settles_is_no_fault():
    model = Calls(lambda m, x: m.body(x) * 30, body=planted.healthy())
    diagnosis = diagnose(model)
    assert not diagnosis.findings and 1 < diagnosis.loss_scale < 2**16
    fixed = halfstep.LossScaler(min_scale=2.0**16)
    assert diagnose(model, scaler=fixed).findings[0].kind == "backward_overflow"


def test_a_faint_loss_is_offered_a_higher_scale():
    model = planted.healthy()
    closure = lambda: loss_of(model) * 1e-12  # noqa: E731
    (finding,) = halfstep.diagnose(model, closure).findings
    advice = finding.message.partition("scaler=")[2].partition(" ")[0]
    assert finding.kind == "underflow"
    assert not halfstep.diagnose(model, closure, scaler=eval(advice)).findings


def test_a_mask_that_overflows_to_minus_infinity_is_not_blamed(arithmetic):
    def attend(m, x):
        mask = torch.full((32, 32), torch.finfo(torch.float32).min).triu(1)
        scores = x @ x.t()
        return (scores + mask.to(scores.dtype)).softmax(-1) @ x

    assert not diagnose(planted.chain(Calls(attend))).findings
    model = planted.chain(Calls(attend), planted.linear(1e3), planted.linear(4e3), nn.LayerNorm(16))
    assert diagnose(model).first_overflow == "4"


def test_an_overflow_to_minus_infinity_is_found():
    model = planted.chain(Calls(lambda m, x: (x - 2) * 4e4), nn.LayerNorm(16))
    assert found(diagnose(model)) == [("forward_overflow", "2")]


def test_many_alike_faults_get_one_pattern():
    def block():
        return nn.Sequential(planted.linear(1e3), planted.linear(2e3), nn.LayerNorm(16))

    model = nn.Sequential(nn.Sequential(*(block() for _ in range(6))))
    diagnosis = diagnose(model)
    assert diagnosis.policy.modules == (("0.*.1", torch.float32),)
    assert diagnosis.matrix_share == 0.5


def test_the_cure_adds_to_the_given_policy_and_prints_as_code():
    model = planted.forward_overflow()
    given = halfstep.Policy("fp16", modules={nn.Tanh: "fp32"}, operations={"softmax": "fp16"})
    diagnosis = diagnose(model, given)
    assert diagnosis.policy.modules == (*given.modules, ("3", torch.float32))
    lines = str(diagnosis).partition("    policy =")[2].partition("\n\n")[0]
    names = {"halfstep": halfstep, "torch": torch, "model": model, "optimizer": None}
    exec("if True:\n    policy =" + lines, names)
    assert names["policy"] == diagnosis.policy and loss_of(model).isfinite()


def test_a_cast_in_the_models_own_code_has_no_cure():
    model = planted.chain(Calls(lambda m, x: (x * 1e3).to(m.dtype) * 1e3), nn.LayerNorm(16))
    model[2].dtype = torch.float16
    assert found(diagnose(model)) == [("nan_in_fp32", "2")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_within_a_stock_checkpoint(reentrant):
    def forward(m, x):
        return checkpoint(m.body, m.first(x), use_reentrant=reentrant)

    model = Calls(forward, first=planted.linear(), body=planted.forward_overflow())
    diagnosis = diagnose(model)
    assert diagnosis.first_overflow == "body.3" and diagnosis.verified
    assert all(each.gradients for each in diagnosis.modules)


def test_several_models():
    first, second = planted.healthy(), planted.forward_overflow()
    diagnosis = halfstep.diagnose([first, second], lambda: loss_of(second, first(planted.batch())))
    assert diagnosis.first_overflow == "model[1].3" and diagnosis.verified


def verdict(model, closure):
    (finding,) = halfstep.diagnose(model, closure).findings
    return finding.kind, finding.module


def test_missing_values_that_the_model_fills_in_are_not_blamed():
    gaps = planted.batch()
    gaps[3, 5] = math.nan

    def filling(*middle):
        return nn.Sequential(Calls(lambda m, x: x.nan_to_num()), planted.chain(*middle))

    model = filling()
    assert verdict(model, lambda: model(gaps).log().mean()) == ("bad_loss", None)
    for function in (lambda m, x: x.log(), lambda m, x: (x * 0).sqrt()):
        model = filling(Calls(function))
        assert verdict(model, lambda m=model: loss_of(m, gaps)) == ("nan_in_fp32", "1.2")


def test_the_logarithm_of_silence_is_bad_input():
    model, power = planted.healthy()[2:], planted.batch().abs()
    power[3, 5] = 0
    features = power.log()
    assert verdict(model, lambda: loss_of(model, features)) == ("bad_input", "")
    assert verdict(model, lambda: loss_of(model, power.log())) == ("bad_input", "")


def test_minus_infinity_on_purpose_is_not_blamed():
    mask = torch.full((32, 16), -math.inf).triu(1)
    model = Calls(lambda m, x, mask: (m.body(x) + mask).softmax(-1), body=planted.healthy())
    inputs, targets = planted.batch(), torch.full((32, 16), math.nan)
    assert verdict(model, lambda: F.mse_loss(model(inputs, mask), targets)) == ("bad_loss", None)
    whole = torch.full_like(mask, -math.inf)
    assert verdict(model, lambda: model(inputs, whole).mean()) == ("nan_in_fp32", "")
    model.forbidden = nn.Parameter(mask)
    assert verdict(model, lambda: (-model(inputs, model.forbidden)).log().mean())[0] == "bad_loss"


@pytest.mark.parametrize(
    ("name", "value"), [("running_var", math.nan), ("weight", -math.inf), ("bias", math.inf)]
)
def test_a_spoilt_norm_is_bad_weights(name, value):
    model = planted.chain(nn.BatchNorm1d(16), nn.LayerNorm(16)).eval()
    getattr(model[2], name).data[0] = value
    assert verdict(model, lambda: loss_of(model)) == ("bad_weights", "2")


@pytest.mark.parametrize("name", ["*", "?", "[4]"])
def test_a_name_that_looks_like_a_pattern_selects_no_other(name):
    model = nn.Sequential()
    for key, layer in planted.forward_overflow().named_children():
        model.add_module(name if key == "3" else key, layer)
    diagnosis = diagnose(model)
    assert diagnosis.first_overflow == name and diagnosis.matrix_share == 0.8
    halfstep.prepare(model, precision=diagnosis.policy)
    assert loss_of(model).isfinite()


def test_a_terminal_gets_no_heading_without_content():
    diagnosis = diagnose(planted.healthy())
    assert "Ranges" in diagnosis._repr_html_() and "Ranges" not in str(diagnosis)


def saturated(weight):
    """A head whose sigmoid the policy below rounds to 1, beside a healthy one."""
    head = nn.Sequential(planted.linear(0.1), Calls(lambda m, x: x + 7), nn.Sigmoid())
    model = nn.ModuleDict({"main": planted.healthy(), "head": head})
    return model, lambda: weight(head(planted.batch())) + loss_of(model["main"])


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda p: F.binary_cross_entropy(p, torch.zeros_like(p)), "the loss is"),
        (lambda p: 1e5 * (p - p.detach()).mean(), "the gradients are"),
        (lambda p: p.mean(), "the gradient of a Linear's 'weight'"),
    ],
)
def test_a_loss_or_gradient_far_off_is_found_though_all_outputs_are_close(term, words):
    model, closure = saturated(term)
    diagnosis = halfstep.diagnose(model, closure, halfstep.Policy(operations={"sigmoid": "bf16"}))
    assert found(diagnosis) == [("rounding", "head.2")] and words in diagnosis.findings[0].message
    assert diagnosis.verified and diagnosis.policy.modules == (("head.2", torch.float32),)
    assert not halfstep.diagnose(model, closure, "bf16").findings


def test_noise_and_sums_that_cancel_are_no_fault(narrow):
    noisy = Calls(lambda m, x: F.dropout(x + torch.randn_like(x)) * torch.rand_like(x))
    model = planted.chain(noisy, nn.Linear(16, 16), nn.BatchNorm1d(16))
    assert not diagnose(model, narrow).findings
    model = planted.healthy()
    mean = model(planted.batch()).mean().item()
    assert not halfstep.diagnose(
        model, lambda: model(planted.batch()).mean() - mean, narrow
    ).findings


def test_a_tensor_that_is_nan_in_fp32_shows_no_headroom():
    model, inputs = planted.healthy(), planted.batch() * math.nan
    diagnosis = halfstep.diagnose(model, lambda: loss_of(model, inputs), "fp16-mixed")
    rows = [line.split() for line in str(diagnosis).splitlines()]
    spoilt = [row for row in rows if "nan" in row]
    assert spoilt
    assert not any(cell.endswith(("x", "%")) for row in spoilt for cell in row[row.index("nan") :])
