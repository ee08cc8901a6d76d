"""A plan against the peak that torch's allocator sees in the same steps."""

import copy
import functools
import json
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.cli.language_model import ByteTransformer, next_byte_loss
from halfstep.planning import plan_stock

WINDOWS = torch.randint(256, (8, 65), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _wide(monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # oneDNN's scratch space varies by CPU


def transformer():
    model = ByteTransformer(64, 2, 64)
    return model, lambda: next_byte_loss(model, WINDOWS)


def convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.Conv2d(16, 48, 3)]
    model = nn.Sequential(*layers)
    return model, lambda: model(torch.ones(8, 3, 32, 32)).float().square().mean()


def tied_head():
    """Large enough for deferred logits."""
    model = nn.Sequential(nn.Embedding(16384, 16), nn.Linear(16, 16384, bias=False))
    model[1].weight, tokens = model[0].weight, torch.arange(512)
    return model, lambda: F.cross_entropy(model(tokens).float(), tokens)


def checkpointed():
    blocks = [nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(3)]
    model, inputs = nn.ModuleList(blocks), torch.ones(1024, 32)

    def closure():
        hidden = inputs
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden.float().square().mean()

    return model, closure


def packed():
    model, lengths = nn.GRU(64, 256, 2, batch_first=True), torch.arange(64) % 40 + 1

    def closure():
        rows = nn.utils.rnn.pack_padded_sequence(torch.ones(64, 40, 64), lengths, True, False)
        return nn.utils.rnn.pad_packed_sequence(model(rows)[0])[0].float().square().mean()

    return model, closure


def weights_only():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    return model, lambda: model(torch.ones(2, 512)).float().sum()


def planned(build, kind=torch.optim.AdamW, **options):
    model, closure = build()
    return halfstep.plan(model, closure, kind(model.parameters()), **options)


def measured(build, kind=torch.optim.AdamW, micro_batches=1, **options):
    """The allocator's peak in the second step, and the report."""
    reports = []

    def train():
        model, closure = build()
        run = halfstep.prepare(model, kind(model.parameters()), **options)
        for _ in range(2):
            for _ in range(micro_batches):
                run.backward(closure())
            run.step()
        reports.append(run.report())

    return allocator_peak(train), reports[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (transformer, {"precision": "fp32"}),
        (transformer, {"precision": "bf16-mixed"}),
        (transformer, {"precision": "fp16", "micro_batches": 4}),
        (transformer, {"precision": "bf16", "state": "compact", "memory": "min"}),
        (convolutions, {"precision": "fp32"}),
        (convolutions, {"precision": "bf16"}),
        (tied_head, {"precision": "bf16"}),
        (checkpointed, {"precision": "fp32"}),
        (packed, {"precision": "bf16"}),
    ],
)
def test_the_peak_and_the_kinds_are_those_of_real_steps(build, options):
    plan, (peak, report) = planned(build, **options), measured(build, **options)
    assert plan.peak == pytest.approx(peak, rel=0.06)
    assert (plan.precision, plan.state) == (repr(report.policy), report.state)
    for kind in ("weights", "masters", "gradients"):
        assert getattr(plan.bytes, kind) == getattr(report.bytes, kind)
    assert plan.bytes.moments == pytest.approx(report.bytes.moments, rel=0.03)
    if not report.peak_is_partial:
        assert plan.bytes.activations == pytest.approx(report.bytes.activations, rel=0.05)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.NAdam])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimizers_own_code_is_counted(kind, precision):
    options = {"precision": precision, "clip_norm": 1e-3}
    plan = planned(weights_only, kind, **options)
    peak, report = measured(weights_only, kind, **options)
    assert plan.peak == pytest.approx(peak, rel=0.08) and not plan.assumptions
    assert plan.bytes.moments == report.bytes.moments


def test_another_librarys_optimizer_is_not_run_and_the_plan_says_so():
    class Mine(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})

        def step(self):
            raise AssertionError

    (assumption,) = planned(weights_only, Mine, precision="fp32").assumptions
    assert "Mine is not run" in assumption


def test_stock_pytorch():
    def train():
        model, closure = transformer()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            closure().backward()
            optimizer.step()
            optimizer.zero_grad()

    model, closure = transformer()
    plan = plan_stock(model, closure, torch.optim.AdamW(model.parameters()))
    assert plan.peak == pytest.approx(allocator_peak(train), rel=0.03)


@pytest.mark.parametrize("micro_batches", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore:The memory budget of")
def test_a_budget_that_cannot_be_met_gets_the_least_that_can(micro_batches):
    options = {"precision": "fp32", "micro_batches": micro_batches}
    plan = planned(transformer, memory="1MiB", **options)
    assert (plan.fits, plan.memory) == (False, 1 << 20) and "No smaller budget" in str(plan)
    measured(transformer, memory=plan.peak, **options)
    with pytest.raises(torch.OutOfMemoryError):
        measured(transformer, memory=int(plan.peak * 0.98), **options)


def test_a_budget_lies_between_keeping_nothing_and_keeping_all():
    least, most = (planned(transformer, precision="fp32", memory=m).peak for m in ("min", None))
    limit = (least + 2 * most) // 3
    plan = planned(transformer, precision="fp32", memory=limit)
    assert plan.fits and least < plan.peak <= limit < most


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), "cuda"])
def test_a_model_on_the_meta_device_gets_the_same_plan_at_any_size(device):
    def on_meta(width):
        with torch.device("meta"):
            model = ByteTransformer(width, 2, 64)
        return model, lambda: next_byte_loss(model, WINDOWS)

    options = {"precision": "bf16", "device": device}
    assert planned(lambda: on_meta(64), **options).peak == planned(transformer, **options).peak
    count = sum(weight.numel() for weight in on_meta(1 << 16)[0].parameters())
    huge = planned(lambda: on_meta(1 << 16), **options)
    assert huge.peak == pytest.approx(14 * count, rel=0.01) and huge.peak > 1 << 40


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_plan_changes_nothing(device, prepared):
    """A run with plans in the middle of its steps ends on the same bits."""

    def train(plans):
        torch.manual_seed(0)
        random.seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(16, 8)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scaler = halfstep.LossScaler(init_scale=4.0, growth_interval=1)
        options = {"precision": "fp16", "memory": "min", "scheduler": scheduler, "scaler": scaler}
        run = halfstep.prepare(model, optimizer, **options) if prepared else None

        def closure():
            return model(inputs.add_(random.random())).float().square().mean()

        for _ in range(2):
            (run.backward if run else torch.Tensor.backward)(closure())
            before = [(dict(vars(module)), [*module.parameters()]) for module in model.modules()]
            for _ in range(plans):
                halfstep.plan(model, closure, optimizer, device=device, **options)
            for module, (attributes, weights) in zip(model.modules(), before, strict=True):
                assert vars(module).keys() == attributes.keys()
                assert list(map(id, module.parameters())) == list(map(id, weights))
            (run or optimizer).step()
        state = copy.deepcopy(optimizer.state_dict()["state"][0]["exp_avg"])
        return model.state_dict(), state, inputs, scaler.get_scale(), scheduler.last_epoch

    torch.testing.assert_close(train(1), train(0), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_cache_hands_a_fake_tensor_to_real_code(device):
    table, elsewhere = functools.lru_cache(lambda on: torch.ones(512, 512, device=on).tril()), []

    class Caching(nn.Linear):
        def forward(self, x):
            if "mask" not in self.cache["masks"]:
                self.cache["masks"]["mask"] = x.new_ones(512, 512).triu()
            self.seen.append(out := super().forward(x))
            elsewhere.append(out.t())
            return (out * self.cache["masks"]["mask"] * table(x.device)).sum()

    model, inputs = Caching(512, 512), torch.ones(512, 512)
    model.cache, model.seen = {"masks": {}}, [1]
    halfstep.plan(model, lambda: model(inputs), precision="fp32", device=device)
    assert (model.cache, model.seen) == ({"masks": {}}, [1])
    torch.testing.assert_close(model(inputs), (model.weight.sum(1) + model.bias).sum())
    with pytest.raises(RuntimeError, match="made during halfstep"):
        inputs + elsewhere[0]


def test_a_plan_is_a_plain_record(tmp_path):
    plan = planned(weights_only, precision="bf16", device="cuda", micro_batches=8)
    assert pickle.loads(pickle.dumps(plan)) == plan and plan.micro_batches == 8
    assert json.loads(json.dumps(plan.to_dict()))["bytes"]["weights"] == 4 * 513 * 512 * 2
    plan.save(tmp_path / "plan.html")
    assert "<svg" in (tmp_path / "plan.html").read_text() and "Peak of a step" in str(plan)
