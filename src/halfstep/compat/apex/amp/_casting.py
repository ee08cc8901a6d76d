"""O1: the rules that cast a call's arguments, and the patches that put them on torch's names.

The core's policy cannot serve here. apex's casts hold outside any `forward`, follow lists that
programs edit, and apply to any function that a program registers.
"""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep import internals
from halfstep.compat.apex.amp import _arithmetic
from halfstep.compat.apex.amp._amp_state import disable_casts, this_thread
from halfstep.compat.apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides
from halfstep.ops import wide
from halfstep.ops.casts import cast, operands
from halfstep.precision import table
from halfstep.precision.cast_rules import Args, Func, Kwargs
from halfstep.stepping import Engine
from halfstep.tensors import CASTABLE, HALF

Rule = Callable[["Caster", str, Func, Args, Kwargs], Any]

_FLOATS = (*CASTABLE, torch.float64)
_TYPE_NAMES = dict(zip(_FLOATS, ("BFloat16", "Half", "Float", "Double"), strict=True))
_PROMOTED = {torch.float16, torch.float32}
_FACTORS = ("alpha", "beta")  # torch reads these as numbers, also when they are tensors
# Torch computes these in the wider dtype and writes to the left side, which no rule improves on.
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


class Caster:
    """O1's rules. Each takes a call, casts its arguments and makes it.

    Only tensors on `device_types`, where training happens, are cast.
    """

    def __init__(self, device_types: Collection[str], verbose: bool) -> None:
        self.device_types, self.verbose = frozenset(device_types), verbose
        self._on_cpu = "cpu" in self.device_types
        self.emulated = self._on_cpu and _arithmetic.is_emulated()

    def half(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self._call_in(torch.float16, name, func, args, kwargs)

    def single(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self._call_in(torch.float32, name, func, args, kwargs)

    def promote(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if self._dtypes(args, kwargs) == _PROMOTED:
            return self.single(name, func, args, kwargs)
        return self.follow(name, func, args, kwargs)

    def follow(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """No cast, but the arithmetic that suits this CPU."""
        rule = _arithmetic.RULES.get(name) if self.emulated else None
        if rule is None or not _is_torch(func) or not _arithmetic.applies(rule, args, kwargs):
            return func(*args, **kwargs)
        if torch.compiler.is_compiling():  # which can lose a thread's flag at a graph break
            return wide.call(func, args, kwargs, torch.float16)
        with disable_casts():
            # The core knows `linear` by its current name, which `disable_casts` makes plain.
            func = F.linear if name == "linear" else func
            return rule(func, args, kwargs, torch.float16, frozenset())

    def recurrent(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        at = 3 if isinstance(args[1], Tensor) and not args[1].is_floating_point() else 2  # packed
        if self.takes(args[0]):
            args = (*args[:at], _flat_half(args[at]), *args[at + 1 :])
        return self.half(name, func, args, kwargs)

    def check_recurrent_input(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Let torch check an RNN input's shape but not its dtype, which is about to be cast."""
        module, given, *rest = args
        if self.takes(given):
            dtype = next(module.parameters(), given).dtype
            given = torch.empty(given.shape, dtype=dtype, device="meta")
        return func(module, given, *rest, **kwargs)

    def match_self(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Cast to the dtype of the tensor that is written in place."""
        if args and self.takes(args[0]):
            args, kwargs = self._cast_call(args[0].dtype, name, func, args, kwargs)
        return func(*args, **kwargs)

    def promote_in_place(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Round the result, and not the operands: in fp16, a divisor of 1e5 is infinite."""
        narrow = bool(args) and self.takes(args[0]) and args[0].dtype in HALF
        if narrow and len(self._dtypes(args, kwargs)) > 1:
            return args[0].copy_(self.single(name, func, args, kwargs))
        return self.match_self(name, func, args, kwargs)

    def single_in_place(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self._refuse_half(args[:1], {}, _in_place_error(name))
        rest, kwargs = self._cast_call(torch.float32, name, func, args[1:], kwargs)
        return func(args[0], *rest, **kwargs)

    def banned(self, name: str, func: Func, args: Args, kwargs: Kwargs, message: str = "") -> Any:
        self._refuse_half(args, kwargs, message or _in_place_error(name))
        return func(*args, **kwargs)

    def takes(self, value: object) -> bool:
        """Whether the value is a tensor that the rules cast."""
        return (
            isinstance(value, Tensor)
            and value.dtype in _FLOATS
            and (self._on_cpu if value.is_cpu else value.device.type in self.device_types)
        )

    def _refuse_half(self, args: Args, kwargs: Kwargs, message: str) -> None:
        if torch.float16 in self._dtypes(args, kwargs):
            raise NotImplementedError(message)

    def _dtypes(self, args: Args, kwargs: Kwargs) -> set[torch.dtype]:
        if kwargs:
            args = (*args, *(value for key, value in kwargs.items() if key != "out"))
        return {tensor.dtype for tensor in operands(args) if self.takes(tensor)}

    def _call_in(
        self, dtype: torch.dtype, name: str, func: Func, args: Args, kwargs: Kwargs
    ) -> Any:
        args, kwargs = self._cast_call(dtype, name, func, args, kwargs)
        out: Any = kwargs.get("out")
        if not self.takes(out) or out.dtype is dtype or not _is_torch(func):
            return self.follow(name, func, args, kwargs)
        del kwargs["out"]
        result = self.follow(name, func, args, kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    def _cast_call(
        self, dtype: torch.dtype, name: str, func: Func, args: Args, kwargs: Kwargs
    ) -> tuple[list[Any], Kwargs]:
        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                floats = all(isinstance(v, Tensor) and v.is_floating_point() for v in value)
                return type(value)(map(convert, value)) if floats else value
            if not self.takes(value) or value.dtype is dtype:
                return value
            if self.verbose:
                print(f"{_TYPE_NAMES[value.dtype]}->{_TYPE_NAMES[dtype]} ({name})")
            return cast(value, dtype) if value.dtype in CASTABLE else value.to(dtype)

        kept = ("out", *_FACTORS) if kwargs and _is_torch(func) else ("out",)
        named = {key: value if key in kept else convert(value) for key, value in kwargs.items()}
        return [convert(value) for value in args], named


def _is_torch(func: Func) -> bool:
    return (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"


def _in_place_error(name: str) -> str:
    return (
        f"{name} needs fp32 under amp, so it cannot work in place on an fp16 tensor. Use "
        f"{name.removesuffix('_')}, or call it under amp.disable_casts()."
    )


def _flat_half(weights: Sequence[Tensor]) -> list[Tensor]:
    """fp16 copies in one buffer, in the order in which cuDNN has laid out the originals."""
    order = sorted(range(len(weights)), key=lambda index: weights[index].data_ptr())
    with disable_casts():
        flat = torch.cat([weights[index].reshape(-1).half() for index in order])
    parts = dict(zip(order, flat.split([weights[index].numel() for index in order]), strict=True))
    return [parts[index].view(weight.shape) for index, weight in enumerate(weights)]


class Patch(NamedTuple):
    """The rule for calls of `owner.name`."""

    owner: Any
    name: str
    rule: Rule


def listed_patches(allow_banned: bool, emulated: bool) -> Iterator[Patch]:
    """From the lists, with any edits. Of two patches for one name, the later holds."""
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
    for layers, rule in ((_CELLS, Caster.half), (table.RECURRENT, Caster.recurrent)):
        yield from (Patch(internals.RECURRENT_FUNCTIONS, name, rule) for name in layers)
    yield Patch(nn.RNNBase, "check_input", Caster.check_recurrent_input)
    # Attention's fused inference path needs one dtype throughout. Autocast turns it off too.
    yield Patch(torch.backends.mha, "get_fastpath_enabled", lambda *_: False)


def under_rule(func: Func, name: str, rule: Rule, current: Callable[[], Caster | None]) -> Func:
    """`func`, under `rule` whenever there is a `current()` caster and this thread allows it."""
    thread = this_thread  # the wrapper uses no global, so that it can be given TorchScript's

    @functools.wraps(func, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        caster = None if thread.suspended else current()
        return func(*args, **kwargs) if caster is None else rule(caster, name, func, args, kwargs)

    return wrapper


def apply_patches(patches: Sequence[Patch], current: Callable[[], Caster | None]) -> ExitStack:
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
    if original is F.interpolate:  # overloaded, and so compiled in the wrapper's globals
        moved = types.FunctionType(wrapper.__code__, vars(F), closure=wrapper.__closure__)
        wrapper = functools.update_wrapper(moved, original)
    builtins = internals.script_builtins()
    if id(original) in builtins:
        builtins[id(wrapper)] = builtins[id(original)]
    wrapper.__prepare_scriptable__ = lambda: original
    try:
        yield wrapper
    finally:
        builtins.pop(id(wrapper), None)
