"""An optimizer that a run steps: by the kernels if they know its rule, else by its own code."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.changes import Changes
from halfstep.containers import map_nested, tensors_in
from halfstep.devices.late import Readings
from halfstep.internals import optim as optim_internals
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.kernels.rules import Rule
from halfstep.optim.fallback import FiniteWatch, StateWatch, SwappedMasters, moment_bytes
from halfstep.optim.fused import FusedUpdate, check_compact, compact_refusal, rule_of, weights_of
from halfstep.optim.optimizers import hooks_of, set_hooks
from halfstep.optim.repeats import Repeats
from halfstep.optim.state_dict import StateDictHooks, carries_extra, widen_entry
from halfstep.tensors import overlapping
from halfstep.weights.moments import check_packed
from halfstep.weights.rollback import undone_on_error
from halfstep.weights.state import ParameterState, States, holding_masters


def state_holder(optimizer: Optimizer) -> Optimizer:
    """The optimizer itself, or the one inside a wrapper, such as Lookahead, that takes no hooks."""
    if optim_internals.takes_hooks(optimizer):
        return optimizer
    inner = optim_internals.wrapped_by(optimizer)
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


def keeps_compact(optimizer: Optimizer, asked: bool) -> bool:
    """Whether the run or the optimizer itself asks for it. Refuses what cannot be served."""
    rule, own = rule_of(type(optimizer)), hooks_of(optimizer)
    for weight in weights_of(optimizer):
        check_packed(optimizer.state.get(weight), weight, rule)
    compact = asked or (own is not None and own.compact)
    if compact:
        _check_compact(optimizer, rule, our_hooks=0)
    return compact


def _check_compact(optimizer: Optimizer, rule: type[Rule] | None, our_hooks: int) -> None:
    kind = type(optimizer)
    if rule is None:
        raise compact_refusal(f"the optimizer is {f'{kind.__module__}.{kind.__name__}'!r}")
    if optim_internals.is_step_watched(optimizer, our_hooks):
        raise compact_refusal("something hooks or wraps the optimizer's step()")
    check_compact(rule, optimizer.param_groups)


def take_over(optimizer: Optimizer, states: States, changes: Changes) -> None:
    """Before the weights are converted: inherit its masters, and note what binding will rewrite."""
    entries, own = state_holder(optimizer).state, hooks_of(optimizer)
    if own is not None:
        own.claim_masters()
        states.update({w: copy.copy(s) for w, s in own.states.items() if s.extra() is not None})
    before = {key: copy.copy(entry) for key, entry in entries.items()}
    rewritten = [
        (weight, weight.detach().clone())
        for index, weight in enumerate(weights_of(optimizer))
        if carries_extra(entries, weight, index) or (own and own.states[weight].extra() is not None)
    ]

    def undo() -> None:
        entries.clear()
        entries.update(before)
        for weight, value in rewritten:
            weight.detach().copy_(value)

    changes.add(undo=undo)


def _editing_methods(optimizer: Optimizer) -> list[str]:
    """Those that may move weights outside `step`, as a schedule-free optimizer's `eval` does."""
    names = []
    for name in set(dir(type(optimizer))) - set(dir(Optimizer)) - set(vars(optimizer)):
        method = inspect.getattr_static(optimizer, name)
        code = getattr(inspect.unwrap(method), "__code__", None)
        if inspect.isfunction(method) and code is not None:
            # One that is a step of its own needs the gradients, and would be shown none.
            steps = not {"grad", "zero_grad", "step"}.isdisjoint(code.co_names)
            writes = not {"copy_", "lerp_", "add_", "sub_", "mul_"}.isdisjoint(code.co_names)
            if name in ("train", "eval") or (writes and not steps and "params" in code.co_consts):
                names.append(name)
    return names


def _moved(old: torch.device, weight: Tensor, counts_too: object, tensor: Tensor) -> Tensor:
    is_count = tensor.is_cpu and not tensor.ndim and weight.ndim and not counts_too
    return tensor.to(weight.device) if tensor.device == old and not is_count else tensor


def _counts_to_host(optimizer: Optimizer) -> None:
    """Where torch's own step expects them. It would wait for the device to read each."""
    for group in optimizer.param_groups:
        if not (group.get("capturable") or group.get("fused")):
            for entry in filter(None, map(optimizer.state.get, group["params"])):
                if isinstance(entry.get("step"), Tensor):
                    entry["step"] = entry["step"].cpu()


class BoundOptimizer:
    """Steps one of the user's optimizers, and refuses a direct `step()` meanwhile.

    Attributes:
        weights: Its parameters, as of the last `refresh`.
        local: The one that holds this process's state: itself, unless the model is sharded.
        settle: Completes the last step, before the optimizer's state is saved or loaded.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        rule: type[Rule] | None,
        states: States,
        compact: bool,
        settle: Callable[..., None],
    ) -> None:
        self.optimizer, self.rule, self.compact, self.local = optimizer, rule, compact, self
        self.weights: list[Tensor] = []
        self._states, self._hooks = states, StateDictHooks(states, rule, compact)
        self._identities: list[int] = []
        self._aliased: set[Tensor] = set()
        self._repeats = Repeats()
        self._probed: dict[int, float] = {}
        self._stepping = False
        self._devices: dict[Tensor, torch.device] = {}  # where the state was last brought
        self.settle = settle
        self._handles = Changes()
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.takes_closure = closure is not None
        self.needs_closure = closure is not None and closure.default is closure.empty

    def attach(self, changes: Changes) -> None:
        holder, own = state_holder(self.optimizer), hooks_of(self.optimizer)

        def undo() -> None:
            self._handles.detach()
            set_hooks(self.optimizer, own)

        changes.add(self.release, undo=undo)
        self._handles.add((hooks := ExitStack()).close)  # first, so that no failure leaves a hook
        hooks.enter_context(holder.register_step_pre_hook(self._refuse_leftover_step))
        hooks.enter_context(holder.register_state_dict_pre_hook(lambda _: self.settle()))
        loading = holder.register_load_state_dict_pre_hook(lambda *_: self.settle(quietly=True))
        hooks.enter_context(loading)
        self._handles.add(self._hooks.remove)
        if own is None:
            self._hooks.attach(holder)
        set_hooks(self.optimizer, self._hooks)
        self._hooks.adopt(holder)
        for name in _editing_methods(self.optimizer):
            self._handles.add(partial(vars(self.optimizer).pop, name, None))
            method = getattr(self.optimizer, name)
            setattr(self.optimizer, name, update_wrapper(partial(self._on_masters, method), method))

    def _on_masters(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._follow_weights()
        states = map(self._states.__getitem__, weights_of(self.optimizer))
        with uninterrupted(), holding_masters(states):
            return method(*args, **kwargs)

    def on_release(self, undo: Callable[[], object]) -> None:
        self._handles.add(undo)

    def release(self) -> None:
        """Leave the optimizer as it is outside a run. A second call does nothing."""
        if self._hooks.is_attached():
            self.settle(quietly=True)
            self._follow_weights()
            self._handles.detach()
            if self.rule is not None and hooks_of(self.optimizer) is None:
                _counts_to_host(self.optimizer)
            if hooks_of(self.optimizer) is None:
                StateDictHooks(States(), self.rule).conform(state_holder(self.optimizer))
            set_hooks(self.optimizer, None)

    def _refuse_leftover_step(self, *_: object) -> None:
        if not self._stepping:
            raise RuntimeError(
                "This optimizer belongs to a halfstep run, and stepping it directly would skip "
                "the unscaling and the masters. Replace `optimizer.step()` with `run.step()`. If "
                "a GradScaler has called it, write `scaler = run.scaler` in that one's place."
            )

    def refresh(self, take_in: Callable[[list[Tensor]], None]) -> None:
        """Read the groups again. If their parameters have changed, `take_in` may refuse them."""
        identities = [id(w) for group in self.optimizer.param_groups for w in group["params"]]
        if identities != self._identities:
            weights = weights_of(self.optimizer)
            take_in(weights)
            for weight in set(weights).difference(self.weights) if self.weights else ():
                widen_entry(state_holder(self.optimizer), weight)
            self._identities, self.weights = identities, weights
            self._aliased = overlapping(weights)
            self._devices = {w: self._devices.get(w, w.device) for w in weights}
            for weight in weights if self.compact else ():
                self._states[weight].make_compact()

    def _follow_weights(self) -> None:
        """Bring the state of those that have moved to their device. Kernels see to their own."""
        moved = {w: old for w, old in self._devices.items() if w.device != old}
        if not moved:
            return
        holder = state_holder(self.optimizer)
        for group in holder.param_groups:
            # Torch keeps counts on the host, but for these.
            counts_too = group.get("capturable") or group.get("fused")
            for weight in (w for w in group["params"] if w in moved and w in holder.state):
                if self._states[weight].home.shelves_moments():
                    continue
                move = partial(_moved, moved[weight], weight, counts_too)
                holder.state[weight] = map_nested(move, holder.state[weight])
        self._devices.update({weight: weight.device for weight in moved})

    def entries(self) -> Iterator[tuple[ParameterState, Any, float]]:
        """Each parameter's record, its entry if it has one, and its bytes an element in fp32."""
        for index, group in enumerate(self.optimizer.param_groups):
            if self.rule is not None:
                self._probed[index] = 4 * len(self.rule.from_group(group).kept())
            elif index not in self._probed:
                self._probed[index] = moment_bytes(self.optimizer, group)
            for state in map(self._states.__getitem__, dict.fromkeys(group["params"])):
                yield state, self.local.optimizer.state.get(state.weight), self._probed[index]

    def stage_bytes(self, kernels: Kernels, device: torch.device) -> int:
        """The temporaries of a rule that is not elementwise, when the kernels step it."""
        if self.rule is None or self.rule.is_elementwise:
            return 0
        most = 0
        for group in self.optimizer.param_groups:
            weights = [w for w in group["params"] if w.requires_grad and w.device == device]
            most = max(most, self.rule.from_group(group).temporaries(kernels, weights))
        return most

    def is_fused(self) -> bool:
        """Whoever hooks or wraps `step` expects it to be called, so the kernels then stand back."""
        if self.compact:
            _check_compact(self.optimizer, self.rule, our_hooks=1)
        return not (
            self.rule is None
            or optim_internals.is_step_watched(self.optimizer, ours=1)
            or self.optimizer.defaults.get("differentiable")
        )

    def plan(self) -> FusedUpdate | None:
        if self.rule is None or not self.is_fused():
            return None
        return FusedUpdate(self.optimizer, self.rule, self._states, self._aliased, self._repeats)

    def step_own_code(
        self,
        plan: FusedUpdate | None,
        kernels: Kernels,
        multiplier: Tensor,
        scale: Tensor | None,
        begun: list[object],
    ) -> bool:
        """Adds itself to `begun`, unless it fails before it has changed anything.

        Returns whether the optimizer replaced or edited the gradients.
        """
        local = self.local.optimizer
        self._follow_weights()
        for weight in self.local.weights if plan is None else plan.left_over:
            self._states[weight].home.unshelve_moments()
        with SwappedMasters(local, self._states) as swapped:
            swapped.show(multiplier, scale, None if plan is None else plan.left_over)
            weights = FiniteWatch(self.local.weights, self._states, kernels)
            state = StateWatch(state_holder(local))
            begun.append(self)
            try:
                self.local.call_step()
            except BaseException:
                if weights.is_unchanged() and state.take_back():
                    begun.pop()
                raise
            weights.check(self.optimizer)  # before the masters are written
            return swapped.were_edited()

    def step_fused(
        self,
        plan: FusedUpdate | None,
        kernels: Kernels,
        multiplier: Tensor,
        applied: Tensor,
        norm: Tensor,
        later: Readings,
    ) -> None:
        if plan is None:
            return
        watch, hooks = None, self.local._hooks
        # Reading a GPU's norm would make the host wait.
        if hooks.is_new or not plan.is_tame(norm.item() if norm.is_cpu else 1.0):
            watch = FiniteWatch(self.local.weights, self._states, kernels)
        plan.apply(kernels, multiplier, applied)
        optim_internals.mark_stepped(self.optimizer)
        if watch is not None:
            watch.check(self.optimizer, later)
        if hooks.is_new:
            later.add(applied, lambda was: setattr(hooks, "is_new", not was))

    def step_with_closure(
        self,
        evaluate: Callable[[bool], tuple[Any, Tensor]],
        kernels: Kernels,
        multiplier: Tensor,
        scale: Callable[[], Tensor | None],
    ) -> None:
        """`evaluate(afresh)` returns the loss and the multiplier of the gradients that it leaves.

        If it raises, the weights and the state go back to what they were.
        """
        calls = 0
        self._follow_weights()

        def closure() -> Any:
            nonlocal calls
            afresh = calls > 0 or swapped.were_cleared()
            calls += 1
            swapped.hide(keep=True)
            self._stepping = False
            loss, latest = evaluate(afresh)
            self._stepping = True
            swapped.show(latest, scale())
            return loss

        extras = [self._states[w].ensure_master() for w in self.weights if w.requires_grad]
        held = [*self.weights, *(extra for extra in extras if extra is not None)]
        swapped = SwappedMasters(self.optimizer, self._states)
        with undone_on_error(self.optimizer, held), swapped:
            swapped.show(multiplier, scale())
            watch = FiniteWatch(self.weights, self._states, kernels)
            self.call_step(closure=closure)
            watch.check(self.optimizer)

    def call_step(self, **arguments: Any) -> None:
        self._stepping = True
        try:
            self.optimizer.step(**arguments)
        finally:
            self._stepping = False

    def state_dict(self) -> dict[str, Any]:
        with self._hooks.without_masters():
            return self.optimizer.state_dict()
