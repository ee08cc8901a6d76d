"""Turn O1's casts on and off, and let programs add functions of their own to the rules."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from halfstep.compat._imports import not_provided
from halfstep.compat.apex.amp import _casting
from halfstep.compat.apex.amp._amp_state import (
    _amp_state,
    disable_casts,
    this_thread,
    warn_deprecated,
)
from halfstep.compat.apex.amp._casting import Caster, Patch, Rule

_queued: list[Patch] = []


class NoOpHandle:
    """What `init(enabled=False)` returns."""

    def __init__(self, has_cache: bool = False, verbose: bool = False) -> None:
        self.has_cache, self.verbose = has_cache, verbose
        self.cache: dict[Tensor, Tensor] = {}  # stays empty: a cached cast can go stale
        self._caster: Caster | None = None
        self._undo = ExitStack()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(not_provided(f"apex.amp.handle.{name}"))

    def is_active(self) -> bool:
        """Whether calls in this thread are cast."""
        return self._caster is not None and not this_thread.suspended

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        return nullcontext(loss)

    def remove_cache(self, param: Tensor) -> None:
        self.cache.pop(param, None)

    def _clear_cache(self) -> None:
        self.cache.clear()

    def _disable_casts(self) -> AbstractContextManager[None]:
        return disable_casts()

    def _deactivate(self) -> None:
        self._caster = None  # for the wrappers that somebody has imported by name
        self._undo.close()


class AmpHandle(NoOpHandle):
    """Owns the patches, from its creation until `_deactivate()`."""

    def __init__(
        self, caster: Caster, registered: Sequence[Patch], has_cache: bool, allow_banned: bool
    ) -> None:
        super().__init__(has_cache, caster.verbose)
        self._registered = registered
        listed = _casting.listed_patches(allow_banned, caster.emulated)
        self._undo = _casting.apply_patches([*listed, *registered], lambda: self._caster)
        self._caster = caster

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        raise RuntimeError(
            "handle.scale_loss belongs to the old API, which apex no longer supports. Call "
            "`amp.initialize(model, optimizer)`, then `with amp.scale_loss(loss, optimizer)`."
        )


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Turn O1's casts on, for the accelerator if there is one and else for the CPU."""
    if not enabled:
        return NoOpHandle()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = "cpu" if accelerator is None else accelerator.type
    return start_casting([device_type], verbose, enable_caching, allow_banned)


def start_casting(
    device_types: Collection[str], verbose: bool, has_cache: bool = True, allow_banned: bool = False
) -> AmpHandle:
    """Takes over from a handle that is still active, so that patches never stack."""
    registered = list(_queued)
    if (previous := _current_caster()) is not None:
        registered = [*_amp_state.handle._registered, *registered]
        device_types = {*device_types, *previous.device_types}
    caster = Caster(device_types, verbose)
    if previous is not None:
        _amp_state.handle._deactivate()
    _queued.clear()
    _amp_state.handle = AmpHandle(caster, registered, has_cache, allow_banned)
    return _amp_state.handle


def _current_caster() -> Caster | None:
    return getattr(vars(_amp_state).get("handle"), "_caster", None)


def _decorator(rule: Rule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        """Cast the arguments of `fn`, in calls made while O1 is on."""
        warn_deprecated()
        name = getattr(fn, "__name__", type(fn).__name__)
        return _casting.under_rule(fn, name, rule, _current_caster)

    return decorate


def _registrar(rule: Rule) -> Callable[[Any, str], None]:
    def register(module: Any, name: str) -> None:
        """Have the next `init`, or `initialize` with O1, cast the arguments of `module.name`."""
        if not hasattr(module, name):
            raise ValueError(f"No function named {name!r} in {module!r}. Check the spelling.")
        _queued.append(Patch(module, name, rule))

    return register


half_function = _decorator(Caster.half)
float_function = _decorator(Caster.single)
promote_function = _decorator(Caster.promote)
register_half_function = _registrar(Caster.half)
register_float_function = _registrar(Caster.single)
register_promote_function = _registrar(Caster.promote)
