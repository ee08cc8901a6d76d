"""Deferred logits under DDP and FSDP2 give the steps that real ones give.

They share the launch of ranks/test_ddp.py.
"""

import copy
import itertools

import pytest
import sampling
import torch.nn.functional as F
from launching import assert_same_on_all_ranks
from logits.heads import NEVER_WHOLE, Language, policy, shrink, tokens, verdict
from support import relative_error, with_sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def loss_of(logits, ids, summed):
    losses = F.cross_entropy(logits.float().mT, ids, reduction="mean" if summed else "none")
    return losses.square().mean()


def compare(rank, start, set_up, precision, inside, summed):
    found = []
    for defers in (True, False):
        model = copy.deepcopy(start)
        with pytest.MonkeyPatch.context() as patch:
            shrink(patch)
            call, run = set_up(model, policy(precision, defer_logits=defers))
            for seed in range(4):  # two steps of two batches
                ids = tokens(2 * seed + rank)
                if inside:
                    logits, loss = call(ids, lambda x, ids=ids: (x, loss_of(x, ids, summed)))
                else:
                    loss = loss_of(logits := call(ids), ids, summed)
                run.backward(loss)
                if seed % 2:
                    run.step()
            assert verdict(run) == (NEVER_WHOLE if defers else None)
            weights = run.export()
            assert_same_on_all_ranks(weights)
            moved = {name: weights[name] - weight for name, weight in start.state_dict().items()}
            found.append((moved, logits.detach() + 0))
    for ours, real in zip(*found, strict=True):
        assert relative_error(ours, real) < 0.02, (precision, inside, summed)


def under_ddp(rank):
    options = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    for index, (option, inside) in enumerate(sampling.product(options, (True, False))):

        def set_up(model, precision, option=option):
            run = with_sgd(model, precision, lr=0.01)
            return DistributedDataParallel(model, **option), run

        precision = "bf16" if index % 3 else "bf16-mixed"
        compare(rank, Language(tied=True), set_up, precision, inside, summed=index != 1)


def under_fsdp(rank):
    mesh = init_device_mesh("cpu", (2,))
    for index, (own_unit, inside) in enumerate(itertools.product((True, False), repeat=2)):

        def set_up(model, precision, own_unit=own_unit):
            for unit in (*[model.head] * own_unit, model):
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            return model, with_sgd(model, precision, lr=0.01)

        for precision in ("bf16", "bf16-mixed"):
            summed = (precision == "bf16") == (index % 3 == 0)
            compare(rank, Language(tied=not own_unit, bias=True), set_up, precision, inside, summed)
