"""A tensor whose memory is not what its shape says is refused before any kernel touches it."""

import pytest
import torch
import torch.nn.functional as F
from support import Calls, assert_same, prepare
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import halfstep
from halfstep.kernels import Kernels, Slot
from halfstep.kernels.rules.sgd import SGD


def stepped(precision="bf16", state="exact"):
    """The second of two groups gets the fault, so the first shows whether anything was written."""
    model = Calls(lambda m: m.first.sum() + m.w.sum(), first=torch.ones(4), w=torch.ones(64, 64))
    optimizer = torch.optim.AdamW([{"params": [model.first]}, {"params": [model.w]}], lr=0.1)
    run = prepare(model, optimizer, precision, state=state)
    run.backward(model())
    run.step()
    run.backward(model())
    return run, model, optimizer.state[model.w]


def assert_refused(run, model, words):
    before = model.first.detach().clone()
    with pytest.raises((RuntimeError, ValueError), match=words):
        run.step()
    assert_same(model.first.detach(), before)


@pytest.mark.parametrize("missing", ["all", "one byte"])
@pytest.mark.parametrize(
    "part", ["weight", "gradient", "master", "step", "exp_avg_sq", "exp_avg_codes"]
)
def test_a_shrunk_storage_stops_the_update_before_it_starts(part, missing, kernels):
    run, model, entry = stepped(state="compact" if "codes" in part else "exact")
    master = run._engine.states[model.w].extra()
    tensor = {"weight": model.w, "gradient": model.w.grad, "master": master, **entry}[part]
    tensor.untyped_storage().resize_(0 if missing == "all" else tensor.nbytes - 1)
    assert_refused(run, model, "gradient.*shrunk" if part == "gradient" else "'w'.*shrunk")


def test_an_optimizer_that_steps_alone_counts_a_views_offset():
    weight = nn.Parameter(torch.ones(8))
    optimizer = halfstep.optim.SGD([weight], lr=0.5)
    weight.grad = torch.ones(16)[8:]
    optimizer.step()
    weight.grad.untyped_storage().resize_(weight.nbytes)
    with pytest.raises(RuntimeError, match=r"gradient.*shrunk.*shape \[8\]"):
        optimizer.step()
    assert weight.tolist() == [0.5] * 8


FAULTS = {
    "no step count": (lambda w, e: e.update(step=torch.zeros(0)), "one number"),
    "two step counts": (lambda w, e: e.update(step=torch.zeros(2)), "one number"),
    "one tensor for both moments": (lambda w, e: e.update(exp_avg=e["exp_avg_sq"]), "of its own"),
    "wrapped moment": (
        lambda w, e: e.update(exp_avg=TwoTensor(e["exp_avg"], e["exp_avg"].clone())),
        "of its own",
    ),
    "expanded": (lambda w, e: setattr(w, "data", w.data[0].expand(64, 64)), "'w' share one"),
    "windows": (lambda w, e: setattr(w, "data", w.data.as_strided((64, 64), (8, 1))), "share one"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_cannot_be_written_is_refused(name):
    run, model, entry = stepped("fp32")
    FAULTS[name][0](model.w, entry)
    assert_refused(run, model, FAULTS[name][1])


def test_a_gradient_on_another_device_is_refused():
    kernels, rule, weight, one = Kernels(), SGD(0.5, 0, 0, 0, False), torch.ones(8), torch.ones(())
    slot = Slot(weight, None, torch.ones(8), [], None)
    kernels.update(rule, [slot], one, one.bool())
    with pytest.raises(RuntimeError, match="on meta, but the weight"):
        kernels.update(rule, [slot._replace(grad=slot.grad.to("meta"))], one, one.bool())
    assert weight.tolist() == [0.5] * 8


def test_odd_but_sound_layouts_step_as_in_torch():
    def weights(kind):
        weight = nn.Parameter(torch.arange(8.0).as_strided((3, 2), (2, 3)))
        optimizer = kind([weight], lr=0.5, momentum=0.5)
        for _ in range(2):
            weight.grad = torch.ones(()).expand(3, 2)
            optimizer.step()
        return weight.detach()

    assert_same(weights(halfstep.optim.SGD), weights(torch.optim.SGD))


def test_the_norm_and_the_checksum_read_no_memory_that_is_absent(kernels):
    wrapped = TwoTensor(torch.full((9,), 2.0), torch.full((9,), 2.0))
    assert Kernels().sum_squares([torch.ones(3), wrapped]).sum() == 3 + 36
    with pytest.raises(RuntimeError, match="no memory"):
        Kernels().checksum()(torch.ones(9, device="meta").untyped_storage())


LAYERS = {
    "linear": (F.linear, [(2, 32, 64), (64, 64), (64,)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 256, 16)] * 3),
}


@pytest.fixture
def by_kernel(monkeypatch):
    if not halfstep.internals.cpu_suits_our_kernels():
        pytest.skip("this CPU uses torch's kernels")
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    return prepare(nn.Identity()).autocast


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_refuses_each_shrunk_operand_forward_and_backward(name, by_kernel):
    function, shapes = LAYERS[name]
    for index in range(4):
        given = [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        with by_kernel():
            out = function(*given)
        slopes = torch.ones_like(out)
        [*given, slopes][index].untyped_storage().resize_(64)
        if index < 3:
            with by_kernel(), pytest.raises(RuntimeError, match="shrunk"):
                function(*given)
        if (name, index) != ("linear", 2):  # backward does not read the bias
            with pytest.raises(RuntimeError, match="shrunk"):
                out.backward(slopes)


def test_attention_refuses_statistics_that_a_hook_has_cut(by_kernel):
    def unpack(saved):
        return saved[:, :, :8] if saved.dtype is torch.float32 else saved

    given = torch.ones(1, 2, 256, 16, dtype=torch.bfloat16, requires_grad=True)
    with by_kernel(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
        out = F.scaled_dot_product_attention(given, given, given)
    with pytest.raises(RuntimeError, match="changed its shape"):
        out.sum().backward()
