"""Write what names other classes, or has other keys, than the samples of `write_samples.py`.

    PYTHONPATH=tests python tests/released/write_later_samples.py

A sample that exists is never written again.
"""

import tempfile

import numpy as np
import torch
from launching import Launch
from released import programs as p
from released import sharded

import halfstep
from halfstep.integrations.lightning import TrainerPrecision


def save(name, value):
    if not (path := p.DATA / f"{name}.pt").exists():
        torch.save(value, path)


if __name__ == "__main__":
    save("later_recomputed", halfstep.recompute(p.net()))
    model = halfstep.recompute(p.net())
    with p.amp_initialized(model, p.sgd(model), opt_level="O2"):
        save("apex_later_o2_recomputed", model)
    model = p.linear()
    optimizer = p.OWN["adamw"][0](model, state="exact")
    p.plain_steps(model, optimizer, p.BEFORE)
    save("later_adamw", (model, optimizer))
    options = {"memory": "min", "clip_norm": 0.5}
    save("later_trainer_precision", TrainerPrecision("fp16", scaler=p.scaler(), **options))
    if not (path := p.DATA / "later_run.pt").exists():
        run, pair = p.with_teacher()
        pair["teacher"].weight.data.mul_(1.01)
        run.export()  # notices that, and moves the teacher to fp32
        pair["teacher"].weight.data.copy_(p.wave(4, 8, phase=9))
        run.save(path, extra={"random": np.random.RandomState(3).get_state()})
    if not (path := p.DATA / "run_without_base.pt").exists():
        run, pair = p.with_teacher()
        pair["student"].load_state_dict({"weight": p.wave(4, 8, phase=9)}, strict=False)
        run.save(path, extra=2, frozen=False)
    if not (path := p.DATA / "run_with_average.pt").exists():
        run, pair = p.with_teacher()
        run.average(lambda step: step / (step + 1))
        for batch in p.BEFORE:
            run.backward(p.exact_loss(pair["student"], batch))
            run.step()
        run.save(path, frozen=False)
    if not (path := p.DATA / "trainer_checkpoint_with_extras.pt").exists():
        p.fit(TrainerPrecision("bf16"), 4, save_to=path, task=p.WithSpare(9))
    if not sharded.ONE_FILE.exists():
        with tempfile.TemporaryDirectory() as folder:
            Launch(sharded.__file__, 2, folder, "write_").check("write_samples")
