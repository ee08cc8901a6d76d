"""DDP's communication hooks see every gradient of a prepared model."""

import pytest
import torch
import torch.distributed as dist
from support import loss_of, mlp, relative_error, true_gradients, with_sgd
from torch import nn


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
