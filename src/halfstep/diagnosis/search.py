"""The search for the fewest modules that have to compute in fp32.

Modules at fault move to fp32 until a pass is sound. Then as many as possible go back to 16 bits.
Every choice is checked by a real pass.
"""

import dataclasses
import glob
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from halfstep.diagnosis.comparison import Comparison, Fault
from halfstep.diagnosis.probes import Trial
from halfstep.precision import Policy, PolicyAttachment
from halfstep.precision.policy import selects
from halfstep.wrappers import has_forward

_MOST_NARROWINGS = 40
_ALIKE = 3  # after so many faults in layers that differ only by number, all of them are widened


class Search:
    """Looks for a policy that cures one fault. It tells modules apart by name, as policies do."""

    def __init__(self, models: Sequence[nn.Module], comparison: Comparison, first: Trial) -> None:
        self._comparison, self._base, self._casts = comparison, first.casts.policy, first.casts
        self._models = models
        self._named = [pair for model in models for pair in model.named_modules()]
        self._names = {module: name for name, module in reversed(self._named)}
        self._ran = {self._names[module] for module in comparison.reference.modules}
        self._blamed: list[str] = []

    def cure(self, fault: Fault) -> Trial | None:
        """The sound pass with the best policy, if there is one."""
        wide = {name for name, m in self._named if self._casts.dtype_of(m) is torch.float32}
        given = set(wide)
        remaining: Fault | None = fault
        while remaining is not None:
            more = self._widening(remaining, wide)
            if not more:
                return None
            wide |= more
            trial = self._attempt(wide, tracked=True)
            remaining = self._comparison.fault(trial)
        return self._narrowed(trial, wide, (wide - given) & self._ran)

    def _widening(self, fault: Fault, wide: set[str]) -> set[str]:
        suspects = list(dict.fromkeys(self._names[module] for module in fault.suspects)) or [""]
        chosen = [name for name in suspects if self._within([name]) - wide]
        if fault.kind != "underflow":
            chosen = chosen[:1]
        name = suspects[0]
        while not chosen and name:
            name = name.rpartition(".")[0]
            chosen = [name] if self._within([name]) - wide else []
        self._blamed += chosen
        kinds = Counter(pattern for name in self._blamed for pattern in _patterns(name))
        common = {pattern for pattern, count in kinds.items() if count >= _ALIKE}
        alike = [name for name, _ in self._named if common.intersection(_patterns(name))]
        return self._within([*chosen, *(alike if chosen else ())]) - wide

    def _within(self, names: Iterable[str]) -> set[str]:
        prefixes = tuple(f"{name}." if name else "" for name in names)
        return {name for name, _ in self._named if f"{name}.".startswith(prefixes)}

    def _narrowed(self, best: Trial, wide: set[str], candidates: set[str]) -> Trial:
        """Tries groups, and halves those that cannot go back. Those never at fault come first."""
        ordered = list(dict.fromkeys(name for name, _ in self._named if name in candidates))
        blamed = [name for name in ordered if name in self._blamed]
        groups = [[name for name in ordered if name not in blamed], *([name] for name in blamed)]
        tries = 0
        while groups and tries < _MOST_NARROWINGS:
            group = groups.pop(0)
            if group and candidates & wide != set(group):  # all of them is the pass that failed
                tries += 1
                trial = self._attempt(wide - set(group))
                if self._comparison.is_sound(trial):
                    best, wide = trial, wide - set(group)
                    continue
            if len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best

    def _attempt(self, wide: set[str], tracked: bool = False) -> Trial:
        casts = PolicyAttachment(self._models, self._policy(wide), defers=False)
        return self._comparison.attempt(casts, tracked=tracked)

    def _policy(self, wide: set[str]) -> Policy:
        base = self._base
        dtypes: dict[str, torch.dtype] = {}
        entries: dict[str, torch.dtype] = {}
        for name, module in self._named:
            inherited = dtypes.get(name.rpartition(".")[0], base.compute) if name else base.compute
            own = self._casts.dtype_of(module)
            # An entry for a module around it would override a pin.
            is_pinned = module in self._casts.pinned and name not in self._within(entries)
            if is_pinned or any(selects(key, name, module) for key, _ in base.modules):
                inherited = own
            dtypes[name] = torch.float32 if name in wide else own
            if name not in self._ran and (not has_forward(module) or dtypes[name] is not own):
                dtypes[name] = inherited  # nothing is known against it, and it needs no entry
            if dtypes[name] is not inherited:
                entries[name] = dtypes[name]
        entries = _shortened(entries, [name for name, _ in self._named])
        earlier = [(key, dtype) for key, dtype in base.modules if key not in entries]
        modules = [*earlier, *entries.items()]
        return dataclasses.replace(base, modules=modules)  # type: ignore[arg-type]


def _patterns(name: str) -> list[str]:
    """The name with a star for one of its numbers, in each way."""
    parts = name.split(".")
    numbers = [i for i, part in enumerate(parts) if part.isdecimal() and len(parts) > 1]
    return [".".join([*parts[:i], "*", *parts[i + 1 :]]) for i in numbers]


def _shortened(entries: dict[str, torch.dtype], names: list[str]) -> dict[str, torch.dtype]:
    """One pattern in place of several names, where it matches those and no others."""
    groups = defaultdict(set)
    for name, dtype in entries.items():
        for pattern in _patterns(name):
            groups[pattern, dtype].add(name)
    keys: dict[str, str] = {}
    for (pattern, _), group in groups.items():
        if len(group) > 2 and group.isdisjoint(keys):
            exact = {name for name in names if fnmatchcase(name, pattern)} == group
            keys.update(dict.fromkeys(group if exact else (), pattern))
    return {keys.get(name) or _literal(name, names): dtype for name, dtype in entries.items()}


def _literal(name: str, names: list[str]) -> str:
    """A policy reads a name as a pattern, so one such as "*" would select others too."""
    escaped = glob.escape(name)
    others = (other for other in names if other != name and fnmatchcase(other, name))
    return escaped if escaped != name and any(others) else name
