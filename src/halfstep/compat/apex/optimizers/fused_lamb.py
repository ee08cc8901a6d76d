"""`FusedLAMB`, on the core's rule."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat._imports import refusal
from halfstep.compat.apex.optimizers._lamb import LambRule, clip_divisor, lamb_update
from halfstep.compat.apex.optimizers._moments import TwoMoments

__getattr__ = refusal(__name__)


class FusedLAMB(TwoMoments):
    """LAMB, after clipping all gradients together to `max_grad_norm`."""

    adam_w_mode: int
    use_nvlamb: bool

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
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
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
        )

    def _update(self, grads: list[Tensor]) -> None:
        norm = self._kernels.sum_squares(grads).sum().sqrt()
        divisor = clip_divisor(norm, self.defaults["max_grad_norm"])
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            rule = LambRule(
                float(group["lr"]),
                beta1,
                beta2,
                group["eps"],
                group["weight_decay"],
                decoupled=bool(self.adam_w_mode),
                bias_correction=group["bias_correction"],
                grad_averaging=group["grad_averaging"],
                always_adapt=self.use_nvlamb,
            )
            for weight, grad, moments in self._entries(group):
                lamb_update(rule, weight, grad, moments, group["step"], divisor)
