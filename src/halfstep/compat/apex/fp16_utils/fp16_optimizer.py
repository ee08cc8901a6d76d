"""`FP16_Optimizer`: amp's masters and scaler, behind the older interface."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.compat._imports import not_provided
from halfstep.compat.apex.amp._backward import ScaledPass
from halfstep.compat.apex.amp._stash import Stash
from halfstep.compat.apex.amp.scaler import LossScaler
from halfstep.optim.fused import weights_of

# The state holds the scaler itself, under our name or, in the files that apex wrote, under its own.
torch.serialization.add_safe_globals([LossScaler, (LossScaler, "apex.amp.scaler.LossScaler")])


def _forwarded(name: str) -> Any:
    """A property that reads and writes the wrapped optimizer's attribute."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class FP16_Optimizer:
    """Wraps the optimizer of a model that is already in fp16."""

    param_groups, state = _forwarded("param_groups"), _forwarded("state")

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer, self.verbose = init_optimizer, verbose
        self.dynamic_loss_scale = dynamic_loss_scale
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.overflow = False
        self.first_closure_call_this_step = True
        self._unscaled = False  # the masters hold all that backward has produced
        self._spoiled = False  # by an earlier pass of this step
        self._stash = Stash(init_optimizer, with_masters=True)
        self._stash.set_up()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("fp16_", "fp32_", "all_fp")):
            return getattr(self._stash, name)
        raise AttributeError(not_provided(f"apex.fp16_utils.FP16_Optimizer.{name}"))

    def __getstate__(self) -> Any:
        raise RuntimeError("An FP16_Optimizer cannot be pickled. Save its state_dict().")

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self._stash.zero_grad(set_grads_to_None)
        self._unscaled = self._spoiled = False

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Call it in place of `loss.backward()`. Several calls add up."""
        backward = ScaledPass([self._stash], self.loss_scaler, delayed=not update_master_grads)
        with backward:
            (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        self._unscaled = False
        if update_master_grads:
            self._learn_from(backward)

    def update_master_grads(self) -> None:
        """Unscale what `backward(update_master_grads=False)`, or the program itself, has left."""
        if self._unscaled:
            return
        if not self._stash.params_have_scaled_gradients:
            self._stash.params_have_scaled_gradients = True
            self._stash.gradient_scale = self.loss_scale
        with ScaledPass([self._stash], self.loss_scaler, delayed=False) as backward:
            pass
        self._learn_from(backward)

    def _learn_from(self, backward: ScaledPass) -> None:
        self.overflow = self._spoiled = backward.update_scaler() or self._spoiled
        self._unscaled = True

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Returns the norm before clipping, or -1 after an overflow."""
        if self.overflow:
            return -1
        return float(
            torch.nn.utils.clip_grad_norm_(weights_of(self.optimizer), max_norm, norm_type)
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure zeroes the gradients, calls `backward` and returns the loss."""
        if self._stash.params_have_scaled_gradients:
            self.update_master_grads()
        try:
            if closure is None and self.overflow:
                self._report("Skipping step")
                self._stash.clear_sums()
                return None
            with self._stash.stepping():
                if closure is None:
                    return self.optimizer.step()
                return self.optimizer.step(lambda: self._evaluate(closure))
        finally:
            self._unscaled = self._spoiled = False
            self.first_closure_call_this_step = True

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._stash.masters_to_model()  # a line search has moved the masters
        self.first_closure_call_this_step = False
        while True:
            scale = self.loss_scale
            loss = closure()
            if not self.overflow:
                return loss
            if not 0 < self.loss_scale < scale:
                raise FloatingPointError(
                    "The closure's gradients are not finite at any loss scale. Look for NaN or inf "
                    "in the data and the loss."
                )
            self._report("Evaluating the closure again")
            self.zero_grad()

    def _report(self, action: str) -> None:
        if self.verbose:
            print(f"Gradient overflow.  {action}, reducing loss scale to {self.loss_scale}")

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, the scaler and the master weights."""
        self._stash.catch_up()
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self._stash.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the model's own state as well, before or after."""
        self._stash.catch_up()
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler = copy.copy(state_dict["loss_scaler"])
        for name in ("dynamic_loss_scale", "overflow", "first_closure_call_this_step"):
            setattr(self, name, state_dict[name])
        groups = zip(self._stash.fp32_from_fp16_groups, state_dict["fp32_from_fp16"], strict=True)
        for masters, saved in groups:
            for master, value in zip(masters, saved, strict=True):
                master.detach().copy_(value.detach())
