"""Budgets, deferred logits and other optimizers under the trainers."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from language import BATCH, gpt, loss_on, texts
from logits.heads import Language, policy, tokens
from memory.watching import allocator_peak
from support import assert_same, relative_error, tolerance
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import halfstep
from halfstep.integrations.lightning import FabricPrecision, TrainerPrecision
from halfstep.integrations.transformers import prepare_trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::bitsandbytes"),
]
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Module(lightning.LightningModule):
    def __init__(self, model, loss, make):
        super().__init__()
        self.model, self.loss, self.make = model, loss, make

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(self.model, batch))

    def configure_optimizers(self):
        return self.make(self.parameters())


def by_lightning(model, loss, make, batches, **options):
    """Steps of two batches, and a validation. Without options, halfstep has no part in it."""
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0}
    plugins = [TrainerPrecision(**options)] if options else []
    loop = lightning.Trainer(
        accelerator="cpu", plugins=plugins, max_epochs=1, **settings, **dict.fromkeys(QUIET, False)
    )
    loop.fit(Module(model, loss, make), DataLoader(batches, None), DataLoader(batches[:1], None))
    return loop.callback_metrics["loss"].item()


def by_fabric(model, loss, make, batches, **options):
    plugins = [FabricPrecision(**options)] if options else []
    fabric = lightning.Fabric(accelerator="cpu", plugins=plugins)
    wrapped, optimizer = fabric.setup(model, make(model.parameters()))
    for index, batch in enumerate(batches):
        fabric.backward(loss(wrapped, batch) / 2)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        value = loss(wrapped, batches[0]).item()
    fabric.strategy.precision.teardown()
    return value


def hugging_face(folder, model, rows, size, **settings):
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "no", **sizes, **settings}
    arguments = TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, num_train_epochs=1, **settings
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:size])


@pytest.mark.parametrize(
    "loop", [by_lightning, pytest.param(by_fabric, marks=pytest.mark.long), "Trainer"]
)
def test_a_budget_holds_is_used_and_changes_no_bit(loop, tmp_path):
    def measured(memory):
        model, rows = gpt(dropout=0.1), texts(6 * 24)

        def work():
            if loop != "Trainer":
                batches = rows.split(24)
                loop(model, loss_on, torch.optim.AdamW, batches, precision="bf16", memory=memory)
                return
            trainer = hugging_face(tmp_path, model, rows, 24, eval_strategy="epoch")
            run = prepare_trainer(trainer, precision="bf16", memory=memory)
            trainer.train()
            run.detach()

        return allocator_peak(work), model.state_dict()

    (least, _), (most, expected) = measured("min"), measured(None)
    budget = (least + 2 * most) // 3
    peak, found = measured(budget)
    assert 1.05 * least < peak <= budget < 0.95 * most
    assert_same(found, expected)


@pytest.mark.parametrize(("loop", "precision"), [(by_lightning, "bf16"), (by_fabric, "bf16-mixed")])
def test_logits_are_deferred_under_lightning(loop, precision):
    classes, batches = 4096, [tokens(seed, (8, 257), 4096) for seed in range(4)]

    def loss(model, ids):
        return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    def trained(**options):
        torch.manual_seed(0)
        model, found = Language(tied=True, classes=classes), []
        start = {name: weight.clone() for name, weight in model.state_dict().items()}
        arguments = model, loss, lambda weights: torch.optim.SGD(weights, 0.1), batches
        peak = allocator_peak(lambda: found.append(loop(*arguments, **options)))
        return {k: v - start[k] for k, v in model.state_dict().items()}, *found, peak

    found, value, peak = trained(precision=precision)
    expected, expected_value, _ = trained()
    assert relative_error(found, expected) < tolerance(precision)
    assert value == pytest.approx(expected_value, rel=1e-3)
    whole = 2 * batches[0].numel() * classes
    assert peak < whole < trained(precision=policy(precision, defer_logits=False))[2]


@pytest.mark.parametrize(
    ("optim", "precision"),
    [
        ("adafactor", "fp16"),
        pytest.param("schedule_free_adamw", "bf16", marks=pytest.mark.long),
        pytest.param("adamw_bnb_8bit", "bf16", marks=pytest.mark.long),
        pytest.param("rmsprop", "fp16", marks=pytest.mark.long),
        pytest.param("adagrad", "fp16-mixed", marks=pytest.mark.long),
        pytest.param("paged_adamw_8bit", "bf16", marks=pytest.mark.long),
    ],
)
def test_the_trainers_other_optimizers_learn_as_in_fp32_and_resume(optim, precision, tmp_path):
    if "8bit" in optim:
        pytest.importorskip("bitsandbytes")

    def trained(folder, precision, seed=0, resume=None):
        # A step is less than half of the last bit of most weights in bf16.
        settings = {"optim": optim, "learning_rate": 2e-5, "adam_epsilon": 1e-4}
        settings |= {"save_strategy": "steps", "save_steps": 2}
        settings |= {"eval_strategy": "steps", "eval_steps": 2}  # schedule-free moves the weights
        trainer = hugging_face(folder, gpt(seed), texts(8 * BATCH), BATCH, **settings)
        scaler = halfstep.LossScaler(init_scale=64, enabled="fp16" in (precision or ""))
        run = precision and prepare_trainer(trainer, precision=precision, scaler=scaler)
        trainer.train(resume)
        assert type(trainer.optimizer.optimizer) is not torch.optim.AdamW
        end, start = run.export() if run else trainer.model.state_dict(), gpt().state_dict()
        # The keys' biases have no gradient but noise, which these optimizers magnify.
        return {k: end[k] - start[k] for k in start if "c_attn.bias" not in k}

    found = trained(tmp_path, precision)
    assert relative_error(found, trained(tmp_path / "stock", None)) < 0.05
    assert_same(trained(tmp_path / "again", precision, 1, str(tmp_path / "checkpoint-2")), found)
