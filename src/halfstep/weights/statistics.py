"""Undo what the forward passes of a skipped step wrote into buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _torch
from halfstep._overrides import Override
from halfstep.kernels import Kernels

_LARGEST_COUNTER = 1 << 16  # integer buffers beyond this are masks or packed weights


class RunningStatistics:
    """Copies the persistent buffers at a step's first training forward, and can put them back.

    Buffers that are not persistent are caches, often kept in step with plain attributes that we
    could not restore.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._modules: list[nn.Module] = []
        self._overrides: list[Override] = []
        # By the module's position and the buffer's name: the buffer, and its value then.
        self._before: dict[tuple[int, str], tuple[Tensor, Tensor]] | None = None

    def attach(self, models: Sequence[nn.Module]) -> None:
        added = list(dict.fromkeys(m for model in models for m in model.modules()))
        self._modules += added
        for module in added:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if any(map(_torch.persistent_buffers, module.modules())):
                self._overrides += [
                    _Remember(module, "forward", self),
                    _Forget(module, _torch.LOAD_METHOD, self),
                ]

    def detach(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()

    def remember(self) -> None:
        if self._before is None:
            with _torch.disable_function_modes():
                self._before = {
                    (index, name): (buffer, buffer.detach().clone())
                    for index, module in enumerate(self._modules)
                    for name, buffer in _torch.persistent_buffers(module).items()
                    if _may_be_statistic(buffer)
                }

    def forget(self) -> None:
        self._before = None

    def settle(self, applied: Tensor) -> None:
        """Restore all if the step was skipped, and otherwise the entries that overflowed.

        Those can come from a pass that left no gradient here, such as another run's.
        """
        before, self._before = self._before or {}, None
        pairs = []
        for (index, name), (buffer, old) in before.items():
            now = getattr(self._modules[index], name, None)
            if isinstance(now, Tensor) and (now.shape, now.dtype) == (old.shape, old.dtype):
                pairs.append((self._modules[index], name, now, now is buffer, old))
        if applied.is_cpu and applied:
            floats = [now for _, _, now, _, _ in pairs if now.is_floating_point()]
            if not floats or self._kernels.sum_squares(floats).sum().isfinite():
                return
        for module, name, now, in_place, old in pairs:
            old = old.to(now.device)
            keep = applied.to(now.device) & (now.isfinite() | ~old.isfinite())
            value = torch.where(keep, now, old)
            if in_place:
                now.data.copy_(value)  # a graph that another run has yet to use may hold it
            else:
                setattr(module, name, value)

    def state_dict(self) -> dict[tuple[int, str], Tensor] | None:
        return None if self._before is None else {k: old for k, (_, old) in self._before.items()}

    def load_state_dict(self, state: dict[tuple[int, str], Tensor] | None) -> None:
        self._before = None
        if state is not None:
            self.remember()
            now: dict[tuple[int, str], tuple[Tensor, Tensor]] = self._before or {}
            self._before = {key: (now[key][0], old) for key, old in state.items() if key in now}


def _may_be_statistic(buffer: Tensor) -> bool:
    if type(buffer) is not Tensor or buffer.layout is not torch.strided or buffer.is_quantized:
        return False
    return buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER


class _Remember(Override):
    def __init__(self, module: nn.Module, name: str, statistics: RunningStatistics) -> None:
        super().__init__(module, name)
        self.statistics = statistics

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training and not self.removed:
            self.statistics.remember()
        return self.inner(*args, **kwargs)


class _Forget(_Remember):
    """A skipped step must not bring back what the user has loaded over."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.statistics.forget()
        return self.inner(*args, **kwargs)
