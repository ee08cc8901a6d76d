"""`AdamW` and `SGD`, for loops that do not use `prepare`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from halfstep import errors
from halfstep.kernels import Kernels
from halfstep.optim import _compact
from halfstep.optim._fused import FusedUpdate
from halfstep.optim._stand_ins import StandIns, weights_of
from halfstep.optim._state import ExactState
from halfstep.weights.masters import Masters
from halfstep.weights.ties import overlapping


def check_state(state: object) -> str:
    return errors.choice("state", state, ("exact", "compact"))


class Fused(Optimizer):
    """Goes before one of torch's optimizers, whose own code steps what the kernels leave."""

    _is_compact = False

    def _start(self) -> None:
        self._kernels = Kernels()
        self._exact = ExactState(self, Masters(), compact=self._is_compact)
        self._exact.unclaimed = {}
        self._aliased: tuple[list[int], set[Tensor]] = ([], set())
        self._exact.conform(self)

    def _start_as(self, state: str) -> None:
        self._is_compact = check_state(state) == "compact"
        if self._is_compact:
            _compact.check_options(self.param_groups)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        self._exact.claim_masters()
        masters = {w: self._exact.masters.saved_extra(w) for w in weights_of(self)}
        return {**super().__getstate__(), "_saved_extras": masters, "_is_compact": self._is_compact}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved_extras = state.pop("_saved_extras", None)  # absent in `load_state_dict`
        super().__setstate__(state)
        if saved_extras is not None:
            self._start()
            for weight, saved in saved_extras.items():
                if saved is not None:
                    self._exact.masters.offer(weight, saved)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        weights = weights_of(self)
        if self._aliased[0] != (identities := list(map(id, weights))):
            self._aliased = (identities, overlapping(weights))
            self._exact.conform(self)
        if self._is_compact:
            _compact.check_options(self.param_groups)
        if self._exact.unclaimed:
            self._exact.claim_masters()
            self._exact.unclaimed = {}
        masters = self._exact.masters
        one = torch.ones((), dtype=torch.float32, device=weights[0].device)
        with torch.no_grad():
            update = FusedUpdate(self, self._aliased[1])
            if update.left_over:
                update.check_left_over(masters)
                with StandIns(self, masters) as stand_ins:
                    stand_ins.show(one, update.left_over)
                    _without_hooks(super().step)(self)
            update.apply(masters, self._kernels, one, one.bool())
        masters.withdraw_offers()
        return loss


def _without_hooks(step: Any) -> Callable[..., Any]:
    """They have already run, around our own `step`."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step.__func__


class AdamW(Fused, torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass over memory. 16-bit parameters get masters.

    `state` is "exact", for fp32 masters and moments, or "compact", for 24 and 8 bits.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state: str = "exact",
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._start_as(state)


class SGD(Fused, torch.optim.SGD):
    """`torch.optim.SGD` in one pass over memory. 16-bit parameters get masters.

    `state` is "exact", for fp32 masters and moments, or "compact", for 24 and 8 bits.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        state: str = "exact",
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, maximize=maximize)
        self._start_as(state)
