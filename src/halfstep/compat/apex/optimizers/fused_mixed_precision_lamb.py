"""LAMB with master weights, which takes a `GradScaler`'s verdict without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.optimizers._base import ApexOptimizer, Group, Verdict, number_on
from halfstep.compat.apex.optimizers.fused_lamb import clip_divisor, lamb_update
from halfstep.optim.fused import weights_of
from halfstep.tensors import HALF

__all__ = ["FusedMixedPrecisionLamb"]


class FusedMixedPrecisionLamb(ApexOptimizer):
    """`FusedLAMB`, with fp32 masters for the weights of `reduced_precision_dtype`.

    A group's `lr` and `step` are tensors, which programs' schedules compute with.
    """

    adam_w_mode: int
    use_nvlamb: bool
    reduced_precision_dtype: torch.dtype | None
    _step_supports_amp_scaling = True
    _tensors_in_update = 9

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        if reduced_precision_dtype not in (None, torch.float32, *HALF):
            raise TypeError(
                "reduced_precision_dtype is torch.float16, torch.bfloat16 or None, not "
                f"{reduced_precision_dtype!r}."
            )
        defaults = {
            "lr": lr,
            "step": step,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(
            params,
            defaults,
            amsgrad,
            adam_w_mode=int(adam_w_mode),
            set_grad_none=True,
            use_nvlamb=use_nvlamb,
            reduced_precision_dtype=reduced_precision_dtype,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Each group gets tensors of its own, since schedulers write them in place."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        device = self._device_of(group)
        group["lr"] = number_on(device, group["lr"], torch.float32)
        group["step"] = number_on(device, group["step"], torch.int32).reshape(1)

    def _device_of(self, group: Group) -> torch.device:
        weights = group["params"] or weights_of(self)
        return weights[0].device if weights else torch.device("cpu")

    def _count(self, group: Group, verdict: Verdict | None) -> None:
        device = self._device_of(group)
        more = 1 if verdict is None else number_on(device, verdict.applied, torch.int32)
        group["step"] = (number_on(device, group.get("step", 0), torch.int32) + more).reshape(1)

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        norm = self._kernels.sum_squares(grads).sum().sqrt()
        multiplier = 1.0 if verdict is None else verdict.multiplier.to(norm.device)
        divisor = clip_divisor(norm * multiplier, self.defaults["max_grad_norm"]) / multiplier
        for group in self.param_groups:
            for weight, grad, moments in self._entries(group):
                self._step_weight(group, weight, grad, moments, divisor, verdict)

    def _step_weight(
        self, group: Group, weight: Tensor, grad: Tensor, moments: Sequence[Tensor],
        divisor: Tensor, verdict: Verdict | None,
    ) -> None:  # fmt: skip
        is_reduced = weight.dtype is self.reduced_precision_dtype and weight.dtype in HALF
        state = self._hooks.states[weight] if is_reduced else None
        if state is not None and state.ensure_master() is None:
            state = None
        held = [weight if state is None else state.read(), *moments]
        new = held if verdict is None else [tensor.clone() for tensor in held]
        near = {key: number_on(weight.device, group[key], torch.float32) for key in ("lr", "step")}
        entry = new[0], grad, new[1:]
        lamb_update({**group, **near}, [entry], divisor, self.adam_w_mode, self.use_nvlamb)
        if verdict is not None:
            for old, value in zip(held, new, strict=True):
                old.copy_(torch.where(verdict.applied.to(old.device), value, old))
        if state is not None:
            state.write(held[0])
