"""The private calls into `torch.amp.GradScaler`."""

from torch.amp import GradScaler

from halfstep.internals.optim import alive


def idle_grad_scales() -> list[float]:
    """Of the `GradScaler`s in the process that have scaled a loss, and have never unscaled."""
    found: list[float] = []
    for each in map(vars, alive(GradScaler)):
        if each.get("_scale") is not None and not each["_per_optimizer_states"]:
            now = float(each["_scale"]), int(each["_growth_tracker"])
            found += now[:1] * (now == (each["_init_scale"], each["_init_growth_tracker"]))
    return found
