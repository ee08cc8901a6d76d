"""Write the pickles that name other classes than those of `write_samples.py` did.

    PYTHONPATH=tests python tests/released/write_later_samples.py

A sample that exists is never written again.
"""

import torch
from released import programs as p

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
