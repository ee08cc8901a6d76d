"""Checks that need two processes. They run as a program, and as a case of ranks/test_ddp.py."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from apex import amp, parallel
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

from halfstep.compat._memory_flag import SETTING
from halfstep.memory.regions import is_recomputed

if __name__ == "__main__":
    dist.init_process_group("gloo")
rank = dist.get_rank()
x = torch.full((1, 2), 1.0 + 2 * rank)  # a linear layer's gradient: 1 and 3, so 2 on average


def layer():
    torch.manual_seed(rank)
    model = nn.Linear(2, 1)
    model.register_buffer("own", torch.tensor(rank))
    return model


def gradient(model):
    return model.module.weight.grad[0, 0].item()


for delay in (False, True):
    model = parallel.DistributedDataParallel(layer(), delay_allreduce=delay)
    torch.manual_seed(0)
    assert torch.equal(model.state_dict()["module.weight"], nn.Linear(2, 1).weight)
    output = model(x).sum()
    assert model.module.own == rank
    torch.autograd.grad(output, model.module.weight, retain_graph=True)
    model.disable_allreduce()
    output.backward(retain_graph=True)
    assert gradient(model) == 1 + 2 * rank
    model.enable_allreduce()
    for expected in (4, 6):  # several passes through one forward
        output.backward(retain_graph=True)
        assert gradient(model) == expected
    model.zero_grad()
    checkpoint(model, x.clone().requires_grad_(), use_reentrant=True).sum().backward()
    assert gradient(model) == 2

    for average, expected in ((True, 2), (False, 1)):
        options = {"gradient_average": average, "gradient_predivide_factor": 4}
        model = parallel.DistributedDataParallel(
            layer().half(), 1, delay, allreduce_always_fp32=True, **options
        )
        model(x.half()).sum().backward()
        assert gradient(model) == expected

    model = parallel.DistributedDataParallel(nn.Embedding(2, 1, sparse=True), 1, delay)
    model(torch.tensor([rank])).sum().backward()
    assert model.module.weight.grad.to_dense().tolist() == [[0.5], [0.5]]

    model = layer()
    model.unused = nn.Parameter(torch.ones(1))
    model = parallel.DistributedDataParallel(model, delay_allreduce=delay)
    model(x).sum().backward()
    if delay:
        assert (gradient(model), model.module.unused.grad) == (2, None)
    else:
        with pytest.raises(RuntimeError, match="delay_allreduce"):
            model(x)


def as_views(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


for level, wrap in itertools.product(
    ("O1", "O2"), (None, parallel.DistributedDataParallel, as_views)
):
    model = layer() if wrap else parallel.DistributedDataParallel(layer())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8, verbosity=0)
    optimizer.zero_grad()  # the masters exist before the weights are broadcast
    model = wrap(model) if wrap else model
    for factors in ([1, torch.inf if rank else 1], [1, 2, 3]):
        optimizer.zero_grad()
        for factor in factors:
            with amp.scale_loss(model(x).sum() * factor, optimizer) as scaled:
                scaled.backward()
        master = next(amp.master_params(optimizer))
        assert (
            optimizer._amp_stash.already_patched if len(factors) == 2 else master.grad[0, 0] == 12
        )
        optimizer.step()
    others = [torch.empty_like(master) for _ in range(2)]
    dist.all_gather(others, master.detach())
    assert torch.equal(*others), (level, wrap)
    amp._amp_state.handle._deactivate()


def trained_with(memory, level, wrap):
    os.environ[SETTING], amp._amp_state.memory = memory, None
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8, verbosity=0)
    assert is_recomputed(model[0]) == bool(memory)
    model = wrap(model)
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.randn(4, 8))[:, 0].mean(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    amp._amp_state.handle._deactivate()
    return list(amp.master_params(optimizer))


for setting in (("O1", parallel.DistributedDataParallel), ("O2", as_views)):
    recomputed, plain = (trained_with(memory, *setting) for memory in ("1GiB", ""))
    assert all(map(torch.equal, recomputed, plain)), setting

mesh = init_device_mesh("cpu", (2,))
for ours, stock in ((FusedAdam, torch.optim.AdamW), (FusedAdagrad, torch.optim.Adagrad)):
    torch.manual_seed(0)
    whole = nn.Parameter(torch.randn(3, 2))  # so the shards differ in size
    shard = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)]))
    pair = stock([whole], 0.1, weight_decay=0.1), ours([shard], 0.1, weight_decay=0.1)
    for is_partial in (False, True, False):
        terms = torch.randn(2, 3, 2)
        whole.grad, grad = terms.sum(0), DTensor.from_local(terms[rank], mesh, [Partial()])
        shard.grad = grad if is_partial else grad.redistribute(mesh, [Shard(0)])
        for optimizer in pair:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(shard.full_tensor(), whole)
with pytest.raises(RuntimeError, match="DTensors"):
    FusedLAMB([shard]).step()

reducer = parallel.Reducer(layer())
reducer.module(x).sum().backward()
reducer.reduce()
assert gradient(reducer) == 2
with pytest.raises(ValueError, match="shared_param"):
    parallel.DistributedDataParallel(layer(), shared_param=True)
with pytest.raises(RuntimeError, match="CPU ranks"):
    parallel.SyncBatchNorm(2)(torch.randn(4, 2))
alone = parallel.create_syncbn_process_group(1)
assert parallel.SyncBatchNorm(2, process_group=alone)(torch.randn(4, 2)).mean().abs() < 1e-5
dist.barrier()
if __name__ == "__main__":
    dist.destroy_process_group()
    print("checked")
