"""The kernels in plain torch: their definition, and the back end of devices that have no other.

Nothing reads a value back from a device that has fp64. For one that lacks it, the host does what
needs fp64: the last additions of a sum, and the terms that depend on the step count.
"""

import ctypes
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import devices
from halfstep.devices.late import moved_to
from halfstep.internals.foreach import copy_each
from halfstep.kernels import bounds, layout, moments, pieces, rules
from halfstep.kernels.formats import read_master, write_master
from halfstep.kernels.layout import Slot
from halfstep.kernels.moments import GROUP

TEMPORARY_BYTES = 96  # the most that an update holds for each element of a piece
_ROW = 1024  # torch shares one long sum among its threads, but never a short row
_FUNCTIONS: dict[str, Any] = {
    **rules.OPERATORS,
    "truediv": torch.div,  # a number over a tensor would go by the reciprocal
    "power": torch.pow,
    "where": torch.where,
    "sqrt": torch.sqrt,
}


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    narrow = devices.lacks_fp64(tensors[0].device)
    sums = _by_rows(tensors, _scaled_squares if narrow else _squares)
    if narrow:
        scale, scaled = torch.cat(sums).cpu().double().unbind(1)
        sums = list((scale * scale * scaled).split([len(each) for each in sums]))
    while long := [index for index, each in enumerate(sums) if len(each) > 1]:
        shorter = _by_rows([sums[index] for index in long], lambda rows: rows.sum(1))
        for index, each in zip(long, shorter, strict=True):
            sums[index] = each
    return torch.cat(sums)


def _squares(rows: Tensor) -> Tensor:
    return rows.double().square().sum(1)


def _scaled_squares(rows: Tensor) -> Tensor:
    """Each row's scale, and its sum in units of that, where fp32 holds every square that counts."""
    scale = rows.abs().amax(1).float().clamp(2.0**-100, 2.0**100)
    return torch.stack([scale, (rows / scale[:, None]).square().sum(1)], 1)


def _by_rows(tensors: Sequence[Tensor], reduce: Any) -> list[Tensor]:
    """For each tensor, what `reduce` makes of its rows. Zeros fill the last, or the only one."""
    device, flats = tensors[0].device, [tensor.reshape(-1) for tensor in tensors]
    sizes = [max(1, -(-len(flat) // _ROW)) * _ROW for flat in flats]
    kinds = [flat.dtype if type(flat) is Tensor else id(flat) for flat in flats]
    zeros = {d: torch.zeros(_ROW, dtype=d, device=device) for d in {flat.dtype for flat in flats}}
    found: dict[int, Tensor] = {}
    for bundle in pieces.bundles(sizes, kinds, pieces.most_joined(sum(sizes), device)):
        if len(bundle) == 1:
            parts = flats[bundle[0]].split(devices.piece(device))
            results = [reduce(_in_rows(part, _ROW)) for part in parts]
            found[bundle[0]] = torch.cat(results) if len(results) > 1 else results[0]
            continue
        pairs = ((flats[i], zeros[flats[i].dtype][: sizes[i] - len(flats[i])]) for i in bundle)
        rows = torch.cat([part for pair in pairs for part in pair]).view(-1, _ROW)
        lengths = [sizes[index] // _ROW for index in bundle]
        found.update(zip(bundle, reduce(rows).split(lengths), strict=True))
    return [found[index] for index in range(len(flats))]


def _in_rows(flat: Tensor, width: int) -> Tensor:
    missing = -len(flat) % width if len(flat) else width
    return (F.pad(flat, (0, missing)) if missing else flat).reshape(-1, width)


def checksum(storage: torch.UntypedStorage) -> int:
    address, size = bounds.extent(storage)
    return zlib.crc32((ctypes.c_char * size).from_address(address))


def update(rule: rules.Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    if not slots:
        return
    counts = [slot.step for slot in slots if slot.step is not None]
    taken = pieces.join(counts) if counts else None
    formula = _Formula(rule, taken, applied.device)
    if slots[0].seed is None:
        _update_exact(formula, slots, multiplier, applied)
    else:
        assert taken is not None
        _update_compact(formula, slots, multiplier, applied, taken + 1)
    if taken is not None:
        copy_each(counts, pieces.split_like(taken + applied, counts))


class _Formula:
    """A rule's formula, with its scalars worked out for some slots' step counts."""

    def __init__(self, rule: rules.Rule, taken: Any, device: torch.device) -> None:
        formula, numbers = rules.trace(rule)
        home = devices.home_of_fp64(device)
        functions: dict[str, Any] = {
            **_FUNCTIONS,
            "step": lambda: (taken + 1).to(home).double(),
            "number": lambda i: torch.full((), numbers[i], dtype=torch.float64, device=home),
        }
        known: dict[rules.Term, Any] = {}
        scalars = [rules.evaluate(each, functions, known).float() for each in formula.scalars]
        self._scalars = {("scalar", i): moved_to(device, each) for i, each in enumerate(scalars)}
        self._varying = [term for term, each in self._scalars.items() if each.ndim]
        self._terms, self._functions = (formula.weight, *formula.moments), dict(_FUNCTIONS)
        if home == device:  # torch's fp32 root can be off in the last bit
            self._functions["sqrt"] = lambda x: x.double().sqrt_().float()
        self._uses: Counter[rules.Term] = Counter()
        waiting = list(self._terms)
        while waiting:
            term = waiting.pop()
            self._uses[term] += 1
            if self._uses[term] == 1 and term[0] in _FUNCTIONS:
                waiting += term[1:]

    def scalars_of(self, index: int, shape: Sequence[int]) -> list[Tensor]:
        """Those that depend on this slot's step count."""
        return [self._scalars[term][index].expand(shape) for term in self._varying]

    def __call__(
        self, master: Tensor, grad: Tensor, old: Sequence[Tensor], scalars: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new master, and the new moments."""
        known: dict[Any, Tensor] = {**self._scalars, ("weight",): master, ("grad",): grad}
        known.update(zip(self._varying, scalars, strict=True))
        known.update({("moment", index): each for index, each in enumerate(old)})
        uses = self._uses.copy()
        return [self._value(term, known, uses) for term in self._terms]

    def _value(self, term: rules.Term, known: dict[Any, Tensor], uses: Counter[Any]) -> Tensor:
        """Unlike `rules.evaluate`, this frees each result at its last use."""
        if term not in known:
            known[term] = self._functions[term[0]](*[self._value(t, known, uses) for t in term[1:]])
        uses[term] -= 1
        return known[term] if uses[term] else known.pop(term)


def _update_exact(
    formula: _Formula, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
) -> None:
    count = len(slots[0].moments)
    rows = [
        (s.weight.detach(), s.extra, s.grad, *s.moments, *formula.scalars_of(i, s.weight.shape))
        for i, s in enumerate(slots)
    ]

    def step(weight: Tensor, extra: Tensor | None, grad: Tensor, *rest: Tensor) -> None:
        master, held = read_master(weight, extra), rest[:count]
        stepped, *new = formula(master, grad.float() * multiplier, held, rest[count:])
        new = [torch.where(applied, *pair) for pair in zip(new, held, strict=True)]
        write_master(weight, extra, torch.where(applied, stepped, master))
        for old, value in zip(held, new, strict=True):
            old.copy_(value)

    for piece in pieces.pieces(rows, (0, 1, *range(3, 3 + count))):
        step(*piece)


def _update_compact(
    formula: _Formula, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor, steps: Tensor
) -> None:
    """A row of each tensor here is one group of the moments' format."""
    device, count = applied.device, len(slots[0].moments)
    facts = torch.tensor([(slot.seed, slot.weight.numel()) for slot in slots], device="cpu")
    seeds, sizes = moved_to(device, facts).unbind(1)
    keys = moments.key_of(seeds.to(torch.int32), steps)
    starts = torch.arange(0, max(slot.weight.numel() for slot in slots), GROUP, device=device)
    within = torch.arange(GROUP, dtype=torch.int32, device=device)
    rows, copies = [], list[tuple[Tensor, Tensor]]()
    for index, slot in enumerate(slots):
        groups = -(-slot.weight.numel() // GROUP)
        own = [each.expand(groups) for each in (keys[index], sizes[index])]
        by_group = *slot.moments, starts[:groups], *own, *formula.scalars_of(index, (groups,))
        rows += _in_groups(slot, by_group, copies)

    def step(weight: Tensor, extra: Any, grad: Tensor, *rest: Tensor) -> None:
        packed = [t if i % 2 else t.view(-1, GROUP) for i, t in enumerate(rest[:count])]
        start, key, size, *scalars = (each[:, None] for each in rest[count:])
        weight, grad = weight.view(-1, GROUP), grad.view(-1, GROUP)
        extra = None if extra is None else extra.view(-1, GROUP)
        old = (each.view(-1, GROUP) for each in moments.read(packed, 0, weight.numel()))
        master = read_master(weight, extra)
        stepped, *new = formula(master, grad.float() * multiplier, list(old), scalars)
        master = torch.where(applied, stepped, master)
        noise = moments.mix(start.to(torch.int32) + key + within)
        write_master(weight, extra, master, noise)
        del master, stepped
        beyond = within >= size - start  # the rest of a last group stays zero
        new = [torch.where(beyond, 0.0, each).reshape(-1) for each in new]
        moments.write(packed, 0, moments.encode(new, noise.view(-1)), applied)

    for piece in pieces.pieces(rows, (0, 1, *range(3, 3 + count))):
        step(*piece)
    for target, value in copies:
        target.copy_(value)


def _in_groups(
    slot: Slot, by_group: Sequence[Tensor], copies: list[tuple[Tensor, Tensor]]
) -> list[pieces.Row]:
    """Its full groups, and a filled-up last one. `copies` gains what must be written back."""
    weight, order = slot.weight.detach(), layout.dim_order(slot.weight)
    flats = [t if t is None else layout.flat(t, order) for t in (weight, slot.extra, slot.grad)]
    full, rest = divmod(weight.numel(), GROUP)
    rows: list[pieces.Row] = []
    if full:
        body = [t if t is None else t[: full * GROUP].view(full, GROUP) for t in flats]
        rows.append((*body, *(each[:full] for each in by_group)))
    if rest:
        last: list[Any] = [t if t is None else _in_rows(t[-rest:], GROUP) for t in flats]
        rows.append((*last, *(each[full:] for each in by_group)))
        written = zip(flats[:2], last, strict=False)
        copies += [(t[-rest:], new[0, :rest]) for t, new in written if t is not None]
    if not layout.is_dense(weight):  # then its flat form may be a copy
        ordered, flat = weight.permute(order), flats[0]
        assert flat is not None
        copies.append((ordered, flat.view(ordered.shape)))
    return rows
