"""A budget on a device: it holds without the tape, and it follows the weights."""

import pytest
import simulated
import torch
from memory import test_leftovers as leftovers
from memory.watching import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.internals.allocators import allocated

KIB = 1024
ROUNDING = 1.02  # the allocator gives the smallest tensor 512 bytes


class Block(nn.Module):
    repeats, taped = 1, None

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 128), nn.Linear(128, 8)

    def forward(self, x):
        self.taped = bool(torch._C._len_torch_dispatch_stack())
        self.hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        hidden = self.up(x).repeat(self.repeats, 1, 1).sin().tanh()
        return x + self.down(hidden.mean(0))


def blocks():
    return nn.Sequential(*(Block() for _ in range(8)))


def flat():
    return nn.Sequential(*(each for _ in range(16) for each in (nn.Linear(8, 8), Wide())))


class Wide(nn.Module):
    repeats, taped = 1, None

    def forward(self, x):
        self.taped = bool(torch._C._len_torch_dispatch_stack())
        return x.repeat(16 * self.repeats, 1, 1).sin().mean(0)


def prepared(model, memory):
    return halfstep.prepare(
        model, torch.optim.SGD(model.parameters(), 0.01), precision="fp32", memory=memory
    )


def loss_of(model, rows=128):
    return model(torch.randn(rows, 8, device=next(model.parameters()).device)).square().mean()


def second_forward(model):
    return loss_of(model) + loss_of(model) + loss_of(model)


def wider_inside(model):
    for layer in model[len(model) // 2 :]:
        layer.repeats = 2
    return loss_of(model)


def larger_loss(model):
    return model(torch.randn(128, 8, device="cuda")).repeat(1, 64).log_softmax(-1).mean()


def larger_batch(model):
    return loss_of(model, 256)


def train(build, grown, memory):
    torch.manual_seed(0)
    model = build().cuda()
    run, taped = prepared(model, memory), []
    with simulated.counting() as counted:
        for loss in (loss_of, loss_of, loss_of, grown, grown):
            run.backward(loss(model))
            run.step()
            taped.append(model[-1].taped)
    return counted.peak, taped, run.export()


@pytest.mark.parametrize(
    ("build", "grown"),
    [
        *((blocks, each) for each in (second_forward, wider_inside, larger_loss, larger_batch)),
        (flat, wider_inside),
    ],
)
def test_an_untaped_pass_that_outgrows_its_plan_stays_within_the_budget(build, grown):
    limit = (2100 if grown is larger_loss else 1600) * KIB  # its forward pass cannot be helped
    unbounded, _, expected = train(build, grown, None)
    peak, taped, found = train(build, grown, limit)
    assert taped[:3] == [True, True, False]
    assert peak <= ROUNDING * limit < unbounded
    assert_same(found, expected)


def far_wider_inside(model):
    for layer in model:
        layer.repeats = 40
    return loss_of(model)


def many_forwards(model):
    return sum(loss_of(model) for _ in range(36))


@pytest.mark.parametrize("grown", [far_wider_inside, many_forwards])
def test_a_pass_without_hooks_that_outgrows_ample_room_stays_within_the_budget(grown):
    limit, hooked = 32000 * KIB, []

    def build():
        model = blocks()
        model[0].register_forward_hook(lambda block, *_: hooked.append(block.hooked))
        return model

    unbounded, _, expected = train(blocks, grown, None)
    peak, _, found = train(build, grown, limit)
    assert hooked[:4] == [True, True, False, False] and hooked[-1]
    assert peak <= limit < unbounded
    assert_same(found, expected)


def test_a_region_keeps_its_hooks_inside_a_stock_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def build():
        return Checkpointed(*blocks())

    assert_same(train(build, loss_of, "1GiB")[2], train(build, loss_of, None)[2])


def test_only_the_regions_that_keep_everything_are_untaped():
    torch.manual_seed(0)
    model = blocks().cuda()
    halfstep.recompute(model[0], offload=True)
    halfstep.recompute(model[1].up)
    run = prepared(model, "1GiB")
    for _ in range(3):
        run.backward(loss_of(model))
        run.step()
    assert [block.taped for block in model] == [True] * 2 + [False] * 6


@pytest.mark.parametrize("memory", ["4MiB", "1GiB"])
def test_an_edit_that_autograd_refuses_is_refused_without_the_tape(memory):
    model = blocks().cuda()
    run = prepared(model, memory)
    for _ in range(2):
        run.backward(loss_of(model))
        run.step()
    loss = loss_of(model)
    model[3].down.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run.backward(loss)
    assert model[3].taped is False


def test_a_model_whose_path_keeps_changing_soon_stays_taped():
    model = blocks().cuda()
    run, untaped = prepared(model, "1GiB"), 0
    for step in range(16):
        run.backward((second_forward if step % 4 == 3 else loss_of)(model))
        run.step()
        untaped += not model[0].taped
    assert untaped <= 2


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_budget_follows_a_model_that_is_moved(steps_before):
    model, limit = blocks(), 700 * KIB
    run = prepared(model, limit)
    for _ in range(steps_before):
        run.backward(loss_of(model))
        run.step()
    with simulated.counting() as counted:
        model.cuda()
        for _ in range(3):
            run.backward(loss_of(model))
            run.step()
    assert 0.7 * limit < counted.peak <= limit


@pytest.mark.parametrize("memory", ["50%", None])
def test_the_report_and_a_share_are_of_the_new_device(memory):
    model = blocks()
    run = halfstep.prepare(model, precision="fp32", memory=memory)
    run.backward(loss_of(model.cuda()))
    report, total = run.report(), torch.cuda.get_device_properties(0).total_memory
    assert report.memory == (memory and total // 2)
    assert report.bytes.weights == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.two_gpus
def test_a_measured_pass_waits_for_its_own_device():
    model = blocks().to("cuda:1")
    prepared(model, "1GiB")
    with simulated.counting() as counted:
        loss_of(model)
    assert set(counted.synchronized) == {1}


@pytest.mark.parametrize("rows", [1025, 2047, 1500])
def test_offloading_pins_little_more_than_it_moves(rows):
    layer = halfstep.recompute(nn.Linear(256, 1, device="cuda"), offload=True)
    x = torch.randn(rows, 256, device="cuda")
    with simulated.counting() as counted:
        layer(x).sum().backward()
    assert x.nbytes <= counted.pinned <= 1.07 * x.nbytes
    torch.testing.assert_close(layer.weight.grad[0], x.sum(0), atol=1e-3, rtol=0)


def test_a_budget_counts_what_backward_makes_from_a_16_bit_copy():
    class Saturating(Block):
        def forward(self, x):
            return x + self.down(self.up(x).tanh())

    model, limit = nn.Sequential(*(Saturating() for _ in range(6))).cuda(), 12000 * KIB
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run = halfstep.prepare(model, optimizer, precision="bf16", memory=limit)
    with simulated.counting() as counted:
        for _ in range(2):
            run.backward(loss_of(model, 4096))
            run.step()
    assert counted.peak <= ROUNDING * limit


def test_the_quick_count_of_allocated_bytes_is_torchs_own():
    device = torch.device("cuda", 0)
    before, held = allocated(device), torch.empty(KIB, device=device)
    assert allocated(device) == torch.cuda.memory_allocated(device) >= before + held.nbytes


@pytest.mark.parametrize("loop", leftovers.LOOPS)
def test_a_graph_that_outlives_its_pass_is_counted(loop):
    def trained(memory):
        run, *models = leftovers.start(memory, device="cuda")
        with simulated.counting() as counted:
            for each in (*[leftovers.one_after_the_other] * 3, *[loop] * 6):  # untaped at first
                each(run, *models)
                run.step()
        return counted.peak, run.export()

    limit = 9 * 1024 * KIB
    (unbounded, expected), (peak, found) = trained(None), trained(limit)
    assert peak <= ROUNDING * limit < unbounded
    assert_same(found, expected)
