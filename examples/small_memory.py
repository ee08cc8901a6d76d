"""Fine-tune every weight of SmolLM2-135M on a text file, in 256 MiB beyond what Python takes.

What does not fit waits on the disk. Stop it at any time: the same command resumes exactly.
Needs transformers and Linux. Run it as: python examples/small_memory.py TEXT_FILE OUTPUT_FOLDER
"""

import argparse
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import halfstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a text file in UTF-8")
parser.add_argument("output", type=Path, help="a folder on a disk, with 3 GB free")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
parser.add_argument("--memory", default="256MiB")
parser.add_argument("--tokens", type=int, default=192, help="in a step")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--learning-rate", type=float, default=1e-4)
args = parser.parse_args()
if min(args.tokens - 1, args.steps, args.save_every) < 1:
    parser.error("--steps and --save-every must be at least 1, and --tokens at least 2")
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"{args.text} cannot be read as UTF-8 text: {error}")

# In pieces, since a tokenizer takes a hundred times the memory of its text.
tokenizer = AutoTokenizer.from_pretrained(args.model)
pieces = (text[start : start + 50_000] for start in range(0, len(text) + 1, 50_000))
encoded = (tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in pieces)
ids = torch.cat([torch.tensor(each, dtype=torch.int32) for each in encoded])
if len(ids) < args.tokens:
    parser.error(f"{args.text} has only {len(ids)} tokens. Give a longer text, or fewer --tokens")
windows = ids.unfold(0, args.tokens, 1)

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(args.model).train()  # this only maps the weights' file
optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
scheduler = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
run = halfstep.prepare(
    model,
    optimizer,
    precision="bf16",
    state="compact",
    memory=args.memory,
    offload=args.output,
    clip_norm=1.0,
    scheduler=scheduler,
)

# The checkpoint has torch's random state too, so the batches carry on as well.
checkpoint = args.output / "run.pt"
done = run.load(checkpoint)["step"] if checkpoint.exists() else 0

with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
    task = bar.add_task("", total=args.steps, completed=done)
    for step in range(done + 1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (1,))].long()
        loss = model(batch, labels=batch, use_cache=False).loss
        run.backward(loss)
        run.step()
        bar.update(task, completed=step, description=f"loss {loss.item():.3f}")
        if step % args.save_every == 0 or step == args.steps:
            run.save(checkpoint, extra={"step": step})
            print(f"step {step}  loss {loss.item():.6f}  saved", flush=True)

run.export(args.output / "model", dtype=torch.bfloat16)
tokenizer.save_pretrained(args.output / "model")
print(f"The model is in {args.output / 'model'}, for from_pretrained.")
