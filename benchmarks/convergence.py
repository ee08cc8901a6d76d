"""Does 16-bit training learn what fp32 does? Held-out loss on real text, relative to stock fp32.

A small transformer is trained from scratch on Python's language reference, at a learning rate of
1e-3. The fp32 result is then fine-tuned on Python source code, at 5e-5. Both rates warm up and
decay linearly to zero. Every set-up gets the same first weights and batches, and is judged in fp32.
"""

import argparse
import copy
import inspect
import sys
from functools import partial

import torch
from reporting import print_table
from torch import nn

from halfstep.cli.language import ByteTransformer, Corpus, warm_up_and_decay
from halfstep.cli.text import default_text
from halfstep.cli.trainers import HalfstepTrainer, SetUp, StockTrainer, Trainer, held_out_loss

CONTEXT, BATCH_SIZE = 32, 12
BASELINE = "stock fp32"
SET_UPS: dict[str, SetUp] = {
    BASELINE: StockTrainer,
    **{
        f"halfstep {precision}": partial(HalfstepTrainer, precision=precision)
        for precision in ("bf16", "fp16", "bf16-mixed", "fp16-mixed")
    },
    **{
        f"halfstep {precision}, compact": partial(
            HalfstepTrainer, precision=precision, state="compact"
        )
        for precision in ("bf16", "fp16")
    },
    "stock, plain bf16 weights": lambda model: StockTrainer(model.bfloat16()),
}


def train(set_up: SetUp, model: nn.Module, corpus: Corpus, steps: int, rate: float) -> Trainer:
    trainer = set_up(copy.deepcopy(model))
    for step in range(steps):
        trainer.step(corpus.batch(step, BATCH_SIZE), rate * warm_up_and_decay(step, steps))
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="for each stage (default: 400)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = ByteTransformer(width=128, depth=2, context=CONTEXT)
    stages = (
        ("From scratch", default_text(), 1e-3),
        ("Fine-tuned", inspect.getsource(argparse), 5e-5),
    )
    headings, rows = ["Set-up"], {name: [name] for name in SET_UPS}
    for stage, text, rate in stages:
        corpus, trainers = Corpus(text, CONTEXT), {}
        for name, set_up in SET_UPS.items():
            print(f"{stage}: {name}", file=sys.stderr)
            trainers[name] = train(set_up, model, corpus, steps, rate)
        losses = {name: held_out_loss(each, corpus.held_out) for name, each in trainers.items()}
        headings += [stage, "To fp32"]
        for name, loss in losses.items():
            rows[name] += [f"{loss:.4f}", f"{loss / losses[BASELINE] - 1:+.2%}"]
        model = trainers[BASELINE].model
    print_table(headings, rows.values())


if __name__ == "__main__":
    main()
