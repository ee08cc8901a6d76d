"""O1's rules. Each takes a call, casts its arguments and makes it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.compat.apex.amp import _arithmetic
from halfstep.compat.apex.amp._switch import disable_casts
from halfstep.ops import wide
from halfstep.ops.casts import cast, operands
from halfstep.precision.cast_rules import Args, Func, Kwargs
from halfstep.tensors import CASTABLE, HALF

Rule = Callable[["Caster", str, Func, Args, Kwargs], Any]

_FLOATS = (*CASTABLE, torch.float64)
_TYPE_NAMES = dict(zip(_FLOATS, ("BFloat16", "Half", "Float", "Double"), strict=True))
_PROMOTED = {torch.float16, torch.float32}
_FACTORS = ("alpha", "beta")  # torch reads these as numbers, also when they are tensors


class Caster:
    """Casts the tensors on `device_types`, where training happens, and leaves others alone."""

    def __init__(self, device_types: Collection[str], verbose: bool) -> None:
        self.device_types, self.verbose = frozenset(device_types), verbose
        self._on_cpu = "cpu" in self.device_types
        self.emulated = self._on_cpu and _arithmetic.is_emulated()

    def half(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self._call_in(torch.float16, name, func, args, kwargs, self.follow)

    def single(self, name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self._call_in(torch.float32, name, func, args, kwargs, _plainly)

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
            # The core knows `linear` by its current name, which is now a pass-through.
            return _arithmetic.call_wide(rule, F.linear if name == "linear" else func, args, kwargs)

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
        self,
        dtype: torch.dtype,
        name: str,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        call: Callable[[str, Func, Args, Kwargs], Any],
    ) -> Any:
        args, kwargs = self._cast_call(dtype, name, func, args, kwargs)
        out: Any = kwargs.get("out")
        if not self.takes(out) or out.dtype is dtype or not _is_torch(func):
            return call(name, func, args, kwargs)
        del kwargs["out"]
        result = call(name, func, args, kwargs)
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


def _plainly(name: str, func: Func, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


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
