"""Write a sample of each pickle and file that a user of halfstep 0.1.0 can hold.

    PYTHONPATH=tests python tests/released/write_samples.py

It ran on that release, and what it wrote must never be written again by later code. `expected.pt`
holds what the saved objects themselves went on to do, with no loading in between.
"""

import sys

import torch
from released import programs as p
from torch import nn

import halfstep
from halfstep.compat.apex import amp, fp16_utils, parallel
from halfstep.compat.fairscale.nn import checkpoint_wrapper as fairscale_wrapper
from halfstep.compat.fairseq.modules.checkpoint_activations import checkpoint_wrapper
from halfstep.compat.lightning_lite.plugins import MixedPrecision
from halfstep.integrations.lightning import FabricPrecision, TrainerPrecision

expected = {}


def save(name, value):
    torch.save(value, p.DATA / f"{name}.pt")


def scalers():
    for stage in ("between_steps", "unscaled", "overflowed", "stepped"):
        model, scaler = p.linear(), p.scaler()
        optimizer = p.sgd(model)
        p.scaled_steps(scaler, model, optimizer, p.BEFORE)
        if stage != "between_steps":
            loss = p.exact_loss(model, 3) * (torch.inf if stage == "overflowed" else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
        if stage == "stepped":
            scaler.step(optimizer)
        gradients = [weight.grad for weight in model.parameters()]  # a parameter's pickle has none
        save(f"scaler_{stage}", (scaler, model, optimizer, gradients))
    model, scaler = p.linear(), p.scaler()
    p.scaled_steps(scaler, model, p.sgd(model), p.BEFORE, overflows=[2])
    save("scaler_after_a_skip", scaler)
    save("scaler_state", scaler.state_dict())
    save("scaler_disabled", halfstep.LossScaler(enabled=False))


def own_optimizers():
    for kind, (make, _) in p.OWN.items():
        for precision, dtype in p.DTYPES.items():
            for state in ("exact", "compact"):
                model = p.linear(state).to(dtype)
                optimizer = make(model, state=state)
                p.plain_steps(model, optimizer, p.BEFORE)
                save(name := f"{kind}_{precision}_{state}", (model, optimizer))
                if state == "compact":  # stock torch is the oracle of the others
                    p.plain_steps(model, optimizer, p.AFTER)
                    run = halfstep.prepare(model, optimizer, precision=precision)
                    expected[name] = p.digest(run.export().values())


def stock_checkpoints():
    for precision in ("bf16", "fp16"):
        for state, steps in (("exact", 3), ("compact", 3), ("exact", 0)):
            run, model, optimizer = p.prepared(precision, state)
            if steps:
                p.run_steps(run, model, p.BEFORE)
            name = f"stock_{precision}_{state if steps else 'unstepped'}"
            save(name, (model.state_dict(), optimizer.state_dict()))
            before = p.digest(run.export().values())
            p.run_steps(run, model, p.AFTER)
            expected[name] = (before, p.digest(run.export().values()))
    run, model, optimizer = p.prepared("bf16", "exact")
    p.run_steps(run, model, p.BEFORE)
    save("prepared_with_optimizer", (model, optimizer))


def unfinished_steps():
    for stage in ("scaled", "unscaled"):
        run, model = p.full_run()
        p.run_steps(run, model, p.BEFORE, p.net_loss)
        earlier_mean = model[1].running_mean.clone()
        run.backward(p.net_loss(model, 20))
        if stage == "unscaled":
            run.unscale()
        run.save(p.DATA / f"run_{stage}.pt", extra={"batch": 20})
        before = p.masters(run, model)
        step = p.finish_step(run, model, stage == "unscaled")
        p.run_steps(run, model, p.AFTER, p.net_loss)
        expected[f"run_{stage}"] = {
            "before": before,
            "grad_norm": step.grad_norm,
            "after": p.masters(run, model),
            "earlier_mean": earlier_mean,
            "last_mean": model[1].running_mean,
            "scaler": run.scaler.state_dict(),
        }


def models():
    for name, model, options in (
        ("prepared_bf16", p.net(), {"precision": "bf16"}),
        ("prepared_fp16_min", p.net(), {"precision": "fp16", "memory": "min"}),
        ("prepared_mixed", p.net(), {"precision": "bf16-mixed"}),
        ("prepared_recomputed", halfstep.recompute(p.net()), {"precision": "bf16"}),
    ):
        run = halfstep.prepare(model, p.sgd(model), **options)
        run.backward(p.net_loss(model, 0))
        save(name, model)
    model = p.net()
    run = halfstep.prepare(model, p.sgd(model), precision="bf16")
    save("prepared_wrapped", p.with_wrapper(model))

    for name, model in {
        "recomputed": halfstep.recompute(p.net()),
        "recomputed_offload": halfstep.recompute(p.net(), offload=True),
        "recomputed_own_forward": halfstep.recompute(p.with_own_forward(p.net())),
        "recomputed_wrapped": p.with_wrapper(halfstep.recompute(p.net())),
        "fairseq": checkpoint_wrapper(p.net()),
        "fairseq_offload": checkpoint_wrapper(p.net(), offload_to_cpu=True),
        "fairscale": fairscale_wrapper(p.net()),
        "fairscale_offload": fairscale_wrapper(p.net(), offload_to_cpu=True),
    }.items():
        p.net_loss(model, 0).backward()
        save(name, model)


def apex_models():
    for name, level, model, options in (
        ("apex_o1", "O1", p.net(), {}),
        ("apex_o1_outputs", "O1", p.net(), {"cast_model_outputs": torch.float64}),
        ("apex_o2", "O2", p.norm_net(), {}),
        ("apex_o3", "O3", p.net(), {}),
        ("apex_o2_recomputed", "O2", halfstep.recompute(p.net()), {}),
    ):
        optimizer = p.sgd(model)
        with p.amp_initialized(model, optimizer, opt_level=level, **options):
            with amp.scale_loss(p.net_loss(model, 0), optimizer) as scaled:
                scaled.backward()
            save(name, model)
    model = p.net()
    with p.amp_initialized(model, p.sgd(model), opt_level="O2"):
        save("apex_o2_then_recomputed", halfstep.recompute(model))
    save("apex_fp16_model", fp16_utils.FP16Model(p.net()))
    save("apex_network_to_half", fp16_utils.network_to_half(p.net()))
    save("apex_norms", p.net(p.apex_norms))
    with p.one_rank():
        save("apex_ddp", parallel.DistributedDataParallel(p.net(), delay_allreduce=True))


def apex_state():
    for name, (precision, make) in p.APEX.items():
        model = p.linear().to(p.DTYPES[precision])
        optimizer = make(model)
        p.plain_steps(model, optimizer, p.BEFORE)
        save(f"apex_{name}", (model, optimizer))
        save(f"apex_{name}_state", (model.state_dict(), optimizer.state_dict()))
        p.plain_steps(model, optimizer, p.AFTER)
        expected[f"apex_{name}"] = p.flat(model.parameters())

    model, optimizer = p.fp16_optimizer()
    p.fp16_optimizer_steps(model, optimizer, p.BEFORE)
    save("apex_fp16_optimizer", (model.state_dict(), optimizer.state_dict()))

    model = p.linear()
    optimizer = p.adamw(model)
    with p.amp_initialized(model, optimizer, opt_level="O2", max_loss_scale=64.0):
        p.amp_steps(model, optimizer, p.BEFORE)
        save("apex_checkpoint", (model.state_dict(), optimizer.state_dict(), amp.state_dict()))

    dynamic = fp16_utils.DynamicLossScaler(init_scale=64, scale_factor=4, scale_window=3)
    for overflow in (True, False):
        dynamic.update_scale(overflow)
    save("apex_scalers", (fp16_utils.LossScaler(32), dynamic))


def records():
    save("policy", p.policy())
    model = nn.Sequential(p.net(), nn.Linear(4, 4))
    halfstep.recompute(p.filled(model)[0])
    run = halfstep.prepare(model, p.adamw(model), precision="fp16", scaler=p.scaler())
    applied = p.run_steps(run, model, p.BEFORE, lambda *given: p.net_loss(*given, rows=4096))
    skipped = p.run_steps(run, model, [3], lambda *given: p.net_loss(*given) * torch.inf)
    report = run.report()
    run, model, _ = p.prepared("bf16", "exact")
    steps = [applied, skipped, p.run_steps(run, model, [0])]
    save("steps", steps)
    expected["steps"] = [(step.applied, step.grad_norm, step.loss_scale) for step in steps]

    model = p.net()
    with torch.no_grad():
        model[3].weight.mul_(1e6)
    diagnosis = halfstep.diagnose(model, lambda: p.net_loss(model, 0), "fp16-mixed")
    for name, record in (("report", report), ("diagnosis", diagnosis)):
        save(name, record)
        expected[name] = record.to_dict()


def plugins():
    options = {"memory": "min", "clip_norm": 0.5}
    save("fabric_precision", FabricPrecision("fp16", scaler=p.scaler(), **options))
    plugin = TrainerPrecision("fp16", scaler=p.scaler(), **options)
    save("trainer_precision", plugin)
    p.fit(plugin, len(p.BEFORE), save_to=p.DATA / "trainer_checkpoint.pt")
    save("trainer_precision_after_fit", plugin)
    save("lite_precision", MixedPrecision(16, "cpu", p.scaler()))


if __name__ == "__main__":
    if any(p.DATA.glob("*.pt")):
        sys.exit("The samples exist. They stand for files that users hold, so they must stay.")
    scalers()
    own_optimizers()
    stock_checkpoints()
    unfinished_steps()
    models()
    apex_models()
    apex_state()
    records()
    plugins()
    save("expected", expected)
