"""A program as they were written for apex: amp, DDP, clipping, saving and resuming.

    torchrun --nproc-per-node 2 -m halfstep run examples/apex_style.py run.pt --opt-level O2

Nothing in it mentions halfstep. It learns to tell noisy spiral arms apart. If the checkpoint
exists, it goes on from there.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from apex import amp
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel
from torch import nn

ARMS = 5


def spirals(count, seed, device):
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(ARMS, (count,), generator=generator)
    radius = torch.rand(count, generator=generator) * 3
    angle = radius + arm * 2 * torch.pi / ARMS + torch.randn(count, generator=generator) * 0.35
    points = torch.stack([angle.cos(), angle.sin()], 1) * radius[:, None]
    return points.to(device), arm.to(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--opt-level", default="O1")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)  # DDP gives every rank the first one's weights
    hidden = (nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())
    model = nn.Sequential(*hidden, nn.Linear(64, ARMS)).to(device)
    optimizer = FusedAdam(model.parameters(), lr=3e-3, weight_decay=0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level, verbosity=0)
    model = DistributedDataParallel(model)

    start = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        amp.load_state_dict(saved["amp"])
        start = saved["step"]

    for step in range(start, args.steps):
        points, arms = spirals(128, 1 + step * ranks + rank, device)
        loss = F.cross_entropy(model(points), arms)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    dist.barrier()  # every rank has read the old checkpoint
    if rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        end = max(start, args.steps)
        torch.save({**state, "amp": amp.state_dict(), "step": end}, args.checkpoint)
        with torch.no_grad():
            points, arms = spirals(4096, 0, device)
            loss = F.cross_entropy(model(points), arms).item()
        print(f"{args.opt_level}: steps {start} to {end}, validation loss {loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
