"""`AdamW` and `SGD`, for loops that do not use `prepare`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from halfstep import errors, internals
from halfstep.internals.optim import without_hooks
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.kernels.rules import Rule, adam, sgd
from halfstep.optim.fallback import SwappedMasters
from halfstep.optim.fused import FusedUpdate, check_compact, weights_of
from halfstep.optim.repeats import Repeats
from halfstep.optim.state_dict import StateDictHooks
from halfstep.tensors import overlapping
from halfstep.weights.state import States


def is_compact(state: object) -> bool:
    return errors.choice("state", state, ("exact", "compact")) == "compact"


class Fused(Optimizer):
    """An optimizer that the kernels step by its class's `rule`.

    If one of torch's optimizers follows among the bases, its code steps what the kernels leave.
    """

    rule: type[Rule]
    _is_compact = False

    def __init__(self, *args: Any, state: str = "exact", **kwargs: Any) -> None:
        self._is_compact = is_compact(state)
        super().__init__(*args, **kwargs)
        set_hooks(self, None)

    def __getstate__(self) -> dict[str, Any]:
        self._hooks.claim_masters()
        extras = {weight: self._hooks.states[weight].saved_extra() for weight in weights_of(self)}
        return {**super().__getstate__(), "_saved_extras": extras, "_is_compact": self._is_compact}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved_extras = state.pop("_saved_extras", None)  # absent in `load_state_dict`
        super().__setstate__(state)
        if saved_extras is not None:
            set_hooks(self, None)
            for weight, saved in saved_extras.items():
                if saved is not None:
                    self._hooks.states[weight].offer(saved)

    def _start_alone(self) -> StateDictHooks:
        if self._is_compact:
            check_compact(self.rule, self.param_groups)
        self._kernels, self._repeats = Kernels(), Repeats()
        self._aliased: tuple[list[int], set[Tensor]] = ([], set())
        self._hooks = StateDictHooks(States(), self.rule, self._is_compact)
        self._hooks.unclaimed = {}
        self._hooks.conform(self)
        return self._hooks

    @internals.outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        weights, hooks = weights_of(self), self._hooks
        if self._aliased[0] != (identities := list(map(id, weights))):
            self._aliased = (identities, overlapping(weights))
            hooks.conform(self)
        if self._is_compact:
            check_compact(self.rule, self.param_groups)
        if hooks.unclaimed:
            hooks.claim_masters()
            hooks.unclaimed = {}
        one = torch.ones((), dtype=torch.float32, device=weights[0].device)
        with torch.no_grad(), uninterrupted():
            update = FusedUpdate(self, self.rule, hooks.states, self._aliased[1], self._repeats)
            try:
                update.allocate(self._kernels)
                update.check_gradients()
                if update.left_over:
                    with SwappedMasters(self, hooks.states) as swapped:
                        swapped.show(one, None, update.left_over)
                        without_hooks(super().step)(self)
                update.apply(self._kernels, one, one.bool())
            except BaseException:
                update.take_back()
                raise
        hooks.states.forget_loads()
        return loss


def hooks_of(optimizer: Optimizer) -> StateDictHooks | None:
    """Those of one of our own optimizers."""
    return vars(optimizer).get("_hooks") if isinstance(optimizer, Fused) else None


def set_hooks(optimizer: Optimizer, hooks: StateDictHooks | None) -> None:
    """Have one of our own optimizers use a run's records; with None, new ones of its own."""
    if isinstance(optimizer, Fused):
        if (old := hooks_of(optimizer)) is not None:
            old.remove()
        optimizer._hooks = hooks or optimizer._start_alone()
        optimizer._hooks.attach(optimizer)


class AdamW(Fused, torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass over memory. 16-bit parameters get masters.

    `state` is "exact", for fp32 masters and moments, or "compact", for 24 and 8 bits.
    """

    rule = adam.Adam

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
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, state=state
        )


class SGD(Fused, torch.optim.SGD):
    """`torch.optim.SGD` in one pass over memory. 16-bit parameters get masters.

    `state` is "exact", for fp32 masters and moments, or "compact", for 24 and 8 bits.
    """

    rule = sgd.SGD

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
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov, maximize=maximize, state=state
        )
