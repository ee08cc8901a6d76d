"""Muon's cases, for the launch of `tests/ranks/test_ddp.py`."""

import pytest
import torch
import torch.distributed as dist
from launching import assert_same_on_all_ranks
from muon.jobs import optimizers_for, start, train
from problem import Net, movement, own_loss
from support import prepare, relative_error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from halfstep.run.api import engine_of


def under_ddp(rank):
    for precision, state in (("bf16", "compact"), ("fp32", "exact")):
        run, model, _ = start(precision, rank, state=state)
        wrapped = DistributedDataParallel(model)
        for seed in range(3):
            run.backward(own_loss(wrapped, seed))
            assert run.step().applied
        assert_same_on_all_ranks((run.export(), run.state_dict()["optimizers"]))
    alone, model, _ = start("fp32")
    train(alone, model, range(3))
    assert relative_error(movement(run.export()), movement(alone.export())) < 0.1


def under_fsdp(rank):
    """A part of a matrix has other singular vectors than the whole."""
    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    muon, adamw = optimizers_for(model)
    with pytest.raises(TypeError, match="Muon may need whole parameters"):
        prepare(model, [muon, adamw])
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    engine = engine_of(run := prepare(model, adamw))
    with pytest.raises(TypeError, match="Muon may need whole parameters"):
        engine.add_optimizer(muon)  # as a trainer does
    assert [bound.optimizer for bound in engine_of(run).optimizers] == [adamw]
