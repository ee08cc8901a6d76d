"""What a budget does about a state, a pass or an evaluation that does not fit it."""

import copy
import re
from contextlib import suppress

import pytest
import torch
from memory.watching import allocator_peak, assert_same
from support import Calls
from torch import nn

import halfstep

MIB = 2**20
ALLOWED = 1.15 * 4 * MIB + 32 * MIB  # under a budget of 4 MiB


def network(depth=2, width=16):
    torch.manual_seed(0)
    layers = [(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(nn.Sequential(*each) for each in layers))


def start(model, memory="4MiB", **options):
    optimizer = torch.optim.AdamW(model.parameters())
    return halfstep.prepare(model, optimizer, **{"precision": "fp32", **options}, memory=memory)


def peak_of_refused(work):
    def refused():
        with pytest.raises(torch.OutOfMemoryError, match=r"needs more than .* `halfstep plan`"):
            work()

    return allocator_peak(refused)


def test_a_pass_is_stopped_on_its_way_up_and_leaves_no_trace():
    model = network(depth=40)  # each region keeps its input of 2 MiB
    twin = copy.deepcopy(model)
    run, other = start(model), start(twin, memory=None)
    small, large = torch.randn(64, 16), torch.randn(1 << 15, 16)
    run.backward(model(small).sum())
    assert 0.5 * ALLOWED < peak_of_refused(lambda: model(large)) < ALLOWED
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(torch.OutOfMemoryError, match="needs more than"):
        run.step()
    for each, its_run in ((model, run), (twin, other)):
        its_run.backward(each(small).square().sum())
        its_run.step()
    assert_same(run.export(), other.export())


@pytest.mark.parametrize(
    "grow",
    [lambda x: x @ x.T, lambda x: x[:, None] - x, lambda x: x + torch.zeros(1024, *x.shape)],
    ids=["product", "broadcast", "factory"],
)
def test_one_large_result_is_refused_before_it_is_made(grow):
    model = Calls(lambda m, x: grow(m.body(x)).sum(), body=network())
    start(model)
    assert peak_of_refused(lambda: model(torch.randn(4096, 16))) < 4 * MIB


def test_a_backward_is_stopped_too():
    class Fan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *copies):
            return copies[0].clone()

        @staticmethod
        def backward(ctx, grad):
            return tuple(grad.clone() for _ in ctx.needs_input_grad)

    def forward(m, x):
        x = m.body(x)
        for _ in range(3):  # the gradients of `late` wait until all the others are done
            late = [x.view_as(x) for _ in range(40)]
            x = Fan.apply(*late)
        return x

    model = Calls(forward, body=network())
    run = start(model)
    before = run.export()
    loss = model(torch.randn(1 << 14, 16)).sum()
    peak_of_refused(lambda: run.backward(loss))
    assert_same(run.export(), before)
    run.backward(model(torch.randn(8, 16)).sum())
    assert run.step().applied


def test_a_model_that_catches_the_error_is_refused_all_the_same():
    def forward(m, x):
        with suppress(RuntimeError):
            return m.body(x) @ x.T
        return x

    model = Calls(forward, body=network())
    start(model)
    peak_of_refused(lambda: model(torch.randn(4096, 16)))


def test_prepare_warns_of_a_state_that_cannot_fit_and_no_pass_begins():
    model = network(depth=3, width=1024)
    with pytest.warns(UserWarning, match="cannot be met with any batch") as caught:
        start(model)
    assert [each.filename for each in caught] == [__file__]
    named = float(re.search(r"above ([\d.]+) MiB", str(caught[0].message))[1]) * MIB
    assert 1 <= named / (16 * sum(weight.numel() for weight in model.parameters())) < 1.1
    assert peak_of_refused(lambda: model(torch.randn(2, 1024))) < MIB


def test_a_model_that_is_not_trained_needs_room_only_for_its_weights():
    halfstep.prepare(network(width=512), precision="fp32", memory="3MiB")
    with pytest.warns(UserWarning, match="the weights take 2.0. MiB. Raise"):
        halfstep.prepare(network(width=512), precision="fp32", memory="1MiB")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_warns_once_and_only_if_it_is_over(context):
    model = network().eval()
    twin = copy.deepcopy(model)
    start(model)
    with context():
        for rows in (64, 8, 1 << 13, 1 << 12):
            model(torch.randn(rows, 16))
        with pytest.warns(UserWarning, match="evaluation pass goes over") as caught:
            found = model(x := torch.randn(1 << 15, 16))
        assert_same(found, twin(x))
        real = x.nbytes + allocator_peak(lambda: model(x))
    assert [each.filename for each in caught] == [__file__]
    named = float(re.search(r"at least ([\d.]+) MiB", str(caught[0].message))[1]) * MIB
    assert named == pytest.approx(real, rel=0.05)


def test_an_evaluation_far_over_warns_before_it_has_the_memory():
    def evaluate():
        with torch.no_grad(), pytest.raises(UserWarning, match="evaluation pass"):
            model(torch.randn(4096, 16))

    model = Calls(lambda m, x: m.body(x) @ x.T, body=network())
    start(model)
    assert allocator_peak(evaluate) < 4 * MIB
