"""The finders of Accelerate, transformers and Lightning back off from a budget, and train on."""

import lightning
import pytest
import torch
from accelerate.utils import find_executable_batch_size
from lightning.pytorch.tuner import Tuner
from support import Calls, assert_same
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import halfstep
from halfstep.integrations.lightning import TrainerPrecision
from halfstep.integrations.transformers import prepare_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
BUDGET = {"precision": "fp32", "memory": "1MB"}  # room for a batch of 32, but not of 128
ROWS = torch.linspace(-1, 1, 256 * 16 * 16).view(256, 16, 16)


def network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2)]
    return Calls(lambda m, x: m.blocks(x).square().mean(), blocks=nn.Sequential(*blocks))


@pytest.mark.parametrize("by_closure", [False, True])
def test_accelerate(by_closure):
    def weights(search, **options):
        model = network()
        run = halfstep.prepare(model, torch.optim.AdamW(model.parameters()), **options)

        def attempt(size):
            for _ in range(2):
                closure = lambda: run.backward(model(ROWS[:size]))  # noqa: E731
                run.step(closure if by_closure else closure())
            return size

        return search(attempt), run.export()

    sizes = iter([32, 16])
    found = weights(lambda f: find_executable_batch_size(f, 128, lambda: next(sizes))(), **BUDGET)
    assert_same(found, weights(lambda attempt: attempt(32), precision="fp32"))


def test_the_transformers_trainer(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            return {"loss": self.network(x)}

    def train(size, **options):
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=size,
            auto_find_batch_size="memory" in options,
            max_steps=2,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(Model(), arguments, train_dataset=[{"x": ROWS[0]}] * 256)
        run = prepare_trainer(trainer, **options)
        trainer.train()
        return trainer.state.train_batch_size, run.export()

    size, weights = train(72, **BUDGET)
    assert 32 <= size < 72
    assert_same(weights, train(size, precision="fp32")[1])


def test_lightnings_tuner(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.batch_size = network(), 32

        def training_step(self, rows):
            return self.network(rows)

        def train_dataloader(self):
            return DataLoader(ROWS, self.batch_size)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def trainer(**options):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        return lightning.Trainer(
            accelerator="cpu",
            plugins=[TrainerPrecision(**options)],
            max_steps=2,
            default_root_dir=tmp_path,
            **dict.fromkeys(quiet, False),
        )

    tuned, plain, loop = Module(), Module(), trainer(**BUDGET)
    plain.batch_size = Tuner(loop).scale_batch_size(tuned, init_val=32, steps_per_trial=1)
    assert 32 <= plain.batch_size < 128
    loop.fit(tuned)
    trainer(precision="fp32").fit(plain)
    assert_same(tuned.state_dict(), plain.state_dict())
