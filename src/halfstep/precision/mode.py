"""The torch function mode that applies the table.

The mode holds the rules. Whether casts are on, and to which dtype, is kept in torch's own autocast
flags, because model code and `torch.utils.checkpoint` already speak that language: a region under
`torch.autocast(..., enabled=False)` stays in fp32, and a replay gets its dtype back. Torch's cast
cache is off within the policy, which also marks a replay as having started inside it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from halfstep import devices, errors, internals
from halfstep.ops.casts import operands
from halfstep.precision import cast_rules, index_rules, probabilities, reduction_rules, table
from halfstep.precision.fast_paths import FastPaths
from halfstep.precision.head_rules import HeadRules
from halfstep.precision.loss_rules import LossRules
from halfstep.precision.policy import Policy
from halfstep.precision.rounding import WATCHED, RoundingWatch
from halfstep.precision.saturation import GATES, Saturation
from halfstep.tensors import HALF

_Entry = tuple[cast_rules.Rule, torch.dtype | Literal["compute"] | None]
_ROWS: tuple[tuple[tuple[str, ...], _Entry], ...] = (
    (table.MATRIX, (cast_rules.matrix, "compute")),
    (table.PRODUCTS, (cast_rules.product, "compute")),
    (table.RECURRENT, (cast_rules.recurrent, "compute")),
    (table.FLOAT, (cast_rules.plain, torch.float32)),
    (tuple(reduction_rules.NAMES), (reduction_rules.reduction, torch.float32)),
    (table.PROMOTE, (cast_rules.plain, None)),
    (table.WRITE, (cast_rules.write, None)),
    (table.ACCUMULATE, (index_rules.accumulate, None)),
    (tuple(name[:-1] for name in table.ACCUMULATE), (index_rules.scatter, torch.float32)),
    (table.GATHER, (index_rules.gather, None)),
    (table.WINDOWS, (cast_rules.windows, None)),
    (table.LOOKUP, (cast_rules.lookup, None)),
    (table.STATISTICS, (cast_rules.statistics, None)),
    (table.FILL, (cast_rules.fill, None)),
)
_IGNORE_DTYPE = (index_rules.gather, cast_rules.windows, cast_rules.fill)
# These pass their later arguments to a mode by keyword, and the rules rely on that. The compiler
# passes them as they were written.
_BY_KEYWORD = {
    name: (first, tuple(inspect.signature(getattr(F, name)).parameters))
    for name, first in {"embedding": 2, "embedding_bag": 2, "batch_norm": 3}.items()
}


class CastMode(TorchFunctionMode):
    """Looks each torch function up in the table, and calls it through its cast rule."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        internals.check_checkpoints_show()
        self.policy = policy
        self.native = native_dtypes()
        by_name = {name: entry for names, entry in _ROWS for name in names}
        self.fast_paths = FastPaths()
        by_name.update(dict.fromkeys(table.ATTENTION, (self.fast_paths.attention, "compute")))
        self.heads = HeadRules(self.fast_paths, policy.defer_logits)
        by_name["addmm"] = (self.fast_paths.matrix, "compute")
        by_name["linear"] = (self.heads.linear, "compute")
        by_name.update(dict.fromkeys(("mm", "matmul"), (self.heads.product, "compute")))
        by_name["linear_cross_entropy"] = (self.heads.linear_cross_entropy, torch.float32)
        by_name["cross_entropy"] = (LossRules(self.fast_paths).cross_entropy, torch.float32)
        for name in table.PRODUCTS:
            by_name[name] = (probabilities.around(by_name[name][0]), "compute")
        for name, dtype in policy.operations:
            rule = by_name.get(name, (cast_rules.plain, None))[0]
            by_name[name] = (cast_rules.plain if rule in _IGNORE_DTYPE else rule, dtype)
        self.watch, self._saturation = RoundingWatch(), Saturation(policy.weights)
        self._saturated = self._saturation.results
        for name in table.SATURATING:
            by_name.setdefault(name, (self._saturation.rule, torch.float32))
        for name in WATCHED:
            rule, target = by_name.get(name, (cast_rules.unchanged, None))
            by_name[name] = (self.watch.around(name, rule), target)
        self._entries = {
            function: entry for name, entry in by_name.items() for function in table.spellings(name)
        }
        self._entries |= dict.fromkeys(probabilities.UNTRACKED, (probabilities.expose, None))
        self._entries_by_name: dict[str, list[tuple[Any, _Entry]]] = {}
        for pair in self._entries.items():
            self._entries_by_name.setdefault(pair[0].__name__, []).append(pair)
        self._attention = internals.see_through(F.multi_head_attention_forward)
        self._differentiators = {
            function: internals.see_through(function)
            for function in (torch.autograd.backward, torch.autograd.grad)
        }
        self._indirect = {F.multi_head_attention_forward, Tensor.backward, *self._differentiators}
        self._device_types = devices.kinds()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return self._traced(func, args, kwargs or {})
        entry = self._entries.get(func)
        if entry is None:
            if func in self._indirect:
                return self._look_inside(func, args, kwargs or {})
            if self._saturated and func in GATES:
                return self._saturation.gate(func, args, kwargs or {})
            return func(*args, **kwargs) if kwargs else func(*args)
        rule, dtype = entry
        kwargs = kwargs or {}
        if torch.is_autocast_cache_enabled() and self._replays_stock_autocast():
            return func(*args, **kwargs)
        if internals.may_be_in_checkpoint():
            join_replays(self)
        if dtype is not None:
            dtype = _target(dtype, self._device_type(args, kwargs))
        with internals.disable_autocast():
            if self._saturated and dtype in HALF:
                return self._saturation.consume(
                    lambda *used: rule(func, used, kwargs, dtype, self.native), args, dtype
                )
            return rule(func, args, kwargs, dtype, self.native)

    def _traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The same in terms that torch.compile can follow, which finds functions only by name."""
        if func is F.multi_head_attention_forward:
            with self:
                return self._attention(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == internals.COMPILED_CHECKPOINT:  # its body would run with the mode off
            with self:  # the compiler forbids a graph's first change of modes in a checkpoint
                pass
            return func(functools.partial(_within, self, args[0]), *args[1:], **kwargs)
        if name == "unflatten":  # the method would break the graph
            return torch.unflatten(*args, **kwargs)
        for function, (rule, dtype) in self._entries_by_name.get(name, ()):
            if function is func:
                if name in _BY_KEYWORD and function is getattr(F, name):
                    first, keywords = _BY_KEYWORD[name]
                    named = {keywords[i]: args[i] for i in range(first, len(args))}
                    args, kwargs = args[:first], {**named, **kwargs}
                kind = self._device_type(args, kwargs)
                target = None if dtype is None else _target(dtype, kind)
                with torch.autocast(kind, enabled=False):
                    return rule(func, args, kwargs, target, self.native)
        return func(*args, **kwargs)

    def traced_call(
        self, dtype: torch.dtype, call: Callable[[], Any], kinds: tuple[str, ...] | None = None
    ) -> Any:
        """`call` as under `computing_in`, with the only context that the compiler can restore."""
        if kinds is None:
            absent = devices.is_absent(self._device_types[-1])
            kinds = self._device_types[:1] if absent else self._device_types
        if not kinds:
            return call()
        half = dtype if dtype in HALF else None
        with torch.autocast(kinds[0], half, enabled=half is not None, cache_enabled=False):
            return self.traced_call(dtype, call, kinds[1:])

    def _replays_stock_autocast(self) -> bool:
        """Whether this is a checkpoint's replay of code that ran outside the policy."""
        return internals.in_backward() and any(map(torch.is_autocast_enabled, self._device_types))

    def _device_type(self, args: Any, kwargs: dict[str, Any]) -> str:
        if len(self._device_types) == 1:
            return "cpu"
        on_host = all(tensor.is_cpu for tensor in operands((*args, *kwargs.values())))
        return self._device_types[0 if on_host else 1]  # torch.compile takes no bool for an index

    def _look_inside(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stay on during functions that would otherwise hide their operations from us."""
        if func is F.multi_head_attention_forward:
            with self:
                return self._attention(*args, **kwargs)
        if func is Tensor.backward:
            func, kwargs = torch.autograd.backward, dict(kwargs)
            kwargs["grad_tensors"] = kwargs.pop("gradient", None)
        # Backward formulas must not be cast; a checkpoint's replay sets the flags for itself.
        with self, self.computing_in(torch.float32, outside=True):
            return self._differentiators[func](*args, **kwargs)

    @contextmanager
    def computing_in(self, dtype: torch.dtype, outside: bool = False) -> Iterator[None]:
        kinds = self._device_types
        before = [(torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds]
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(outside)
            for kind in kinds:
                torch.set_autocast_enabled(kind, dtype in HALF)
                if dtype in HALF:
                    torch.set_autocast_dtype(kind, dtype)
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            for kind, (enabled, previous) in zip(kinds, before, strict=True):
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, previous)


active_mode = functools.partial(internals.top_function_mode, CastMode)


def _within(mode: CastMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)


def _target(dtype: torch.dtype | Literal["compute"], device_type: str) -> torch.dtype | None:
    if not torch.is_autocast_enabled(device_type):
        return None
    return dtype if isinstance(dtype, torch.dtype) else torch.get_autocast_dtype(device_type)


def join_replays(mode: TorchFunctionMode) -> None:
    """Have the stock checkpoints around this call replay under the mode, in any backward."""
    for holder, name in internals.checkpoint_replays():
        replay = getattr(holder, name)
        if getattr(replay, "func", None) is _replay_under and type(replay.args[0]) is type(mode):
            break
        setattr(holder, name, functools.partial(_replay_under, mode, replay))


def _replay_under(mode: TorchFunctionMode, function: Callable[..., Any], *args: Any) -> Any:
    with mode if internals.top_function_mode(type(mode)) is None else nullcontext():
        return function(*args)


def native_dtypes() -> frozenset[torch.dtype]:
    """Chosen from the CPU's features and never from a timing, so that runs repeat."""
    forced = errors.forced("HALFSTEP_ARITHMETIC", ("native", "wide"))
    if forced is not None:
        return frozenset(HALF if forced == "native" else ())
    return frozenset(filter(internals.cpu_multiplies_in, HALF))
