"""Recorded ATen operations: what must be known about each, and which of them make a value.

A value is one state of one storage, known by its number. Writing to a storage makes a new value.
"""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import devices, internals
from halfstep.memory.bindings import BINDINGS
from halfstep.memory.storages import Layout

SOURCE = -1  # the producer of a value that cannot be replayed, and has to be held
CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype})  # the usual arguments


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Atomic adds, racing writes or hidden state: a second run may differ, if only now and then.
_UNREPEATABLE = _names("""
    index_add index_put _index_put_impl _unsafe_index_put index_reduce index_copy put scatter_add
    scatter_reduce bincount histc max_unpool2d max_unpool3d _cudnn_rnn miopen_rnn
    _cudnn_init_dropout_state resize resize_as _resize_output
""")
_UNREPEATABLE_ON_DEVICES = _names("cumsum scatter median kthvalue _embedding_bag")
_UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# In place, without reading what was there.
_OVERWRITING = _names("""
    copy fill zero bernoulli normal uniform random exponential geometric cauchy log_normal
""")
# These update running statistics without saying so in their schemas.
_HIDDEN_WRITERS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts
""")

Argument = tuple[int, str]  # position and name
Pairs = tuple[tuple[int, int], ...]


class Traits(NamedTuple):
    """What the tape must know about an operation, read once from its schema."""

    operation: Any  # held, so that nothing else takes its identity
    call: Any  # does the same, faster
    binding: Any  # faster still, if there is one; only for calls that no mode or subclass sees
    view: bool  # touches no data, so the tape need not see it
    ordinary: bool = False  # makes tensors from its arguments, and none of the below applies
    replayable: bool = False
    only_on_cpu: bool = False  # replayable only there
    random: bool = False
    random_if: Argument | None = None  # a probability, at zero of which nothing is drawn
    uninitialised: bool = False
    shape_only: bool = False  # reads just the layout of its first argument
    overwrites: bool = False
    makes_tensors: bool = False  # beside those that it writes
    writes: tuple[Argument, ...] = ()
    writes_if: Argument | None = None  # a flag without which nothing is written

    def draws(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call of a random operation draws numbers."""
        return self.random_if is None or bool(_argument(args, kwargs, self.random_if))

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The arguments that this call writes to."""
        if self.writes_if is not None and not _argument(args, kwargs, self.writes_if):
            return []
        return flatten([_argument(args, kwargs, which) for which in self.writes])


def _argument(args: Any, kwargs: dict[str, Any], which: Argument) -> Any:
    return args[which[0]] if which[0] < len(args) else kwargs.get(which[1])


_BY_IDENTITY: dict[int, Traits] = {}  # a cache, since an operation's own hash is slow Python
known_traits = _BY_IDENTITY.get  # by `id`


def traits_of(operation: Any) -> Traits:
    traits = _BY_IDENTITY.get(id(operation))
    if traits is None:
        traits = _BY_IDENTITY[id(operation)] = _work_out_traits(operation)
    return traits


def _under_autocast(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode runs with autocast off, but a kernel written in Python would have had it."""
    with torch.overrides.enable_reentrant_dispatch():
        kinds = list(filter(torch.is_autocast_enabled, devices.kinds()))
    kinds = [kind for kind in kinds if not torch.is_autocast_enabled(kind)]
    try:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)
        return call(*args, **kwargs)
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)


def _work_out_traits(operation: Any) -> Traits:
    if not hasattr(operation, "is_view"):  # such as `torch.cond`: its results count as inputs
        return Traits(operation, call=operation, binding=None, view=True)
    schema = internals.schema(operation)
    name = schema.name.partition("::")[2].removesuffix("_")
    # Other libraries' operations are users' code, which runs once.
    builtin = operation.namespace in ("aten", "halfstep")
    arguments = {each.name: (i, each.name) for i, each in enumerate(schema.arguments)}
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    flag = None
    if builtin and name in _HIDDEN_WRITERS:
        written += ["running_mean", "running_var"]
        flag = arguments.get("training")
    elif operation.namespace == "c10d":  # collectives declare nothing
        written = list(arguments)
    call = internals.direct_call(operation)
    reshapes = torch.Tag.inplace_view in operation.tags and not name.startswith("resize")
    traits = Traits(
        operation,
        call=call if builtin else functools.partial(_under_autocast, call),
        binding=BINDINGS.get(str(operation)),
        view=builtin and (operation.is_view or reshapes or name == "_unsafe_view"),
        replayable=builtin and name not in _UNREPEATABLE,
        only_on_cpu=name in _UNREPEATABLE_ON_DEVICES,
        random=torch.Tag.nondeterministic_seeded in operation.tags,
        random_if=arguments.get("dropout_p"),
        uninitialised=name in _UNINITIALISED,
        shape_only=not written and (name.endswith("_like") or name.startswith("new_")),
        overwrites=name in _OVERWRITING or any(a.is_out for a in schema.arguments),
        makes_tensors=any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns),
        writes=tuple(arguments[key] for key in written),
        writes_if=flag,
    )
    odd = traits.only_on_cpu or traits.random or traits.uninitialised or traits.shape_only
    ordinary = traits.replayable and traits.makes_tensors and not (odd or written)
    return traits._replace(ordinary=ordinary)


Ref = tuple  # a tensor argument, as its value and its layout; a named tuple is slower to make


class Shape(NamedTuple):
    """A tensor argument of which only the layout is read."""

    device: torch.device
    layout: Layout


class Operation(NamedTuple):
    """One recorded call, with its tensor arguments replaced by `Ref` or `Shape`."""

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: Pairs  # place among the results, and value
    writes: Pairs  # value before, and after
    random: tuple[torch.Generator, Tensor] | None  # with its state before

    def results(self) -> list[int]:
        """The values that it makes."""
        return [value for _, value in self.outputs] + [value for _, value in self.writes]


class Program:
    """The operations of one call of a region, in the order in which they ran."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.producers: list[int] = []  # by value
        self.seconds: list[float] = []  # by operation, if they were timed

    def wiring(self) -> tuple[Any, ...]:
        """The operations and the values between them. Sizes and other arguments play no part."""
        if not self.operations:
            return ()
        funcs, _, _, inputs, outputs, writes, _ = zip(*self.operations, strict=True)
        return tuple(map(id, funcs)), inputs, outputs, writes

    def needed(self, targets: Iterable[int], held: Container[int]) -> tuple[list[int], set[int]]:
        """The operations that make `targets`, in order, and the values that they start from."""
        chosen: set[int] = set()
        starts: set[int] = set()
        waiting = [self.producers[value] for value in targets]
        while waiting:
            index = waiting.pop()
            if index not in chosen:
                chosen.add(index)
                for value in self.operations[index].inputs:
                    if value in held or self.producers[value] == SOURCE:
                        starts.add(value)
                    else:
                        waiting.append(self.producers[value])
        return sorted(chosen), starts

    def first_results(self, values: Iterable[int]) -> list[int]:
        """Those that are their operation's first: later ones may be workspaces with unset bytes."""
        return [v for v in values if self.operations[self.producers[v]].results()[0] == v]

    def last_results(self, order: Sequence[int], targets: Container[int]) -> list[int]:
        """First results among the targets that, between them, depend on all of `order`."""
        upstream: set[int] = set()
        found = []
        for index in reversed(order):
            operation = self.operations[index]
            results = operation.results()
            if upstream.isdisjoint(results):
                if results[0] not in targets:
                    continue
                found.append(results[0])
            upstream.update(operation.inputs)
        return found


def flatten(result: Any) -> list[Any]:
    if not isinstance(result, (list, tuple)):
        return [result]
    items = []
    for part in result:
        items += flatten(part) if isinstance(part, (list, tuple)) else [part]
    return items
