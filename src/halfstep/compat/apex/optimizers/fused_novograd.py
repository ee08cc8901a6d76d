"""NovoGrad (Ginsburg et al., 2019): momentum, over a moving norm of each tensor's gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex._lists import Lists, rows_of
from halfstep.compat.apex.amp._amp_state import disable_casts
from halfstep.compat.apex.optimizers._base import ApexOptimizer, Group, Verdict
from halfstep.kernels import Kernels
from halfstep.kernels.rules import Moment, Rule
from halfstep.tensors import at_least_fp32

__all__ = ["FusedNovoGrad"]

_LARGEST, _EUCLIDEAN = 0, 2  # the values of `norm_type`


class _Mean(Rule):
    """Names the one moment. The update is not elementwise, so no kernel runs it."""

    moments = (Moment("exp_avg"),)


@torch.no_grad()
@disable_casts()
def multi_tensor_novograd(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, grad_norms: Tensor, lr: float,
    beta1: float, beta2: float, eps: float, step: int, bias_correction: int, weight_decay: float,
    grad_averaging: int, mode: int, norm_type: int,
) -> None:  # fmt: skip
    """`[grads, weights, means]`: one step of `FusedNovoGrad`. It does not use `flag`.

    `grad_norms` holds each tensor's moving norm, and is updated too.
    """
    rows = rows_of(tensor_lists, 3)
    _check_norm_type(norm_type)
    if grad_norms.shape != (len(rows),):
        raise RuntimeError(f"Expected {len(rows)} norms, not the shape {list(grad_norms.shape)}.")
    group = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    group |= {"step": step, "bias_correction": bias_correction, "grad_averaging": grad_averaging}
    group |= {"norm_type": norm_type}
    norms = _norms(Kernels(), tensor_lists[0], norm_type)
    for (grad, weight, mean), old, norm in zip(rows, grad_norms, norms, strict=True):
        old.copy_(average := _averaged(group, old, norm))
        wide = mean.reshape_as(weight).to(average.dtype)
        _step_weight(group, mode, weight, grad.reshape_as(weight), wide, average)
        mean.copy_(wide.reshape_as(mean))


def _check_norm_type(kind: int) -> None:
    if kind not in (_LARGEST, _EUCLIDEAN):
        raise RuntimeError(
            f"FusedNovoGrad's norm_type is 2, or 0 for the largest magnitude, not {kind!r}."
        )


def _norms(kernels: Kernels, grads: Sequence[Tensor], kind: int) -> list[Tensor]:
    """Each is on its gradient's device, in that one's dtype or fp32."""
    if grads and kind == _EUCLIDEAN:
        norms = list(kernels.sum_squares(grads).sqrt())
    else:
        norms = [grad.abs().max() if grad.numel() else grad.new_zeros(()) for grad in grads]
    return [
        norm.to(torch.promote_types(grad.dtype, torch.float32)).to(grad.device)
        for norm, grad in zip(norms, grads, strict=True)
    ]


def _averaged(group: Group, old: Tensor, norm: Tensor) -> Tensor:
    old, beta = old.to(norm), group["betas"][1]
    if group["norm_type"] == _EUCLIDEAN:  # the squares are averaged, and might overflow
        return torch.hypot(old * math.sqrt(beta), norm * math.sqrt(1 - beta))
    return old * beta + norm * (1 - beta)


def _step_weight(
    group: Group, mode: int, weight: Tensor, grad: Tensor, mean: Tensor, norm: Tensor
) -> None:
    betas, decay, master = group["betas"], group["weight_decay"], at_least_fp32(weight)
    first, second = (1 - b ** group["step"] if group["bias_correction"] else 1 for b in betas)
    grad, divisor = grad.to(master.dtype), norm / math.sqrt(second) + group["eps"]
    if not mode:
        grad = (grad / divisor).add_(master, alpha=decay)
    mean.mul_(betas[0]).add_(grad, alpha=1 - betas[0] if group["grad_averaging"] else 1)
    direction = mean / first
    if mode:
        direction.div_(divisor).add_(master, alpha=decay)
    weight.copy_(master.sub_(direction, alpha=float(group["lr"])))


class FusedNovoGrad(ApexOptimizer):
    """With `reg_inside_moment`, as in the paper, the norm and the decay apply before momentum."""

    moment_mode: int
    multi_tensor_novograd = staticmethod(multi_tensor_novograd)
    _layout = _Mean()
    _tensors_in_update = 4

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        mode = int(not reg_inside_moment)
        super().__init__(params, defaults, amsgrad, moment_mode=mode, set_grad_none=set_grad_none)
        self._before_step()

    def _before_step(self) -> None:
        for group in self.param_groups:
            _check_norm_type(group["norm_type"])
            if "exp_avg_sq" in group:
                self._take_norms_from(group)

    def _take_norms_from(self, group: Group) -> None:
        """apex's files hold two vectors in the group: for fp16 weights, and for the others."""
        stepped = [weight for weight in group["params"] if weight.grad is not None]
        stepped.sort(key=lambda weight: weight.dtype is not torch.float16)
        norms = [norm for vector in group["exp_avg_sq"] if vector is not None for norm in vector]
        if stepped and len(norms) != len(stepped):
            raise RuntimeError(
                f"The loaded state has {len(norms)} norms for a group in which {len(stepped)} "
                "parameters have gradients. Train the same parameters as the run that saved it."
            )
        if stepped:
            for weight, norm in zip(stepped, norms, strict=True):
                self.state[weight]["grad_norm"] = norm.to(weight.device, torch.float32, copy=True)
            del group["exp_avg_sq"]

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        for group in self.param_groups:
            stepped = [w for w in dict.fromkeys(group["params"]) if w.grad is not None]
            entries = list(self._entries(group))
            norms = _norms(self._kernels, [grad for _, grad, _ in entries], group["norm_type"])
            for owner, (weight, grad, (mean,)), norm in zip(stepped, entries, norms, strict=True):
                state = self.state[owner]
                if (old := state.get("grad_norm")) is None:
                    old = torch.zeros_like(norm) if group["init_zero"] else norm
                state["grad_norm"] = _averaged(group, old, norm)
                _step_weight(group, self.moment_mode, weight, grad, mean, state["grad_norm"])
