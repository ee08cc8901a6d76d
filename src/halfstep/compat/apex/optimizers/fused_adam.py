"""`FusedAdam` and the functions of `amp_C` that it offers, on the core's kernels."""

from functools import cached_property

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex._lists import Lists, rows_of
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.optimizers._base import ApexOptimizer, Group, Verdict
from halfstep.compat.apex.optimizers._elementwise import Count, step_entries, step_rows
from halfstep.kernels.rules.adam import Adam
from halfstep.optim.fused import weights_of
from halfstep.weights.state import States

__all__ = ["FusedAdam"]

_NO_CORRECTION = 2.0**40  # a step count at which every power of a beta is 0


def multi_tensor_adam(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, lr: float, beta1: float, beta2: float,
    eps: float, step: int, mode: int, bias_correction: int, weight_decay: float,
) -> None:  # fmt: skip
    """`[grads, weights, means, squares]`: one step of `FusedAdam`. It does not use `flag`."""
    group = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    group |= {"step": step, "bias_correction": bias_correction}
    step_rows(_rule(group, mode), rows_of(tensor_lists, 4), _done(group), None)


def multi_tensor_adam_capturable(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, lr: Tensor, beta1: float, beta2: float,
    eps: float, step: Tensor, mode: int, bias_correction: int, weight_decay: float,
    inv_scale: Tensor,
) -> None:  # fmt: skip
    """The same on `grads * inv_scale`. Nothing changes if `flag` is set."""
    group = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    group |= {"step": step, "bias_correction": bias_correction}
    verdict = Verdict(inv_scale.reshape(()).float(), flag.reshape(()) == 0)
    step_rows(_rule(group, mode), rows_of(tensor_lists, 4), _done(group), verdict)


def multi_tensor_adam_capturable_master(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, *settings: object
) -> None:
    """The same on a fifth list, of fp32 masters, which are then rounded into the weights."""
    rows = rows_of(tensor_lists, 5)
    grads, _, means, squares, masters = tensor_lists
    multi_tensor_adam_capturable(chunk_size, flag, [grads, masters, means, squares], *settings)  # type: ignore[arg-type]
    with torch.no_grad(), disable_casts():
        for _, weight, _, _, master in rows:
            weight.copy_(torch.where(flag.reshape(()) == 0, master.reshape_as(weight), weight))


def _rule(group: Group, decoupled: int) -> Adam:
    fixed = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": bool(decoupled)}
    return Adam.from_group({**group, **fixed})


def _done(group: Group) -> Count:
    return group["step"] - 1 if group["bias_correction"] else _NO_CORRECTION


class FusedAdam(ApexOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay."""

    adam_w_mode: int
    capturable: bool
    master_weights: bool
    multi_tensor_adam = staticmethod(multi_tensor_adam)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if master_weights and not capturable:
            raise RuntimeError("FusedAdam's master_weights=True needs capturable=True.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(
            params,
            {**defaults, "weight_decay": weight_decay},
            amsgrad,
            adam_w_mode=int(adam_w_mode),
            set_grad_none=set_grad_none,
            capturable=capturable,
            master_weights=master_weights,
        )

    @cached_property
    def _step_supports_amp_scaling(self) -> bool:
        """Only for fp16, which `GradScaler` refuses: Lightning will not clip where this holds."""
        return self.capturable and any(w.dtype is torch.float16 for w in weights_of(self))

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        verdict = verdict or Verdict.unscaled(grads[0].device)
        for group in self.param_groups:
            # Without master weights, those of 16-bit parameters last for this one update.
            states = self._hooks.states if self.master_weights else States()
            rule, entries = _rule(group, self.adam_w_mode), self._entries(group)
            step_entries(self._kernels, rule, entries, _done(group), states, verdict)
