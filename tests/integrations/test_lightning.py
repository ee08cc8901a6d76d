"""The plugins in real trainers, against the same trainers in fp32."""

import copy

import lightning
import pytest
import torch
from language import BATCH, RATE, STEPS, bare_peak, final_loss, gpt, loss_on, texts
from launching import Launch, assert_same_on_all_ranks, cases_in
from memory.watching import allocator_peak
from problem import Net, movement, own_loss, sgd, stock_training
from support import Calls, assert_same, gradients, loss_of, mlp, relative_error, tolerance
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import halfstep
from halfstep.integrations.lightning import FabricPrecision, TrainerPrecision

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def scaler(precision, scale=64):
    return halfstep.LossScaler(init_scale=scale, growth_interval=5, enabled="fp16" in precision)


def plugins(kind, precision, **options):
    return [kind(precision, **{"scaler": scaler(precision), **options})] if precision else []


def trainer(precision=None, options=None, **settings):
    chosen = plugins(TrainerPrecision, precision, **options or {})
    return lightning.Trainer(accelerator="cpu", plugins=chosen, **{**QUIET, **settings})


class Language(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.model = gpt(**options)

    def training_step(self, tokens):
        return loss_on(self.model, tokens)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), RATE)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(precision=None, options=None, epochs=2, resume=None, seed=0, **settings):
    module = Language(seed=seed)
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **settings}
    loop = trainer(precision, options, max_epochs=epochs, **settings)
    loop.fit(module, DataLoader(texts(STEPS * BATCH), BATCH), ckpt_path=resume)
    return module.model.state_dict()


@pytest.fixture(scope="module")
def fp32_loss():
    return final_loss(fit())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "options", "arithmetic"),
    [("bf16", {"state": "compact", "memory": "min"}, "native"), ("fp16", {}, "wide")],
    indirect=["arithmetic"],
)
def test_the_trainer_learns_as_in_fp32_and_resumes(
    precision, options, arithmetic, fp32_loss, tmp_path, record_property
):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(precision, options, callbacks=[saver], enable_checkpointing=True)
    record_property("loss ratio", final_loss(whole) / fp32_loss)
    assert final_loss(whole) == pytest.approx(fp32_loss, rel=0.01)
    assert fp32_loss < 0.8 * final_loss(gpt().state_dict())
    assert_same(fit(precision, options, resume=tmp_path / "epoch=0.ckpt", seed=1), whole)


def fabric_loop(precision, steps, model, load=None, save=None, calls=2):
    fabric = lightning.Fabric(accelerator="cpu", plugins=plugins(FabricPrecision, precision))
    wrapped, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), RATE))
    state = {"model": wrapped, "optimizer": optimizer, "scale": fabric.strategy.precision}
    if load:
        fabric.load(load, state)
    batches = texts(STEPS * calls * BATCH).split(BATCH)
    for step in steps:
        for tokens in batches[step * calls : (step + 1) * calls]:
            fabric.backward(loss_on(wrapped, tokens) / calls)
        if calls > 1:
            fabric.clip_gradients(wrapped, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        if save and step == STEPS // 2:
            fabric.save(save, state)
    fabric.strategy.precision.teardown()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fabric_learns_as_in_fp32_and_resumes(precision, tmp_path, record_property):
    whole = fabric_loop(precision, range(STEPS), gpt(), save=tmp_path / "half.ckpt")
    ratio = final_loss(whole) / final_loss(fabric_loop(None, range(STEPS), gpt()))
    record_property("loss ratio", ratio)
    assert ratio == pytest.approx(1, abs=0.01)
    rest = range(STEPS // 2 + 1, STEPS)
    assert_same(fabric_loop(precision, rest, gpt(1), load=tmp_path / "half.ckpt"), whole)


@pytest.mark.slow
def test_the_peaks_are_the_bare_loops(record_property):
    bare, module, model = bare_peak(precision="bf16"), Language(width=256), gpt(width=256)
    loop = trainer("bf16", max_steps=2, gradient_clip_val=1.0)
    peaks = [
        allocator_peak(lambda: loop.fit(module, DataLoader(texts(2 * BATCH), BATCH))),
        allocator_peak(lambda: fabric_loop("bf16", range(2), model, calls=1)),
    ]
    record_property("peak ratios", [peak / bare for peak in peaks])
    assert max(peaks) < 1.1 * bare


class Small(lightning.LightningModule):
    def __init__(self, make=sgd):
        super().__init__()
        self.model, self.make = mlp(), make

    def training_step(self, seed):
        return None if seed == 99 else loss_of(self.model, int(seed))

    def configure_optimizers(self):
        return self.make(self.parameters())


class TwoOptimizers(Small):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, seed):
        first, second = self.optimizers()
        self.manual_backward(loss_of(self.model, int(seed)))
        self.clip_gradients(first, 0.1, "norm")
        first.step()
        first.zero_grad()
        if seed % 2:  # its gradients wait through the other's step, and a change of scale
            second.step()
            second.zero_grad()

    def configure_optimizers(self):
        return sgd(self.model[0].parameters()), sgd(self.model[4].parameters())


class ClipsEachPart(TwoOptimizers):
    def training_step(self, seed):
        first, _ = self.optimizers()
        for part in range(2):
            self.manual_backward(loss_of(self.model, int(seed) + part))
            self.clip_gradients(first, 0.01, "norm")
        self.clip_gradients(first, 1.0, "norm")
        first.step()
        self.zero_grad()


class SharesALayer(TwoOptimizers):
    def training_step(self, seed):
        first, second = self.optimizers()
        self.manual_backward(loss_of(self.model, int(seed)))
        for _ in range(2):  # these do not reach the shared layer
            self.manual_backward(self.model[4](torch.ones(16)).square().mean() / 16)
        if seed % 3:
            self.clip_gradients(first if seed % 3 == 1 else second, 0.1, "norm")
        first.step()
        second.step()
        self.zero_grad(set_to_none=bool(seed % 2))

    def configure_optimizers(self):
        return sgd(self.model[0].parameters()), sgd(self.model.parameters())


class EditsClipped(Small):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.01, "norm")
        self.model[0].weight.grad.mul_(4)


class EditsByHand(TwoOptimizers):
    def clip_gradients(self, *args):
        super().clip_gradients(*args)
        self.model[0].bias.grad.mul_(4)


def moved_by(module, precision, seeds=range(8), epochs=1, **settings):
    trainer(precision, max_epochs=epochs, **settings).fit(module, DataLoader(list(seeds), None))
    return {k: v - mlp().state_dict()[k] for k, v in module.model.state_dict().items()}


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (TwoOptimizers, {}),
        (SharesALayer, {}),
        (ClipsEachPart, {"seeds": [0, 1]}),
        (EditsClipped, {"seeds": [0, 1]}),
        (Small, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        (Small, {"gradient_clip_val": 0.1, "seeds": [0, 99, 1]}),
        (lambda: Small(lambda weights: torch.optim.LBFGS(weights, 0.1, 2)), {"seeds": [0]}),
    ],
)
def test_other_loops_match_fp32(make, settings):
    found, expected = (moved_by(make(), each, **settings) for each in ("fp16", None))
    assert relative_error(found, expected) < 3 * tolerance("fp16")


def test_an_edit_after_manual_clipping_is_reported():
    with pytest.warns(UserWarning, match=r"'model\.0\.bias' were edited.*on_before_optimizer_step"):
        moved_by(EditsByHand(), "bf16", seeds=[0])


def test_fabrics_own_hooks_on_outputs_give_no_warning(recwarn):
    def found(precision):
        fabric = lightning.Fabric(accelerator="cpu", plugins=plugins(FabricPrecision, precision))
        model = Calls(lambda m, x: ((y := m.body(x)).square().mean(), y), body=mlp())
        wrapped, _ = fabric.setup(model, sgd(model.parameters()))
        fabric.backward(wrapped(torch.ones(2, 8))[0])
        return gradients(model)

    assert relative_error(found("bf16"), found(None)) < tolerance("bf16")
    assert not [each for each in recwarn if "A hook" in str(each.message)]


def test_fabric_clips_one_optimizers_gradients_by_any_norm():
    def clipped(precision):
        fabric = lightning.Fabric(accelerator="cpu", plugins=plugins(FabricPrecision, precision))
        model = mlp()
        wrapped, optimizer = fabric.setup(model, sgd(model[0].parameters()))
        fabric.backward(loss_of(wrapped, 0))
        norm = fabric.clip_gradients(wrapped, optimizer, max_norm=0.01, norm_type=1)
        return {"norm": norm, **{name: w.grad for name, w in model.named_parameters()}}

    found, expected = clipped("fp16"), clipped(None)
    assert all(relative_error(found[k], expected[k]) < 3 * tolerance("fp16") for k in expected)


@pytest.mark.parametrize(
    "make",
    [
        lightning.pytorch.callbacks.EMAWeightAveraging,
        lambda: lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1),
    ],
)
def test_an_average_of_weights_needs_them_in_fp32(make):
    module = Small()
    with pytest.raises(ValueError, match="bf16-mixed"):
        moved_by(module, "bf16", callbacks=[make()])
    assert_same(module.model.state_dict(), mlp().state_dict())
    found, expected = (
        moved_by(Small(), each, epochs=3, callbacks=[make()]) for each in ("fp16-mixed", None)
    )
    assert relative_error(found, expected) < 3 * tolerance("fp16")


class EveryFifth(prune.BasePruningMethod):
    """A mask that no rounding changes."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t, default_mask):
        return default_mask * (torch.arange(len(t)) % 5 > 0)


def pruning(reset):
    return [
        lightning.pytorch.callbacks.ModelPruning(EveryFifth, use_lottery_ticket_hypothesis=reset)
    ]


class Faint(Small):
    """Its true gradients underflow fp16, and its hook has them unscaled."""

    def training_step(self, seed):
        return super().training_step(seed) * 2**-24

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize("reset", [False, True])
def test_pruning_trains_as_in_fp32(reset):
    def trained(precision):
        module = Faint(lambda weights: torch.optim.SGD(weights, 2.0**21))
        settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "callbacks": pruning(reset)}
        loop = trainer(precision, {"scaler": scaler("fp16", 2.0**30)}, **settings)
        loop.fit(module, DataLoader(range(4), None))
        start = mlp().state_dict()
        return {k: v - start[k] * (v != 0) for k, v in module.model.state_dict().items()}

    assert relative_error(trained("fp16"), trained(None)) < tolerance("fp16")


def test_a_model_that_pruning_has_reset_is_plain_afterwards():
    module = Small()
    moved_by(module, "bf16", callbacks=pruning(True), accumulate_grad_batches=2)
    loss_of(module.model).backward()
    assert {weight.grad.dtype for weight in module.parameters()} == {torch.float32}


class Thaws(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model[0], optimizer, lr=1e-5)
        module.model[0].requires_grad_(epoch > 0)  # which a resume does not restore


class Thawed(Small):
    test_step = Small.training_step

    def configure_optimizers(self):
        return torch.optim.Adam([w for w in self.parameters() if w.requires_grad], lr=1e-5)


def test_a_test_and_a_resume_keep_what_unfrozen_layers_have_learned(tmp_path):
    def fitted(precision, epochs, path=None):
        fitter = trainer(precision, max_epochs=epochs, callbacks=[Thaws()])
        fitter.fit(module := Thawed(), data, ckpt_path=path)
        return fitter, module

    data, start = DataLoader(list(range(4)), None), mlp()[0].weight
    fitter, module = fitted("bf16", 2)
    learned = copy.deepcopy(module.state_dict())
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    fitter.test(module, data, verbose=False)
    assert_same(module.state_dict(), learned)
    resumed, unbroken = fitted("bf16", 3, tmp_path / "last.ckpt")[1], fitted("bf16", 3)[1]
    assert_same(resumed.state_dict(), unbroken.state_dict())
    exact = fitted(None, 3)[1].model[0].weight
    assert relative_error(unbroken.model[0].weight - start, exact - start) < 0.1


@pytest.mark.parametrize(
    ("precision", "options"), [("bf16", {}), ("fp16", {}), ("bf16", {"state": "compact"})]
)
def test_a_checkpoint_has_the_masters_of_layers_that_are_still_frozen(precision, options, tmp_path):
    def fitter(epochs, *callbacks):
        settings = {"callbacks": [Thaws(), *callbacks], "enable_checkpointing": bool(callbacks)}
        return trainer(precision, options, max_epochs=epochs, **settings)

    data, path = DataLoader(list(range(4)), None), tmp_path / "epoch=0.ckpt"
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fitter(2, saver).fit(unbroken := Thawed(), data)
    fitter(2).fit(resumed := Thawed(), data, ckpt_path=path)
    assert_same(resumed.state_dict(), unbroken.state_dict())
    fitter(2).test(tested := Thawed(), data, ckpt_path=path, verbose=False)
    assert_same(tested.model[0].state_dict(), mlp()[0].state_dict())


@pytest.mark.parametrize("saved", ["during fit", "after fit"])
def test_a_momentum_teacher_resumes_in_fp32(saved, tmp_path):
    class Taught(Thawed):
        def __init__(self):
            super().__init__()
            self.teacher = mlp(1).requires_grad_(False)

        def on_train_batch_end(self, *_):
            for ours, theirs in zip(
                self.teacher.parameters(), self.model.parameters(), strict=True
            ):
                ours.data.mul_(0.999).add_(theirs.data, alpha=0.001)

    data, saver = DataLoader(list(range(4)), None), lightning.pytorch.callbacks.ModelCheckpoint
    settings = {
        "callbacks": saver(tmp_path, "{epoch}", save_top_k=-1),
        "enable_checkpointing": True,
    }
    with pytest.warns(UserWarning, match="fp32"):
        trainer("bf16", max_epochs=2, **settings).fit(unbroken := Taught(), data)
    if saved == "after fit":
        with pytest.warns(UserWarning, match="fp32"):
            (first := trainer("bf16", max_epochs=1)).fit(Taught(), data)
        first.save_checkpoint(tmp_path / "epoch=0.ckpt")
    trainer("bf16", max_epochs=2).fit(
        resumed := Taught(), data, ckpt_path=tmp_path / "epoch=0.ckpt"
    )
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_a_skipped_step_holds_the_schedule_and_hooks_see_true_gradients():
    norms = []

    class Watched(Language):
        def training_step(self, tokens):
            return super().training_step(tokens) * (torch.inf if len(norms) == 1 else 1)

        def on_before_optimizer_step(self, optimizer):
            norms.append(torch.nn.utils.get_total_norm([w.grad for w in self.parameters()]))

    loop = trainer("fp16", max_steps=3)
    loop.fit(Watched(), DataLoader(texts(3 * BATCH), BATCH))
    assert loop.lr_scheduler_configs[0].scheduler.last_epoch == 2
    assert loop.scaler.get_scale() == 32
    plain = gpt()
    loss_on(plain, texts(3 * BATCH)[:BATCH]).backward()
    expected = torch.nn.utils.get_total_norm([w.grad for w in plain.parameters()])
    assert norms[0].item() == pytest.approx(expected.item(), rel=0.01)


def test_fabric_with_two_models_and_one_loss():
    def train(precision):
        fabric = lightning.Fabric(accelerator="cpu", plugins=plugins(FabricPrecision, precision))
        model = mlp()
        first, one = fabric.setup(model[:3], sgd(model[0].parameters()))
        second = fabric.setup_module(model[3:])
        two = fabric.setup_optimizers(sgd(model[4].parameters()))
        for seed in range(7):
            fabric.backward(loss_of(torch.nn.Sequential(first, second), seed))
            one.step()
            two.step()
            model.zero_grad()
        fabric.strategy.precision.teardown()
        return {k: v - mlp().state_dict()[k] for k, v in model.state_dict().items()}

    assert relative_error(train("fp16"), train(None)) < 3 * tolerance("fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_shared_weights_gradient_does_not_outlast_the_next_backward(precision):
    def train(precision):
        fabric = lightning.Fabric(accelerator="cpu", plugins=plugins(FabricPrecision, precision))
        model = mlp()
        wrapped, *optimizers = fabric.setup(model, sgd(model.parameters()), sgd(model.parameters()))
        for seed in range(7):
            fabric.backward(loss_of(wrapped, seed))
            optimizers[seed % 2].step()
            if not precision:
                model.zero_grad()
        fabric.strategy.precision.teardown()
        return {k: v - mlp().state_dict()[k] for k, v in model.state_dict().items()}

    assert relative_error(train(precision), train(None)) < 3 * tolerance(precision)


def test_wrong_set_ups_are_refused():
    with pytest.raises(ValueError, match="Choose one"):
        lightning.Trainer(precision="bf16-mixed", plugins=[TrainerPrecision("bf16")], **QUIET)
    with pytest.raises(ValueError, match="Unknown precision"):
        TrainerPrecision("bf17")
    strategy = lightning.fabric.strategies.DataParallelStrategy()
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, plugins=[FabricPrecision()])
    fabric.launch()
    with pytest.raises(TypeError, match="strategy='ddp'"):
        fabric.setup(mlp())

    class OwnBackward(Small):
        def backward(self, loss):
            loss.backward()

    with pytest.raises(TypeError, match="manual_backward"):
        moved_by(OwnBackward(), "bf16")


def case_the_trainer_under_ddp(rank):
    class Replica(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Net(rank)

        def training_step(self, seed):
            return 3 * own_loss(self.model, int(seed))

        def configure_optimizers(self):
            return sgd(self.parameters())

    module = Replica()
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 1}
    loop = trainer("fp16", strategy="ddp", devices=2, use_distributed_sampler=False, **settings)
    loop.fit(module, DataLoader(range(9), None))
    assert_same_on_all_ranks(module.state_dict())
    expected, _ = stock_training(steps=3, calls=3)
    assert relative_error(movement(module.model.state_dict()), expected) < 3 * tolerance("fp16")


def case_pruning_under_ddp(rank):
    def trained(precision, reset):
        module, seeds = Small(), range(rank, 4, 2)
        settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        return moved_by(module, precision, seeds, 2, callbacks=pruning(reset), **settings)

    assert_same_on_all_ranks(trained("bf16", False))
    assert_same_on_all_ranks(trained("bf16-mixed", True))
    with pytest.raises(RuntimeError, match="changed dtype under DDP"):
        trained("bf16", True)


def case_fabric_under_ddp(rank):
    chosen = plugins(FabricPrecision, "fp16", clip_norm=0.5)
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=chosen)
    fabric.launch()
    plain = Net(rank)
    model, optimizer = fabric.setup(plain, sgd(plain.parameters()))
    for seed in range(9):
        with fabric.no_backward_sync(model, enabled=seed % 3 < 2):
            fabric.backward(own_loss(model, seed))
        if seed % 3 == 2:
            optimizer.step()
    chosen[0].teardown()
    assert_same_on_all_ranks(plain.state_dict())
    expected, _ = stock_training(steps=3, calls=3)
    assert relative_error(movement(plain.state_dict()), expected) < 3 * tolerance("fp16")


def case_the_hugging_face_trainer_under_ddp(rank):  # here, to share the launch
    from transformers import Trainer, TrainingArguments

    from halfstep.integrations.transformers import prepare_trainer

    def train(model, precision):
        settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "optim": "sgd"}
        arguments = TrainingArguments("out", use_cpu=True, learning_rate=0.1, **settings)
        data = [{"input_ids": row, "labels": row} for row in texts(96)]
        loop = Trainer(model, arguments, train_dataset=data)
        run = precision and prepare_trainer(loop, precision=precision)
        loop.train()
        assert isinstance(loop.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        weights, start = run.export() if run else model.state_dict(), gpt().state_dict()
        return {name: weights[name] - start[name] for name in start}

    assert_same_on_all_ranks(moved := train(gpt(rank), "bf16"))
    assert relative_error(moved, train(gpt(rank), None)) < tolerance("bf16")


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    launch = Launch(__file__, 2, tmp_path)
    for case in cases_in(globals()):
        launch.check(case)
