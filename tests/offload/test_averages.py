"""A moving average waits with the masters, and has the bits of one that stays in memory."""

from functools import partial

import pytest
import torch
from averaging import snapshot
from offload.jobs import (
    MIB,
    Model,
    assert_like_resident,
    from_file,
    lies_in,
    loss_of,
    mapped,
    resident,
    start,
    train,
)
from support import assert_same

from halfstep.run.api import engine_of


@pytest.mark.parametrize(("precision", "state"), [("bf16", "compact"), ("bf16-mixed", "exact")])
def test_it_has_the_same_bits_and_comes_back_at_the_end(folder, tmp_path, precision, state):
    averages = []

    def job(run, model):
        averages.append(average := run.average(0.9))
        train(run, model, range(2))
        run.save(tmp_path / "run.pt")
        train(run, model, [5])
        run.load(tmp_path / "run.pt")
        return train(run, model, [2]), loss_of(average, 0)

    make = partial(Model, depth=2, words=2000, tie="call")
    run, _ = assert_like_resident(folder, job, make, precision, state=state)
    assert lies_in(folder, averages[1].blocks[0].up.weight)
    run.detach()
    assert not mapped(folder)
    assert_same(*map(snapshot, averages))


def test_a_budget_that_was_enough_makes_room_for_it(folder):
    run = start(model := Model(width=256, depth=12), memory="48MiB", offload=folder)
    train(run, model)
    assert not mapped(folder)
    run.average(0.9)
    train(run, model)
    report = run.report()
    assert report.offloaded.state > report.bytes.averages / 4 and report.measured_peak <= 48 * MIB
    assert "moments and averages" in str(report)


def test_neither_a_step_nor_a_call_leaves_it_in_memory(folder):
    run, held = start(model := Model(width=1024, depth=6), state="compact", offload=folder), []
    average = run.average(0.9)
    held.append(resident(folder))
    train(run, model, [0], tokens=2)
    held.append(resident(folder))
    for block in average.blocks:
        block.register_forward_hook(lambda *_: held.append(resident(folder)))
    loss_of(average, 0, tokens=2)
    assert len(held) == 8 and max(held) < 24 * MIB < run.report().bytes.averages / 4, held


def test_a_base_stays_in_its_checkpoint(folder, tmp_path):
    model = from_file(path := tmp_path / "base.safetensors", trained=["head"], depth=2)
    run = start(model, offload=folder)
    average = run.average(0.0)
    train(run, model)
    assert lies_in(path, average.blocks[0].up.weight) and engine_of(run).offload.placement.away
    with torch.no_grad():
        assert_same(loss_of(average, 0), loss_of(model.eval(), 0))
