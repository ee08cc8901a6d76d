"""Notice writes to 16-bit weights outside the optimizer's step, which would be rounded away.

A write through `.data` calls no hook and moves no version counter, so a few values of each weight
are sampled and compared. A weight that no step updates is moved to fp32, where later writes are
exact. One that is trained must keep its dtype, and gets a warning.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.devices.streams import Reading
from halfstep.internals.tracing import starts_no_graph
from halfstep.kernels.layout import is_dense
from halfstep.stepping.models import ModelGroup
from halfstep.tensors import HALF
from halfstep.weights.state import ParameterState, States, holding_masters
from halfstep.wrappers import Layer, Order, has_forward, merging_methods

_SAMPLE = 256  # values of a weight; the smallest of them move under the slowest average
SAMPLE_BYTES = 4 * _SAMPLE  # for a budget: a sample, and its copy while it is compared
_AT_ONCE = 8  # resting weights that one check samples, in turn
_FAR = 0.3  # a change of this relative size is a new value, and no edit of the old one
_STRIKES = 3  # checks in close succession that must find a write, where one alone proves nothing
_PROBE_EVERY = 256  # steps; before that, at each power of two and at the steps below
_ALSO_PROBED = (10, 60)  # to meet edits that come every 3, 5 or 10 steps
_PATIENCE = 12  # steps for which probing goes on after a strike
_SOON = 256  # steps; more of them move a weight so far that one rounding does not matter
# A clamp that finds nothing to do leaves the same traces as an edit that is lost.
_CLAMPS = frozenset(("clamp_", "clip_", "clamp_min_", "clamp_max_"))


def sample_of(tensor: Tensor) -> Tensor:
    """A view of some of its values, spread over its memory."""
    count = min(tensor.numel(), _SAMPLE) if is_dense(tensor) else 1
    stride = tensor.numel() // count
    return tensor.detach().as_strided((count,), (stride - (stride > 1 and stride % 2 == 0),))


def is_near(new: Tensor, old: Tensor) -> bool:
    new, old = (each.to("cpu", torch.float32).nan_to_num(0, 0, 0) for each in (new, old))
    return new.shape == old.shape and bool((new - old).norm() < _FAR * old.norm())


class _Seen(NamedTuple):
    """A weight as a check left it."""

    values: Tensor
    version: int
    strikes: int = 0
    struck_at: int = 0  # the number of that check


class EditWatch:
    """Samples the weights that rest at every step, and the trained ones now and then."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._models: list[nn.Module] = []
        self._resting: dict[ParameterState, _Seen] = {}
        self._trained: dict[ParameterState, _Seen] = {}  # from a step's end to the next update
        self._undecided: list[ParameterState] = []  # they rest if their first step passes them by
        self._marked: list[Tensor] = []  # copy-on-write, while only the user's code runs
        self._needs_marks = self._were_written = self._evaluated = False
        self._readings: dict[str, Reading] = {}
        self._steps = self._checks = self._strikes = self._struck_at = self._loads = 0
        self._exported_at = self._loaded_at = -1
        self._suspected_until = 0  # a step; a GPU's late answer has shown a write to trained ones
        self._has_warned_of_resting = self._waits_for_resting = False

    def attach(self, group: ModelGroup, changes: Changes, *, training: bool) -> None:
        models, plain = group.models, (w for w in group.names if w not in group.quantised)
        states = [self._states[weight] for weight in plain if _is_narrow(weight)]
        changes.add(lambda: [self._resting.pop(state, None) for state in states])
        changes.add(undo=partial(setattr, self, "_models", self._models))
        self._models = [*self._models, *models]
        self._undecided += [s for s in states if training and s.weight.requires_grad]
        self._resting |= _look(s for s in states if not (training and s.weight.requires_grad))
        for model in models if states else ():
            if not isinstance(model, torch.jit.ScriptModule):
                changes.wrap(model, _Check(self, always=True), internals.SAVE_METHOD)
                if has_forward(model):
                    changes.wrap(model, _Check(self, always=not training))
            for module in model.modules():
                for name in merging_methods(module):
                    changes.wrap(module, _Merge(self, self._states, model), name)
                if "parameter_name" in vars(module) and hasattr(type(module), "get_param"):
                    changes.wrap(module, _Parametrize(self, module.get_param()))  # type: ignore[operator]

    def before_update(self) -> None:
        self.check()
        self._check_loads()
        if (late := self._readings.get("trained")) is not None and late.has_arrived():
            del self._readings["trained"]
            if late.result():  # what it was can no longer be told, so watch for the next
                self._suspected_until = self._steps + _PATIENCE
        before, self._trained = self._trained, {}
        if before:  # nothing is probed once the warning has been given
            edited = self._edited_among_trained(before)
            if edited:
                earlier = self._strikes or int(self._is_suspicious())  # a late answer was one too
                self._strikes, self._struck_at = earlier + 1, self._steps
            elif self._steps - self._struck_at >= _PATIENCE:
                self._strikes = 0
            if self._strikes == _STRIKES:
                errors.warn(
                    f"Something edits {errors.listing(edited, 3)} between steps, outside the "
                    "optimizer. They are stored in 16 bits, so a small change is rounded or lost. "
                    "Leave weight decay to the optimizer; for anything else use a '-mixed' "
                    "precision, or keep their modules in fp32 with Policy(modules=...)."
                )

    def note_export(self) -> None:
        """What is loaded before the next step may well have been made from the masters."""
        self._exported_at = self._steps

    def _check_loads(self) -> None:
        """One load of rounded weights is a restart. Many undo the training between them."""
        names = [s.name for s in self._states.values() if s.was_replaced and s not in self._resting]
        if not names or self._exported_at == self._steps or self._loads == _STRIKES:
            return
        self._loads = 1 + self._loads * (self._steps - self._loaded_at <= _SOON)
        self._loaded_at = self._steps
        if self._loads == _STRIKES:
            errors.warn(
                f"{errors.listing(names, 3)} keep getting new values after a call of "
                "model.state_dict(), which has only 16 bits of each. If the values come from "
                "there, as a backup or an average, small updates are lost each time. Take them "
                "from run.export(), or use a '-mixed' precision."
            )

    def after_update(self, updated: Sequence[Tensor]) -> None:
        steps = self._steps = self._steps + 1
        if self._undecided:
            self._resting |= _look(self._undecided)
            self._undecided = []
        for weight in updated if self._resting else ():
            self._resting.pop(self._states[weight], None)
        due = self._is_suspicious() or steps & (steps - 1) == 0 or steps % _PROBE_EVERY == 0
        if (due or steps in _ALSO_PROBED) and self._strikes < _STRIKES:
            watched = (s for s in self._states.values() if s.name and s.extra() is not None)
            self._trained = _look(_at_hand([s for s in watched if s not in self._resting]))
            self._were_written = self._evaluated = False
            # Torch cannot resize a marked storage, so only a loop that needs marks gets them.
            names = _names_in_callers() if self._trained else set()
            self._needs_marks = "data" in names and "resize_" not in names
            self.set_marks()

    def _is_suspicious(self) -> bool:
        return self._strikes > 0 or self._steps < self._suspected_until

    def set_marks(self) -> None:
        """During a probe, where the user's code is about to run: after a step or a backward."""
        probed = self._trained if self._needs_marks else ()
        if matrices := [state.weight for state in probed if state.weight.ndim == 2]:
            self._marked = list(filter(internals.mark_unwritten, {matrices[0], matrices[-1]}))

    @internals.never_compiled
    def excuse(self, weight: Tensor, versions: int) -> None:
        """Its version has moved by that much without a write."""
        for seen in (self._resting, self._trained):
            if (old := seen.get(state := self._states[weight])) is not None:
                seen[state] = old._replace(version=old.version + versions)

    def note_forward(self) -> None:
        """Other weights may be swapped in for an evaluation, and the old ones put back."""
        self.read_marks(trust=True)
        self._evaluated |= not torch.is_grad_enabled()

    def read_marks(self, *, trust: bool) -> None:
        """They show a write that changed no value. But kernels and saving also end them."""
        if self._marked:
            with internals.disable_function_modes():
                written = [internals.was_written(weight) for weight in self._marked]
            saved = any(self._states[weight].was_shown() for weight in self._marked)
            self._marked = []
            self._were_written |= trust and all(written) and not saved

    def check(self, *, everything: bool = False) -> None:
        """Look for writes to the weights that rest: to all, or to those whose turn it is."""
        self.read_marks(trust=False)
        if not self._resting:
            return
        with internals.disable_function_modes(), torch.inference_mode(False):
            self._checks += 1
            in_turn = dict(islice(self._resting.items(), None if everything else _AT_ONCE))
            for state in in_turn:
                self._resting[state] = self._resting.pop(state)  # to the back of the queue
            late = "resting" in self._readings  # then a step has passed since the question
            if self._may_differ("resting", in_turn, wait=everything or self._waits_for_resting):
                self._judge_resting(late)

    def _may_differ(self, kind: str, seen: dict[ParameterState, _Seen], *, wait: bool) -> bool:
        """From a GPU, unless it may `wait`, the answer is to an earlier question."""
        if any(internals.version(s.weight) != old.version for s, old in seen.items()):
            return True
        if not all(_is_narrow(state.weight) for state in seen):
            return True
        if (reading := self._readings.pop(kind, None)) is None or wait:
            now = _bits(list(map(_read_sample, seen)))
            then = _bits([old.values for old in seen.values()])
            if now.shape != then.shape or now.device != then.device:
                return True
            if wait or now.is_cpu:
                return not torch.equal(now, then)
            reading = Reading((now != then).any())
        if (result := reading.result()) is None:
            self._readings[kind] = reading
        return bool(result)

    def _judge_resting(self, late: bool) -> None:
        writers = {state: state.writer for state in self._resting}
        before, self._resting, edited = self._resting, _look(self._resting), []
        for state, now in self._resting.items():
            old = before[state]
            self._resting[state] = now._replace(strikes=old.strikes, struck_at=old.struck_at)
            changed = not _same(now.values, old.values)
            if not (changed or now.version != old.version) or not is_near(now.values, old.values):
                continue
            masked = not changed and not now.values.all()
            if masked or (changed and _is_exact_edit(now.values, old.values)):
                continue
            if writers[state] == "halfstep" or self._is_copy(state, now, _same):
                continue
            if late and changed and self._is_copy(state, now, is_near):
                self._waits_for_resting = True  # its original has moved on, so see the next in time
                continue
            strikes = 1 + old.strikes * (self._checks - old.struck_at <= _STRIKES)
            strikes = strikes if writers[state] or not changed else _STRIKES
            self._resting[state] = now._replace(strikes=strikes, struck_at=self._checks)
            if strikes >= _STRIKES:
                edited.append(state)
        if edited:
            self._widen_around(edited)

    def _is_copy(self, state: ParameterState, now: _Seen, matches: Callable[..., bool]) -> bool:
        """As after the hard update of a target network."""
        others = (s for s in self._states.values() if s not in self._resting)
        alike = (s for s in others if s.weight.shape == state.weight.shape and _is_narrow(s.weight))
        return any(matches(_read_sample(each), now.values) for each in alike)

    def _widen_around(self, edited: list[ParameterState]) -> None:
        """With their whole resting module, whose other weights may have lost every write so far."""
        changed = {state.weight for state in edited}
        modules = [module for model in self._models for module in model.modules()]
        for weights in (set(module.parameters()) for module in modules):
            states = [self._states[w] for w in weights if _is_narrow(w)]
            if weights & changed and all(state in self._resting for state in states):
                self.widen(weights)
        self.widen(changed)
        if not self._has_warned_of_resting:
            self._has_warned_of_resting = True
            errors.warn(
                f"Something has written to {errors.listing([s.name for s in edited], 3)}, which "
                "no optimizer updates and which were stored in 16 bits, so that write was rounded. "
                "Their module is kept in fp32 from now on. To have it so from the start, name it "
                "in Policy(modules=...) or use a '-mixed' precision; for one last edit, call "
                "run.detach() first. Give `lerp_` an fp32 end, such as `weight.float()`."
            )

    def widen(self, weights: Iterable[Tensor]) -> None:
        """Those of them that rest."""
        for state in map(self._states.__getitem__, weights):
            if self._resting.pop(state, None) is not None:
                state.widen()

    def _edited_among_trained(self, before: dict[ParameterState, _Seen]) -> list[str]:
        written = self._were_written
        if not (written or self._may_differ("trained", before, wait=self._is_suspicious())):
            return []
        edited, unmoved, explained = [], [], False
        renormed = {
            module.weight
            for model in self._models
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }
        states = [state for state in before if not state.writer and state.weight not in renormed]
        for state, now in _look(states).items():
            old = before[state]
            if _same(now.values, old.values):
                touched = now.version != old.version or (written and state.weight.ndim == 2)
                if touched and state.weight.numel() > 16:  # else it is likely a clamp
                    unmoved.append(state.name)
            elif _is_exact_edit(now.values, old.values):
                explained = True
            elif is_near(now.values, old.values):
                edited.append(state.name)
        if edited or explained or self._evaluated or not unmoved:
            return edited
        return [] if _CLAMPS & _names_in_callers() else unmoved


def _names_in_callers() -> set[str]:
    """What the user's loop mentions, with the functions of its module that it calls."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith("halfstep."))
    names: set[str] = set()
    for frame in islice(outside, 3):
        called = map(frame.f_globals.get, frame.f_code.co_names)
        codes = [frame.f_code, *(each.__code__ for each in called if type(each) is FunctionType)]
        names.update(*(code.co_names for code in codes))
    return names


def _is_narrow(weight: Tensor) -> bool:
    """And readable: offloading frees a storage between uses."""
    plain = weight.dtype in HALF and type(weight) is nn.Parameter and weight.layout is torch.strided
    return plain and 0 < weight.nbytes <= weight.untyped_storage().nbytes()


def _at_hand(states: list[ParameterState]) -> list[ParameterState]:
    """A sample of an offloaded weight reads all of it, so a few stand for the rest."""
    away = sorted((s for s in states if s.home.is_away()), key=lambda s: s.weight.numel())
    spared = set(away[_AT_ONCE:])
    return [state for state in states if state not in spared]


def _read_sample(state: ParameterState) -> Tensor:
    values = sample_of(state.weight)
    if state.home.is_away():
        values = values.clone()
        state.home.put_away()
    return values


def _look(states: Iterable[ParameterState]) -> dict[ParameterState, _Seen]:
    seen = {}
    for state in states:
        if _is_narrow(state.parameter) and internals.has_own_memory(weight := state.weight):
            seen[state] = _Seen(_read_sample(state).clone(), internals.version(weight))
            state.writer = None
    return seen


def _bits(samples: list[Tensor]) -> Tensor:
    return torch.cat([each.view(torch.int16).to(samples[0].device) for each in samples])


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int16).cpu(), second.view(torch.int16).cpu())


def _is_exact_edit(new: Tensor, old: Tensor) -> bool:
    """Whether a mask or a clamp explains it, neither of which loses anything."""
    new, old = new.cpu(), old.cpu()
    if new.shape != old.shape:
        return False
    clamped = torch.equal(new, old.clamp(new.min(), new.max()).to(new.dtype)) and len(new) > 2
    return clamped or bool(((new == old) | (new == 0)).all())


class _Check(Layer):
    """Looks for writes where no step will: in evaluation, in a frozen model, and before saving."""

    order = Order.BUFFERS

    def __init__(self, watch: EditWatch, *, always: bool) -> None:
        self.watch, self.always = watch, always

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_transforming():
            if self.wrapper.name == "forward":
                self.watch.note_forward()
            if self.always or not torch.is_grad_enabled():
                with internals.disable_dispatch_modes():
                    self.watch.check(everything=self.wrapper.name != "forward")
        return self.inner(*args, **kwargs)


class _Parametrize(Layer):
    """For `target_parameters`, peft adds a parametrization in each call, and that calls `set_`."""

    order = Order.BUFFERS

    def __init__(self, watch: EditWatch, weight: Tensor) -> None:
        self.watch, self.weight = watch, weight

    @starts_no_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a parametrization breaks the graph, and comes back here
            return self.inner(*args, **kwargs)
        before = internals.version(self.weight)
        try:
            return self.inner(*args, **kwargs)
        finally:
            self.watch.excuse(self.weight, internals.version(self.weight) - before)


class _Merge(Layer):
    """Has an adapter's `merge` add its masters to fp32 weights, and `unmerge` subtract the same.

    The whole base goes to fp32, since `save_pretrained` records one dtype for all of it.
    """

    order = Order.BUFFERS

    def __init__(self, watch: EditWatch, states: States, model: nn.Module) -> None:
        self.watch, self.states, self.model = watch, states, model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = list(self.wrapper.module.parameters())
        if not any(self.states[weight].stays_wide for weight in own):
            self.watch.widen(self.model.parameters())
        with holding_masters(map(self.states.__getitem__, own)):
            return self.inner(*args, **kwargs)
