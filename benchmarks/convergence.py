"""Does 16-bit training learn what fp32 does? Held-out loss on real data, relative to stock fp32.

A small transformer is trained from scratch on Python's language reference, at a learning rate of
1e-3. The fp32 result is then fine-tuned on Python source code, at 5e-5. Both rates warm up and
decay linearly to zero. Every set-up gets the same first weights and batches, and is judged in fp32.

With --muon it is only trained from scratch: the matrices of its layers by Muon at a rate of 0.02,
and the rest by AdamW at 3e-3.

With --layers, an LSTM learns the same reference, and a ResNet learns scikit-learn's handwritten
digits, with noise added so that its loss stays away from zero.
"""

import argparse
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from byte_model import (
    ByteTransformer,
    Corpus,
    generator_for,
    language_reference,
    next_byte_loss,
    warm_up_and_decay,
)
from reporting import print_table
from setups import Halfstep, Stock, Trainer
from torch import Tensor, nn
from workloads import Workload, recurrent_network, residual_network

import halfstep

SetUp = Callable[[Workload], Trainer]
Losses = dict[str, dict[str, float]]  # by task, then by set-up


class Rounded(Stock):
    """The control, which loses small updates as bf16 weights without master weights do.

    It computes in fp32, because a CPU may only emulate bf16.
    """

    @torch.no_grad()
    def update(self) -> None:
        super().update()
        for weight in self._weights:
            weight.copy_(weight.bfloat16())


CONTEXT, BATCH_SIZE = 32, 12
BASELINE = "stock fp32"
LAYER_SET_UPS: dict[str, SetUp] = {
    BASELINE: Stock,
    "halfstep bf16": partial(Halfstep, precision="bf16"),
    "halfstep bf16, compact": partial(Halfstep, precision="bf16", state="compact"),
}
SET_UPS: dict[str, SetUp] = {
    **LAYER_SET_UPS,
    "halfstep bf16-mixed": partial(Halfstep, precision="bf16-mixed"),
    "halfstep fp16": partial(Halfstep, precision="fp16"),
    "stock, weights rounded to bf16": Rounded,
}
MUON_SET_UPS: dict[str, dict[str, str] | None] = {
    BASELINE: None,
    "halfstep bf16": {"precision": "bf16"},
    "halfstep bf16, compact": {"precision": "bf16", "state": "compact"},
    "halfstep fp16, compact": {"precision": "fp16", "state": "compact"},
}


def train(
    set_up: SetUp, model: nn.Module, loss: Callable[..., Tensor], batches: list, rate: float
) -> nn.Module:
    """Trains a copy of `model` on `loss(model, batch)`, and returns it as a plain fp32 model."""
    model, coming = copy.deepcopy(model).train(), iter(batches)
    trainer = set_up(Workload(model, lambda: loss(model, next(coming)), blocks=()))
    for step in range(len(batches)):
        trainer.optimizer.param_groups[0]["lr"] = rate * warm_up_and_decay(step, len(batches))
        trainer.forward_and_backward()
        trainer.update()
    return copy.deepcopy(model).float().eval()


def text_losses(
    set_ups: dict[str, SetUp], model: nn.Module, text: str, rate: float, steps: int, seed: int
) -> tuple[dict[str, float], nn.Module]:
    """Also returns the model that stock fp32 has trained."""
    corpus = Corpus(text, CONTEXT)
    batches = [corpus.batch(step, BATCH_SIZE, seed) for step in range(steps)]
    trained = {k: train(each, model, next_byte_loss, batches, rate) for k, each in set_ups.items()}
    with torch.no_grad():
        losses = {k: next_byte_loss(each, corpus.held_out).item() for k, each in trained.items()}
    return losses, trained[BASELINE]


def transformer_losses(steps: int, seed: int) -> Losses:
    torch.manual_seed(seed)
    model = ByteTransformer(width=128, depth=2, context=CONTEXT)
    scratch, model = text_losses(SET_UPS, model, language_reference(), 1e-3, steps, seed)
    tuned, _ = text_losses(SET_UPS, model, inspect.getsource(argparse), 5e-5, steps, seed)
    return {"From scratch": scratch, "Fine-tuned": tuned}


def digit_losses(steps: int, seed: int) -> dict[str, float]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels, cut = torch.tensor(digits.target), len(images) * 3 // 4

    def noisy(rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        noise = torch.randn(images[rows].shape, generator=generator)
        return images[rows] + 0.4 * noise, labels[rows]

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    held_out = noisy(torch.arange(cut, len(images)), torch.Generator().manual_seed(2**31))
    generators = (generator_for(step, seed) for step in range(steps))
    batches = [noisy(torch.randint(cut, (16,), generator=each), each) for each in generators]
    torch.manual_seed(seed)
    model = residual_network(colours=1, depth=2)
    trained = {k: train(each, model, loss, batches, 1e-3) for k, each in LAYER_SET_UPS.items()}
    with torch.no_grad():
        return {k: loss(each, held_out).item() for k, each in trained.items()}


def layer_losses(steps: int, seed: int) -> Losses:
    torch.manual_seed(seed)
    model = recurrent_network(width=128)
    lstm, _ = text_losses(LAYER_SET_UPS, model, language_reference(), 5e-3, steps, seed)
    return {"LSTM": lstm, "ResNet": digit_losses(steps, seed)}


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
        loss = next_byte_loss(model, corpus.batch(step, BATCH_SIZE, seed))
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


def muon_losses(steps: int, seed: int, width: int = 128) -> Losses:
    losses = {k: muon_loss(each, steps, width, seed=seed) for k, each in MUON_SET_UPS.items()}
    return {"With Muon": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="for each stage (default: 400)")
    others = parser.add_mutually_exclusive_group()
    others.add_argument("--muon", action="store_true", help="Muon beside AdamW")
    others.add_argument("--layers", action="store_true", help="an LSTM and a ResNet")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights and the batches")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    measure = layer_losses if options.layers else transformer_losses
    tasks = (muon_losses if options.muon else measure)(options.steps, options.seed)
    headings, rows = ["Set-up"], {}
    for task, losses in tasks.items():
        headings += [task, "To fp32"]
        for name, loss in losses.items():
            cells = f"{loss:.4f}", f"{loss / losses[BASELINE] - 1:+.2%}"
            rows.setdefault(name, [name]).extend(cells)
    print_table(headings, rows.values())


if __name__ == "__main__":
    main()
