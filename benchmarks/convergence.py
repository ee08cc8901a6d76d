"""Does 16-bit training learn what fp32 does? Held-out loss on real text, relative to stock fp32.

A small transformer is trained from scratch on Python's language reference, at a learning rate of
1e-3. The fp32 result is then fine-tuned on Python source code, at 5e-5. Both rates warm up and
decay linearly to zero. Every set-up gets the same first weights and batches, and is judged in fp32.
"""

import argparse
import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial

import torch
from byte_model import (
    ByteTransformer,
    Corpus,
    language_reference,
    next_byte_loss,
    warm_up_and_decay,
)
from reporting import print_table
from setups import Halfstep, Stock, Trainer
from torch import nn
from workloads import Workload

SetUp = Callable[[Workload], Trainer]

CONTEXT, BATCH_SIZE = 32, 12
BASELINE = "stock fp32"
SET_UPS: dict[str, SetUp] = {
    BASELINE: Stock,
    **{
        f"halfstep {precision}": partial(Halfstep, precision=precision)
        for precision in ("bf16", "fp16", "bf16-mixed", "fp16-mixed")
    },
    **{
        f"halfstep {precision}, compact": partial(Halfstep, precision=precision, state="compact")
        for precision in ("bf16", "fp16")
    },
    "stock, plain bf16 weights": lambda work: Stock(work._replace(model=work.model.bfloat16())),
}


def train(set_up: SetUp, model: nn.Module, corpus: Corpus, steps: int, rate: float) -> nn.Module:
    """Trains a copy of `model`, and returns the result as a plain fp32 model."""
    model = copy.deepcopy(model)
    batches = (corpus.batch(step, BATCH_SIZE) for step in range(steps))
    trainer = set_up(Workload(model, lambda: next_byte_loss(model, next(batches)), blocks=()))
    for step in range(steps):
        trainer.optimizer.param_groups[0]["lr"] = rate * warm_up_and_decay(step, steps)
        trainer.forward_and_backward()
        trainer.update()
    return copy.deepcopy(model).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="for each stage (default: 400)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = ByteTransformer(width=128, depth=2, context=CONTEXT)
    stages = (
        ("From scratch", language_reference(), 1e-3),
        ("Fine-tuned", inspect.getsource(argparse), 5e-5),
    )
    headings, rows = ["Set-up"], {name: [name] for name in SET_UPS}
    for stage, text, rate in stages:
        corpus, trained = Corpus(text, CONTEXT), {}
        for name, set_up in SET_UPS.items():
            print(f"{stage}: {name}", file=sys.stderr)
            trained[name] = train(set_up, model, corpus, steps, rate)
        with torch.no_grad():
            losses = {k: next_byte_loss(m, corpus.held_out).item() for k, m in trained.items()}
        headings += [stage, "To fp32"]
        for name, loss in losses.items():
            rows[name] += [f"{loss:.4f}", f"{loss / losses[BASELINE] - 1:+.2%}"]
        model = trained[BASELINE]
    print_table(headings, rows.values())


if __name__ == "__main__":
    main()
