"""fairseq's and fairscale's `checkpoint_wrapper`."""

import copy
import gc
import pickle
import threading
import weakref
from collections import namedtuple

import pytest
import torch
from support import assert_same
from torch import nn

from halfstep.compat.apex import amp
from halfstep.compat.fairscale.nn.checkpoint import checkpoint_activations as fairscale
from halfstep.compat.fairseq.modules import checkpoint_activations as fairseq

Result = namedtuple("Result", "value extras")


@pytest.fixture(params=[fairseq, fairscale], ids=["fairseq", "fairscale"])
def wrap(request):
    return request.param.checkpoint_wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Tanh())
        self.out, self.calls = nn.Linear(512, 8), 0

    def forward(self, x, more=()):
        self.calls += 1
        self.flags = fairscale.is_checkpointing(), fairscale.is_recomputing()
        hidden = self.body(x + sum(more))
        self.hidden = weakref.ref(hidden.untyped_storage())
        return Result(self.out(hidden), {"nested": [x * 2], "none": None, "fixed": torch.ones(1)})


def outcome(model, needs_grad=True):
    torch.manual_seed(1)
    x, y = (torch.randn(64, 8, requires_grad=needs_grad) for _ in range(2))
    result = model(x, more=[y])
    assert type(result) is Result
    assert not result.extras["fixed"].requires_grad
    (result.value.square().sum() + result.extras["nested"][0].sum()).backward()
    grads = [tensor.grad for tensor in (x, y, *model.parameters())]
    return result.value, grads, model.state_dict(), model.calls, torch.rand(1)


def keeps_activations(model):
    result = model(torch.randn(64, 8))
    return result.value.requires_grad and model.hidden() is not None


@pytest.mark.parametrize("offload", [False, True, {}])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_all_is_as_without_the_wrapper_but_the_activations_are_gone(wrap, offload, needs_grad):
    plain = Block()
    model = copy.deepcopy(plain)
    wrap(model.body)
    assert wrap(model, offload_to_cpu=offload) is model
    assert (type(model), "forward" in vars(model)) == (Block, True)
    assert_same(outcome(model, needs_grad), outcome(plain, needs_grad))
    assert model.flags == (False, False)
    assert (keeps_activations(plain), keeps_activations(model)) == (True, False)


def test_without_gradients_it_is_a_plain_call(wrap):
    model = wrap(Block())
    with torch.no_grad():
        model(torch.randn(4, 8))
    assert not model.requires_grad_(False)(torch.randn(4, 8)).value.requires_grad
    assert model.calls == model.body[1].num_batches_tracked == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_still_checkpointed(wrap, clone):
    model = wrap(Block())
    copied = clone(model)
    outcome(copied)
    assert (model.calls, model.out.bias.grad, keeps_activations(copied)) == (0, None, False)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrap_first", [False, True])
def test_under_amp(wrap, level, wrap_first, arithmetic):
    plain = Block()
    model = copy.deepcopy(plain)
    amp.initialize([plain, wrap(model) if wrap_first else model], opt_level=level, verbosity=0)
    model = model if wrap_first else wrap(model)
    copied = copy.deepcopy(model)
    expected = outcome(plain)
    assert_same(outcome(copied), expected)
    assert_same(outcome(model), expected)


def test_fairseq_wraps_once_and_unwraps_all():
    model = Block()
    forward = model.forward
    fairseq.checkpoint_wrapper(model.body)
    assert fairseq.checkpoint_wrapper(model).precheckpoint_forward == forward
    with pytest.raises(AssertionError):
        fairseq.checkpoint_wrapper(model)
    assert fairseq.unwrap_checkpoint(fairseq.unwrap_checkpoint(model)) is model
    assert not any(hasattr(module, "precheckpoint_forward") for module in model.modules())
    assert keeps_activations(model)


def test_fairscale_wraps_twice_and_can_be_switched_off():
    model = fairscale.checkpoint_wrapper(fairscale.checkpoint_wrapper(Block()))
    with fairscale.disable_checkpointing():
        assert keeps_activations(model)
    assert not keeps_activations(model)


def test_fairscale_adds_no_reference_cycle():
    gc.disable()
    try:
        model = fairscale.checkpoint_wrapper(Block())
        model(torch.randn(4, 8)).value.sum().backward()
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_fairscales_flags_nest_in_one_thread():
    seen = []

    def look():
        seen.append((fairscale.is_checkpointing(), fairscale.is_recomputing()))

    with fairscale.enable_checkpointing():
        with (
            pytest.raises(KeyError),
            fairscale.enable_recomputing(),
            fairscale.enable_checkpointing(),
        ):
            look()
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            raise KeyError
        look()
    look()
    assert seen == [(True, True), (False, False), (True, False), (False, False)]
