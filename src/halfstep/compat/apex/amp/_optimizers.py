"""Give an optimizer the methods that it has under amp."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.compat.apex.amp._amp_state import disable_casts, maybe_print
from halfstep.compat.apex.amp._stash import Stash
from halfstep.compat.apex.parallel.LARC import LARC
from halfstep.containers import map_nested
from halfstep.internals import optim as optim_internals
from halfstep.internals import outside_graphs
from halfstep.optim.optimizers import Fused
from halfstep.optim.state_dict import StateDictHooks
from halfstep.weights.state import States


def innermost(optimizer: Any) -> Any:
    return innermost(optimizer.optim) if isinstance(optimizer, LARC) else optimizer


def stash_of(optimizer: Any) -> Stash | None:
    return getattr(optimizer, "_amp_stash", None)


def attach(optimizer: Any, with_masters: bool, converted: bool) -> None:
    """`converted`: the dtypes of its parameters may just have changed."""
    stash = optimizer._amp_stash = Stash(optimizer, with_masters)
    inner = innermost(optimizer)
    if with_masters:
        _keep_state_exact(inner)
    elif converted and not isinstance(inner, Fused):  # whose state is always fp32
        _convert_state(inner)
    methods = _Methods(stash)
    for name in ("step", "zero_grad", "add_param_group"):
        setattr(optimizer, name, _as_method(getattr(methods, name), optimizer))
    optim_internals.keep_from_schedulers(optimizer.step)
    optimizer._amp_lazy_init = optimizer._lazy_init_maybe_master_weights = stash.set_up
    optimizer._master_params_to_model_params = stash.masters_to_model


def _keep_state_exact(optimizer: Any) -> None:
    """Have state that is loaded before set-up keep its bits."""
    if not optim_internals.takes_hooks(optimizer):
        for inner in optim_internals.wrapped_by(optimizer):
            _keep_state_exact(inner)
    elif not isinstance(optimizer, Fused):
        StateDictHooks(States()).attach(optimizer)


def _as_method(function: Callable[..., Any], optimizer: Any) -> types.MethodType:
    """Schedulers and wrappers take a method apart by `__func__` and `__self__`."""

    @outside_graphs
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    method.__name__ = function.__name__
    return types.MethodType(method, optimizer)


def _convert_state(optimizer: Any) -> None:
    for weight, state in optimizer.state.items():
        if isinstance(weight, Tensor) and weight.is_floating_point():

            def convert(tensor: Tensor, dtype: torch.dtype = weight.dtype) -> Tensor:
                return tensor.to(dtype) if tensor.is_floating_point() else tensor

            state.update(map_nested(convert, state, skip=lambda key, _: key == "step"))


class _Methods:
    """The wrappers of an optimizer's `step`, `zero_grad` and `add_param_group`."""

    def __init__(self, stash: Stash) -> None:
        self._stash = stash
        optimizer = stash.optimizer
        self._step, self._zero_grad = optimizer.step, optimizer.zero_grad
        self._add_param_group = optimizer.add_param_group

    def step(self, *args: Any, **kwargs: Any) -> Any:
        stash = self._stash
        closure = args[0] if args else kwargs.get("closure")
        if closure is not None and (stash.with_masters or stash.already_patched):
            raise RuntimeError(
                "amp cannot step with a closure on master weights, or after an overflow. Call "
                "the closure yourself and then step(), or use halfstep.prepare, which takes one."
            )
        optim_internals.mark_stepped(innermost(stash.optimizer))
        if stash.already_patched:
            return self._skip()
        if stash.params_have_scaled_gradients and any(w.grad is not None for w in stash.weights()):
            raise RuntimeError(
                "The gradients are still scaled, because the last amp.scale_loss had "
                "delay_unscale=True. Pass delay_unscale=False in the last pass before a step."
            )
        with disable_casts():
            if not stash.with_masters:
                return self._step(*args, **kwargs)
            with stash.stepping():
                return self._step(*args, **kwargs)

    def _skip(self) -> None:
        stash = self._stash
        if stash.overflow is not None:
            loss_id, scaler = stash.overflow
            maybe_print(
                f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale "
                f"to {scaler.loss_scale()}"
            )
        stash.clear_sums()
        stash.already_patched, stash.overflow = False, None

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._stash.with_masters:
            self._stash.zero_grad(args[0] if args else kwargs.get("set_to_none", False))
        else:
            self._zero_grad(*args, **kwargs)
            self._stash.params_have_scaled_gradients = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        stash, groups = self._stash, self._stash.optimizer.param_groups
        if not isinstance(param_group, dict):
            raise AssertionError(f"A param group is a dict, not a {type(param_group).__name__}.")
        stash.set_up()
        self._add_param_group(param_group)
        try:
            if any(weight in stash.masters for weight in groups[-1]["params"]):
                raise ValueError("some parameters appear in more than one parameter group")
            stash.set_up()
        except (TypeError, ValueError):
            groups.pop()
            raise
