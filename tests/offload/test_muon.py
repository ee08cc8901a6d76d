"""Muon's matrices and momentum can leave, and change no bit by it."""

import pytest
from muon.jobs import optimizers_for
from offload.jobs import Model, lies_in, resident, train
from support import assert_same, prepare


@pytest.mark.parametrize(("precision", "state"), [("bf16", "compact"), ("fp16", "exact")])
def test_it_has_the_bits_of_a_resident_run(folder, precision, state, monkeypatch):
    monkeypatch.setattr("halfstep.offload.streaming._LARGEST", 1 << 16)  # several slices of each
    outcomes = []
    for more in ({}, {"offload": folder}):
        model = Model(width=128, depth=6)
        optimizers = optimizers_for(model, ns_steps=2)
        run = prepare(model, optimizers, precision, state=state, memory="min", clip_norm=1, **more)
        seen = train(run, model, range(2)), train(run, model, [2], batches=2)
        if more:
            weight = model.blocks[1].up.weight
            held = [t for t in optimizers[0].state[weight].values() if getattr(t, "ndim", 0)]
            assert held and all(lies_in(folder, each) for each in (weight, *held))
            assert resident(folder) < sum(each.nbytes for each in model.parameters()) / 2
        outcomes.append((seen, run.state_dict()))
    assert_same(outcomes[1], outcomes[0])
