"""Undo what the forward passes of a skipped step wrote into buffers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import devices, internals
from halfstep.changes import Changes
from halfstep.devices.late import moved_to
from halfstep.kernels import Kernels, pieces
from halfstep.stepping.state import StepState
from halfstep.tensors import unexpanded
from halfstep.weights.attachment import module_names
from halfstep.wrappers import Layer, Order

_LARGEST_COUNTER = 1 << 16  # integer buffers beyond this are masks or packed weights
# A module, a name, the buffer, whether that is still the same object, and its earlier values.
_Pair = tuple[nn.Module, str, Tensor, bool, Tensor]


class Buffers:
    """Copies the persistent buffers at a step's first training forward, and can put them back.

    Buffers that are not persistent are caches, often kept in step with plain attributes that we
    could not restore.
    """

    def __init__(self, step: StepState, kernels: Kernels) -> None:
        self._step, self._kernels = step, kernels
        self._modules: list[nn.Module] = []
        self._optional: list[tuple[int, str]] = []  # the buffers that came as None

    def attach(self, models: Sequence[nn.Module], changes: Changes) -> None:
        added = list(module_names(models))
        changes.add(undo=partial(setattr, self, "_modules", self._modules))
        changes.add(undo=partial(setattr, self, "_optional", self._optional))
        numbered = enumerate(added, len(self._modules))
        self._optional = self._optional + [(i, n) for i, m in numbered for n in _to_be_set(m)]
        self._modules = self._modules + added
        for module in added:
            holders = (internals.persistent_buffers(m) or _to_be_set(m) for m in module.modules())
            if not isinstance(module, torch.jit.ScriptModule) and any(holders):
                changes.wrap(module, _Remember(self))
                changes.wrap(module, _Forget(self), internals.LOAD_METHOD)

    def remember(self) -> None:
        if self._step.buffers is None:
            with internals.disable_function_modes():
                found = {
                    (index, name): buffer
                    for index, module in enumerate(self._modules)
                    for name, buffer in internals.persistent_buffers(module).items()
                    if may_be_statistic(buffer)
                }
                copies = _copies([buffer.detach() for buffer in found.values()])
                self._step.buffers = {key: (found[key], copies[i]) for i, key in enumerate(found)}

    def settle(self, applied: Tensor) -> None:
        """Restore all if the step was skipped, and otherwise the entries that overflowed.

        Those can come from a pass that left no gradient here, such as another run's.
        """
        before, self._step.buffers = self._step.buffers, None
        if before is None:
            return
        pairs: list[_Pair] = []
        remade: list[tuple[nn.Module, str, Tensor | None]] = []
        for (index, name), (buffer, old) in before.items():
            now = getattr(self._modules[index], name, None)
            if isinstance(now, Tensor) and (now.shape, now.dtype) == (old.shape, old.dtype):
                pairs.append((self._modules[index], name, now, now is buffer, old))
            elif isinstance(now, Tensor):
                remade.append((self._modules[index], name, old))
        for index, name in self._optional:
            now = getattr(self._modules[index], name, None)
            if (index, name) not in before and isinstance(now, Tensor) and may_be_statistic(now):
                remade.append((self._modules[index], name, None))
        if remade and not applied:  # rare enough that a device may be waited for
            _restore_remade(remade, pairs)
        if applied.is_cpu and applied:
            floats = [now for _, _, now, _, _ in pairs if now.is_floating_point()]
            if not floats or self._kernels.sum_squares(floats).sum().isfinite():
                return
        rows = []
        for module, name, now, in_place, old in pairs:
            if not in_place:
                setattr(module, name, now := now.clone())
            once = unexpanded(now)
            now = now.data  # another run's graph may still hold it
            rows.append((now[once], old.to(now.device)[once]))
        for now, old in pieces.pieces(rows, written=[0]):
            keep = moved_to(now.device, applied)
            if now.is_floating_point() or now.is_complex():
                keep = keep & (now.isfinite() | ~old.isfinite())
            now.copy_(torch.where(keep, now, old))

    def state_dict(self) -> dict[tuple[int, str], Tensor] | None:
        return (
            None
            if self._step.buffers is None
            else {k: old for k, (_, old) in self._step.buffers.items()}
        )

    def load_state_dict(self, state: dict[tuple[int, str], Tensor] | None) -> None:
        self._step.buffers = None
        if state is not None:
            self.remember()
            now: dict[tuple[int, str], tuple[Tensor, Tensor]] = self._step.buffers or {}
            self._step.buffers = {
                key: (now[key][0], old) for key, old in state.items() if key in now
            }


def _to_be_set(module: nn.Module) -> list[str]:
    """Its buffers that are None. Those of torch's norms stay so."""
    is_fixed = isinstance(module, internals.NormBase | torch.jit.ScriptModule)
    return [] if is_fixed else internals.unset_buffers(module)


def _restore_remade(remade: list[tuple[nn.Module, str, Tensor | None]], pairs: list[_Pair]) -> None:
    """Buffers that were None, or had another shape or dtype, in modules that keep statistics.

    Such a module has overflowed, or has changed a buffer that goes back. In any other the new one
    may be a cache or a mask, whose size a plain attribute records.
    """
    owners = {module for module, _, _ in remade}
    spoilt = {module for module, name, _ in remade if _has_overflowed(getattr(module, name))}
    for module, _, now, _, old in pairs:
        if module in owners and not torch.equal(now, old.to(now.device)):
            spoilt.add(module)
    for module, name, before in remade:
        if module in spoilt:
            setattr(module, name, before if before is None else before.clone())


def _has_overflowed(buffer: Tensor) -> bool:
    """A mask has -inf on purpose, and two dimensions or more."""
    if not (may_be_statistic(buffer) and buffer.is_floating_point()):
        return False
    return not (buffer.isfinite() if buffer.ndim < 2 else buffer < torch.inf).all()


def _copies(tensors: list[Tensor]) -> dict[int, Tensor]:
    """By position. On a device the small ones share a launch."""
    if torch.compiler.is_compiling() or not tensors or tensors[0].is_cpu:
        return {index: tensor.clone() for index, tensor in enumerate(tensors)}
    sizes, kinds = [t.numel() for t in tensors], [(t.dtype, t.device) for t in tensors]
    copies: dict[int, Tensor] = {}
    for bundle in pieces.bundles(sizes, kinds, devices.piece(tensors[0].device)):
        some = [tensors[index] for index in bundle]
        copies.update(zip(bundle, pieces.split_like(pieces.join(some), some), strict=True))
    return copies


def may_be_statistic(buffer: Tensor) -> bool:
    if type(buffer) is not Tensor or buffer.layout is not torch.strided or buffer.is_quantized:
        return False
    return buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER


class _Remember(Layer):
    """Has the buffers copied before a training forward changes them."""

    order = Order.BUFFERS

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper.module.training:
            self.buffers.remember()
        return self.inner(*args, **kwargs)


class _Forget(_Remember):
    """A skipped step must not bring back what the user has loaded over."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.buffers.load_state_dict(None)
        return self.inner(*args, **kwargs)
