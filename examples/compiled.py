"""Compile a prepared model into one graph: python examples/compiled.py [BACKEND]

On a CPU the default back end needs a C++ compiler; aot_eager does not.
"""

import sys

import torch
from torch import nn

import halfstep

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(32, 2, 64, dropout=0, norm_first=True) for _ in range(2)]
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
run = halfstep.prepare(model, optimizer, precision="bf16", memory="min")
compiled = torch.compile(model, fullgraph=True, backend=(sys.argv[1:] or ["inductor"])[0])

for step in range(40):
    batch = torch.randn(8, 16, 32)
    loss = nn.functional.mse_loss(compiled(batch), batch.flip(2))
    run.backward(loss)
    run.step()
    print(f"step {step} loss {loss.item():.4f}")
