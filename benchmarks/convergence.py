"""Does 16-bit training learn what fp32 does? Held-out loss on real text, relative to stock fp32.

A small transformer is trained from scratch on Python's language reference, at a learning rate of
1e-3. The fp32 result is then fine-tuned on Python source code, at 5e-5. Both rates warm up and
decay linearly to zero. Every set-up gets the same first weights and batches, and is judged in fp32.

With --muon it is only trained from scratch: the matrices of its layers by Muon at a rate of 0.02,
and the rest by AdamW at 3e-3.
"""

import argparse
import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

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

import halfstep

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
MUON_SET_UPS: dict[str, dict[str, str] | None] = {
    BASELINE: None,
    "halfstep bf16": {"precision": "bf16"},
    "halfstep bf16, compact": {"precision": "bf16", "state": "compact"},
    "halfstep fp16, compact": {"precision": "fp16", "state": "compact"},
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


def muon_loss(
    options: dict[str, Any] | None, steps: int, width: int = 128, depth: int = 2, seed: int = 0
) -> float:
    """The held-out loss after training. `options` go to `prepare`, and None means stock."""
    torch.manual_seed(seed)
    model, corpus = ByteTransformer(width, depth, CONTEXT), Corpus(language_reference(), CONTEXT)
    matrices = dict.fromkeys(weight for weight in model.layers.parameters() if weight.ndim == 2)
    rest = [weight for weight in model.parameters() if weight not in matrices]
    optimizers = [torch.optim.Muon(list(matrices), lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]
    factor = partial(warm_up_and_decay, steps=steps)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    if options is not None:
        run = halfstep.prepare(model, optimizers, scheduler=schedulers, clip_norm=1.0, **options)
    for step in range(steps):
        loss = next_byte_loss(model, corpus.batch(step, BATCH_SIZE))
        if options is None:
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for each in (*optimizers, *schedulers):
                each.step()
            model.zero_grad()
        else:
            run.backward(loss)
            run.step()
    with torch.no_grad():
        return next_byte_loss(copy.deepcopy(model).float(), corpus.held_out).item()


def compare_muon(steps: int, seed: int) -> None:
    losses = {}
    for name, options in MUON_SET_UPS.items():
        print(f"Muon: {name}", file=sys.stderr)
        losses[name] = muon_loss(options, steps, seed=seed)
    rows = [(k, f"{loss:.4f}", f"{loss / losses[BASELINE] - 1:+.2%}") for k, loss in losses.items()]
    print_table(("Set-up", "With Muon", "To fp32"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="for each stage (default: 400)")
    parser.add_argument("--muon", action="store_true", help="Muon beside AdamW")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    options = parser.parse_args()
    if (steps := options.steps) < 1:
        parser.error("--steps must be at least 1")
    if options.muon:
        return compare_muon(steps, options.seed)

    torch.manual_seed(options.seed)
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
