"""The one record of what halfstep holds for a parameter: its formats, its bytes and their place."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from halfstep import devices, internals
from halfstep.kernels import Slot, formats
from halfstep.kernels.rules import Rule
from halfstep.tensors import CASTABLE, HALF, laid_out_like
from halfstep.weights import masters, moments, slices
from halfstep.weights.homes import IN_MEMORY, Home
from halfstep.weights.loans import Loans
from halfstep.weights.masters import FORMATS, SavedExtra

_LEAST_COMPACT = 4096  # elements; biases and gains are too small to be worth any rounding


class ParameterState:
    """A parameter's weight, master, moments and gradient sum.

    All four are on the weight's device, and follow it when it moves. The sum is the parameter's
    `.grad` and the moments are the optimizer's `entry` for it, where torch's own code finds them.

    Attributes:
        parameter: The model's object, which has the gradient.
        weight: What this process stores of it: the same object, unless it is sharded.
        name: Set once a run steps or watches it.
        compact: Whether its master and its moments are compact.
        widened: Whether its gradient has left the weight's dtype until the step ends.
        stays_wide: Whether the weight has gone back to fp32 for good, because others write to it.
        was_replaced: Whether, since the last step, a `state_dict` has shown the weight and a load
            has then given it another master, which is not one of its `averages`.
        writer: Who has written it since its edits were last looked for, if that is known.
        loans: Of its weight to deferred logits. Recall them before its memory is written or freed.
        home: Where its tensors are made, and where they wait between uses.
        averages: Its counterparts in the run's moving averages, which reside where its master does.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = self.weight = parameter
        self.name = ""
        self.compact = self.widened = self.stays_wide = self.was_replaced = False
        self.writer: Literal["load", "halfstep"] | None = None
        self.loans = Loans()
        self.home: Home = IN_MEMORY
        self.averages: tuple[Tensor, ...] = ()
        self._extra: Tensor | None = None
        self._offered: SavedExtra | None = None
        self._displaced: SavedExtra | None = None
        self._shown = False
        self._origin: object = None

    def extra(self) -> Tensor | None:
        """None if the weight is all there is: it is wide enough, or has never been trained."""
        weight, extra = self.weight, self._extra
        if extra is None:
            return None
        form = FORMATS.get((weight.dtype, self.compact))
        if form is None or extra.dtype is not form.dtype:
            return None  # the user has cast the weight
        if extra.shape != weight.shape:  # resized, as by new tokens: the old rows keep their bits
            if extra.ndim != weight.ndim:
                return None
            kept = tuple(map(slice, map(min, extra.shape, weight.shape)))
            old, extra = extra, formats.blank_extra(weight.detach(), compact=self.compact)
            extra[kept], self._extra = old[kept].to(extra.device), extra
        usual = extra.is_cpu and weight.is_cpu and extra.is_contiguous() and weight.is_contiguous()
        if not usual and (extra.device != weight.device or extra.stride() != weight.stride()):
            extra = self._extra = laid_out_like(weight, extra, extra.dtype)
        return extra

    def ensure_master(self) -> Tensor | None:
        """The extra of a weight that is about to be trained."""
        if self.weight.dtype not in HALF:
            return None
        if self.extra() is None:
            weight = self.weight.detach()
            extra = self.home.for_state(weight, FORMATS[weight.dtype, self.compact].dtype)
            if extra is None:
                extra = formats.blank_extra(weight, compact=self.compact)
            elif extra.is_floating_point():  # it is the master itself
                slices.copy(extra, weight)
            self._extra = extra
        return self._extra

    def blank(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Room for an extra or a moment, in the place where it belongs."""
        room = self.home.for_state(like, dtype)
        device = self.weight.device
        return torch.empty_like(like, dtype=dtype, device=device) if room is None else room

    def note_origin(self) -> None:
        """Of a weight that arrives frozen. A write through `.data` would leave no other trace."""
        self._origin = self._fingerprint()

    def is_untouched(self) -> bool:
        """Whether it has no master, and the bits that `note_origin` saw."""
        return bool(self._origin) and self.extra() is None and self._fingerprint() == self._origin

    def _fingerprint(self) -> object:
        weight = self.weight.detach()
        readable = internals.has_own_memory(weight) and not (weight.is_meta or devices.planned())
        if not (readable and 0 < weight.nbytes <= weight.untyped_storage().nbytes()):
            return None
        return weight.dtype, weight.shape, slices.fingerprint(weight)

    def suits_compact(self) -> bool:
        return self.weight.numel() >= _LEAST_COMPACT and self.weight.dtype in CASTABLE

    def make_compact(self) -> None:
        if not self.compact and self.suits_compact():
            extra = self.extra()
            self.compact, self._extra = True, None
            if extra is not None:
                self.join(self.weight.detach(), extra)

    def read(self) -> Tensor:
        """A copy of the master; of the weight itself, if that is wider than 16 bits."""
        weight = self.weight.detach()
        return masters.read(weight, self.extra()) if weight.dtype in HALF else weight.clone()

    def read_to_host(self) -> Tensor:
        """The same on the CPU. It is put together there, and takes no memory of the device."""
        weight, extra = self.weight.detach(), self.extra()
        if weight.dtype not in HALF:
            return slices.on_host(weight)
        result = torch.empty_like(weight, dtype=torch.float32, device="cpu")
        for part, high, low in slices.walk(result, weight, extra):
            part.copy_(high.cpu() if low is None else masters.read(high.cpu(), low.cpu()))
        return result

    def write(self, master: Tensor) -> None:
        self.loans.recall()
        masters.write(self.weight.detach(), self.extra(), master.detach())
        self.writer = "halfstep"
        self.home.put_away()

    def join(self, high: Tensor, low: Tensor) -> None:
        """Write the master that a 16-bit value and its extra make, whatever their format."""
        # Torch's loading may have cast the extra.
        low = low.to(FORMATS[high.dtype, low.dtype is formats.COMPACT_EXTRA].dtype)
        self.loans.recall()
        masters.write(self.weight.detach(), self.ensure_master(), high, low)
        self.home.put_away()

    def store_as(
        self, dtype: torch.dtype, *, with_master: bool, note_undo: Callable[..., Any] | None = None
    ) -> None:
        """Change the dtype, keeping the object. `note_undo` is first told how to go back."""
        weight = self.weight
        if weight.dtype is not dtype:
            old, new, grad = weight.detach(), self.home.for_weight(weight, dtype), weight.grad
            if new is None:
                new = torch.empty_like(weight, dtype=dtype)
            form = FORMATS.get((dtype, self.compact)) if with_master else None
            extra = form and self.blank(new, form.dtype)
            masters.write(new, extra, old, self.extra())
            if note_undo is not None:
                original = masters.way_back(old, new, extra)
                note_undo(undo=lambda: self._take(original(), None, grad, fresh=True))
            self._take(new, extra, None if grad is None else grad.to(dtype))
        elif with_master:
            self.ensure_master()

    def widen(self) -> None:
        """Keep a 16-bit weight in fp32 from now on, as its master."""
        if self.weight.dtype in HALF:
            with torch.inference_mode(False), torch.no_grad(), internals.disable_function_modes():
                internals.unset_grad_dtype(self.weight)  # a live graph keeps the 16-bit contents
                self.store_as(torch.float32, with_master=False)
            self.stays_wide = True

    def _take(self, data: Tensor, extra: Any, grad: Tensor | None, fresh: bool = False) -> None:
        weight = self.weight
        weight.grad, weight.data, self._extra = None, data, extra
        if fresh:
            internals.unset_grad_dtype(weight)
        elif weight.grad_dtype is not data.dtype:  # once set, it no longer follows the dtype
            sum_in(weight, data.dtype)
        weight.grad = grad

    def widen_gradient(self) -> bool:
        """Have a 16-bit parameter's gradient add up in fp32 until the step ends."""
        if self.parameter.dtype in HALF:
            sum_in(self.parameter, torch.float32)
            self.widened = True
        return self.parameter.dtype in HALF

    def allow_any_gradient(self) -> None:
        """Between backward passes, users assign gradients in the weight's dtype and in fp32."""
        if self.parameter.dtype in HALF:
            self.parameter.grad_dtype, self.widened = None, True

    def narrow_gradient(self) -> None:
        if self.widened:
            sum_in(self.parameter, self.parameter.dtype)
            self.widened = False

    def slot(
        self, grad: Tensor, entry: moments.Entry, rule: Rule, counted: bool, seed: int | None
    ) -> Slot:
        """The tensors for a kernel. Makes, converts or moves them first, if need be."""
        weight = self.weight
        held = (moments.exact if seed is None else moments.packed)(entry, rule, weight, self.home)
        step = moments.step_count(entry, weight.device) if counted or seed is not None else None
        if (extra := self.extra()) is None and weight.dtype is not torch.float32:
            extra = self.ensure_master()
        return tuple.__new__(Slot, (weight, extra, grad, held, step, seed))  # `Slot()` is Python

    def bytes_to_come(self, entry: Any, moment_bytes: float, compact: bool) -> int:
        """Of the master and the moments that a first step makes. `moment_bytes` is for fp32."""
        compact = self.compact or (compact and self.suits_compact())
        each = 0.0 if entry else moment_bytes * (moments.PACKED_SHARE if compact else 1)
        if self.extra() is None and (form := FORMATS.get((self.weight.dtype, compact))):
            each += form.dtype.itemsize
        return int(each * self.weight.numel())

    # A stock `state_dict` has only the 16-bit weight, and the optimizer's has its extra. They may
    # be loaded in either order, so each half waits here for the other until the next step.

    def saved_extra(self) -> SavedExtra | None:
        extra, weight = self.extra(), self.weight
        return None if extra is None else SavedExtra(weight.dtype, extra, slices.checksum(weight))

    def offer(self, saved: SavedExtra) -> None:
        """Use `saved` if its weight is loaded now, or comes to be before the next step."""
        self._offered = saved
        if self._complete(self.weight.detach().to(saved.dtype), saved):
            self.writer = "halfstep"

    def forget_loads(self) -> None:
        self._offered, self._displaced, self._shown, self.was_replaced = None, None, False, False

    def was_shown(self) -> bool:
        """Whether a `state_dict` has shown it since the last step."""
        return self._shown

    def note_shown(self) -> None:
        """A `state_dict` has shown the weight, which may be loaded back, as after an average."""
        self._shown = True

    def before_load(self) -> None:
        self.loans.recall()
        if self._shown and self._displaced is None and (saved := self.saved_extra()):
            self._displaced = saved._replace(extra=slices.on_host(saved.extra))

    def load(self, value: Tensor) -> None:
        """Make `value`, which torch has just copied into the weight, the master."""
        whole = self._complete(value, self._offered) or self._complete(value, self._displaced)
        self.was_replaced = False
        if not whole and self.extra() is not None and value.data_ptr() != self.weight.data_ptr():
            self.write(value)
            is_exact = any(value.data_ptr() == each.data_ptr() for each in self.averages)
            self.was_replaced = self._shown and not is_exact
        self.writer = "load"
        self.home.put_away()

    def _complete(self, value: Tensor, saved: SavedExtra | None) -> bool:
        fits = saved and saved.dtype is value.dtype and saved.extra.shape == value.shape
        if not (saved and fits and slices.checksum(value) == saved.checksum):
            return False
        self.join(value, saved.extra)
        return True


class States(dict[Tensor, ParameterState]):
    """The records of one run, or of one optimizer that steps alone. Each is made on first use."""

    def __missing__(self, parameter: Tensor) -> ParameterState:
        state = self[parameter] = ParameterState(parameter)
        return state

    def forget_loads(self) -> None:
        for state in self.values():
            if state._shown or state._offered:  # nothing is displaced unless it was shown
                state.forget_loads()


def stored_extras(states: Iterable[ParameterState]) -> list[Tensor | None]:
    """As they are held, without the checks of `extra`."""
    return [state._extra for state in states]


def read_masters(states: Iterable[ParameterState]) -> dict[ParameterState, Tensor]:
    """Of those that have one, in few launches. Each is a leaf that can take its weight's place."""
    extras = {state: extra for state in states if (extra := state.extra()) is not None}
    found = masters.read_all([(state.weight.detach(), extra) for state, extra in extras.items()])
    pairs = zip(extras, found, strict=True)
    return {state: master.requires_grad_(state.weight.requires_grad) for state, master in pairs}


def write_masters(values: Mapping[ParameterState, Tensor]) -> None:
    rows = []
    for state, master in values.items():
        rows.append((state.weight.detach(), state.extra(), master.detach(), None))
        state.writer = "halfstep"
    masters.write_all(rows)


@contextmanager
def holding_masters(states: Iterable[ParameterState]) -> Iterator[None]:
    """For code that edits weights and needs no gradients: each parameter holds its master."""
    swapped, states = {}, list(states)
    for state in states:
        state.loans.recall()
    try:
        for state, master in read_masters(states).items():
            internals.swap_contents(state.weight, master)
            swapped[state] = master
        with internals.disable_autocast():  # its cache of casts would hold on to the masters
            yield
    finally:
        for state, master in swapped.items():
            internals.swap_contents(state.weight, master)
        write_masters(swapped)


def sum_in(leaf: Tensor, dtype: torch.dtype | None) -> None:
    """Set the dtype in which a leaf's gradient adds up, and convert it. None allows any."""
    grad, leaf.grad = leaf.grad, None
    leaf.grad_dtype = dtype
    leaf.grad = grad if grad is None or dtype is None else in_place_of(grad, grad.to(dtype))


def in_place_of(grad: Tensor, new: Tensor) -> Tensor:
    """The old object with the new contents, if it can take them. Loops keep lists of gradients."""
    if grad is new or grad.requires_grad or new.requires_grad or internals.is_view(grad):
        return new
    if not internals.has_own_memory(grad) or internals.holders_of(grad):
        return new
    grad.data = new
    torch.autograd.graph.increment_version(grad)  # what is known of it no longer holds
    return grad
