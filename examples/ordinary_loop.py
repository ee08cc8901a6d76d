"""An ordinary GradScaler loop, in the style of nanoGPT, in which two lines are halfstep's.

It trains a small GPT on Python's manual, and resumes if CHECKPOINT exists.

python examples/ordinary_loop.py CHECKPOINT
torchrun --nproc-per-node 2 examples/ordinary_loop.py CHECKPOINT
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import halfstep

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--stop-at", type=int, help="end early, to be resumed")
parser.add_argument("--micro-batches", type=int, default=4, help="in a step, over all ranks")
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
CONTEXT, BATCH, DEPTH, HEADS, RATE = 64, 4, 2, 4, 2e-3

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype, ddp = getattr(torch, args.dtype), "RANK" in os.environ
if ddp:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if ddp else (0, 1)
if args.micro_batches % ranks:
    parser.error(f"--micro-batches must be a multiple of the {ranks} ranks")
accumulation = args.micro_batches // ranks

text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
data = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def get_batch(number):
    generator = torch.Generator().manual_seed(number)
    starts = torch.randint(len(data) - CONTEXT, (BATCH, 1), generator=generator)
    rows = data[starts + torch.arange(CONTEXT + 1)].to(device)
    return rows[:, :-1], rows[:, 1:]


def get_lr(step):
    """A warm-up, then a cosine down to a tenth."""
    warm_up = min(1, 10 * (step + 1) / args.steps)
    return RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(DEPTH)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128, bias=False)
        self.head.weight = self.tokens.weight
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, inputs, targets):
        x = self.tokens(inputs) + self.places(torch.arange(inputs.shape[1], device=inputs.device))
        logits = self.head(self.norm(self.blocks(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


torch.manual_seed(0)
model = raw_model = GPT(args.width).to(device)
groups = [
    {"params": [w for w in model.parameters() if w.ndim == 2], "weight_decay": 0.1},
    {"params": [w for w in model.parameters() if w.ndim < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))

# These two take the place of: scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)
run = halfstep.prepare(model, optimizer, precision=dtype)
scaler = run.scaler

start = 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    start, saved = saved["step"], None
if args.compile:
    model = torch.compile(model)
if ddp:
    model = nn.parallel.DistributedDataParallel(model)
autocast = torch.autocast(device, dtype, enabled=dtype is not torch.float32)

stop = args.stop_at or args.steps
for step in range(start, stop):
    for group in optimizer.param_groups:
        group["lr"] = get_lr(step)
    for micro_step in range(accumulation):
        if ddp:
            model.require_backward_grad_sync = micro_step == accumulation - 1
        with autocast:
            logits, loss = model(*get_batch((step * accumulation + micro_step) * ranks + rank))
            loss = loss / accumulation
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

    if rank == 0 and step % 10 == 0:
        print(f"step {step} loss {loss.item() * accumulation:.4f} norm {norm.item():.3f}")
    if rank == 0 and ((step + 1) % 100 == 0 or step + 1 == stop):
        parts = {"model": raw_model, "optimizer": optimizer, "scaler": scaler}
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**saved, "step": step + 1}, args.checkpoint)

if rank == 0:
    with torch.no_grad(), autocast:
        losses = [raw_model.eval()(*get_batch(-1 - number))[1] for number in range(20)]
    print(f"final loss {torch.stack(losses).mean().item():.4f}")
if ddp:
    dist.destroy_process_group()
