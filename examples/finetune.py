"""Fine-tune a Hugging Face language model in bf16. Stop it at any time, and it resumes exactly.

Needs transformers. Run it as: python examples/finetune.py OUTPUT_FOLDER
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import halfstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="a folder for the checkpoint and the final model")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--learning-rate", type=float, default=5e-5)
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
text = topics["specialnames"]  # a chapter of Python's manual; put your own text here
windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 64, 64)

optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
scheduler = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
run = halfstep.prepare(model, optimizer, precision="bf16", clip_norm=1.0, scheduler=scheduler)

# The checkpoint has torch's random state too, so the batches and the dropout carry on as well.
args.output.mkdir(parents=True, exist_ok=True)
checkpoint = args.output / "run.pt"
done = run.load(checkpoint)["step"] if checkpoint.exists() else 0

for step in range(done + 1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (4,))]
    loss = model(batch, labels=batch, use_cache=False).loss
    run.backward(loss)
    run.step()
    if step % args.save_every == 0 or step == args.steps:
        run.save(checkpoint, extra={"step": step})
    print(f"step {step}  loss {loss.item():.6f}", flush=True)

run.detach()  # the model is plain fp32 again, with the masters as its weights
model.save_pretrained(args.output / "model")
tokenizer.save_pretrained(args.output / "model")
