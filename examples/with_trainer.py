"""Train LoRA adapters with the Hugging Face Trainer: python examples/with_trainer.py FOLDER"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

from halfstep.integrations.transformers import prepare_trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="for the checkpoint and the adapter")
args = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=0.1, **sizes)
base = AutoModelForCausalLM.from_config(config)  # or from_pretrained(...)
model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
counting = [(torch.arange(16) + start) % 32 for start in range(32)]

arguments = TrainingArguments(
    args.folder, max_steps=30, learning_rate=1e-2, logging_steps=10, dataloader_pin_memory=False
)
data = [{"input_ids": row, "labels": row} for row in counting]
trainer = Trainer(model, arguments, train_dataset=data)
prepare_trainer(trainer, precision="bf16", memory="min")
trainer.train()
trainer.save_model()
for entry in trainer.state.log_history[:-1]:
    print(f"step {entry['step']} loss {entry['loss']:.4f}")
