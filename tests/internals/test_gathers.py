"""What `internals/gathers.py` assumes about `fully_shard`."""

import torch
from torch import nn

from halfstep.internals import fsdp, gathers


def test_a_group_shows_what_it_holds_on_to(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, model = init_device_mesh("cpu", (1,)), nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    fully_shard(model[0], mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
    fully_shard(model[1], mesh=mesh)
    fully_shard(model[2], mesh=mesh, reshard_after_forward=False)
    units = [*model[:3], fully_shard(model, mesh=mesh)]
    groups = [group for unit in units for group in fsdp.fsdp_groups(unit)]
    assert list(map(gathers.reduction_dtype, groups)) == [torch.float64, None, None, None]

    loss = model(torch.ones(1, 2)).sum()
    whole = [not fsdp.is_dtensor(layer.weight) for layer in model]
    assert list(map(gathers.stays_gathered, groups)) == whole == [False, False, True, True]
    assert not any(map(gathers.defers_reduction, groups))
    model.set_requires_gradient_sync(False)
    assert all(map(gathers.defers_reduction, groups))
    loss.backward()
    model.set_requires_gradient_sync(True)
    assert all(map(gathers.defers_reduction, groups))
    model(torch.ones(1, 2)).sum().backward()
    assert not any(map(gathers.defers_reduction, groups))

    model[0].set_modules_to_forward_prefetch([model[1], model[2]])
    assert [gathers.prefetched_by(unit) for unit in units[:2]] == [2, 1]
