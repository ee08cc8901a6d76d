"""The simulated device behaves as CUDA's documentation says a GPU does."""

import copy
import io
import threading

import pytest
import simulated
import torch
import torch.nn.functional as F
from support import assert_same, gradients, mlp, prepare, probe, relative_error, train
from torch import nn

pytestmark = pytest.mark.simulated


def on_gpu(*sizes):
    return torch.randn(*sizes, device="cuda")


def test_backward_runs_on_a_thread_for_each_device():
    threads, x = {}, on_gpu(4).requires_grad_()
    y = x.to("cuda:1")
    for each in (x, y):
        each.register_hook(lambda grad: threads.update({grad.device: threading.get_ident()}))
    y.square().sum().backward()
    assert len({threading.get_ident(), *threads.values()}) == 3
    assert_same(x.grad, 2 * x.detach())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(3) + torch.ones(3, device=other)
    assert (on_gpu(3) + torch.tensor(1.0)).is_cuda


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 6, 3, groups=3), nn.BatchNorm1d(6)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0),
    "lstm": lambda: nn.LSTM(8, 4),
    "gru": lambda: nn.GRU(8, 4),
}


@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_compute_what_they_do_on_the_cpu(layer, stream):
    def run(model, x):
        output = model(x)
        probe(output[0] if isinstance(output, tuple) else output).backward()
        return gradients(model)

    model, x = LAYERS[layer](), torch.randn(5, 3, 8)
    with torch.cuda.stream(torch.cuda.Stream() if stream == "side" else None):
        found = run(copy.deepcopy(model).cuda(), x.cuda())
        assert relative_error(found, run(model, x)) < 1e-5


def test_attention_saves_no_matrix_of_scores():
    x = on_gpu(1, 1, 512, 8).requires_grad_()
    with simulated.counting() as counted:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    assert counted.peak < 512 * 512


def test_cuda_autocast_applies():
    with torch.autocast("cuda", torch.float16):
        product = on_gpu(2, 2) @ on_gpu(2, 2)
        assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)


def test_each_device_has_a_generator_of_its_own():
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    first, second = (F.dropout(torch.ones(99, device="cuda:1")) for _ in range(2))
    assert_same([torch.get_rng_state(), torch.cuda.get_rng_state(0)], states[:2])
    torch.cuda.set_rng_state(states[2], 1)
    assert F.dropout(torch.ones_like(first)).equal(first) and not first.equal(second)
    own = [torch.Generator("cuda").manual_seed(3) for _ in range(2)]
    assert_same(*(torch.rand(9, device="cuda", generator=each) for each in own))
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(9, device="cuda", generator=torch.Generator())


def test_tensors_are_saved_copied_and_resized():
    x, file = on_gpu(3, 4).to("cuda:1"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_same([torch.load(file), copy.deepcopy(x)], [x, x])
    assert_same(torch.neg(x, out=x.new_empty(0)), -x)
    held = torch.cuda.memory_allocated(1)
    x.untyped_storage().resize_(0)
    assert held - torch.cuda.memory_allocated(1) == 512


def test_bytes_are_counted_in_blocks_and_run_out():
    with simulated.counting() as outer:
        torch.empty(5000, dtype=torch.uint8, device="cuda")
        with simulated.counting() as inner:
            kept = on_gpu(1), torch.empty(600, dtype=torch.uint8, pin_memory=True)
    assert (outer.peak, inner.peak, inner.pinned) == (5120, 512, 1024)
    assert kept[1].is_pinned() and not torch.ones(1).is_pinned()
    with simulated.limited_to(torch.cuda.memory_allocated() + 4096):
        x = on_gpu(1024)
        with pytest.raises(torch.OutOfMemoryError):
            x + 1


def test_launches_are_kernels_and_copies():
    x = on_gpu(4, 4)
    mixed = [x, x.half()]
    for work, launches in [
        (lambda: x.t()[1:].unsqueeze(0), 0),
        (lambda: (x @ x).relu().half(), 3),
        (lambda: torch._foreach_mul([x] * 20, 2), 1),
        (lambda: torch._foreach_mul(mixed, 2), 2),
    ]:
        with simulated.counting() as counted:
            work()
        assert (counted.launches, counted.waits) == (launches, 0)


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: x.equal(x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "masked_select": lambda x: x.masked_select(x > 0),
    "repeat_interleave": lambda x: x.repeat_interleave(torch.ones_like(x, dtype=torch.long)),
    "read by mask": lambda x: x[x > 0],
    "write by mask": lambda x: x.index_put_((x == x,), x + 1),
    "indices from the host": lambda x: x[torch.tensor([0, 1])],
    "copy to the host": lambda x: x.cpu(),
    "copy to pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "copy from the host": lambda x: torch.tensor(1.0, device="cuda"),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "device": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_and_raises_in_sync_debug_mode(name):
    x = on_gpu(4)
    with simulated.counting() as counted:
        WAITS[name](x)
    assert counted.waits == 1
    with simulated.never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_what_a_gpu_does_without_waiting_is_no_wait():
    x = on_gpu(4)
    with simulated.never_waiting():
        x[x > 0] = 0
        x[x.argsort()].to("cuda:1").to("cpu", non_blocking=True)
        torch.ones(4).to("cuda", non_blocking=True).mul(torch.tensor(2.0))
        torch.cuda.Stream().wait_stream(torch.cuda.current_stream())
        torch.cuda.current_stream().record_event().query()


def test_fp64_can_be_taken_away():
    x = on_gpu(4)
    for make in (x.double, lambda: x.sum(dtype=torch.float64), torch.ones(1).double().cuda):
        with simulated.without_fp64(), pytest.raises(TypeError, match="float64"):
            make()
        assert make().dtype is torch.float64


def test_the_cpus_kernels_stand_in_for_tritons_bit_for_bit():
    def trained():
        model = mlp().cuda()
        run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", clip_norm=0.1)
        train(run, model, range(2))
        return run.export()

    expected = trained()
    with simulated.triton():
        assert_same(trained(), expected)
