"""A budget in bytes under `fully_shard`, held against each rank's allocator."""

import re

import pytest
import torch
from launching import Launch, cases_in
from memory.watching import allocator_peak, assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import halfstep

pytestmark = [pytest.mark.slow, pytest.mark.long]
MIB = 2**20


def start(memory, precision="fp32", **sharding):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(8)]
    model = nn.Sequential(nn.Linear(128, 128), *blocks)
    mesh = init_device_mesh("cpu", (2,))
    for block in blocks:
        fully_shard(block, mesh=mesh, **sharding)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, halfstep.prepare(model, optimizer, precision=precision, memory=memory)


def peak_and_weights(memory, calls=1, defer=False, **options):
    runs = []

    def work():
        model, run = start(memory, **options)
        runs.append(run)
        for _ in range(3):
            for call in range(calls):
                loss = model(torch.randn(512, 128)).square().mean()
                model.set_requires_gradient_sync(not defer or call == calls - 1)
                run.backward(loss)
            run.step()

    return allocator_peak(work), runs[0].export()


def assert_holds(budget, **options):
    unbounded, expected = peak_and_weights(None, **options)
    peak, found = peak_and_weights(budget * MIB, **options)
    assert_same(found, expected)
    assert 0.7 * budget < peak / MIB <= budget < unbounded / MIB, (peak / MIB, unbounded / MIB)


def case_plain(rank):
    assert_holds(20)
    assert_holds(15, precision="bf16")


def case_units_that_stay_gathered(rank):
    assert_holds(24, reshard_after_forward=False)


def case_accumulating(rank):
    assert_holds(20, calls=2)
    assert_holds(24, calls=2, defer=True)
    assert_holds(19, calls=3, defer=True, precision="bf16")


def case_one_rank_that_cannot_fit_stops_both_in_the_step(rank):
    model, run = start(14 * MIB if rank else "1GiB")
    run.backward(model(torch.randn(1024, 128)).square().mean())
    with pytest.raises(RuntimeError, match="FSDP gathers" if rank else "Another rank") as caught:
        run.step()
    least = re.search(r"at least ([\d.]+) MiB", str(caught.value))
    assert not rank or 14 < float(least[1]) < 30


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(__file__, 2, tmp_path_factory.mktemp("budgets"))


@pytest.mark.parametrize("case", cases_in(globals()))
def test_each_rank_keeps_its_budget(case, launch):
    launch.check(case)
