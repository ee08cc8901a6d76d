"""What `internals/ddp.py` assumes about `DistributedDataParallel`."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from halfstep.internals import ddp

pytestmark = pytest.mark.usefixtures("one_rank")


def test_it_names_itself_during_its_forward():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *_: seen.append(ddp.active_ddp()))
    wrapper = DistributedDataParallel(layer)
    wrapper(torch.ones(2))
    layer(torch.ones(2))
    assert seen == [wrapper, None]


def test_it_lists_the_delayed_parameters_apart_and_leaves_out_the_ignored():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    wrapper = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("0.weight", model[0].weight)],
        param_to_hook_all_reduce=model[0].weight,
    )
    assert list(map(id, ddp.replicated_by(wrapper))) == [id(model[1].weight), id(model[0].weight)]


def test_its_log_names_the_dtypes_that_it_was_built_for():
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for built in dtypes:
        wrapper = DistributedDataParallel(nn.Linear(2, 2, dtype=built))
        wrapper.module.double()
        assert [each for each in dtypes if ddp.was_built_for(wrapper, each)] == [built]


def test_a_join_shows_in_its_configuration():
    wrapper = DistributedDataParallel(nn.Linear(2, 2))
    assert not ddp.is_joining(wrapper)
    Join([wrapper])
    assert ddp.is_joining(wrapper)


def test_its_reducer_can_be_driven_without_its_forward():
    layer, reduced = nn.Linear(2, 2), []
    wrapper = DistributedDataParallel(layer)

    def reduce(_, bucket):
        reduced[-1] = True
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    wrapper.register_comm_hook(None, reduce)
    expect, stop = ddp.expect_backward, ddp.stop_reducing
    for calls in ([], [expect], [expect], [], [expect, stop]):
        reduced.append(False)
        for call in calls:
            call(wrapper)
        layer(torch.ones(2)).sum().backward()
    assert reduced == [False, True, True, False, False]
