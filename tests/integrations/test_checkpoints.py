"""The trainers save and resume by slices, also when the run is offloaded."""

import lightning
import pytest
import torch
import transformers
from integrations.small_models import bits, qlora
from mappings import linux, resident_peak
from offload.conftest import folder  # noqa: F401
from offload.jobs import Model, lies_in, loss_of
from safetensors.torch import load_file
from support import assert_same
from torch.utils.data import DataLoader

import halfstep
from halfstep.integrations.lightning import FabricPrecision, StreamingCheckpointIO, TrainerPrecision
from halfstep.integrations.transformers import prepare_trainer

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
SLICES = 40 << 20  # bytes; the states take 100 MiB or more


def language_model(family="Llama", seed=0, width=64, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 96}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


class Plain(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.inner = language_model(seed=seed, tie_word_embeddings=True)

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def trainer_for(model, path, **options):
    settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments(path, use_cpu=True, disable_tqdm=True, **settings)
    data = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(2, 8)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    return trainer, prepare_trainer(trainer, precision="bf16", **options)


@pytest.mark.parametrize(
    ("make", "state"),
    [
        pytest.param(language_model, "compact", marks=pytest.mark.slow),
        pytest.param(Plain, "exact", marks=pytest.mark.long),
        pytest.param(lambda seed: language_model("Mixtral", seed), "exact", marks=pytest.mark.long),
    ],
)
def test_an_offloaded_trainer_resumes_like_a_resident_one(make, state, folder, tmp_path):
    trainer, resident = trainer_for(make(seed=0), tmp_path / "a", state=state)
    trainer.train()
    trainer, run = trainer_for(make(seed=0), tmp_path / "b", state=state, offload=folder)
    trainer.train()
    assert_same(run.export(), resident.export())
    trainer, run = trainer_for(make(seed=1), tmp_path / "c", state=state, offload=folder)
    trainer.train(str(tmp_path / "b" / "checkpoint-1"))
    assert_same(run.export(), resident.export())
    largest = max(trainer.optimizer.state.items(), key=lambda item: item[0].numel())[1]
    assert all(lies_in(folder, v) for v in largest.values() if torch.is_tensor(v) and v.ndim)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_save_model_writes_what_save_pretrained_would(family, tmp_path):
    model = language_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "stock")
    trainer_for(model, tmp_path / "ours")[0].save_model()
    ours, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@linux
@pytest.mark.long
@pytest.mark.parametrize("offloads", [False, True])
def test_the_trainer_holds_a_few_slices(offloads, folder, tmp_path):
    trainer, _ = trainer_for(
        language_model(width=1024), tmp_path, offload=(offloads and folder) or None
    )
    trainer.train()
    with resident_peak() as saving:
        trainer._save_checkpoint(trainer.model, None)
    with resident_peak() as loading:
        trainer._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
        trainer._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-1"))
    assert max(saving.rise, loading.rise) < SLICES


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(depth=2).eval()

    def training_step(self, seed):
        return loss_of(self.model, int(seed) + 10 * self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def fit(module, plugins, epochs, resume=None):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = dict.fromkeys(off, False)
    trainer = lightning.Trainer(accelerator="cpu", plugins=plugins, max_epochs=epochs, **settings)
    trainer.fit(module, DataLoader([0, 1]), ckpt_path=resume)
    return trainer


def test_an_offloaded_lightning_trainer_resumes_like_a_resident_one(folder, tmp_path):
    def plugin(**options):
        return TrainerPrecision("bf16", state="compact", **options)

    fit(expected := Module(), [plugin()], 2)
    fit(Module(), [plugin(offload=folder)], 1).save_checkpoint(path := tmp_path / "run.ckpt")
    assert torch.load(path)["epoch"] == 1
    module, precision = Module(), plugin(offload=folder, device="cpu")
    for _ in range(2):  # the second time it is still prepared
        fit(module, [precision, StreamingCheckpointIO()], 2, path)
        assert lies_in(folder, module.model.head.weight)
        assert_same(precision.run.export(), expected.state_dict())
    precision.run.detach()
    assert_same(module.state_dict(), expected.state_dict())
    with pytest.warns(UserWarning, match="StreamingCheckpointIO"):
        fit(Module(), [precision], 1, path)


@linux
@pytest.mark.parametrize("offloads", [pytest.param(False, marks=pytest.mark.long), True])
def test_fabric_holds_a_few_slices_and_resumes(offloads, folder, tmp_path):
    precision = FabricPrecision("bf16", offload=folder if offloads else None)
    fabric = lightning.Fabric(accelerator="cpu", plugins=[precision])
    model = Model(width=1024, depth=2).eval()
    _, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    state = {"model": model, "optimizer": optimizer, "mine": torch.ones(2)}

    def step():
        fabric.backward(loss_of(model, 0, tokens=2))
        optimizer.step()

    step()
    with resident_peak() as saving:
        fabric.save(path := tmp_path / "run.ckpt", state)
    step()
    expected = precision.run.export()
    with resident_peak() as loading:
        fabric.load(path, state)
    assert max(saving.rise, loading.rise) < SLICES
    step()
    path.write_bytes(b"")
    assert_same((precision.run.export(), state["mine"]), (expected, torch.ones(2)))


def test_a_device_that_is_not_the_trainers_is_refused(tmp_path):
    model = language_model()
    with pytest.raises(ValueError, match="device"):
        trainer_for(model, tmp_path, device="cuda")
    with pytest.raises(ValueError, match="computes on the CPU"):
        trainer_for(model, tmp_path, offload="cpu")
    trainer_for(model, tmp_path, device="cpu")


@pytest.mark.long
def test_qlora_leaves_out_its_codes_and_exports(tmp_path):
    def start(factor):
        model, optimizer = qlora(tmp_path / f"base{factor}", "uint8", factor)
        return halfstep.prepare(model, optimizer, precision="bf16"), model

    (run, model), ids = start(1), torch.arange(8).view(1, 8)
    run.backward(model(input_ids=ids, labels=ids).loss)
    run.step()
    run.save(path := tmp_path / "run.pt", frozen=False)
    assert all("lora_" in key for key in torch.load(path)["models"][0])
    (resumed, _), expected = start(1), run.export()
    resumed.load(path)
    resumed.export(tmp_path / "all.safetensors")
    assert bits(load_file(tmp_path / "all.safetensors")) == bits(expected)
    with pytest.raises(ValueError, match=r"q_proj.* is the first"):
        start(2)[0].load(path)
