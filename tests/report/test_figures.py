import copy
import ctypes
import gc
import weakref

import pytest
import torch
from memory.test_offload import offloaded
from memory.watching import Alive, allocator_peak, tensors
from support import Calls, assert_same, dot, loss_of, mlp, prepare, train, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.cli.language_model import ByteTransformer, next_byte_loss
from halfstep.scaling.history import ScaleHistory

WINDOWS = torch.randint(256, (8, 65), generator=torch.Generator().manual_seed(0))


def total(values):
    return sum(tensor.nbytes for tensor in tensors(list(values)))


def trained(precision, calls=1, **options):
    model = ByteTransformer(64, 4, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    run = prepare(model, optimizer, precision, **options)
    for _ in range(2):
        for _ in range(calls):
            run.backward(next_byte_loss(model, WINDOWS))
        run.step()
    return run, model, optimizer


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_the_bytes_are_those_of_the_tensors(precision, state, arithmetic):
    run, model, optimizer = trained(precision, state=state)
    report, plain = run.report(), copy.deepcopy(model)
    with Alive() as alive:
        loss = next_byte_loss(model, WINDOWS)
    assert report.bytes.activations == pytest.approx(alive.now(), rel=0.01)
    run.backward(loss)
    assert report.bytes.weights == total(model.parameters())
    assert report.bytes.gradients == total(w.grad for w in model.parameters())
    assert report.bytes.moments == total(optimizer.state.values())
    saved = total(optimizer.state_dict()["state"].values())  # which carries the masters too
    assert report.bytes.masters == pytest.approx(saved - report.bytes.moments, abs=1000)
    assert report.state == state and report.kernels == (("AdamW", "numba"),)
    assert report.arithmetic == {precision[:4]: "native" if precision == "fp32" else arithmetic}

    with Alive() as alive:
        loss = next_byte_loss(plain, WINDOWS)
    assert report.stock_bytes.activations == pytest.approx(alive.now(), rel=0.1)
    loss.backward()
    (stock := torch.optim.AdamW(plain.parameters())).step()
    assert report.stock_bytes.weights == report.stock_bytes.gradients == total(plain.parameters())
    assert report.stock_bytes.moments == pytest.approx(total(stock.state.values()), rel=0.001)


@pytest.mark.parametrize("memory", [None, "min", "8.5MiB"])
@pytest.mark.parametrize(
    ("precision", "state", "calls"),
    [
        ("fp32", "exact", 1),
        ("bf16", "compact", 1),
        ("fp16", "exact", 2),
        ("bf16-mixed", "exact", 1),
    ],
)
def test_the_peak_is_the_allocators(precision, state, calls, memory, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")  # oneDNN's scratch space varies by CPU
    runs = []
    peak = allocator_peak(
        lambda: runs.append(trained(precision, calls, state=state, memory=memory))
    )
    report = runs[0][0].report()
    assert report.measured_peak == pytest.approx(peak, rel=0.1)
    if memory in (None, "min"):
        assert report.planned_peak is None
    else:
        assert report.planned_peak == pytest.approx(peak, rel=0.1)
        assert report.planned_peak <= report.memory == 8.5 * 2**20


def test_measuring_changes_no_gradient_and_holds_no_activation():
    model, plain = mlp(dropout=0.5), mlp(dropout=0.5)
    run = with_sgd(model, "fp32", memory="min")
    torch.manual_seed(0)
    loss_of(plain).backward()
    torch.manual_seed(0)
    gc.disable()
    try:
        with Alive() as alive:
            loss = loss_of(model)
        run.backward(loss)
        del loss
        assert alive.now() == 0
    finally:
        gc.enable()
    assert_same([w.grad for w in model.parameters()], [w.grad for w in plain.parameters()])


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16"])
def test_a_tied_weights_sum_is_counted_and_costs_no_copy(precision, monkeypatch):
    # With so little else, the buffer of a bf16 product that torch emulates would be the peak.
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide" if precision == "bf16" else "native")
    model = nn.Sequential(nn.Embedding(4096, 128), nn.Linear(128, 4096, bias=False))
    model[1].weight, tokens = model[0].weight, torch.arange(4)
    run, peaks = with_sgd(model, precision), []
    for _ in range(4):  # the last is not measured
        peaks.append(allocator_peak(lambda: run.backward(model(tokens).sum())))
        run.step()
    report = run.report()
    assert peaks[2] == pytest.approx(peaks[3], rel=0.01)
    held = report.bytes.weights + report.bytes.masters
    assert report.measured_peak == pytest.approx(held + peaks[3], rel=0.1)


@pytest.mark.parametrize("memory", [None, "1GiB"])
def test_the_sum_of_many_slices_is_counted_and_costs_no_copy(memory):
    def loss():
        hidden = model(inputs)
        return sum(hidden[start : start + 128].square().sum() for start in range(0, 1024, 128))

    model, inputs = nn.Sequential(nn.Linear(4, 1024)), torch.ones(1024, 4)
    stock = allocator_peak(lambda: loss().backward())
    model.zero_grad()
    run = with_sgd(model, "fp32", memory=memory)
    for _ in range(2):
        assert allocator_peak(lambda: run.backward(loss())) == pytest.approx(stock, rel=0.01)
        run.step()
    assert run.report().measured_peak >= stock


def regions_of(model, inputs, **options):
    run = with_sgd(model, "fp32", **options)
    for _ in range(2):
        run.backward(model(inputs).sum())
    return {region.name: region for region in run.report().regions}


def test_each_region_says_why_it_keeps_what_it_keeps():
    def behind_the_back(m, x):
        hidden = x * m.w
        ctypes.memset(hidden.data_ptr(), 0, 64)
        return hidden.sin()

    rows = torch.arange(64)
    parts = {
        "plain": lambda m, x: (x * m.w).sin().sin(),
        "returns": lambda m, x: (x * m.w).tanh(),
        "atomic": lambda m, x: (x * m.w).index_add(0, rows, x * 2).sin(),
        "written": behind_the_back,
    }
    model = nn.Sequential()
    for name, function in parts.items():
        model.add_module(name, halfstep.recompute(Calls(function, w=torch.ones(128))))
    inputs = torch.randn(64, 128)
    with pytest.warns(UserWarning, match="differs from its forward"):
        regions = regions_of(model, inputs)
    size = inputs.nbytes
    assert (regions["plain"].reasons, regions["plain"].recomputed) == ({"input": size}, 2 * size)
    assert regions["returns"].reasons == {"input": size, "returned": size}
    assert regions["atomic"].reasons["not replayable"] == size
    assert regions["written"].reasons["differed in verification"] == size


def test_a_plan_keeps_what_the_least_memory_recomputes():
    least, roomy = (trained("fp32", memory=each)[0].report() for each in ("min", "1GiB"))
    assert [r.name for r in least.regions][:4] == [f"layers.{i}" for i in range(4)]
    for tight, loose in zip(least.regions[:4], roomy.regions, strict=False):
        assert tight.recomputed > 5 * tight.kept and loose.recomputed == 0
        assert loose.kept == tight.kept + tight.recomputed
        assert "chosen by the plan" in loose.reasons.keys() - tight.reasons.keys()
    assert sum(region.kept for region in least.regions) == least.bytes.activations


def test_offloaded_and_nested_regions():
    def block():
        return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    inputs, model = torch.randn(256, 64), nn.Sequential(block(), block())
    link = offloaded(model)
    regions = regions_of(model, inputs)
    assert [(r.kept, r.offloaded) for r in regions.values()] == [(0, link.moved("out")[0])] * 2
    nested = halfstep.recompute(nn.Sequential(*(halfstep.recompute(block()) for _ in range(2))))
    assert sum(region.kept for region in regions_of(nested, inputs).values()) == inputs.nbytes


def test_a_stock_checkpoint_makes_the_peak_partial():
    model = Calls(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp())
    run = with_sgd(model, "bf16")
    run.backward(loss_of(model))
    assert run.report().peak_is_partial and not trained("bf16")[0].report().peak_is_partial


def test_the_errors_point_to_a_report_that_then_works():
    model = ByteTransformer(64, 4, 64)
    with pytest.warns(UserWarning, match="cannot be met with any batch"):
        run = prepare(model, torch.optim.AdamW(model.parameters()), memory="2MiB")
    assert run.report().measured_peak is None and "No step" in str(run.report())
    with pytest.raises(torch.OutOfMemoryError, match=r"run\.report\(\)"):
        run.backward(next_byte_loss(model, WINDOWS))
    assert run.report().measured_peak > 2 * 2**20 and run.report().regions

    model = dot()
    run = with_sgd(model, "fp16", scaler=halfstep.LossScaler(max_skips=3))
    with pytest.raises(FloatingPointError, match=r"halfstep\.diagnose\("):
        while True:
            run.backward(model(torch.tensor([torch.nan])))
            run.step()
    assert (run.report().steps, run.report().skipped_steps) == (3, 3)


def test_the_history_is_what_the_steps_returned():
    model = mlp()
    run = with_sgd(model, "fp16", scaler=halfstep.LossScaler(growth_interval=2))
    steps = train(run, model, range(30))
    history = run.report().scale_history
    assert [(b.lowest, not b.skipped) for b in history] == [
        (s.loss_scale, s.applied) for s in steps
    ]
    assert 0 < run.report().skipped_steps < 30


def test_a_long_history_is_bounded_and_loses_no_skip():
    history, scales = ScaleHistory(), 2.0 ** torch.randint(20, (5001,))
    applied, alive = torch.rand(5001) > 0.1, weakref.WeakSet()
    for step in range(5001):
        alive.add(scale := scales[step])
        history.note(applied[step], scale)
        if step == 700:
            history.bins()
    assert len(alive) <= 256 and 256 <= len(history.bins()) <= 512
    assert [b.first - 1 for b in history.bins()] + [5001] == [0] + [b.last for b in history.bins()]
    for each in history.bins():
        part = slice(each.first - 1, each.last)
        assert (each.lowest, each.highest) == (scales[part].min(), scales[part].max())
        assert each.skipped == (~applied[part]).sum()


def test_the_history_reads_nothing_back_from_the_device():
    history = ScaleHistory()
    for _ in range(1100):  # a meta tensor has no value to wait for
        history.note(torch.tensor(True, device="meta"), torch.ones((), device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        history.bins()


def test_other_optimizers_sparse_gradients_and_frozen_models():
    model = nn.Embedding(1000, 16, sparse=True)
    run = prepare(model, torch.optim.SparseAdam(model.parameters()), "fp32")
    run.backward(model(torch.arange(10)).sum())
    run.step()
    assert run.report().kernels == (("SparseAdam", "its own code"),)
    assert run.report().bytes.gradients == 10 * (16 * 4 + 8)
    frozen = prepare(mlp(), None, "bf16").report()
    assert (frozen.bytes.masters, frozen.bytes.moments, frozen.bytes.gradients) == (0, 0, 0)
