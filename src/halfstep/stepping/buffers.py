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


class Buffers:
    """Copies the persistent buffers at a step's first training forward, and can put them back.

    Buffers that are not persistent are caches, often kept in step with plain attributes that we
    could not restore.
    """

    def __init__(self, step: StepState, kernels: Kernels) -> None:
        self._step, self._kernels = step, kernels
        self._modules: list[nn.Module] = []
        self._unset: list[tuple[nn.Module, str]] = []  # the buffers that have been None so far

    def attach(self, models: Sequence[nn.Module], changes: Changes) -> None:
        added = list(module_names(models))
        changes.add(undo=partial(setattr, self, "_modules", self._modules))
        changes.add(undo=partial(setattr, self, "_unset", self._unset))
        self._modules = self._modules + added
        unset = [(module, name) for module in added for name in internals.unset_buffers(module)]
        self._unset = self._unset + unset
        for module in added:
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and any(map(internals.persistent_buffers, module.modules())):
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
        before, self._step.buffers = self._step.buffers or {}, None
        pairs = []
        for (index, name), (buffer, old) in before.items():
            now = getattr(self._modules[index], name, None)
            if isinstance(now, Tensor) and (now.shape, now.dtype) == (old.shape, old.dtype):
                pairs.append((self._modules[index], name, now, now is buffer, old))
            elif _is_spoilt(now, applied):
                setattr(self._modules[index], name, old.clone())
        for module, name in self._unset:
            if _is_spoilt(getattr(module, name, None), applied):
                setattr(module, name, None)
        self._unset = [each for each in self._unset if getattr(*each, None) is None]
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


def _is_spoilt(new: object, applied: Tensor) -> bool:
    """Whether a buffer of a new shape or dtype has overflowed in a skipped step. A device waits.

    Any other stays, since it may be a cache or a mask whose size a plain attribute records.
    """
    if not (isinstance(new, Tensor) and may_be_statistic(new) and new.is_floating_point()):
        return False
    return not applied and not (new < torch.inf).all()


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
