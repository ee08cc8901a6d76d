"""What `halfstep run --memory` does to amp's models. test_imports.py has the flag itself."""

import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from memory.watching import allocator_peak
from support import assert_same
from torch import nn

from halfstep.compat._memory_flag import SETTING
from halfstep.compat.apex import amp
from halfstep.compat.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from halfstep.memory.regions import is_recomputed

MIB = 1 << 20
LEVELS = ["O0", "O1", "O2", "O3", None]  # None: `enabled=False`


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(nn.functional.gelu(self.up(self.norm(x)))))


class Program:
    """An apex program. Its steps add up `passes` batches, and clear gradients as amp does."""

    def __init__(self, level, rows=256, width=32, kind=FusedAdam, passes=1, models=1):
        torch.manual_seed(0)
        self.x, self.passes, self.models, self.optimizers = torch.randn(rows, width), passes, [], []
        options = {"opt_level": level, "max_loss_scale": 64} if level else {"enabled": False}
        for _ in range(models):
            self.models.append(nn.Sequential(*(Block(width) for _ in range(6 // models))))
            self.optimizers.append(kind(self.models[-1].parameters(), lr=1e-3))
            amp.initialize(self.models[-1], self.optimizers[-1], verbosity=0, **options)

    def loss(self):
        return nn.Sequential(*self.models)(self.x).square().mean()

    def train(self, steps=3):
        for _ in range(steps):
            for _ in range(self.passes):
                with amp.scale_loss(self.loss(), self.optimizers) as scaled:
                    scaled.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def state(self):
        return [part.state_dict() for part in (*self.models, *self.optimizers)]


@pytest.fixture
def flag(monkeypatch):
    """Starts afresh, as a process does that has this setting."""

    def give(setting):
        monkeypatch.setenv(SETTING, str(setting or ""))
        amp._amp_state.memory = None

    return give


def peak_and_state(*arguments, **options):
    done = []
    peak = allocator_peak(lambda: done.append(Program(*arguments, **options).train()))
    return peak, done[0].state()


def least_budget(flag, *arguments, **options):
    """By following the errors' advice."""
    budget = "2KiB"
    for _ in range(4):
        flag(budget)
        try:
            Program(*arguments, **options).train()
        except torch.OutOfMemoryError as error:
            budget = re.search(r"needs at least ([\d.]+ \w+)", str(error))[1]
        else:
            number, unit = budget.split()
            return int(float(number) * {"KiB": 1024, "MiB": MIB}[unit]) + 1
    raise AssertionError(f"The advice never led to a budget that works: {budget}")


@pytest.mark.parametrize("level", LEVELS)
def test_memory_is_saved_a_budget_holds_and_no_bit_changes(level, flag):
    plain, expected = peak_and_state(level, 1024)
    flag("min")
    least, found = peak_and_state(level, 1024)
    assert_same(found, expected)
    assert least < 0.6 * plain
    flag(budget := (least + plain) // 2)
    peak, found = peak_and_state(level, 1024)
    assert_same(found, expected)
    assert 1.1 * least < peak <= budget


@pytest.mark.sampled
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, torch.optim.Adam])
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_the_smallest_budget_holds_where_weights_and_state_take_most(level, kind, passes, flag):
    options = {"rows": 64, "width": 128, "kind": kind, "passes": passes}
    flag(budget := least_budget(flag, level, **options))
    assert 0.7 * budget < peak_and_state(level, **options)[0] <= budget


def test_models_of_separate_calls_share_one_budget(flag):
    plain, expected = peak_and_state("O2", 1024, models=2)
    flag(budget := int(0.75 * plain))
    peak, found = peak_and_state("O2", 1024, models=2)
    assert_same(found, expected)
    assert peak <= budget


def test_a_model_that_the_program_has_dropped_is_freed_and_not_counted(flag):
    options = {"rows": 64, "width": 128}
    flag(least_budget(flag, "O2", **options))
    program = Program("O2", **options).train()
    first = weakref.ref(program.models[0][0].up.weight)
    gc.disable()
    try:
        program = Program("O2", **options)
        program.train()
    finally:
        gc.enable()
    gc.collect()
    assert first() is None


@pytest.mark.parametrize(("rows", "need"), [(256, "at least"), (1 << 15, "more than")])
def test_a_budget_that_cannot_be_met_names_the_flag_and_changes_no_weight(rows, need, flag):
    flag("1MiB")
    program = Program("O1", rows)
    before = copy.deepcopy(list(program.models[0].parameters()))
    with pytest.raises(torch.OutOfMemoryError, match=f"1.00 MiB.*needs {need}.*--memory") as raised:
        program.train()
    assert not re.search(r"run\.|memory=|offload", str(raised.value))
    assert_same(list(program.models[0].parameters()), before)


def test_two_losses_on_one_graph_and_a_delayed_pass(flag):
    def trained():
        program = Program("O2", kind=FusedSGD)
        (model,), (optimizer,) = program.models, program.optimizers
        for _ in range(3):
            output = model(program.x)
            optimizer.zero_grad()
            with amp.scale_loss(output.square().mean(), optimizer, delay_unscale=True) as scaled:
                scaled.backward(retain_graph=True)
            with amp.scale_loss(output.abs().mean(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            with torch.no_grad():
                model(program.x)
        return program.state()

    expected = trained()
    flag("2.5MiB")
    assert_same(trained(), expected)


def test_a_backward_outside_scale_loss_is_told_that_nothing_is_planned(flag):
    flag("1GiB")
    program = Program("O0")
    program.loss().backward()
    with pytest.warns(UserWarning, match=r"planned during amp\.scale_loss"):
        program.optimizers[0].step()


def test_a_lazy_model_is_refused_and_left_as_it_was(flag):
    flag("min")
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2))
    with pytest.raises(RuntimeError, match=r"'1\.weight'.*Call the model once"):
        amp.initialize(model, opt_level="O2", verbosity=0)
    assert model[0].weight.dtype is torch.float32


def test_copies_and_pickles_are_plain_amp_models(flag):
    flag("1GiB")
    program = Program("O2").train(1)
    model = program.models[0].eval()
    assert is_recomputed(model[0])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not any(map(is_recomputed, other.modules()))
        assert_same(other(program.x), model(program.x))
