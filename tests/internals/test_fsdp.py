"""What `internals/fsdp.py` assumes about `fully_shard` and DTensor."""

import pytest
import torch
from torch import nn

from halfstep import internals
from halfstep.internals import fsdp


@pytest.fixture
def shard(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (1,))
    return lambda module, **options: fully_shard(module, mesh=mesh, **options)


def test_a_sharded_weight_is_a_dtensor_around_its_local_part(shard):
    weight = shard(nn.Linear(2, 2)).weight
    assert fsdp.is_dtensor(weight) and not fsdp.is_dtensor(fsdp.local(weight))
    fsdp.local(weight).fill_(3)
    assert weight.full_tensor().tolist() == [[3, 3], [3, 3]]
    assert weight.to_local().data_ptr() in [t.data_ptr() for t in internals.inner_tensors(weight)]


def test_each_unit_lists_its_own_parameters(shard):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    shard(model[0])
    shard(model)
    assert [fsdp.is_unit(each) for each in model.modules()] == [True, True, False]
    assert fsdp.spans_units(model) and not fsdp.spans_units(model[0])
    for unit, layer in ((model, model[1]), (model[0], model[0])):
        (group,) = fsdp.fsdp_groups(unit)
        assert list(map(id, fsdp.sharded_in(group))) == [id(layer.weight)]
    assert fsdp.fsdp_groups(model[1]) == []


def test_its_hooks_can_be_told_from_the_users(shard):
    layer = shard(nn.Linear(2, 2))
    assert layer._forward_hooks and not internals.has_forward_hooks(layer)


def test_forward_computes_with_the_same_gathered_parameters_at_each_call(shard):
    layer, used = nn.Linear(2, 2, bias=False), []
    layer.register_forward_pre_hook(lambda module, _: used.append(id(module.weight)))
    (group,) = fsdp.fsdp_groups(shard(layer))
    assert fsdp.gathered_in(group) == []
    for _ in range(2):
        layer(torch.ones(2)).sum().backward()
    assert used == 2 * list(map(id, fsdp.gathered_in(group)))


def test_it_gathers_from_new_memory_once_it_is_told(shard):
    layer = shard(nn.Linear(2, 2, bias=False))
    layer(torch.ones(2)).sum().backward()
    weight, (group,) = layer.weight, fsdp.fsdp_groups(layer)
    weight._local_tensor.data = torch.full((2, 2), 3.0)
    fsdp.adopt_shard(group, weight)
    assert layer(torch.ones(2)).tolist() == [6, 6]


def test_it_follows_the_parameters_that_a_module_is_given(shard):
    layer = shard(nn.Linear(2, 2, bias=False))
    weight, ones = layer.weight, torch.ones(2)
    expected = weight.full_tensor().sum(1).tolist()
    layer.weight = nn.Parameter(torch.full_like(weight, 3))
    layer.load_state_dict(layer.state_dict())  # which makes FSDP take the new one
    layer.weight = weight
    fsdp.adopt_parameters(layer)
    assert layer(ones).tolist() == expected


def test_a_root_stays_gathered_after_a_forward_pass_until_it_is_resharded(shard):
    model = nn.Sequential(shard(nn.Linear(2, 2)))
    assert not fsdp.has_run(model)
    model(torch.ones(1, 2))
    assert fsdp.has_run(model) and not fsdp.is_dtensor(model[0].weight)
    fsdp.reshard(model)
    assert fsdp.is_dtensor(model[0].weight)


def test_a_policy_can_be_changed_before_the_first_call(shard):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    for undone, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        layer = shard(nn.Linear(2, 2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        undo = fsdp.change_policies(layer, lambda _: MixedPrecisionPolicy())
        assert fsdp.unsupported_fsdp_option(*fsdp.fsdp_groups(layer)) is None
        if undone:
            undo()
        assert layer(torch.ones(1, 2)).dtype is dtype


def test_a_group_shows_the_options_that_we_do_not_serve(shard):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    def refused(**options):
        (group,) = fsdp.fsdp_groups(shard(nn.Linear(2, 2), **options))
        return fsdp.unsupported_fsdp_option(group)

    assert refused() is None
    assert "param_dtype" in refused(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert "Offload" in refused(offload_policy=CPUOffloadPolicy(pin_memory=False))
