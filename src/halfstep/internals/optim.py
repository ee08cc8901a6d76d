"""The private calls into optimizers and schedulers."""

import functools
import gc
import inspect
from typing import Any, TypeVar

from torch import Size, Tensor
from torch.amp import GradScaler
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer, _muon
from torch.optim import optimizer as optimizer_module
from torch.utils import _pytree

from halfstep.internals.assumptions import broken

T = TypeVar("T")

# The arguments that the update rules follow, or that choose only how torch computes the same.
_COMMON = "params lr weight_decay maximize foreach differentiable fused "
_ADAM = _COMMON + "betas eps amsgrad capturable decoupled_weight_decay"
_KNOWN = {
    Adam: _ADAM,
    AdamW: _ADAM,
    SGD: _COMMON + "momentum dampening nesterov",
    Muon: "params lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
}


@functools.cache
def new_settings(kind: type) -> dict[str, object]:
    """The defaults of the arguments that torch has added to its class since we wrote its rule."""
    arguments = inspect.signature(kind).parameters.values() if kind in _KNOWN else ()
    return {a.name: a.default for a in arguments if a.name not in _KNOWN[kind].split()}


def refuse_new_settings(optimizer: Optimizer) -> None:
    """The fused update would ignore them. Left at its default, one changes nothing."""
    kind: type = type(optimizer)
    for name, default in new_settings(kind).items():
        if any(group.get(name, default) != default for group in optimizer.param_groups):
            raise broken(f"{type(optimizer).__name__} has no {name}, or it is left at {default!r}")


def muon_rate(lr: float, adjust_lr_fn: str | None, shape: Size) -> float:
    """For a matrix of that shape. Torch is asked, since a release may add to the choices."""
    return _muon._adjust_lr(lr, adjust_lr_fn, shape)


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


def keep_from_schedulers(step: Any) -> None:
    """Have them leave unwrapped a bound `step` that calls `mark_stepped` itself."""
    step.__func__._wrapped_by_lr_sched = True


def alive(kind: type[T]) -> list[T]:
    """Every object of that class in the process. `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def grad_scalers_scales() -> list[Tensor]:
    """Those of all `GradScaler`s in the process that have scaled a loss."""
    return [scale for each in alive(GradScaler) if (scale := vars(each).get("_scale")) is not None]


def wrapped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that a wrapper such as Lookahead holds."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def walked_as_dict(kind: type[T]) -> type[T]:
    """For the class of an optimizer's entry, which `tree_map` would take for a leaf."""
    flatten, unflatten, with_keys = _pytree.SUPPORTED_NODES[dict][1:]
    _pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=with_keys)
    return kind
