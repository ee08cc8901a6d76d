"""Does compact state fine-tune distilgpt2 as fp32 does? Needs transformers.

The text is Python's language reference, and the loss is taken in fp32 on parts that training never
sees. The learning rate of 1e-4 warms up and decays linearly to zero. Every set-up gets the same
batches, and dropout is off.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from byte_model import warm_up_and_decay
from reporting import print_table
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfstep

NAME, CONTEXT, BATCH_SIZE, RATE = "distilbert/distilgpt2", 32, 2, 1e-4
UNFINISHED = 3  # the exit status


class Stock:
    """Stock PyTorch in fp32, with fused AdamW."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), fused=True)

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path: Path, step: int) -> None:
        torch.save((self.model.state_dict(), self.optimizer.state_dict(), step), path)

    def load(self, path: Path) -> int:
        weights, state, step = torch.load(path)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        return step

    def detach(self) -> None:
        pass


class Compact:
    """halfstep in bf16, with compact optimizer state."""

    def __init__(self, model: nn.Module) -> None:
        self.optimizer = torch.optim.AdamW(model.parameters())
        self._run = halfstep.prepare(model, self.optimizer, state="compact", clip_norm=1.0)
        self.save, self.load, self.detach = self._run.save, self._run.load, self._run.detach

    def step(self, loss: Tensor) -> None:
        self._run.backward(loss)
        self._run.step()


def windows(seed: int) -> tuple[Tensor, Tensor]:
    """To train on, and held out. Topics repeat each other, so each paragraph is kept once."""
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    encoded = AutoTokenizer.from_pretrained(NAME)([f"{p}\n" for p in paragraphs], verbose=False)
    ids = torch.tensor([token for paragraph in encoded["input_ids"] for token in paragraph])
    cut = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    cut = cut[torch.randperm(len(cut), generator=torch.Generator().manual_seed(0))]
    order = torch.randperm(len(cut) - 96, generator=torch.Generator().manual_seed(seed))
    return cut[96:][order], cut[:96]


def held_out_loss(set_up: type | None, steps: int, seed: int, file: Path, deadline: float) -> float:
    result = file.with_suffix(".loss")
    if result.exists():
        return float(result.read_text())
    training, held_out = windows(seed)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    if set_up is not None:
        trainer = set_up(model)
        for step in range(trainer.load(file) if file.exists() else 0, steps):
            batch = training[(torch.arange(BATCH_SIZE) + step * BATCH_SIZE) % len(training)]
            trainer.optimizer.param_groups[0]["lr"] = RATE * warm_up_and_decay(step, steps)
            trainer.step(model(batch, labels=batch, use_cache=False).loss)
            if time.monotonic() > deadline:
                trainer.save(file, step + 1)
                print(f"{file.stem}: stopped after step {step + 1}", file=sys.stderr)
                sys.exit(UNFINISHED)
        trainer.detach()
    with torch.no_grad():
        losses = [model(batch, labels=batch).loss for batch in held_out.split(16)]
    result.write_text(str(torch.stack(losses).mean().item()))
    file.unlink(missing_ok=True)
    return float(result.read_text())


def compare(
    steps: int, seed: int, folder: Path = Path(), deadline: float = torch.inf
) -> dict[str, dict[str, float]]:
    set_ups = {"stock fp32": Stock, "halfstep bf16, compact": Compact, "not tuned": None}
    losses = {
        name: held_out_loss(kind, steps, seed, folder / f"{name} {steps} {seed}.pt", deadline)
        for name, kind in set_ups.items()
    }
    return {"distilgpt2": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the order of the batches")
    parser.add_argument("--folder", type=Path, help="keep progress here, and go on from it")
    parser.add_argument(
        "--seconds", type=float, default=torch.inf, help="stop early (needs --folder)"
    )
    options = parser.parse_args()
    if options.steps < 1 or (options.folder is None and options.seconds < torch.inf):
        parser.error("--steps must be at least 1, and --seconds needs --folder")
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (losses,) = compare(options.steps, options.seed, folder, deadline).values()
    base = losses["stock fp32"]
    rows = [(name, f"{loss:.4f}", f"{loss / base - 1:+.2%}") for name, loss in losses.items()]
    print_table(("Set-up", "Held-out loss", "Against fp32"), rows)


if __name__ == "__main__":
    main()
