"""The private calls into optimizers and schedulers."""

import gc
from typing import Any, TypeVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

T = TypeVar("T")


def is_step_watched(optimizer: Optimizer, ours: int) -> bool:
    """Whether `step` is hooked by others than us, who hold `ours` hooks, or has been replaced.

    A scheduler's call counter does not count.
    """
    step = vars(optimizer).get("step")
    return bool(
        len(optimizer._optimizer_step_pre_hooks) > ours
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
        or (step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step)
    )


def without_hooks(step: Any) -> Any:
    """The function of a bound `step`, for a caller around which the hooks have already run."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step.__func__


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    tables = ("step_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return all(f"_optimizer_{table}_hooks" in vars(optimizer) for table in tables)


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell torch's schedulers that the update came first, or they warn about the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def alive(kind: type[T]) -> list[T]:
    """Every object of that class in the process. `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def grad_scalers_scales() -> list[Tensor]:
    """Those of all `GradScaler`s in the process that have scaled a loss."""
    return [scale for each in alive(GradScaler) if (scale := vars(each).get("_scale")) is not None]


def wrapped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that a wrapper such as Lookahead holds."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
