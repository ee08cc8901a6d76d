"""QLoRA under torch.compile and Lightning. ranks/test_quantised.py has DDP and FSDP2."""

import lightning
import pytest
import torch
from integrations.quantised_jobs import BATCHES, assert_learnt_alike, stock, train
from integrations.small_models import bits, qlora
from language import loss_on
from support import prepare
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

from halfstep.integrations.lightning import FabricPrecision, TrainerPrecision

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::peft", "ignore:::bitsandbytes", "ignore:::lightning"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]


@pytest.mark.parametrize(
    ("storage", "precision", "memory", "backend"),
    [
        ("uint8", "bf16", None, "aot_eager"),
        pytest.param("bfloat16", "fp16", "min", "aot_eager", marks=pytest.mark.long),
        pytest.param("8-bit", "bf16-mixed", None, "aot_eager", marks=pytest.mark.long),
        pytest.param("uint8", "bf16", None, "inductor", marks=pytest.mark.long),
    ],
)
def test_compiled(storage, precision, memory, backend, tmp_path):
    model, optimizer = qlora(tmp_path, storage)
    run = prepare(model, optimizer, precision, memory=memory)
    counter = CompileCounterWithBackend(backend)
    call = torch.compile(model, backend=counter, fullgraph=storage != "8-bit")
    try:
        train(run, call, range(2))
        graphs = counter.frame_count
        found = train(run, call, range(2, 4))
    finally:
        torch.compiler.reset()
    assert counter.frame_count == graphs > 0
    assert_learnt_alike(found, stock(*qlora(tmp_path, storage)))


class Module(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.optimizer = model, optimizer
        self.strict_loading = False  # bitsandbytes saves scales that it does not load

    def training_step(self, batch):
        return loss_on(self.model, batch)

    def configure_optimizers(self):
        return self.optimizer


@pytest.mark.parametrize(
    ("storage", "memory"), [("uint8", "min"), ("bfloat16", None), ("8-bit", None)]
)
def test_lightnings_trainer_learns_as_stock_and_resumes(storage, memory, tmp_path):
    def fit(batches, epochs=1, resume=None):
        module = Module(*qlora(tmp_path, storage))
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        loop = lightning.Trainer(
            accelerator="cpu",
            plugins=[TrainerPrecision("bf16", memory=memory)],
            callbacks=[] if resume else [Saves()],
            accumulate_grad_batches=2,
            max_epochs=epochs,
            **dict.fromkeys(quiet, False),
        )
        loop.fit(module, DataLoader(batches, None), ckpt_path=resume)
        return module.model.state_dict()

    class Saves(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "run.ckpt")

    assert_learnt_alike(whole := fit(BATCHES), stock(*qlora(tmp_path, storage)))
    fit(BATCHES[:2])
    assert bits(fit(BATCHES[2:], 2, tmp_path / "run.ckpt")) == bits(whole)


def test_fabric_learns_as_stock_and_resumes(tmp_path):
    def loop(numbers):
        model, optimizer = qlora(tmp_path, "float32")
        fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin := FabricPrecision("bf16")])
        wrapped, optimizer = fabric.setup(model, optimizer)
        state = {"model": wrapped, "optimizer": optimizer}
        if numbers[0]:
            fabric.load(tmp_path / "run.ckpt", state, strict=False)
        for index in numbers:
            fabric.backward(loss_on(wrapped, BATCHES[index]) / 2)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            if index == 1:
                fabric.save(tmp_path / "run.ckpt", state)
        plugin.teardown()
        return model.state_dict()

    assert_learnt_alike(whole := loop(range(4)), stock(*qlora(tmp_path, "float32")))
    assert bits(loop(range(2, 4))) == bits(whole)
