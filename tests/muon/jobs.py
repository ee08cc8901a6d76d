"""Muon beside AdamW on a small model, and Muon's definition in fp64."""

import torch
from problem import Net, joined_loss
from support import prepare
from torch.optim import AdamW, Muon


def optimizers_for(model, kind=Muon, **settings):
    """Muon for the matrices of the blocks, and AdamW for the rest."""
    named = dict(model.named_parameters())
    hidden = [named.pop(name) for name in list(named) if "blocks" in name and named[name].ndim == 2]
    return [kind(hidden, **{"lr": 0.01, **settings}), AdamW(named.values(), lr=1e-3)]


def start(precision="bf16", seed=0, **options):
    model = Net(seed)
    optimizers = optimizers_for(model)
    return prepare(model, optimizers, precision, clip_norm=0.5, **options), model, optimizers[0]


def train(run, model, seeds):
    for seed in seeds:
        run.backward(joined_loss(model, seed))
        assert run.step().applied


def train_stock(model, optimizers, seeds):
    for seed in seeds:
        joined_loss(model, seed).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def in_fp64(
    weight, grads, lr, weight_decay=0.1, momentum=0.95, nesterov=True, eps=1e-7, ns_steps=5,
    ns_coefficients=(3.4445, -4.775, 2.0315), adjust_lr_fn=None,
):  # fmt: skip
    """The weight and the momentum. The iteration is a polynomial of each singular value."""
    weight, mean, (a, b, c) = weight.double(), 0, ns_coefficients
    rows, columns = weight.shape
    factor = max(1, rows / columns) ** 0.5
    if adjust_lr_fn == "match_rms_adamw":
        factor = max(rows, columns) ** 0.5 / 5
    for grad in grads.double():
        mean = momentum * mean + (1 - momentum) * grad
        ahead = momentum * mean + (1 - momentum) * grad if nesterov else mean
        left, values, right = torch.linalg.svd(ahead, full_matrices=False)
        values = values / max(values.norm(), eps)
        for _ in range(ns_steps):
            values = a * values + b * values**3 + c * values**5
        weight = weight - lr * (weight_decay * weight + factor * (left * values) @ right)
    return weight, mean
