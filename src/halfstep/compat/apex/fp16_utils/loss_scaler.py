"""The loss scalers that programs drive by hand."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from halfstep.compat.apex.amp.scaler import advance_numbers
from halfstep.kernels import Kernels
from halfstep.weights.gradient_values import real_values


class LossScaler:
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """The scale stays."""

    def scale_gradient(self, module: Any, grad_in: Iterable[Tensor], grad_out: Any) -> Any:
        return tuple(self.loss_scale * grad for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.loss_scale).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """A scale that falls on an overflow, and grows after `scale_window` steps without one."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        grads = [real_values(weight.grad.detach()) for weight in params if weight.grad is not None]
        return bool(grads) and not Kernels().sum_squares(grads).isfinite().all()

    def update_scale(self, overflow: bool) -> None:
        good = (self.cur_iter - self.last_overflow_iter - 1) % self.scale_window
        self.cur_scale, _ = advance_numbers(
            self.cur_scale, good, overflow, self.scale_factor, self.scale_window, (1, math.inf)
        )
        if overflow:
            self.last_overflow_iter = self.cur_iter
        self.cur_iter += 1
