"""Compiled and distributed wrappers of a prepared model get right gradients, or fail loudly."""

import pytest
import torch
import torch.distributed as dist
from support import loss_of, mlp, relative_error, tolerance, train, true_gradients, with_sgd
from torch import nn


@pytest.fixture
def compiler():
    yield
    torch.compiler.reset()
    torch.set_autocast_dtype("cpu", torch.bfloat16)  # tracing leaves the policy's behind


@pytest.mark.filterwarnings("ignore::UserWarning")  # about graph breaks
@pytest.mark.parametrize(
    ("precision", "backend", "arithmetic", "norm"),
    [
        ("bf16-mixed", "eager", "native", False),
        ("fp16", "aot_eager", "wide", False),
        ("bf16", "aot_eager", "native", True),
    ],
    indirect=["arithmetic"],
)
def test_a_compiled_model(precision, backend, arithmetic, norm, compiler):
    model = mlp(norm=norm)
    run = with_sgd(model, precision)
    compiled = torch.compile(model, backend=backend)
    for seed in range(2):
        expected = true_gradients(run, model, loss_of(model, seed))
        try:
            loss = loss_of(compiled, seed)
        except torch._dynamo.exc.TorchDynamoException:
            loss = loss_of(model, seed)  # the failure must not have harmed the model
        assert relative_error(true_gradients(run, model, loss), expected) < tolerance(precision) / 4
        assert train(run, model, [seed])[0].applied


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("as_view", [False, True])
def test_ddp_after_prepare_reduces_every_gradient(calls, as_view, precision, process_group):
    def halve(_, bucket):  # what a second rank with zero gradients would do
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    model = mlp()
    run = with_sgd(model, precision)
    expected = true_gradients(run, model, loss_of(model))
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
    wrapped.register_comm_hook(None, halve)
    for _ in range(2):
        with wrapped.no_sync():
            for _ in range(calls - 1):
                run.backward(loss_of(wrapped))
        found = true_gradients(run, model, loss_of(wrapped))
        assert relative_error(found, {k: v * calls / 2 for k, v in expected.items()}) < 0.01
