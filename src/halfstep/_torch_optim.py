"""The part of `_torch` that reaches into optimizers and schedulers."""

from typing import Any

from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module


def has_step_hooks(optimizer: Optimizer, ours: int) -> bool:
    """Whether anybody but us, who hold `ours` hooks, watches `optimizer.step`."""
    return bool(
        len(optimizer._optimizer_step_pre_hooks) > ours
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    tables = ("step_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return all(f"_optimizer_{table}_hooks" in vars(optimizer) for table in tables)


def has_patched_step(optimizer: Optimizer) -> bool:
    """Whether `step` was replaced on the instance, other than by a scheduler's call counter."""
    step = vars(optimizer).get("step")
    return step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell torch's schedulers that the update came first, or they warn about the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def tell_schedulers_step_is_counted(step: Any) -> None:
    """For a stand-in of `optimizer.step` that calls `mark_stepped` itself."""
    step._wrapped_by_lr_sched = True


def wrapped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that a wrapper such as Lookahead holds."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
