"""Put O1's rules on torch's names, and take them off without a trace."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.compat.apex.amp import _arithmetic
from halfstep.compat.apex.amp._casting import Caster, Rule
from halfstep.compat.apex.amp._switch import this_thread
from halfstep.compat.apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides
from halfstep.precision import table
from halfstep.stepping import Engine

# Torch computes these in the wider dtype and writes to the left side, which no rule improves on.
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


class Patch(NamedTuple):
    owner: Any
    name: str
    rule: Rule


def listed_patches(allow_banned: bool, emulated: bool) -> Iterator[Patch]:
    """As the lists now stand. Of two patches for one name, the later holds."""
    for owner in (torch, Tensor, F) if emulated else ():
        yield from (Patch(owner, name, Caster.follow) for name in _arithmetic.RULES)
    for lists in (torch_overrides, tensor_overrides, functional_overrides):
        owner = lists.MODULE
        promoted = [*getattr(lists, "CASTS", ()), *getattr(lists, "SEQUENCE_CASTS", ())]
        rows: tuple[tuple[list[str], Rule, Rule], ...] = (
            (promoted, Caster.promote, Caster.promote_in_place),
            (
                lists.FP32_FUNCS,
                Caster.single,
                Caster.single_in_place if owner is Tensor else Caster.banned,
            ),
            (lists.FP16_FUNCS, Caster.half, Caster.match_self),
        )
        for names, rule, in_place in rows:
            for name in names:
                if name not in _AUGMENTED:
                    yield Patch(owner, name, rule)
                    yield Patch(owner, f"{name}_", in_place)
    for name, message in functional_overrides.BANNED_FUNCS:
        ban = functools.partial(Caster.banned, message=message)
        yield Patch(F, name, Caster.single if allow_banned else ban)
    yield from (Patch(torch._VF, name, Caster.half) for name in _CELLS)
    yield from (Patch(torch._VF, name, Caster.recurrent) for name in table.RECURRENT)
    yield Patch(nn.RNNBase, "check_input", Caster.check_recurrent_input)
    # Attention's fused inference path needs one dtype throughout. Autocast turns it off too.
    yield Patch(torch.backends.mha, "get_fastpath_enabled", lambda *_: False)


def under_rule(
    func: Callable[..., Any], name: str, rule: Rule, current: Callable[[], Caster | None]
) -> Callable[..., Any]:
    """`func`, under `rule` whenever there is a `current()` caster and this thread allows it."""

    thread = this_thread  # the wrapper uses no global, so that it can be given TorchScript's

    @functools.wraps(func, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        caster = None if thread.suspended else current()
        return func(*args, **kwargs) if caster is None else rule(caster, name, func, args, kwargs)

    return wrapper


def apply(patches: Sequence[Patch], current: Callable[[], Caster | None]) -> ExitStack:
    """Closing the result undoes it all."""
    with ExitStack() as undo:
        for name in ("add_models", "backward"):  # these casts would override a run's policy
            undo.callback(setattr, Engine, name, getattr(Engine, name))
            setattr(Engine, name, _refuse_native_run)
        for owner, name, rule in {(id(p.owner), p.name): p for p in patches}.values():
            original = getattr(owner, name, None)
            if original is None:
                continue
            ruled = under_rule(original, name, rule, current)
            wrapper = undo.enter_context(_scripted_as(ruled, original))
            stored = inspect.getattr_static(owner, name, None)
            if isinstance(owner, type) and not _binds_instance(stored):
                wrapper = staticmethod(wrapper)
            own = getattr(owner, "__dict__", {name: original})
            restore = (setattr, owner, name, own[name]) if name in own else (delattr, owner, name)
            setattr(owner, name, wrapper)
            undo.callback(*restore)  # type: ignore[arg-type]
        return undo.pop_all()


def _refuse_native_run(*_: object, **__: object) -> None:
    raise RuntimeError(
        "halfstep.prepare replaces apex.amp, and cannot work beside it. Leave out amp.initialize "
        "and amp.init. If O1 was for another model, end it first with "
        "amp._amp_state.handle._deactivate()."
    )


def _binds_instance(stored: object) -> bool:
    unbound = (staticmethod, classmethod, types.ClassMethodDescriptorType)
    return hasattr(stored, "__get__") and not isinstance(stored, unbound)


@contextmanager
def _scripted_as(wrapper: Any, original: Any) -> Iterator[Any]:
    """Yields `wrapper`, which must use no global, such that TorchScript sees `original`."""
    if (
        original is nn.functional.interpolate
    ):  # overloaded, and so compiled in the wrapper's globals
        moved = types.FunctionType(
            wrapper.__code__, vars(nn.functional), closure=wrapper.__closure__
        )
        wrapper = functools.update_wrapper(moved, original)
    builtins = torch.jit._builtins._get_builtin_table()
    if id(original) in builtins:
        builtins[id(wrapper)] = builtins[id(original)]
    wrapper.__prepare_scriptable__ = lambda: original
    try:
        yield wrapper
    finally:
        builtins.pop(id(wrapper), None)
