"""Accelerate places, wraps and accumulates; halfstep steps: python examples/with_accelerate.py"""

import torch
from accelerate import Accelerator
from torch import nn

import halfstep

accelerator = Accelerator(mixed_precision="no", gradient_accumulation_steps=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(accelerator.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
run = halfstep.prepare(model, optimizer, precision="bf16", clip_norm=1.0)
loader = torch.utils.data.DataLoader(torch.randn(80 * 32, 64), batch_size=32)
model, loader = accelerator.prepare(model, loader)  # not the optimizer

for step, batch in enumerate(loader):
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(batch), batch.flip(1))
        run.backward(loss / accelerator.gradient_accumulation_steps)
    if accelerator.sync_gradients:
        run.step()
        accelerator.print(f"step {step // 2} loss {loss.item():.4f}")
