"""Train on several ranks, and resume from the last checkpoint.

torchrun --nproc-per-node 2 examples/ranks.py ddp CHECKPOINT
torchrun --nproc-per-node 2 examples/ranks.py fsdp CHECKPOINT
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import halfstep

engine, checkpoint = sys.argv[1], Path(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # each rank keeps its own part of this model under FSDP
blocks = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(2)]
model = nn.Sequential(*blocks).to(device)
if engine == "fsdp":
    mesh = init_device_mesh(device, (ranks,))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
run = halfstep.prepare(model, optimizer, precision="bf16", memory="min", clip_norm=1.0)
if engine == "ddp":
    model = nn.parallel.DistributedDataParallel(model)

start = run.load(checkpoint) if checkpoint.exists() else 0
for step in range(start, start + 40):
    batch = torch.randn(64, 64, generator=torch.Generator().manual_seed(step * ranks + rank))
    loss = nn.functional.mse_loss(model(batch.to(device)), batch.flip(1).to(device))
    run.backward(loss)
    run.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
if engine == "fsdp" or rank == 0:
    run.save(checkpoint, extra=step + 1)
dist.destroy_process_group()
