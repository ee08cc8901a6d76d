"""An optimizer that a run steps: by the kernels if they know its rule, else by its own code."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import _torch_optim
from halfstep._nested import tensors_in
from halfstep.kernels import Kernels
from halfstep.optim import _compact
from halfstep.optim._fused import FusedUpdate
from halfstep.optim._optimizers import SGD, AdamW, Fused
from halfstep.optim._stand_ins import StandIns, weights_of
from halfstep.optim._state import ExactState
from halfstep.weights.masters import Masters
from halfstep.weights.rollback import undone_on_error
from halfstep.weights.ties import overlapping

# Exact classes only: a subclass may have changed the rule.
_KNOWN = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, AdamW, SGD)


def has_known_rule(optimizer: Optimizer) -> bool:
    return type(optimizer) in _KNOWN


def inherit_masters(masters: Masters, optimizer: Optimizer) -> None:
    """From one of ours that has been stepping alone."""
    if isinstance(optimizer, Fused):
        optimizer._exact.claim_masters()
        masters.adopt(optimizer._exact.masters)


def state_holder(optimizer: Optimizer) -> Optimizer:
    """The optimizer itself, or the one inside a wrapper, such as Lookahead, that takes no hooks."""
    if _torch_optim.takes_hooks(optimizer):
        return optimizer
    inner = _torch_optim.wrapped_by(optimizer)
    if len(inner) != 1:
        raise TypeError(
            f"{type(optimizer).__name__} never called Optimizer.__init__, so halfstep cannot keep "
            "its state exact. Add that call, or pass the optimizers that it wraps, as a list."
        )
    return state_holder(inner[0])


def check_steppable(optimizer: Optimizer, converted: Iterable[Tensor]) -> None:
    """Refuse one that would go on updating the memory that `converted` weights will leave."""
    state_holder(optimizer)
    weights, leaving = set(weights_of(optimizer)), set(converted)
    views = set(tensors_in(vars(optimizer))) - weights - leaving
    if views and overlapping([*views, *(leaving & weights)]) & leaving:
        raise ValueError(
            f"{type(optimizer).__name__} keeps views of its parameters' memory, which 16-bit "
            "weights would leave behind. Use a '-mixed' precision."
        )


def keeps_compact(optimizer: Optimizer, state: str) -> bool:
    """Whether the run or the optimizer itself asks for it. Refuses what cannot be served."""
    for weight in weights_of(optimizer):
        _compact.check_packed(optimizer.state.get(weight), weight)
    compact = state == "compact" or (isinstance(optimizer, Fused) and optimizer._is_compact)
    if compact:
        _check_compact(optimizer, our_hooks=0)
    return compact


def _check_compact(optimizer: Optimizer, our_hooks: int) -> None:
    kind = type(optimizer)
    if kind not in _KNOWN:
        raise _compact.refusal(f"the optimizer is {f'{kind.__module__}.{kind.__name__}'!r}")
    hooked = _torch_optim.has_step_hooks(optimizer, ours=our_hooks)
    if hooked or _torch_optim.has_patched_step(optimizer):
        raise _compact.refusal("something hooks or wraps the optimizer's step()")
    _compact.check_options(optimizer.param_groups)


class BoundOptimizer:
    def __init__(
        self, optimizer: Optimizer, masters: Masters, kernels: Kernels, *, compact: bool = False
    ) -> None:
        self.optimizer = optimizer
        self.weights: list[Tensor] = []
        self._masters, self._kernels = masters, kernels
        self._identities: list[int] = []
        self._aliased: set[Tensor] = set()
        self._stepping = False
        self._holder = state_holder(optimizer)
        self._exact = ExactState(self._holder, masters, compact=compact)
        if isinstance(optimizer, Fused):
            optimizer._exact.remove()
            optimizer._exact = self._exact
        self._exact.adopt(self._holder)
        self._guard = self._holder.register_step_pre_hook(self._refuse_leftover_step)
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.takes_closure = closure is not None
        self.needs_closure = closure is not None and closure.default is closure.empty

    def release(self) -> None:
        self._guard.remove()
        self._exact.remove()
        if isinstance(self.optimizer, Fused):
            self.optimizer._start()
        else:
            self._exact.compact = False
            self._exact.conform(self._holder)

    def _refuse_leftover_step(self, *_: object) -> None:
        if not self._stepping:
            raise RuntimeError(
                "This optimizer belongs to a halfstep run, and stepping it directly would skip "
                "the unscaling and the masters. Replace `optimizer.step()` with `run.step()`."
            )

    def refresh(self) -> bool:
        """Read the groups again. Returns whether their parameters have changed."""
        identities = [id(w) for group in self.optimizer.param_groups for w in group["params"]]
        if identities == self._identities:
            return False
        self._identities, self.weights = identities, weights_of(self.optimizer)
        self._aliased = overlapping(self.weights)
        if self._exact.compact:
            self._masters.make_compact(self.weights)
        return True

    def forget_groups(self) -> None:
        """Have the next `refresh` report a change."""
        self._identities = []

    def is_fused(self) -> bool:
        """Whoever hooks or wraps `step` expects it to be called, so the kernels then stand back."""
        optimizer = self.optimizer
        if self._exact.compact:
            _check_compact(optimizer, our_hooks=1)
        return (
            type(optimizer) in _KNOWN
            and not _torch_optim.has_step_hooks(optimizer, ours=1)
            and not _torch_optim.has_patched_step(optimizer)
            and not optimizer.defaults.get("differentiable")
        )

    def plan(self) -> FusedUpdate | None:
        if not self.is_fused():
            return None
        plan = FusedUpdate(self.optimizer, self._aliased)
        plan.check_left_over(self._masters)
        return plan

    def step_own_code(self, plan: FusedUpdate | None, multiplier: Tensor, applied: Tensor) -> None:
        if (plan is None or plan.left_over) and applied:
            with StandIns(self.optimizer, self._masters) as stand_ins:
                stand_ins.show(multiplier, None if plan is None else plan.left_over)
                self._step()

    def step_fused(self, plan: FusedUpdate | None, multiplier: Tensor, applied: Tensor) -> None:
        if plan is not None:
            plan.apply(self._masters, self._kernels, multiplier, applied)
            _torch_optim.mark_stepped(self.optimizer)

    def step_with_closure(
        self, evaluate: Callable[[bool], tuple[Any, Tensor]], multiplier: Tensor
    ) -> None:
        """`evaluate(afresh)` returns the loss and the multiplier of the gradients that it leaves.

        If it raises, the weights and the state go back to what they were.
        """
        calls = 0

        def closure() -> Any:
            nonlocal calls
            afresh = calls > 0 or stand_ins.were_cleared()
            calls += 1
            stand_ins.hide(keep=True)
            self._stepping = False
            loss, latest = evaluate(afresh)
            self._stepping = True
            stand_ins.show(latest)
            return loss

        extras = [self._masters.ensure(w) for w in self.weights if w.requires_grad]
        held = [*self.weights, *(extra for extra in extras if extra is not None)]
        stand_ins = StandIns(self.optimizer, self._masters)
        with undone_on_error(self.optimizer, held), stand_ins:
            stand_ins.show(multiplier)
            self._step(closure=closure)

    def _step(self, **arguments: Any) -> None:
        self._stepping = True
        try:
            self.optimizer.step(**arguments)
        finally:
            self._stepping = False

    def state_dict(self) -> dict[str, Any]:
        with self._exact.without_masters():
            return self.optimizer.state_dict()
