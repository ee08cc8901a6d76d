"""`Deferred`, a tensor that holds an expression until something needs all of its values.

Autograd, views, hooks and version counters work on it as on any tensor. Only its memory is missing:
a `Store` stands for the storage, and a view is sizes and strides into that, as usual.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.containers import map_nested
from halfstep.internals import subclasses
from halfstep.ops.deferred.expressions import Expression, Given, evaluate, selected

aten = torch.ops.aten

# Other modules of this package fill these. A rule may return NotImplemented.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # by torch function, above autograd
OPERATIONS: dict[Any, Callable[..., Any]] = {}  # by ATen operator or tag, below autograd

_ONLY_SHAPE = {
    getattr(aten, name).default
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"new_{kind}", f"{kind}_like")
} | {aten.new_empty_strided.default}
# These read or hand out memory without going through an operator.
_READERS = {Tensor.__repr__, Tensor.__format__, Tensor.tolist}
# `torch.tensor` calls these for the entries of a list, with the dispatch to subclasses off.
_READERS |= {getattr(Tensor, f"__{name}__") for name in "float int index bool complex".split()}  # noqa: SIM905
_SHARERS = {Tensor.data.__get__} | {  # type: ignore[attr-defined]
    getattr(Tensor, name, None)
    for name in """
        numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage _typed_storage
        share_memory_ is_shared apply_ map_ map2_ __deepcopy__ __reduce_ex__
    """.split()  # noqa: SIM905
}


class Store:
    """What a deferred tensor and its views share: an expression, or at last the real values."""

    def __init__(self, expression: Expression | None, real: Tensor | None = None) -> None:
        self.expression, self.real = expression, real
        self.edited = False

    def whole(self, cause: str) -> Tensor:
        if self.expression is not None:
            shape = self.expression.count, self.expression.width
            self.real, self.expression = made_real(self.expression, shape, cause), None
        assert self.real is not None
        return self.real


def made_real(expression: Expression, shape: Sequence[int], cause: str) -> Tensor:
    """Its values. A head hears of it if they are most of its result."""
    for product in expression.products:
        if 2 * math.prod(shape) > product.count * product.width:
            product.head.arithmetic.note_whole(cause)
    return evaluate(expression, shape)


class Deferred(Tensor):
    """Logits, something made of them row by row, or the gradient of either.

    Attributes:
        ticket: On a gradient that only autograd's own nodes have touched since a summed loss.
    """

    store: Store
    ticket: Any = None

    @staticmethod
    def of(expression: Expression, shape: Sequence[int], order: Any = None) -> "Deferred":
        """With a store of its own. `order` lists its dimensions as they lie in that."""
        with internals.disable_dispatch_modes():
            layout = order or range(len(shape))
            like = torch.empty_permuted(shape, [*layout], dtype=expression.dtype, device="meta")
        tensor = subclasses.hollow(Deferred, like, expression.device)
        tensor.store = Store(expression)
        return tensor

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Deferred, Tensor, nn.Parameter) for kind in types):
            args, kwargs = map_nested(lambda t: _plain(t, func), (args, kwargs), Deferred)
            return func(*args, **kwargs)  # the other subclass has its turn
        with subclasses.disable_subclass_functions():
            if func in FUNCTIONS and not internals.needs_stock_operations():
                result = FUNCTIONS[func](func, args, kwargs)
                if result is not NotImplemented:
                    return result
            elif func in _READERS or func in _SHARERS:
                return _on_memory(func, args, kwargs)
            elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _assign_data(*args)
            elif func is Tensor.register_hook:
                return func(args[0], partial(_through_hook, *args[1:], *kwargs.values()))
            return func(*args, **kwargs)

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        from_autograd = subclasses.subclass_functions_are_on()  # a call from Python turns them off
        with internals.disable_function_modes():
            result = _dispatch(func, args, kwargs)
            if from_autograd and isinstance(result, Deferred):
                result.ticket = _ticket_after(func, args)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _on_memory(Tensor.__reduce_ex__, (self, protocol), {})

    def as_subclass(self, cls: Any) -> Any:
        return _plain(self, Tensor.as_subclass).as_subclass(cls)


def _as_python(name: str) -> None:
    """The compiler crashes on these methods of a subclass. With this, its graph breaks instead."""

    def method(self: Deferred, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(Tensor, name)(self, *args, **kwargs)

    setattr(Deferred, name, internals.outside_graphs(method))


for _name in "iadd isub imul itruediv ifloordiv imod float int complex contains".split():  # noqa: SIM905
    _as_python(f"__{_name}__")
_as_python("register_hook")


def expression_of(tensor: Tensor, order: Sequence[int] | None = None) -> Expression | None:
    """If it is still deferred, and its last dimension, in `order`, runs along the columns."""
    if not isinstance(tensor, Deferred) or not tensor.ndim:
        return None
    shape, strides = tensor.shape, tensor.stride()
    if order is None:
        return _expression(tensor, shape, strides)
    return _expression(tensor, [shape[dim] for dim in order], [strides[dim] for dim in order])


def _expression(tensor: Deferred, shape: Sequence[int], strides: Sequence[int]) -> Any:
    source = tensor.store.expression
    if source is None or 0 in shape or (strides[-1] != 1 and shape[-1] > 1):
        return None
    first, column = divmod(int(tensor.storage_offset()), source.width)
    rows = np.array(first)
    for size, stride in zip(shape[:-1], strides, strict=False):
        if size > 1 and stride % source.width:
            return None
        rows = rows[..., None] + np.arange(size) * (stride // source.width)
    if column + shape[-1] > source.width:
        return None
    return selected(source, rows.ravel(), range(column, column + shape[-1]))


def is_in_order(tensor: Tensor) -> bool:
    """Whether torch lays out an elementwise function of it contiguously."""
    strides = [s for s, size in zip(tensor.stride(), tensor.shape, strict=True) if s and size > 1]
    return strides == sorted(strides, reverse=True)


def rows_of(tensor: Tensor, cause: str) -> Expression:
    """Of any tensor, deferred or not."""
    return expression_of(tensor) or Given(real(tensor, cause))


def real(tensor: Tensor, cause: str) -> Tensor:
    """Its values outside autograd, in the memory that it shares with its views from now on."""
    if not isinstance(tensor, Deferred):
        return tensor
    return tensor.store.whole(cause).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _readable(tensor: Deferred, cause: str) -> Tensor:
    """Its values, for a call that neither edits nor keeps them. A small view is computed alone."""
    source = tensor.store.expression
    if source is not None and 2 * tensor.numel() <= source.count * source.width:
        part = expression_of(tensor) or _expression(
            tensor, (*tensor.shape, 1), (*tensor.stride(), 1)
        )
        if part is not None and is_in_order(tensor):
            return evaluate(part, tensor.shape)
    return real(tensor, cause)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first: Any = args[0] if args else None
    is_ours = isinstance(first, Deferred)
    if torch.is_inference_mode_enabled() or (is_ours and first.is_inference()):
        result = subclasses.decomposed(func, args, kwargs)
        if result is not NotImplemented:
            return result
    func = aten.view.default if func is subclasses.UNSAFE_VIEW.default else func
    is_builtin = func.namespace == "aten"
    if is_ours and is_builtin and func.is_view and func not in _REINTERPRETING:
        return _view(func, first, args[1:], kwargs)
    rule = OPERATIONS.get(func)
    if rule is None and is_builtin and torch.Tag.pointwise in func.tags:
        rule = OPERATIONS[torch.Tag.pointwise]
    if rule is not None and not internals.needs_stock_operations():
        result = rule(func, args, kwargs)
        if result is not NotImplemented:
            return result
    if is_ours and func in _ONLY_SHAPE and is_in_order(first):
        blank = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
        return func(blank, *args[1:], **kwargs)
    return _on_real_tensors(func, args, kwargs)


_REINTERPRETING = (aten.view.dtype, subclasses.NEGATED_VIEW.default, aten.view_as_complex.default)


def _view(func: Any, source: Deferred, args: Any, kwargs: dict[str, Any]) -> Any:
    def wrap(like: Tensor) -> Deferred:
        view = subclasses.hollow(Deferred, like, source.device)
        view.store = source.store
        return view

    held = source.store.expression
    size = source.store.whole("").numel() if held is None else held.count * held.width
    with torch.inference_mode(source.is_inference()), internals.disable_dispatch_modes():
        like = torch.empty(size, dtype=source.dtype, device="meta")
        like = like.as_strided(source.shape, source.stride(), source.storage_offset())
        return map_nested(wrap, func(like, *args, **kwargs))


def _on_real_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = subclasses.written_by(func, args, kwargs)
    only_reads = func.namespace == "aten" and not (written or func.is_view)
    cause, owners = func.overloadpacket.__name__, {}

    def unwrap(tensor: Deferred) -> Tensor:
        values = (_readable if only_reads else real)(tensor, cause)
        owners[id(values)] = tensor, values
        return values

    args, kwargs = map_nested(unwrap, (args, kwargs), Deferred)
    result = func(*args, **kwargs)

    def rewrap(values: Tensor) -> Tensor:
        if id(values) not in owners:
            return values
        tensor = owners[id(values)][0]
        same_memory = internals.storage_id(values) == internals.storage_id(tensor.store.whole(""))
        if not same_memory or _geometry(values) != _geometry(tensor):  # as after `squeeze_`
            subclasses.take_geometry(tensor, values)
            tensor.store = tensor.store if same_memory else _store_of(values)
        return tensor

    return map_nested(rewrap, result) if written else result


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _store_of(values: Tensor) -> Store:
    return Store(None, values.new_empty(0).set_(values.untyped_storage()))


# What autograd's own nodes do to a gradient on the ways that `head.Ahead` follows, and its place.
_MOVES = {subclasses.TO_COPY, subclasses.UNSAFE_VIEW, aten.clone}
_MOVES |= {aten.slice_backward, aten.select_backward}
_STEPS = {aten.neg, aten.mul, aten.div, aten.masked_fill}
_STEPS |= {aten.tanh_backward, subclasses.LOG_SOFTMAX_BACKWARD}
_PASSING = {aten.index_put.default: 2} | {
    getattr(packet, overload): 0 for packet in _MOVES | _STEPS for overload in packet.overloads()
}


def _ticket_after(func: Any, args: Any) -> Any:
    place = 0 if func.is_view else _PASSING.get(func)
    given = None if place is None else args[place]
    if not isinstance(given, Deferred) or given.ticket is None or given.store.edited:
        return None
    return given.ticket.after(func.overloadpacket in _STEPS)


def _through_hook(hook: Callable[[Tensor], Any], grad: Tensor) -> Any:
    """What a hook puts in a gradient's place is not what a loss foresaw, however it was made."""
    result = hook(grad)
    if isinstance(result, Deferred) and result is not grad:
        result.ticket = None
    return result


class _Plain(torch.autograd.Function):
    """The real tensor, in the deferred one's place in the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Deferred, cause: str, shared: bool) -> Tensor:
        with internals.disable_function_modes():
            return (real if shared else _readable)(tensor, cause).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad, None, None


def _plain(tensor: Deferred, func: Any) -> Tensor:
    name = "data" if func.__name__ == "__get__" else func.__name__
    return _Plain.apply(tensor, name, func not in _READERS)


def _on_memory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner, plain = args[0], map_nested(lambda t: _plain(t, func), args, Deferred)
    if isinstance(owner, Deferred) and owner.is_leaf:
        plain = (plain[0].detach().requires_grad_(owner.requires_grad), *plain[1:])
    result = func(*plain, **kwargs)
    return owner if result is plain[0] else result


def _assign_data(tensor: Deferred, values: Tensor) -> None:
    with internals.disable_function_modes():
        values = real(values, "data").detach()
        tensor.data, tensor.store = values, _store_of(values)
