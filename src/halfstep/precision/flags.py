"""Torch's autocast flags, which say whether the policy casts, and to which dtype.

Model code and `torch.utils.checkpoint` already use them: a block under
`torch.autocast(..., enabled=False)` stays in fp32, and a replay gets its dtype back. Torch's cast
cache is off within the policy, which also marks a replay as having started inside it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halfstep import devices, internals
from halfstep.internals.tracing import while_tracing
from halfstep.ops.casts import operands
from halfstep.tensors import HALF


def traces_replay_from_outside() -> bool:
    """Whether the compiler traces a checkpoint's replay of code that ran without the policy.

    The mode is on then, but that code must do as it first did. The graph's guards hold the flag.
    """
    return internals.traced_in_backward() and _cache_is_on()


@while_tracing
def _cache_is_on() -> bool:
    return torch.is_autocast_cache_enabled()


class Flags:
    """Sets and reads the flags for some models.

    If their weights are all on an accelerator, what they compute on the host is not cast down. If
    any are, a block that switches the accelerator's casts off switches off the host's too.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.kinds = devices.kinds()
        modules = (module for model in models for module in model.modules())
        # Live tables, since loading or sharding can replace the parameters in them.
        self._tables = [internals.member_tables(module)[0] for module in modules]
        self.accelerated, self._casts_on_host = False, True
        self.locate()

    def locate(self) -> None:
        """Note where the weights are now."""
        if len(self.kinds) > 1:
            with internals.disable_function_modes():
                # The index of a weight's accelerator, or -1.
                found = {w.get_device() for t in self._tables for w in t.values() if w is not None}
            self.accelerated = bool(found - {-1})
            self._casts_on_host = -1 in found or not found

    def kind_of(self, args: Any, kwargs: dict[str, Any]) -> str:
        """The kind of device on which a call computes."""
        if len(self.kinds) == 1:
            return "cpu"
        if args and isinstance(args[0], Tensor) and not args[0].is_cpu:
            return self.kinds[1]
        on_host = all(tensor.is_cpu for tensor in operands((*args, *kwargs.values())))
        return self.kinds[0 if on_host else 1]  # torch.compile takes no bool for an index

    def target(self, dtype: torch.dtype | Literal["compute"], kind: str) -> torch.dtype | None:
        """What becomes of the table's dtype on that device. None: casts are off."""
        if kind == "cpu" and self.accelerated:
            if not torch.is_autocast_enabled(self.kinds[1]):
                return None
            if not torch.is_autocast_enabled(kind):
                return torch.float32 if dtype is torch.float32 else None
        elif not torch.is_autocast_enabled(kind):
            return None
        return dtype if isinstance(dtype, torch.dtype) else torch.get_autocast_dtype(kind)

    def _casts(self, dtype: torch.dtype, kind: str) -> bool:
        return dtype in HALF and (kind != "cpu" or self._casts_on_host)

    @contextmanager
    def computing_in(self, dtype: torch.dtype, outside: bool = False) -> Iterator[None]:
        before = [(torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in self.kinds]
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(outside)
            for kind in self.kinds:
                torch.set_autocast_enabled(kind, self._casts(dtype, kind))
                if dtype in HALF:
                    torch.set_autocast_dtype(kind, dtype)
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            for kind, (enabled, previous) in zip(self.kinds, before, strict=True):
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, previous)

    def traced_call(
        self, dtype: torch.dtype, call: Callable[[], Any], kinds: tuple[str, ...] | None = None
    ) -> Any:
        """`call` as under `computing_in`, with the only context that the compiler can restore."""
        if kinds is None:
            kinds = self.kinds[:1] if devices.is_absent(self.kinds[-1]) else self.kinds
        if not kinds:
            return call()
        half, on = dtype if dtype in HALF else None, self._casts(dtype, kinds[0])
        with torch.autocast(kinds[0], half, enabled=on, cache_enabled=False):
            return self.traced_call(dtype, call, kinds[1:])
