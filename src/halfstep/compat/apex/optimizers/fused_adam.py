"""`FusedAdam`, on the core's kernels."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex.optimizers._moments import TwoMoments
from halfstep.kernels import Slot
from halfstep.kernels.rules.adam import Adam
from halfstep.weights.state import States

_NO_CORRECTION = 2.0**40  # a step count at which every power of a beta is 0


class FusedAdam(TwoMoments):
    """AdamW, or with `adam_w_mode=False` Adam with L2 decay."""

    adam_w_mode: int
    master_weights: bool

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

    def _update(self, grads: list[Tensor]) -> None:
        one = torch.ones((), dtype=torch.float32, device=grads[0].device)
        for group in self.param_groups:
            # Without master weights, those of 16-bit parameters last for this one update.
            states = self._hooks.states if self.master_weights else States()
            fixed = {"amsgrad": False, "maximize": False}
            rule = Adam.from_group({**group, **fixed, "decoupled_weight_decay": self.adam_w_mode})
            done = group["step"] - 1 if group["bias_correction"] else _NO_CORRECTION
            slots = [
                Slot(w, states[w].ensure_master(), grad, moments, moments[0].new_full((), done))
                for w, grad, moments in self._entries(group)
            ]
            self._kernels.update(rule, slots, one, one.bool())
        self._hooks.states.forget_loads()
