"""Cases of `test_fsdp_trainers.py`: `ModelParallelStrategy`, in `Trainer` and in Fabric."""

from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from integrations.test_lightning import QUIET, plugins
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from problem import Net, movement, own_loss, sgd, stock_training
from support import assert_same, relative_error, tolerance
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from halfstep.integrations.lightning import FabricPrecision, TrainerPrecision

SIZES = {"data_parallel_size": 2, "tensor_parallel_size": 1}
adamw = partial(torch.optim.AdamW, lr=1e-3)


def shard(model, mesh):
    if not hasattr(model, "reshard"):
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh["data_parallel"])
    return model


def whole(model):
    return {key: value.full_tensor() for key, value in model.state_dict().items()}


class Sharded(lightning.LightningModule):
    def __init__(self, seed=0, make=sgd, decay=1.0):
        super().__init__()
        self.model, self.make, self.decay = Net(seed), make, decay

    def configure_model(self):
        shard(self.model, self.device_mesh)

    def training_step(self, seed):
        return 2 * own_loss(self.model, 4 * self.current_epoch + int(seed))

    def validation_step(self, seed):
        self.log("loss", own_loss(self.model, int(seed)), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ClipsAtOnce(Sharded):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


def trainer(chosen, saves=None, in_folder=True, **settings):
    strategy = ModelParallelStrategy(**SIZES, save_distributed_checkpoint=in_folder)
    settings = {**QUIET, "max_epochs": 2, "inference_mode": False, **settings}
    if saves:
        saver = ModelCheckpoint(saves, "{epoch}", save_top_k=-1)
        settings.update(callbacks=[saver], enable_checkpointing=True)
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, plugins=chosen, gradient_clip_val=0.5,
        accumulate_grad_batches=2, use_distributed_sampler=False, **settings,
    )  # fmt: skip


def fit(module, precision, state="exact", resume=None, memory=None, **settings):
    """Four steps, with validation after every two."""
    chosen = plugins(TrainerPrecision, precision, state=state, memory=memory)
    loop = trainer(chosen, **settings)
    loop.fit(module, DataLoader(range(4), None), DataLoader([9], None), ckpt_path=resume)
    found = chosen[0].run.export() if chosen else whole(module)
    return {key.removeprefix("model."): value for key, value in found.items()}, loop


def case_lightnings_trainer_matches_one_process(rank):
    expected, _ = stock_training(steps=4, calls=2)
    for kind, precision, state, memory in [
        (Sharded, "fp32", "exact", None),
        (Sharded, "bf16", "compact", "min"),
        (Sharded, "fp16", "exact", "1GiB"),
        (ClipsAtOnce, "fp16", "exact", None),
    ]:
        weights, _ = fit(module := kind(), precision, state, memory=memory)
        assert relative_error(movement(weights), expected) < 3 * tolerance(precision), precision
        parts = [weight.to_local() for weight in module.state_dict().values()]
        assert sum(map(torch.numel, parts)) < 0.51 * sum(map(torch.numel, weights.values()))
        assert {part.element_size() for part in parts} == {4 if precision == "fp32" else 2}


def case_lightnings_trainer_saves_masters_and_resumes(rank):
    for precision, state, in_folder in [
        ("fp16", "exact", True),
        ("bf16", "compact", True),
        ("bf16", "compact", False),
    ]:
        folder, module = Path(f"fit-{state}-{in_folder}"), partial(Sharded, make=adamw, decay=0.9)
        weights, loop = fit(module(), precision, state, saves=folder, in_folder=in_folder)
        first, last = sorted(folder.iterdir())
        resumed, other = fit(module(1), precision, state, resume=first, in_folder=in_folder)
        assert_same(resumed, weights)
        assert other.precision_plugin.state_dict() == loop.precision_plugin.state_dict()
        saved = _load_distributed_checkpoint(last) if in_folder else torch.load(last)
        assert_same({k.removeprefix("model."): v for k, v in saved["state_dict"].items()}, weights)

    loop.validate(loop.lightning_module, DataLoader([9], None), ckpt_path=first)
    assert_same(loop.precision_plugin.run.export(), torch.load(first)["state_dict"])
    again = trainer([loop.precision_plugin], in_folder=False)
    again.fit(loop.lightning_module, DataLoader(range(4), None), ckpt_path=first)
    assert_same(again.precision_plugin.run.export(), saved["state_dict"])


def case_compact_moments_of_another_step_are_not_used(rank):
    def resumed():
        return fit(Sharded(1, adamw), "bf16", "compact", resume=first)[0]

    weights, _ = fit(Sharded(make=adamw), "bf16", "compact", saves="stale")
    first, last = sorted(Path("stale").iterdir())
    (last / (name := f"halfstep_compact_{rank}.pt")).replace(first / name)
    found = resumed()
    (first / name).unlink()
    assert_same(found, resumed())
    assert relative_error(movement(found), movement(weights)) < 0.05


def case_lightnings_checkpoints_move_to_and_from_stock(rank):
    expected, _ = stock_training(steps=4, calls=2, make=adamw)
    for first, second, in_folder in [("fp16", None, True), (None, "fp16", False)]:
        settings = {"saves": f"moved-{first}", "in_folder": in_folder, "max_epochs": 1}
        fit(Sharded(make=adamw), first, **settings)
        weights, _ = fit(Sharded(1, adamw), second, resume=f"moved-{first}/epoch=0.ckpt")
        assert relative_error(movement(weights), expected) < 0.03


def fabric_for(precision, in_folder=True, **options):
    strategy = FabricStrategy(shard, **SIZES, save_distributed_checkpoint=in_folder)
    chosen = plugins(FabricPrecision, precision, **options)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=chosen)
    fabric.launch()
    return fabric, chosen[0]


def fabric_loop(precision, steps, make=sgd, seed=0, load=None, save=None, **options):
    fabric, plugin = fabric_for(precision, **options)
    model = fabric.setup(Net(seed))
    optimizer = fabric.setup_optimizers(make(model.parameters()))
    state = {"model": model, "optimizer": optimizer, "precision": plugin, "step": None}
    if load:
        assert fabric.load(load, state) == {}
        assert (state["step"], state["precision"]) == (steps[0] - 1, plugin)
    for step in steps:
        for call in range(2):
            with fabric.no_backward_sync(model, enabled=call == 0):
                fabric.backward(own_loss(model, 2 * step + call))
        if "clip_norm" not in options:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        if save and step == 2:
            fabric.save(save, {**state, "step": step})
    return plugin.run.export(), plugin.state_dict()


def case_fabric_matches_one_process_and_resumes(rank):
    expected, _ = stock_training(steps=6, calls=2)
    for precision, options in [
        ("fp16", {}),
        ("bf16", {"state": "compact", "clip_norm": 0.5, "in_folder": False}),
    ]:
        found = fabric_loop(precision, range(6), save=precision, **options)
        assert relative_error(movement(found[0]), expected) < 3 * tolerance(precision)
        assert_same(fabric_loop(precision, range(3, 6), seed=1, load=precision, **options), found)


def case_lightning_refuses_wrong_set_ups(rank):
    fabric, plugin = fabric_for("bf16")
    stale = sgd((model := Net()).parameters())
    with pytest.raises(ValueError, match="Build it after"):
        fabric.setup(model, stale)
    assert type(model) is Net
    fabric.setup(model)
    with pytest.raises(ValueError, match="Build it right after"):
        fabric.setup_optimizers(stale)
    with pytest.raises(TypeError, match="use Adam"):
        fabric.setup_optimizers(torch.optim.Adafactor(model.parameters()))
    with pytest.raises(ValueError, match="one module that holds both"):
        fabric.setup(Net())
    with pytest.raises(RuntimeError, match=r"Use export\(\)"):
        plugin.teardown()

    class Whole(Sharded):
        def configure_model(self):
            pass

    with pytest.raises(TypeError, match="fully_shard was not called"):
        fit(Whole(), "bf16")
