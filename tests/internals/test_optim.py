"""What `internals/optim.py` assumes about torch's optimizers, schedulers and `GradScaler`."""

import inspect
import warnings

import pytest
import torch
from support import full_run, train, unchanged
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer
from torch.optim import optimizer as optimizer_module
from torch.optim.lr_scheduler import StepLR
from torch.utils._pytree import tree_map

from halfstep.internals import optim


def sgd():
    return SGD([torch.ones(1, requires_grad=True)])


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD, Muon])
def test_the_update_rules_know_every_setting(kind):
    assert optim.new_settings(kind) == {}
    settings = kind([torch.ones(1, 1)]).defaults.keys() - {"decoupled_weight_decay"}
    assert settings <= inspect.signature(kind).parameters.keys()


def test_a_setting_that_a_later_torch_adds_is_refused_unless_left_alone(monkeypatch):
    monkeypatch.setitem(optim._KNOWN, SGD, optim._KNOWN[SGD].replace("dampening", ""))
    monkeypatch.setattr(optim, "new_settings", optim.new_settings.__wrapped__)
    optimizer = sgd()
    optim.refuse_new_settings(optimizer)
    optimizer.param_groups[0]["dampening"] = 0.5
    with pytest.raises(RuntimeError, match="SGD has no dampening, or it is left at 0"):
        optim.refuse_new_settings(optimizer)


@pytest.mark.parametrize("name", [None, "original", "match_rms_adamw"])
def test_muons_rate_is_the_one_that_its_step_takes(name):
    weight = torch.zeros(9, 4)
    weight.grad = torch.eye(9, 4)  # its norm is 2
    Muon([weight], 0.5, momentum=0, ns_steps=0, adjust_lr_fn=name).step()
    assert -2 * weight[0, 0].item() == pytest.approx(optim.muon_rate(0.5, name, weight.shape))


def test_every_kind_of_hook_on_a_step_is_in_a_table_that_we_read():
    optimizer = sgd()
    ways = [
        getattr(owner, name)
        for owner in (optimizer, optimizer_module)
        for name in dir(owner)
        if name.startswith("register_") and "state_dict" not in name
    ]
    assert len(ways) >= 4
    for register in ways:
        assert not optim.is_step_watched(optimizer, ours=0)
        with register(print):
            assert optim.is_step_watched(optimizer, ours=0)


def test_a_schedulers_wrapper_of_step_can_be_told_from_others():
    optimizer = sgd()
    StepLR(optimizer, 1)
    assert "step" in vars(optimizer) and not optim.is_step_watched(optimizer, ours=0)
    optimizer.step = lambda: None
    assert optim.is_step_watched(optimizer, ours=0)


def test_the_hooks_of_a_step_are_in_one_wrapper():
    optimizer, hooked = sgd(), []
    optimizer.register_step_pre_hook(lambda *_: hooked.append(True))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones(1)
    optim.without_hooks(optimizer.step)(optimizer)
    assert weight < 1 and not hooked


def test_only_an_initialised_optimizer_has_tables_of_hooks():
    wrapper = Optimizer.__new__(Optimizer)
    wrapper.inner = sgd()
    assert optim.takes_hooks(wrapper.inner) and not optim.takes_hooks(wrapper)
    assert optim.wrapped_by(wrapper) == [wrapper.inner]


@pytest.mark.parametrize("marked", [True, False])
def test_schedulers_learn_of_a_step_from_one_flag(marked):
    optimizer = sgd()
    scheduler = StepLR(optimizer, 1)
    if marked:
        optim.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scheduler.step()
    assert len(caught) == (not marked)


def test_schedulers_leave_a_marked_step_alone():
    optimizer = sgd()
    optimizer.step = step = (lambda self: None).__get__(optimizer)
    optim.keep_from_schedulers(step)
    StepLR(optimizer, 1)
    assert optimizer.step is step


def test_a_grad_scaler_multiplies_the_loss_by_the_tensor_that_it_keeps():
    scaler = torch.amp.GradScaler("cpu")
    factor = scaler.scale(torch.ones((), requires_grad=True)).grad_fn._saved_other
    assert factor.data_ptr() in [scale.data_ptr() for scale in optim.grad_scalers_scales()]
    assert scaler in optim.alive(torch.amp.GradScaler)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("kind", [AdamW, torch.optim.NAdam])
def test_loading_leaves_torch_no_state_to_cast(kind):
    """Torch 2.16 warns of a cast, which our hooks undo anyway."""
    run, model = full_run("bf16", kind=kind)
    train(run, model, [0])
    with unchanged(run):
        run.load_state_dict(run.state_dict())


def test_a_subclass_of_dict_is_walked_only_once_it_is_registered():
    class Entry(dict):
        pass

    assert tree_map(type, Entry(a=1)) is Entry
    assert tree_map(type, optim.walked_as_dict(Entry)(a=1)) == {"a": int}
