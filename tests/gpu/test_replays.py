"""Every replay is checked on a device, without a wait, and no wrong gradient goes unnoticed."""

import copy
import gc
import io
import pickle
from contextlib import nullcontext

import pytest
import simulated
import torch
from memory.watching import assert_same, gradients
from torch import nn

import halfstep
from halfstep.compat.fairscale.nn.checkpoint.checkpoint_activations import checkpoint_wrapper
from halfstep.memory.checks import checksum_on_device

WRONG = "other values than its forward pass"


class Block(nn.Module):
    """Once `faulty`, it writes in place where no dispatch mode sees it, as Triton kernels do."""

    faulty = False

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        hidden = self.up(x)
        if self.faulty:
            with torch._C._DisableTorchDispatch():
                hidden.data[:, ::2].neg_()
        return x + self.down(hidden.tanh())


def blocks(count=3, device="cuda"):
    return nn.Sequential(*(Block() for _ in range(count))).to(device)


def loss_of(model):
    return model(torch.ones(32, 16, device=model[0].up.weight.device)).square().mean()


def prepared(model, memory="min"):
    optimizer = torch.optim.AdamW(model.parameters())
    return halfstep.prepare(model, optimizer, precision="bf16", memory=memory)


def alone(wrap=halfstep.recompute):
    model = blocks()
    for block in model:
        wrap(block)
    for _ in range(3):
        loss_of(model).backward()
    return model


def spoil(model):
    """A backward pass whose fault the host has not heard of."""
    model[1].faulty = True
    with simulated.lagging():
        loss_of(model).backward()
    model[1].faulty = False


@pytest.mark.parametrize("wrap", [halfstep.recompute, checkpoint_wrapper])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, nullcontext])
def test_a_region_on_its_own_raises_once_the_result_has_arrived(wrap, grad_mode):
    model = alone(wrap)
    spoil(model)
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match=f"Block gave {WRONG}"), grad_mode():
        loss_of(model)
    loss_of(model).backward()
    model.state_dict()


def test_a_result_that_is_there_in_time_is_raised_by_the_same_backward():
    model, x = alone(), torch.ones(32, 16, device="cuda", requires_grad=True)
    model[2].faulty = True
    x.register_hook(lambda _: torch.cuda.synchronize())
    with pytest.raises(RuntimeError, match=WRONG):
        model(x).sum().backward()


@pytest.mark.parametrize("save", [nn.Module.state_dict, pickle.dumps, copy.deepcopy])
def test_saving_waits_for_the_result(save):
    model = alone()
    save(model)
    spoil(model)
    with simulated.lagging(), pytest.raises(RuntimeError, match=WRONG):
        save(model)


def test_a_copy_of_a_region_that_has_run_works():
    model = alone()
    other = pickle.loads(pickle.dumps(model))
    assert_same(other.state_dict(), model.state_dict())


def test_a_model_that_is_freed_unread_warns():
    model = alone()
    spoil(model)
    loss_of(blocks(1)).backward()  # the device's thread may still hold the earlier graph
    with pytest.warns(UserWarning, match=WRONG):
        del model
        gc.collect()


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
@pytest.mark.parametrize("bare_backward", [False, True])
def test_a_run_applies_no_step_between_the_fault_and_its_error(device, bare_backward):
    model = blocks(device=device)
    run = prepared(model)
    backward = torch.Tensor.backward if bare_backward else run.backward
    for _ in range(4):
        backward(loss_of(model))
        assert run.step().applied
    before, steps = run.export(), []
    with simulated.lagging(), simulated.never_waiting():
        for faulty in (True, False):
            model[1].faulty = faulty
            backward(loss_of(model))
            model[1].faulty = False
            backward(loss_of(model))
            steps.append(run.step())
    assert not any(step.applied for step in steps)
    with pytest.warns(UserWarning, match=WRONG):
        assert_same(run.export(), before)
    with pytest.raises(RuntimeError, match=f"'1' gave {WRONG}"):
        backward(loss_of(model))
    if not bare_backward:
        assert all(weight.grad is None for weight in model.parameters())
    backward(loss_of(model))
    assert run.step().applied


@pytest.mark.parametrize("ending", ["save", "detach"])
def test_the_last_step_of_a_run_is_not_forgotten(ending, tmp_path):
    model = blocks()
    run = prepared(model)
    for model[1].faulty in (False, True):
        with simulated.lagging():
            run.backward(loss_of(model))
            run.step()
    with simulated.lagging(), pytest.warns(UserWarning, match=WRONG):
        run.save(tmp_path / "run.pt") if ending == "save" else run.detach()
    if ending == "save":
        with pytest.warns(UserWarning, match=WRONG):
            run.detach()
    torch.save(model, io.BytesIO())


def test_a_branch_that_is_thrown_away_does_not_hide_a_fault():
    class Branching(Block):
        def forward(self, x):
            out = super().forward(x)
            return out, (out * 2).sin()

    model, x = halfstep.recompute(Branching().cuda()), torch.ones(32, 16, device="cuda")
    model(x)[0].sum().backward()
    model.faulty = True
    with pytest.raises(RuntimeError, match=WRONG):
        model(x)[0].sum().backward()
        model.state_dict()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_layer_that_starts_at_zero_does_not_hide_a_fault(device):
    model = nn.Sequential(Block(), nn.GELU()).to(device)
    nn.init.zeros_(model[0].down.weight), nn.init.zeros_(model[0].down.bias)
    halfstep.recompute(model)
    loss_of(model).backward()
    model[0].faulty = True  # changes the gradient of that layer, and nothing after it
    with pytest.raises(RuntimeError, match=WRONG):
        loss_of(model).backward()
        model.state_dict()


@pytest.mark.parametrize("shape", [(7,), (3, 61), (64, 122), (128, 1024), (61, 67, 6)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksum_sees_edits_that_leave_a_sum_alone(shape, dtype):
    def one_more(place):
        return lambda x: x.flatten().index_add(0, torch.tensor([place]), x.new_ones(1))

    count = torch.Size(shape).numel()
    periodic = torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(count)[:count].view(shape)
    edits = [
        *(torch.neg, lambda x: x.flip(0), lambda x: x.roll(2, -1), lambda x: x.roll(4, -1)),
        lambda x: x * torch.tensor([1, -1]).repeat(count)[:count].view(shape),
        *map(one_more, (0, count // 2, count - 1)),
    ]
    for x in (periodic.to(dtype), torch.randn(shape).to(dtype)):
        for edited in (x, *(edit(x).reshape(shape) for edit in edits)):
            sums = [checksum_on_device(t.cuda().untyped_storage()) for t in (x, edited)]
            assert torch.equal(*sums) == torch.equal(x, edited)


def test_a_checksum_is_one_launch_with_no_temporary():
    storage = torch.ones(1 << 20, device="cuda").untyped_storage()
    with simulated.without_fp64(), simulated.counting() as counted:
        checksum_on_device(storage)
    assert (counted.launches, counted.waits) == (1, 0) and counted.peak < storage.nbytes() / 200


@pytest.mark.parametrize("memory", ["min", "230KiB", "1GiB"])
def test_a_steady_step_never_waits(memory):
    model = blocks(6)
    model.insert(3, nn.Dropout())
    run = prepared(model, memory)
    for index in range(5):
        with simulated.never_waiting() if index > 1 else nullcontext():
            run.backward(loss_of(model))
            run.step()


def test_a_region_on_its_own_never_waits_and_changes_no_bit():
    model = alone()
    plain = blocks()
    plain.load_state_dict(model.state_dict())
    model.zero_grad()
    with simulated.never_waiting():
        for each in (model, plain):
            loss_of(each).backward()
    assert_same(gradients(model), gradients(plain))


def test_a_forward_that_is_replaced_is_still_recomputed_and_checked():
    def other(self, x):
        return Block.forward(self, x).sin()

    model = blocks()
    run = prepared(model)
    for block in model:
        block.forward = other.__get__(block)
    run.backward(loss_of(model))
    model[1].faulty = True
    with pytest.raises(RuntimeError, match=WRONG):
        for _ in range(2):
            run.backward(loss_of(model))
            torch.cuda.synchronize()
