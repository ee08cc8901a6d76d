"""A parameter's entry in an optimizer's state, with fp32 moments or compact ones.

Exact moments have torch's keys, so checkpoints move freely. Compact ones have keys of their own, so
that no other code takes codes for values. The kernels work on raw memory, so nothing about a stored
tensor is taken on trust.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import errors
from halfstep.internals.optim import walked_as_dict
from halfstep.kernels import layout
from halfstep.kernels import moments as codec
from halfstep.kernels.rules import Moment, Rule
from halfstep.kernels.rules.adam import Adam
from halfstep.kernels.rules.sgd import SGD
from halfstep.tensors import laid_out_like
from halfstep.weights import slices
from halfstep.weights.homes import IN_MEMORY, Home

Entry = dict[str, Any]
Kind = type[Rule] | None  # the optimizer's rule, if it has one

ORDER_KEY = "dim_order"  # of the weight when its moments were packed; marks the entry as compact
PACKED_SHARE = (codec.GROUP + 4) / (4 * codec.GROUP)  # of an fp32 moment's bytes
_MOMENTUM, _MOMENTUM_CODES = "momentum_buffer", "momentum_codes"
_CURE = "Load the state of this model, or delete this parameter's entry."
_TORCH_KEYS = frozenset(each.key for each in (*Adam.moments, *SGD.moments) if each.codec)


@walked_as_dict
class CompactEntry(Entry):
    """Warns code that looks for one of torch's keys, and would take its absence for no state."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._note_missing(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        if not super().__contains__(key):
            self._note_missing(key)
        return super().get(key, default)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` allows

    def _note_missing(self, key: Any) -> bool:
        is_packed = key in _TORCH_KEYS and f"{_stem(key)}_codes" in self.keys()
        caller = sys._getframe(2).f_globals.get("__name__", "") if is_packed else ""
        if is_packed and not caller.startswith(("halfstep.", "torch.")):
            errors.warn(
                f"Something looks for {key!r} in the optimizer's state. With state='compact' it is "
                "not there, so code that resets or masks it does nothing. Assign None to that key "
                "to reset the moment, or use state='exact'."
            )
        return False


def in_format(entry: Entry, *, compact: bool) -> Entry:
    """The entry itself, or its items in the class that such state has."""
    is_right = isinstance(entry, CompactEntry) == compact
    return entry if is_right else (CompactEntry if compact else dict)(entry)


def has_moments(entry: Entry, first: Moment) -> bool:
    return entry[first.key] is not None if first.key in entry else ORDER_KEY in entry


def guarded(entry: Any) -> Any:
    """For a `state_dict`, which plain SGD and Muon may load.

    They would start a missing momentum afresh, but raise on an empty one.
    """
    if isinstance(entry, dict) and _MOMENTUM_CODES in entry and _MOMENTUM not in entry:
        return {**entry, _MOMENTUM: torch.empty(0, dtype=torch.float32, device="cpu")}
    return entry


def unguarded(entry: Any) -> Any:
    """Undoes `guarded`, and edits nothing."""
    guard = entry.get(_MOMENTUM) if isinstance(entry, dict) and ORDER_KEY in entry else None
    if isinstance(guard, Tensor) and not guard.numel():
        return {key: value for key, value in entry.items() if key != _MOMENTUM}
    return entry


def step_count(entry: Entry, device: torch.device) -> Tensor:
    step = entry.get("step", 0)
    if type(step) is Tensor and step.dtype is torch.float32 and step.numel() == 1:
        if step.device == device:
            return step
    elif isinstance(step, Tensor) and step.numel() != 1:
        raise ValueError(
            f"The optimizer's 'step' has shape {list(step.shape)}, but must be one number. {_CURE}"
        )
    # Unlike `torch.tensor`, this does not wait for the device.
    step = entry["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
    return step


def exact(entry: Entry, rule: Rule, weight: Tensor, home: Home = IN_MEMORY) -> list[Tensor]:
    """The fp32 moments, laid out like the weight."""
    if ORDER_KEY in entry:
        unpack(entry, weight, type(rule))
    held, shape, usual = [], weight.shape, weight.is_cpu and weight.is_contiguous()
    for key, _ in rule.kept():
        moment = entry.get(key)
        if moment is None:
            if (moment := home.for_moment(weight, torch.float32)) is None:
                moment = torch.zeros_like(weight, dtype=torch.float32)
            entry[key] = moment
        elif not (
            moment.dtype is torch.float32
            and moment.shape == shape
            and not moment.is_neg()
            and (
                (usual and moment.is_cpu and moment.is_contiguous()) or _fits(moment, weight, home)
            )
        ):
            _check_shape(key, moment, weight)
            if (room := home.for_moment(weight, torch.float32)) is None:
                moment = entry[key] = laid_out_like(weight, moment.to_dense(), torch.float32)
            else:
                moment = entry[key] = slices.copy(room, moment.to_dense())
        held.append(moment)
    return held


def _fits(moment: Tensor, weight: Tensor, home: Home) -> bool:
    """As the kernels need it."""
    alike = not moment.is_sparse and moment.stride() == weight.stride()
    return alike and _is_at_hand(moment, weight, home)


def _is_at_hand(moment: Tensor, weight: Tensor, home: Home) -> bool:
    return moment.is_cpu if home.shelves_moments() else moment.device == weight.device


def packed(entry: Entry, rule: Rule, weight: Tensor, home: Home = IN_MEMORY) -> list[Tensor]:
    """The tensors of `kernels.moments.layout`."""
    return _packed(entry, rule.kept(), weight, type(rule), home) if rule.kept() else []


def pack(entry: Entry, weight: Tensor, kind: Kind) -> None:
    """Whatever moments the entry has."""
    found = _moments_in(entry, kind)
    if found and has_moments(entry, found[0]):
        _packed(entry, found, weight, kind)
    elif found:  # reset with None, which to SGD is not zero
        unpack(entry, weight, kind)


def unpack(entry: Entry, weight: Tensor, kind: Kind, *, to_host: bool = False) -> None:
    """Back to torch's keys. One that a user has set in the meantime wins, even None."""
    if ORDER_KEY not in entry:
        return
    check_packed(entry, weight, kind)
    found, order = _moments_in(entry, kind), entry[ORDER_KEY]
    forms = _forms(found, weight.numel())
    place = "cpu" if to_host else entry[forms[0][0]].device  # loaded codes are on the host
    codes = [entry[name].to(place, dtype) for name, (_, dtype) in forms]
    made = [
        torch.empty_permuted(weight.shape, order, dtype=torch.float32, device=place) for _ in found
    ]
    for start, stop in layout.stretches(made[0]):
        for moment, part in zip(made, codec.read(codes, start, stop), strict=True):
            layout.flat(moment, order)[start:stop] = part
    stays = to_host or (order == layout.dim_order(weight) and place == weight.device)
    for (key, _), moment in zip(found, made, strict=True):
        entry.setdefault(key, moment if stays else laid_out_like(weight, moment, torch.float32))
    for name in (*dict(_forms(found, 0)), ORDER_KEY):
        del entry[name]


def check_packed(entry: Any, weight: Tensor, kind: Kind) -> None:
    """Of an entry that comes from outside, before anything is changed."""
    if not isinstance(entry, dict) or ORDER_KEY not in entry:
        return
    found, misfit = _moments_in(entry, kind), f"fit a parameter of shape {list(weight.shape)}"
    for name, (shape, dtype) in _forms(found, weight.numel()):
        if name not in entry or entry[name].shape != shape:
            raise ValueError(f"The optimizer's {name!r} does not {misfit}. {_CURE}")
        if dtype is torch.float32 and entry[name].dtype is not dtype:
            raise ValueError(
                "The optimizer's compact state was cast to another dtype, which ruins it. Torch "
                "does that when it loads onto 16-bit parameters: load it after halfstep.prepare."
            )
    if not found or sorted(entry[ORDER_KEY]) != list(range(weight.dim())):
        raise ValueError(f"The optimizer's compact state does not {misfit}. {_CURE}")


@functools.lru_cache(maxsize=1024)
def _forms(moments: tuple[Moment, ...], size: int) -> list[tuple[str, Any]]:
    """The key of each packed tensor, with its shape and dtype."""
    stems = [(_stem(key), how.value) for key, how in moments if how]
    names = [f"{stem}_{part}" for stem, header in stems for part in ("codes", header)]
    return list(zip(names, codec.layout(size, len(moments)), strict=True))


def _stem(key: str) -> str:
    return key.removesuffix("_buffer")


def _moments_in(entry: Entry, kind: Kind) -> tuple[Moment, ...]:
    """Any optimizer may be given compact state that one of torch's has saved."""
    for declared in ((kind or Rule).moments, Adam.moments, SGD.moments):
        found = tuple(moment for moment in declared if moment.codec)
        if found and (_forms(found, 0)[0][0] in entry or entry.get(found[0].key) is not None):
            return found
    return ()


def _packed(
    entry: Entry, kept: tuple[Moment, ...], weight: Tensor, kind: Kind, home: Home = IN_MEMORY
) -> list[Tensor]:
    order, forms = layout.dim_order(weight), _forms(kept, weight.numel())
    keys = [moment.key for moment in kept]
    if entry.get(ORDER_KEY) != order or not entry.keys().isdisjoint(keys):
        unpack(entry, weight, kind)
        given = [entry.get(key) for key in keys]
        is_new = all(moment is None for moment in given)
        made: list[Any] = [home.for_moment(weight, d, shape) for _, (shape, d) in forms if is_new]
        if not made or made[0] is None:
            made = _encoded(given, keys, weight, order)
        for key in keys:
            entry.pop(key, None)
        entry.update(zip(dict(forms), made, strict=True), **{ORDER_KEY: order})
    for name, form in forms:
        held = entry.get(name)
        fits = held is not None and (held.shape, held.dtype) == form
        if not (fits and entry[name].is_contiguous() and _is_at_hand(entry[name], weight, home)):
            check_packed(entry, weight, kind)
            if (room := home.for_moment(weight, form[1], form[0])) is None:
                entry[name] = entry[name].to(weight.device, form[1]).contiguous()
            else:
                entry[name] = slices.copy(room, entry[name])
    return [entry[name] for name, _ in forms]


def _encoded(
    moments: Sequence[Tensor | None], keys: Sequence[str], weight: Tensor, order: list[int]
) -> list[Tensor]:
    """They are packed where they are, so a device never holds those that are being loaded."""
    given = next((moment for moment in moments if moment is not None), None)
    result = codec.blank(weight.numel(), len(keys), (weight if given is None else given).device)
    if given is None:
        return result
    flats = []
    for key, moment in zip(keys, moments, strict=True):
        if moment is None:
            moment = torch.zeros((), device=given.device).expand(weight.shape)
        _check_shape(key, moment, weight)
        flats.append(layout.flat(moment.to_dense(), order))
    for start, stop in layout.stretches(given):
        parts = [flat[start:stop].to(given.device, torch.float32) for flat in flats]
        codec.write(result, start, codec.encode(parts))
    return result


def _check_shape(key: str, moment: Tensor, weight: Tensor) -> None:
    if moment.shape != weight.shape:
        raise ValueError(
            f"The optimizer's {key!r} has shape {list(moment.shape)}, but its parameter has "
            f"{list(weight.shape)}. {_CURE}"
        )
