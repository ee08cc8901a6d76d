"""Prints how far some work raises this process's resident memory, and what halfstep expects."""

import ctypes
import json
import os
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import halfstep


class Applies(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return self.function(x, self.weight)


def attention(x, weight):
    return F.scaled_dot_product_attention(*[x * weight] * 3).sin()


CASES = {
    "lstm": lambda: (nn.LSTM(128, 128, 2), (64, 64, 128), {}),
    "lstm, wide input": lambda: (nn.LSTM(256, 128), (64, 64, 256), {}),
    "lstm, recomputed": lambda: (nn.LSTM(128, 128, 2), (64, 64, 128), {"memory": "min"}),
    "lstm, bf16": lambda: (nn.LSTM(128, 128, 2), (64, 64, 128), {"precision": "bf16"}),
    "convolution": lambda: (nn.Conv2d(16, 48, 3, padding=1), (32, 16, 32, 32), {}),
    "convolution, bf16": lambda: (
        nn.Conv2d(64, 64, 3, padding=1),
        (64, 64, 32, 32),
        {"precision": "bf16"},
    ),
    "strided": lambda: (nn.Conv2d(32, 16, 3, 2), (64, 32, 32, 32), {}),
    "transposed": lambda: (nn.ConvTranspose2d(32, 16, 2, 2), (64, 32, 16, 16), {}),
    "mask": lambda: (Applies(lambda x, w: (x * w) * (x > 0), 1024), (2048, 1024), {}),
    "softmax": lambda: (Applies(lambda x, w: (x * w).t().softmax(-1), 1024), (2048, 1024), {}),
    "broadcast": lambda: (nn.Linear(16, 1024), (4096, 16), {}),
    "attention": lambda: (Applies(attention, 64), (16, 8, 128, 64), {}),
}


def status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def figures(model, shape, options):
    def closure():
        out = model(torch.ones(shape, requires_grad=True).clone())
        return (out[0] if isinstance(out, tuple) else out).sum()

    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    plan = halfstep.plan(model, closure, optimizer, **{"precision": "fp32"} | options)
    run = halfstep.prepare(model, optimizer, **{"precision": "fp32"} | options)
    for _ in range(2):  # the first loads the kernels
        Path("/proc/self/clear_refs").write_text("5")  # see proc(5)
        before = status("VmRSS") - plan.bytes.weights
        run.backward(closure())
        peak = status("VmHWM") - before
        run.step()
    return peak, plan.peak, run.report().measured_peak


if __name__ == "__main__":
    os.environ["HALFSTEP_ARITHMETIC"] = "wide"  # the same on every CPU
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back at once
    print(json.dumps({name: figures(*case()) for name, case in CASES.items()}))
