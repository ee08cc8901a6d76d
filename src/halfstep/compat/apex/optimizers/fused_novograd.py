"""NovoGrad (Ginsburg et al., 2019): momentum, over a moving norm of each tensor's gradient."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.optimizers._base import ApexOptimizer, Group, Verdict
from halfstep.kernels.rules import Moment, Rule

__all__ = ["FusedNovoGrad"]

_LARGEST, _EUCLIDEAN = 0, 2  # the values of `norm_type`


class _Mean(Rule):
    """Names the one moment. The update is not elementwise, so no kernel runs it."""

    moments = (Moment("exp_avg"),)


class FusedNovoGrad(ApexOptimizer):
    """With `reg_inside_moment`, as in the paper, the norm and the decay apply before momentum."""

    moment_mode: int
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
            if group["norm_type"] not in (_LARGEST, _EUCLIDEAN):
                raise RuntimeError(
                    "FusedNovoGrad's norm_type is 2, or 0 for the largest magnitude, not "
                    f"{group['norm_type']!r}."
                )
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
            entries = list(self._entries(group))
            norms = self._norms([grad for _, grad, _ in entries], group["norm_type"])
            for (weight, grad, (mean,)), norm in zip(entries, norms, strict=True):
                average = self._averaged(group, weight, norm.to(weight.device))
                self._step_weight(group, weight, grad.float(), mean, average)

    def _norms(self, grads: list[Tensor], kind: int) -> list[Tensor]:
        if grads and kind == _EUCLIDEAN:
            return list(self._kernels.sum_squares(grads).sqrt().float())
        return [(g.abs().max() if g.numel() else g.new_zeros(())).float() for g in grads]

    def _averaged(self, group: Group, weight: Tensor, norm: Tensor) -> Tensor:
        entry, beta = self.state[weight], group["betas"][1]
        old = entry.get("grad_norm")
        if old is None:
            old = torch.zeros_like(norm) if group["init_zero"] else norm
        old = old.to(norm)
        if group["norm_type"] == _EUCLIDEAN:  # the squares are averaged, and might overflow
            entry["grad_norm"] = torch.hypot(old * math.sqrt(beta), norm * math.sqrt(1 - beta))
        else:
            entry["grad_norm"] = old * beta + norm * (1 - beta)
        return entry["grad_norm"]

    def _step_weight(
        self, group: Group, weight: Tensor, grad: Tensor, mean: Tensor, norm: Tensor
    ) -> None:
        betas, decay, master = group["betas"], group["weight_decay"], weight.float()
        first, second = (1 - b ** group["step"] if group["bias_correction"] else 1 for b in betas)
        divisor = norm / math.sqrt(second) + group["eps"]
        if not self.moment_mode:
            grad = (grad / divisor).add_(master, alpha=decay)
        mean.mul_(betas[0]).add_(grad, alpha=1 - betas[0] if group["grad_averaging"] else 1)
        direction = mean / first
        if self.moment_mode:
            direction.div_(divisor).add_(master, alpha=decay)
        weight.copy_(master.sub_(direction, alpha=float(group["lr"])))
