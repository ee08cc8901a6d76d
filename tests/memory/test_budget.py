"""A budget bounds what torch's allocator really hands out, and what is left buys speed."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from memory.watching import Alive, allocator_peak, asked_for, assert_same
from torch import nn

import halfstep
from halfstep.memory.regions import is_recomputed

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def start(optimizer=torch.optim.AdamW, precision="fp32", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 64), *(Block(64) for _ in range(8)), nn.Linear(64, 64))
    run = halfstep.prepare(model, optimizer(model.parameters()), precision=precision, **options)
    return model, run


def loss_of(model, length):
    ids = torch.randint(64, (8, length))
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def peak_and_weights(step, steps=3, **options):
    exported = []

    def work():
        model, run = start(**options)
        for index in range(steps):
            step(model, run, index)
            run.step()
        exported.append(run)

    return allocator_peak(work), exported[0].export()


def plain(model, run, index):
    run.backward(loss_of(model, 128))


def accumulating(model, run, index):
    for _ in range(3):
        run.backward(loss_of(model, 128))


def two_forwards(model, run, index):
    run.backward(loss_of(model, 64) + loss_of(model, 64))


def two_backwards(model, run, index):
    loss = loss_of(model, 128)
    run.backward(loss, retain_graph=True)
    run.backward(loss * 2)


def growing(model, run, index):
    run.backward(loss_of(model, (32, 32, 128, 128)[index]))


def second_forward_appears(model, run, index):
    run.backward(sum(loss_of(model, 128) for _ in range(1 + (index == 2))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [plain, accumulating, two_forwards, two_backwards, growing, second_forward_appears],
)
@pytest.mark.parametrize(("precision", "budget"), [("fp32", 16 * MIB), ("bf16", 11 * MIB)])
@pytest.mark.sampled
def test_the_peak_is_within_the_budget_and_near_it(step, precision, budget):
    unbounded, expected = peak_and_weights(step, 4, precision=precision)
    peak, found = peak_and_weights(step, 4, precision=precision, memory=budget)
    assert_same(found, expected)
    assert 0.8 * budget < peak <= budget < unbounded


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.Adafactor, torch.optim.Adamax, torch.optim.AdamW]
)
def test_an_impossible_budget_names_the_least_that_will_do(optimizer):
    with pytest.warns(UserWarning, match="cannot be met with any batch"):
        model, run = start(optimizer, memory="2MiB")
    before = run.state_dict()
    with pytest.raises(torch.OutOfMemoryError, match=r"Weights take .* activations") as refusal:
        plain(model, run, 0)
    with pytest.raises(torch.OutOfMemoryError):
        run.step()
    assert_same(run.export(), before["models"][0])
    assert all(weight.grad is None for weight in model.parameters())
    least = re.search(r"at least ([\d.]+) (\w+)\.", str(refusal.value))
    size = float(least[1]) * {"KiB": 2**10, "MiB": MIB}[least[2]]
    peak, _ = peak_and_weights(plain, optimizer=optimizer, memory=f"{least[1]} {least[2]}")
    assert 0.8 * size < peak <= size


def test_a_loss_that_has_grown_is_planned_for():
    def step(repeats):
        logits = model(torch.randint(64, (8, 128)))
        run.backward(logits.repeat(1, 1, repeats).log_softmax(-1).mean())
        run.step()

    model, run = start(memory=16 * MIB)
    for repeats in (1, 1, 8, 1):
        step(repeats)
    lasting = 12 * sum(weight.numel() for weight in model.parameters())
    assert 12 * MIB < lasting + allocator_peak(lambda: step(8)) <= 16 * MIB
    assert run._engine.groups[0].memory.budget.measurements == 1


@pytest.mark.slow
@pytest.mark.parametrize("teachers", [0, 1])
def test_the_least_budget_has_room_for_the_tiles_of_a_loss_outside_the_model(teachers):
    def train(memory):
        torch.manual_seed(0)
        model = nn.Sequential(Block(16), nn.Linear(16, 8192, bias=False))
        run = halfstep.prepare(
            model, torch.optim.SGD(model.parameters()), precision="bf16", memory=memory
        )
        for _ in range(2):
            with torch.no_grad():
                others = [model(torch.randn(1024, 16)).log_softmax(-1) for _ in range(teachers)]
            ours = model(torch.randn(1024, 16)).log_softmax(-1)
            if others:
                run.backward(F.kl_div(ours, *others, reduction="batchmean", log_target=True))
            else:
                run.backward(F.nll_loss(ours, torch.randint(8192, (1024,))))
            run.step()

    with pytest.raises(torch.OutOfMemoryError) as refusal:
        train("3MiB")
    least = asked_for(refusal)
    assert 0.6 * least < allocator_peak(lambda: train(least)) <= least


def test_a_loss_over_chunks_of_the_logits_needs_no_larger_budget():
    def train(chunks, memory):
        torch.manual_seed(0)
        model = nn.Sequential(Block(16), nn.Linear(16, 8192, bias=False))
        run = halfstep.prepare(
            model, torch.optim.SGD(model.parameters()), precision="bf16", memory=memory
        )
        for _ in range(2):
            parts = model(torch.randn(1024, 16)).chunk(chunks)
            run.backward(sum(part.float().logsumexp(-1).sum() for part in parts))
            run.step()

    with pytest.raises(torch.OutOfMemoryError) as refusal:
        train(1, "3MiB")
    least = 1.01 * asked_for(refusal)
    assert 0.6 * least < allocator_peak(lambda: train(8, least)) <= least


@pytest.mark.slow
def test_varying_lengths_are_measured_only_a_few_times():
    model, run = start(memory=8 * MIB)
    lengths = random.Random(0)
    for _ in range(60):
        run.backward(loss_of(model, lengths.randint(8, 64)))
        run.step()
    assert run._engine.groups[0].memory.budget.measurements <= 10


def test_forwards_that_no_backward_follows_leave_the_plan_alone():
    model, run = start(memory="1GiB")
    held = []
    for _ in range(3):
        for _ in range(3):
            loss_of(model, 16)
        with Alive() as alive:
            loss = loss_of(model, 16)
        held.append(alive.now())
        run.backward(loss)
        del loss
        run.step()
    assert held[0] < 0.3 * held[1] and held[1] == held[2]


def test_a_bare_backward_is_told_that_it_plans_nothing():
    model, run = start(memory="1GiB")
    loss_of(model, 16).backward()
    with pytest.warns(UserWarning, match="run.backward"):
        run.step()


@pytest.mark.parametrize("memory", ["min", "1GiB"])
def test_detach_removes_all_but_the_users_own_regions(memory):
    model = nn.Sequential(halfstep.recompute(Block(8)), Block(8))
    halfstep.prepare(model, torch.optim.SGD(model.parameters()), memory=memory).detach()
    assert is_recomputed(model[0])
    assert "forward" not in vars(model[1]) and "forward" not in vars(model)


def test_a_bad_size_leaves_the_model_alone():
    model = Block(8)
    with pytest.raises(ValueError, match="ambiguous"):
        halfstep.prepare(model, precision="bf16", memory=6)
    assert model.up.weight.dtype is torch.float32 and "forward" not in vars(model)
