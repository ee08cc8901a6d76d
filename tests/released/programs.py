"""The user's side of the samples: models, batches and loops, on public names only.

The samples were made with these, and some name this module. Add to it, but change nothing.
"""

import functools
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning
import torch
from torch import nn

import halfstep
from halfstep.compat.apex import amp, fp16_utils, normalization, optimizers, parallel

DATA = Path(__file__).parent / "data"
BEFORE, AFTER = range(3), range(3, 7)  # the batches on either side of saving
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def wave(*shape, phase):
    """Values that use all of fp32's bits, and depend on no generator or library function."""
    index = torch.arange(torch.Size(shape).numel()) + 131 * phase
    return ((index * index * 7919 + index * 104729) % 2003 - 1001).div(1001).reshape(shape)


def filled(model):
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight.copy_(wave(*weight.shape, phase=index) / 2)
    return model


def linear(state="exact"):
    return filled(nn.Linear(64, 64) if state == "compact" else nn.Linear(8, 4))


def exact_loss(model, batch, dtype=torch.float32):
    """For `linear`. Its gradients are exact in 16 bits, so they are the same on every CPU."""
    outputs, inputs = model.weight.shape
    x = wave(4, inputs, phase=batch).mul(3).round().to(dtype)
    return (model(x).float() * wave(4, outputs, phase=batch + 50).mul(3).round()).sum() / 16


def net(middle=nn.Tanh):
    return filled(nn.Sequential(nn.Linear(8, 8), middle(), nn.Tanh(), nn.Linear(8, 4)))


def norm_net():
    return net(functools.partial(nn.BatchNorm1d, 8))


def net_loss(model, batch, rows=16, dtype=torch.float32):
    output = model(wave(rows, 8, phase=batch).to(dtype))
    return nn.functional.mse_loss(output.float(), wave(rows, 4, phase=batch + 50))


def apex_norms():
    kinds = ("FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm")
    norms = [getattr(normalization, kind)(8, eps=0.01) for kind in kinds]
    return nn.Sequential(*norms, parallel.SyncBatchNorm(8, eps=0.01))


def doubled(module, x):
    return 2 * type(module).forward(module, x)


class Doubles:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


def with_own_forward(model):
    model.forward = functools.partial(doubled, model)
    return model


def with_wrapper(model):
    model.forward = Doubles(model.forward)
    return model


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def digest(tensors):
    """Every value of a small model, and a spread of a large one's."""
    values = flat(tensors)
    return values[:: 1 if len(values) < 512 else 61].clone()


def masters(run, model):
    exported = run.export()
    return flat(exported[name] for name, _ in model.named_parameters())


def policy():
    modules = {"3": "fp32", nn.BatchNorm1d: "fp32"}
    return halfstep.Policy("fp16", "fp16", modules=modules, operations={torch.tanh: "fp32"})


def scaler():
    return halfstep.LossScaler(
        init_scale=8,
        growth_factor=4,
        backoff_factor=0.25,
        growth_interval=2,
        backoff_interval=2,
        min_scale=2,
        max_scale=256,
        max_skips=5,
    )


def scaled_steps(scaler, model, optimizer, batches, overflows=()):
    """Returns the scale after each."""
    scales = []
    for batch in batches:
        loss = exact_loss(model, batch) * (torch.inf if batch in overflows else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales


def plain_steps(model, optimizer, batches):
    for batch in batches:
        exact_loss(model, batch, model.weight.dtype).backward()
        optimizer.step()
        optimizer.zero_grad()


def run_steps(run, model, batches, loss=exact_loss):
    for batch in batches:
        run.backward(loss(model, batch))
        step = run.step()
    return step


def amp_steps(model, optimizer, batches):
    for batch in batches:
        with amp.scale_loss(exact_loss(model, batch), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()


def fp16_optimizer_steps(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        optimizer.backward(exact_loss(model, batch, torch.float16))
        optimizer.step()


def adamw(model, kind=torch.optim.AdamW, **options):
    return kind(model.parameters(), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, **options)


def sgd(model, kind=torch.optim.SGD, **options):
    return kind(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1, **options)


# By name: how to make halfstep's optimizer, and the one of torch that it must match.
OWN = {
    "adamw": (functools.partial(adamw, kind=halfstep.optim.AdamW), adamw),
    "sgd": (functools.partial(sgd, kind=halfstep.optim.SGD), sgd),
}
# By name: the dtype of the model, and how to make the optimizer.
APEX = {
    "fused_adam": ("fp32", lambda m: adamw(m, optimizers.FusedAdam, adam_w_mode=False)),
    "fused_adam_masters": (
        "fp16",
        lambda m: adamw(m, optimizers.FusedAdam, capturable=True, master_weights=True),
    ),
    "fused_lamb": ("fp32", lambda m: adamw(m, optimizers.FusedLAMB, max_grad_norm=0.5)),
    "fused_sgd": ("fp32", lambda m: sgd(m, optimizers.FusedSGD, wd_after_momentum=True)),
    "larc": ("fp32", lambda m: parallel.LARC.LARC(sgd(m), trust_coefficient=0.5, clip=False)),
}


def prepared(precision, state):
    model = linear(state)
    optimizer = adamw(model)
    scaling = halfstep.LossScaler(init_scale=8, enabled=precision == "fp16")
    run = halfstep.prepare(model, optimizer, precision=precision, state=state, scaler=scaling)
    return run, model, optimizer


def full_run():
    model = norm_net()
    optimizer = sgd(model, halfstep.optim.SGD)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    options = {"precision": "fp16", "scheduler": scheduler, "scaler": scaler(), "clip_norm": 5}
    return halfstep.prepare(model, optimizer, **options), model


def finish_step(run, model, unscaled):
    if not unscaled:
        run.backward(net_loss(model, 21))
    return run.step()


def fp16_optimizer():
    model = linear().half()
    scaling = {"init_scale": 8.0, "scale_window": 2}
    return model, fp16_utils.FP16_Optimizer(adamw(model), 1.0, True, scaling, verbose=False)


@contextmanager
def amp_initialized(*arguments, **options):
    """amp's state belongs to the process, so it is put back."""
    state = amp._amp_state
    before = dict(vars(state))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "apex.amp is deprecated")
            amp.initialize(*arguments, verbosity=0, **options)
        yield
    finally:
        if hasattr(state, "handle"):
            state.handle._deactivate()
        vars(state).clear()
        vars(state).update(before)


@contextmanager
def one_rank():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.dtypes = linear(), set()

    def training_step(self, batch):
        self.dtypes.add(self.model.weight.dtype)
        return exact_loss(self.model, self.current_epoch)

    def configure_optimizers(self):
        return adamw(self.model)


class WithSpare(Task):
    """Two weights are in no optimizer. It writes to the frozen one, which so moves to fp32."""

    def __init__(self, phase):
        super().__init__()
        self.spare, self.phase = (
            nn.ParameterList([wave(4, 8, phase=phase) for _ in range(2)]),
            phase,
        )
        self.spare[1].requires_grad_(False)

    def on_train_batch_end(self, *_):
        if self.phase:
            self.spare[1].data.copy_(wave(4, 8, phase=self.phase) * (65 + self.current_epoch) / 64)


def fit(plugin, steps, save_to=None, resume_from=None, task=None):
    """Each epoch is one step."""

    class Saves(lightning.Callback):
        def on_train_epoch_end(self, trainer, task):
            if save_to is not None:
                trainer.save_checkpoint(save_to, weights_only=False)

    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[plugin],
        max_epochs=steps,
        callbacks=[Saves()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    task = task or Task()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # its advice depends on the machine
        trainer.fit(task, torch.utils.data.DataLoader([0]), ckpt_path=resume_from)
    return task


def with_teacher():
    pair = nn.ModuleDict({"student": linear(), "teacher": linear().requires_grad_(False)})
    return halfstep.prepare(pair, sgd(pair["student"]), precision="bf16"), pair
