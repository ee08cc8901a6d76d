"""What `internals/checkpoints.py` assumes about `torch.utils.checkpoint`."""

import copy
import functools
import inspect

import pytest
import torch
from support import Calls, gradients, probe, relative_error, tolerance, true_gradients, with_sgd
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as stock
from torch.utils.checkpoint import checkpoint

from halfstep import internals
from halfstep.internals import graphs

BOTH_KINDS = pytest.mark.parametrize("reentrant", [True, False])


def leaf():
    return torch.ones(2, requires_grad=True)


def noting_replays(log):
    """A function that has the checkpoints around it log their depth when they replay."""

    def replay(depth, original, *args):
        log.append(depth)
        return original(*args)

    def body(x):
        if not internals.in_backward():
            for depth, (holder, name) in enumerate(internals.checkpoint_replays()):
                setattr(holder, name, functools.partial(replay, depth, getattr(holder, name)))
        return x.exp()

    return body


def test_a_replay_leads_to_its_checkpoint_and_that_to_its_function():
    frames = []

    def body(x):
        frames.append(internals.replaying_checkpoint())
        return x.exp()

    checkpoint(body, leaf(), use_reentrant=False).sum().backward()
    assert frames[0] is None
    assert internals.checkpointed_by(frames[1]) is body
    frames[1].recompute_fn = replacement = functools.partial(frames[1].recompute_fn)
    assert internals.checkpointed_by(frames[1]) is replacement


@BOTH_KINDS
def test_a_checkpoint_shows_in_the_hooks_or_in_the_flag_of_forward_derivatives(reentrant):
    seen = []
    look = lambda x: seen.append(internals.may_be_in_checkpoint()) or x.exp()  # noqa: E731
    checkpoint(look, leaf(), use_reentrant=reentrant)
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            look(leaf())
    assert seen == [True, False, False, False]
    internals.check_checkpoints_show()


@BOTH_KINDS
def test_the_frames_of_a_checkpoint_lead_to_what_it_replays(reentrant):
    log, x = [], leaf()
    checkpoint(noting_replays(log), x, use_reentrant=reentrant).sum().backward()
    assert log == [0]
    assert torch.equal(x.grad, x.detach().exp())
    assert list(internals.checkpoint_replays()) == []


@BOTH_KINDS
def test_the_frames_of_nested_checkpoints_come_innermost_first(reentrant):
    log = []
    inner = functools.partial(checkpoint, noting_replays(log), use_reentrant=False)
    checkpoint(lambda x: inner(x).sin(), leaf(), use_reentrant=reentrant).sum().backward()
    assert log == ([1] if reentrant else [1, 0])  # a reentrant replay makes the inner one anew


@pytest.mark.skipif(
    inspect.signature(checkpoint).parameters["function"].default is not None,
    reason="checkpoint is a decorator from torch 2.14 on",
)
@BOTH_KINDS
def test_the_decorator_has_the_same_frames(reentrant):
    log = []
    checkpoint(use_reentrant=reentrant)(noting_replays(log))(leaf()).sum().backward()
    assert log == [0]


def test_the_node_of_a_reentrant_checkpoint_calls_its_run_function():
    x = leaf()
    y = checkpoint(torch.exp, x, use_reentrant=True)
    assert type(y.grad_fn) is internals.ReentrantCheckpoint
    y.grad_fn.run_function = lambda x: 7 * x
    y.sum().backward()
    assert x.grad.tolist() == [7, 7]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_selective_checkpoint_looks_past_our_saved_tensor_hooks():
    keep_exp = functools.partial(
        stock.create_selective_checkpoint_contexts, [torch.ops.aten.exp.default]
    )
    packed, x = [], leaf()
    with internals.hooking_saved_tensors(lambda t: packed.append(t) or t, lambda t: t):
        y = checkpoint(torch.exp, 2 * x, use_reentrant=False, context_fn=keep_exp)
    y.sum().backward()
    assert [each.tolist() for each in packed if each.numel()] == [[2, 2]]  # only the input
    assert torch.equal(x.grad, 2 * y)


@pytest.mark.slow
def test_a_compiled_checkpoint_meets_a_function_mode_by_this_name():
    class Doubles(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            named = getattr(func, "__name__", "") == internals.COMPILED_CHECKPOINT
            return 2 * result if named else result

    def model(x):
        with Doubles():
            return checkpoint(lambda x: x + 1, x, use_reentrant=False)

    assert torch.compile(model, backend="eager", fullgraph=True)(leaf()).tolist() == [4, 4]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("memory", [None, "min"])
def test_a_prepared_model_may_checkpoint_selectively(memory, monkeypatch):
    """Wide arithmetic, saturating functions and regions all hook saved tensors."""
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    kept = [torch.ops.aten.addmm.default, torch.ops.aten.bmm.default, torch.ops.aten.sum.default]
    keep = functools.partial(stock.create_selective_checkpoint_contexts, kept)

    def block(m, x):
        def body(x):
            return m.layer(m.layer(x).sigmoid()) + torch.bmm(x[None].mT, x[None]).sum() / 64

        return checkpoint(body, x, use_reentrant=False, context_fn=keep)

    model = nn.Sequential(*(Calls(block, layer=nn.Linear(8, 8)) for _ in range(2)))
    plain, x = copy.deepcopy(model), torch.randn(4, 8)
    probe(plain(x)).backward()
    run = with_sgd(model, "bf16", memory=memory)
    found = true_gradients(run, model, probe(model(x)))
    assert relative_error(found, gradients(plain)) < tolerance("bf16")


@pytest.mark.parametrize("debug", [False, True])
def test_a_node_leads_to_what_its_checkpoint_has_recomputed(debug):
    x, seen = leaf(), []
    inside = checkpoint(lambda y: (y + 1).sin().cos(), x, use_reentrant=False, debug=debug)
    outside = inside.exp()
    for result, expected in ((inside, True), (outside, False)):
        (slot,) = graphs.slots_of(result.grad_fn)
        assert internals.is_left_to_checkpoint(slot.data) == expected
        assert len(internals.checkpoints_of(result.grad_fn)) == expected
    (frame,) = internals.checkpoints_of(inside.grad_fn)
    assert internals.recomputed_by(frame) == []
    inside.grad_fn.register_hook(lambda *_: seen.extend(internals.recomputed_by(frame)))
    outside.sum().backward()
    assert [each.tolist() for each in seen] == [(x + 1).tolist()]
