"""The torch function mode that applies the table. `flags.py` says whether its casts are on."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from halfstep import internals
from halfstep.internals import tracing
from halfstep.kernels.products import native_dtypes
from halfstep.precision import (
    cast_rules,
    index_rules,
    masks,
    probabilities,
    reduction_rules,
    replays,
    table,
    window_rules,
)
from halfstep.precision.activation_rules import ActivationRules
from halfstep.precision.convolution_rules import CONVOLUTIONS, ConvolutionRules
from halfstep.precision.fast_paths import FastPaths
from halfstep.precision.flags import Flags, traces_replay_from_outside
from halfstep.precision.head_rules import HeadRules
from halfstep.precision.loss_rules import LossRules
from halfstep.precision.policy import Policy
from halfstep.precision.recurrent_rules import CELL_NAMES, RecurrentRules
from halfstep.precision.rounding import WATCHED, RoundingWatch
from halfstep.precision.saturation import GATES, Saturation
from halfstep.precision.shortcuts import Shortcuts
from halfstep.precision.traced_graphs import UNSEEN, note_casts
from halfstep.tensors import HALF

_Entry = tuple[cast_rules.Rule, torch.dtype | Literal["compute"] | None]
_ROWS: tuple[tuple[tuple[str, ...], _Entry], ...] = (
    (table.MATRIX, (cast_rules.matrix, "compute")),
    (table.SERIAL, (cast_rules.serial, "compute")),
    (table.PRODUCTS, (cast_rules.product, "compute")),
    (table.FLOAT, (cast_rules.plain, torch.float32)),
    (tuple(reduction_rules.NAMES), (reduction_rules.reduction, torch.float32)),
    (table.PROMOTE, (cast_rules.plain, None)),
    (table.GROUPED, (cast_rules.grouped, None)),
    (table.WRITE, (cast_rules.write, None)),
    (table.SERIAL_WRITE, (cast_rules.rounded_write, None)),
    (table.ACCUMULATE, (index_rules.accumulate, None)),
    (tuple(name[:-1] for name in table.ACCUMULATE), (index_rules.scatter, torch.float32)),
    (table.MAY_ACCUMULATE, (index_rules.may_accumulate, None)),
    (table.GATHER, (index_rules.gather, None)),
    (table.WINDOWS, (window_rules.windows, None)),
    (table.LOOKUP, (cast_rules.lookup, None)),
    (table.STATISTICS, (cast_rules.statistics, None)),
    (table.FILL, (cast_rules.fill, None)),
    (table.SPARSE, (cast_rules.sparse, torch.float32)),
)
_IGNORE_DTYPE = (index_rules.gather, window_rules.windows, cast_rules.fill)
# These pass their later arguments to a mode by keyword, and the rules rely on that. The compiler
# passes them as they were written.
_BY_KEYWORD = {
    name: (first, tuple(inspect.signature(getattr(F, name)).parameters))
    for name, first in {"embedding": 2, "embedding_bag": 2, "batch_norm": 3}.items()
}
_WITH_BODIES = (internals.COMPILED_CHECKPOINT, tracing.NESTED_REGION, *UNSEEN)


class CastMode(TorchFunctionMode):
    """Looks each torch function up in the table, and calls it through its cast rule.

    Attributes:
        saturated: The results of saturating functions that are alive.
        latest_rule: Replaced whenever a call takes its rule, and no shortcut.
        straight_calls: The calls of modules that `straight.py` has seen to take no rule.
    """

    def __init__(self, policy: Policy, models: Sequence[nn.Module]) -> None:
        super().__init__()
        internals.check_checkpoints_show()
        self.policy, self.flags = policy, Flags(models)
        self.native = native_dtypes()
        by_name = {name: entry for names, entry in _ROWS for name in names}
        self.fast_paths = FastPaths()
        by_name.update(dict.fromkeys(table.ATTENTION, (self.fast_paths.attention, "compute")))
        recurrent = RecurrentRules(self.fast_paths)
        by_name |= dict.fromkeys(table.RECURRENT, (recurrent.layers, "compute"))
        by_name |= dict.fromkeys(CELL_NAMES, (recurrent.cell, "compute"))
        self.heads = HeadRules(self.fast_paths, policy.defer_logits)
        by_name["addmm"] = (self.fast_paths.matrix, "compute")
        by_name["linear"] = (self.heads.linear, "compute")
        by_name.update(dict.fromkeys(("mm", "matmul"), (self.heads.product, "compute")))
        convolve = ConvolutionRules(self.fast_paths).convolve
        by_name |= dict.fromkeys(CONVOLUTIONS, (convolve, "compute"))
        by_name["linear_cross_entropy"] = (self.heads.linear_cross_entropy, torch.float32)
        by_name["cross_entropy"] = (LossRules(self.fast_paths).cross_entropy, torch.float32)
        by_name |= dict.fromkeys(table.ACTIVATIONS, (ActivationRules(self.fast_paths).rule, None))
        for name in table.PRODUCTS:
            by_name[name] = (probabilities.around(by_name[name][0]), "compute")
        for name, dtype in policy.operations:
            rule = by_name.get(name, (cast_rules.plain, None))[0]
            by_name[name] = (cast_rules.plain if rule in _IGNORE_DTYPE else rule, dtype)
        self.watch, self._saturation = RoundingWatch(), Saturation(policy.weights)
        self.saturated = self._saturation.results
        for name in table.SATURATING:
            by_name.setdefault(name, (self._saturation.rule, torch.float32))
        for name in table.RANGES:
            by_name.setdefault(name, (self.watch.range, None))
        for name in WATCHED:
            rule, target = by_name.get(name, (cast_rules.unchanged, None))
            by_name[name] = (self.watch.around(name, rule), target)
        self._entries = {
            function: entry for name, entry in by_name.items() for function in table.spellings(name)
        }
        self._entries |= dict.fromkeys(probabilities.UNTRACKED, (self._saturation.expose, None))
        self._entries_by_name: dict[str, list[tuple[Any, _Entry]]] = {}
        for pair in self._entries.items():
            self._entries_by_name.setdefault(pair[0].__name__, []).append(pair)
        self._attention = internals.see_through(F.multi_head_attention_forward)
        self._differentiators = {
            function: internals.see_through(function)
            for function in (torch.autograd.backward, torch.autograd.grad)
        }
        self._indirect = {F.multi_head_attention_forward, Tensor.backward, *self._differentiators}
        self._known = frozenset((*self._entries, *self._indirect))
        self._shortcuts = {
            function: shortcut
            for name, shortcut in Shortcuts(self.flags.kinds[-1], self.saturated).by_name.items()
            for function in table.spellings(name)
        }
        for name, _ in policy.operations:
            for function in table.spellings(name):
                self._shortcuts.pop(function, None)
        self.latest_rule, self.straight_calls = object(), set[Any]()
        self._replays = replays.Replays(self.flags)

    # Compiled by itself after a graph break, it would answer `x.device` with `x.shape`: the
    # compiler's guards do not tell one property from another. Within a graph it is still traced.
    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._traced(func, args, kwargs or {})
        if func in self._known:
            shortcut = self._shortcuts.get(func)
            is_short = shortcut is not None and shortcut(args, kwargs or {})
            if not is_short or (self._replays.unpacking and replays.only_unpacks()):
                return self._by_rule(func, args, kwargs or {})
        elif self.saturated and func in GATES and not is_compiling():
            kwargs = kwargs or {}
            if self._replays.admit(self, args, kwargs):
                return self._saturation.gate(func, args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)

    def _by_rule(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return self._traced(func, args, kwargs)
        self.latest_rule = object()
        if replays.only_unpacks():
            with internals.disable_autocast():
                return func(*args, **kwargs)
        if not self._replays.admit(self, args, kwargs):
            return func(*args, **kwargs)
        if func in self._indirect:
            return self._look_inside(func, args, kwargs)
        rule, dtype = self._entries[func]
        if torch.is_autocast_cache_enabled() and self._replays_stock_autocast():
            return func(*args, **kwargs)
        if dtype is not None:
            dtype = self.flags.target(dtype, self.flags.kind_of(args, kwargs))
        with internals.disable_autocast():
            if self.saturated and dtype in HALF:
                return self._saturation.consume(
                    lambda *used: rule(func, used, kwargs, dtype, self.native), args, dtype
                )
            return rule(func, args, kwargs, dtype, self.native)

    @internals.never_compiled
    def entering(self, caller: "CastMode | None") -> AbstractContextManager[object]:
        """Around a call that sets the flags anew: from under that mode, or from under none."""
        return (
            replays.entering_policy(self) if caller is None else caller._replays.hand_over(caller)
        )

    def _replays_stock_autocast(self) -> bool:
        return replays.is_beyond_policy() and any(map(torch.is_autocast_enabled, self.flags.kinds))

    def _traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The same in terms that torch.compile can follow, which finds functions only by name."""
        if traces_replay_from_outside():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._attend(args, kwargs)
        name = getattr(func, "__name__", "")
        if name in _WITH_BODIES:  # they run with the mode off
            with self:  # the compiler forbids a graph's first change of modes in a body
                note_casts()
            if name in UNSEEN:  # branches must agree on dtypes, which the policy could undo
                return func(*args, **kwargs)
            body = functools.partial(_within, self, args[0])
            if name == tracing.NESTED_REGION:  # it takes only a true function
                return func(_call, body, *args[1:], **kwargs)
            return func(body, *args[1:], **kwargs)
        if name == "unflatten":  # the method would break the graph
            return torch.unflatten(*args, **kwargs)
        for function, (rule, dtype) in self._entries_by_name.get(name, ()):
            if function is func:
                note_casts()
                if name in _BY_KEYWORD and function is getattr(F, name):
                    first, keywords = _BY_KEYWORD[name]
                    named = {keywords[i]: args[i] for i in range(first, len(args))}
                    args, kwargs = args[:first], {**named, **kwargs}
                kind = self.flags.kind_of(args, kwargs)
                target = None if dtype is None else self.flags.target(dtype, kind)
                with torch.autocast(kind, enabled=False):
                    return rule(func, args, kwargs, target, self.native)
        return func(*args, **kwargs)

    def _attend(self, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = self.flags.target("compute", self.flags.kind_of(args, kwargs))
        if dtype in HALF and kwargs["need_weights"]:
            kwargs = masks.in_range(kwargs, dtype)
        with self:
            return self._attention(*args, **kwargs)

    def _look_inside(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stay on during functions that would otherwise hide their operations from us."""
        if func is F.multi_head_attention_forward:
            return self._attend(args, kwargs)
        if func is Tensor.backward:
            func, kwargs = torch.autograd.backward, dict(kwargs)
            kwargs["grad_tensors"] = kwargs.pop("gradient", None)
        # Backward formulas must not be cast; a checkpoint's replay sets the flags for itself.
        with self, self.flags.computing_in(torch.float32, outside=True), ExitStack() as hooks:
            hooks.enter_context(replays.beginning(is_faithful=False))
            graph = getattr(internals.backward_owner(), "graph", None)
            if graph is not None and internals.in_backward():
                accumulates = func is torch.autograd.backward
                graph.cover_inner(args[0], kwargs.get("grad_tensors"), accumulates, hooks)
            return self._differentiators[func](*args, **kwargs)


active_mode = functools.partial(internals.top_function_mode, CastMode)


def _within(mode: CastMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
