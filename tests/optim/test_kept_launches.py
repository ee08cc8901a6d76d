"""A step that repeats the last one reuses its checks, and any change brings them back."""

import weakref

import pytest
import torch
from support import Calls, assert_same, prepare

from halfstep.optim.repeats import Repeats


def other_layout(tensor):
    tensor.data = tensor.data.t()  # at the same address


CHANGES = {
    "nothing": lambda w, entry, group: None,
    "lr": lambda w, entry, group: group.update(lr=0.5),
    "amsgrad": lambda w, entry, group: group.update(amsgrad=len(entry) < 5),
    "order": lambda w, entry, group: group["params"].reverse(),
    "frozen": lambda w, entry, group: w.requires_grad_(False),
    "new weight": lambda w, entry, group: setattr(w, "data", w.data.clone()),
    "weight's layout": lambda w, entry, group: other_layout(w),
    "weight's dtype": lambda w, entry, group: setattr(w, "data", w.data.float()),
    "no state": lambda w, entry, group: entry.clear(),
    "new moment": lambda w, entry, group: entry.update(exp_avg=torch.ones(64, 64)),
    "no moment": lambda w, entry, group: entry.update(exp_avg=None),
    "moment's layout": lambda w, entry, group: other_layout(list(entry.values())[1]),
    "count": lambda w, entry, group: entry.update(step=100),
}


def trained(state, change):
    torch.manual_seed(0)
    parts = {"w": torch.randn(64, 64), "v": torch.randn(64, 64), "b": torch.randn(3)}
    model = Calls(lambda m: sum(w.float().sin().sum() for w in m.parameters()), **parts)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    run = prepare(model, optimizer, "bf16", state=state)
    for step in range(6):
        if step == 3:
            change(model.w, optimizer.state[model.w], optimizer.param_groups[0])
        run.backward(model())
        run.step()
    return run, optimizer


@pytest.mark.parametrize(
    ("state", "name"),
    [
        *(("exact", name) for name in CHANGES),
        *(("compact", name) for name in ("nothing", "order", "new moment", "weight's layout")),
    ],
)
def test_it_stores_what_a_step_that_checks_everything_does(state, name, monkeypatch):
    recall, hits = Repeats.recall, []
    monkeypatch.setattr(Repeats, "recall", lambda *args: hits.append(recall(*args)) or hits[-1])
    found = trained(state, CHANGES[name])[0].state_dict()
    assert hits[2] and bool(hits[3]) == (name in ("nothing", "lr"))
    monkeypatch.setattr(Repeats, "recall", lambda *_: None)
    assert_same(found, trained(state, CHANGES[name])[0].state_dict())


def test_a_moment_that_is_a_negated_view_keeps_its_values():
    def negate(weight, entry, group):
        entry["exp_avg"] = torch._neg_view(entry["exp_avg"].neg_())  # at the same address

    found, expected = (trained("exact", change)[0] for change in (negate, CHANGES["nothing"]))
    assert_same(found.export(), expected.export())


def test_it_holds_no_state_and_still_refuses_a_freed_storage():
    run, optimizer = trained("exact", CHANGES["nothing"])
    weight = optimizer.param_groups[0]["params"][0]
    optimizer.state[weight]["exp_avg"].untyped_storage().resize_(0)
    run.backward(sum(w.sum() for w in optimizer.param_groups[0]["params"]))
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        run.step()
    moment = weakref.ref(optimizer.state[weight]["exp_avg_sq"])
    optimizer.state.clear()
    assert moment() is None
