"""What `run.scaler.scale` returns: a tensor whose backward is the run's.

The run has to see a backward before it starts, to sum in fp32 and to follow a budget, and torch has
no hook for that. The class follows a scaled loss through arithmetic, and notes the first operation
after which the gradients would no longer be the true ones times the scale.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.containers import map_nested, tensors_in
from halfstep.internals import subclasses

# The operations that keep the scale, by name, if it is carried by:
# every operand that has a gradient;
_SUMS = frozenset(
    "add radd iadd sub rsub isub subtract stack hstack vstack cat concat where setitem".split()  # noqa: SIM905
)
# exactly one operand;
_PRODUCTS = frozenset("mul rmul imul multiply dot matmul rmatmul".split())  # noqa: SIM905
# only the first;
_LINEAR = frozenset(
    """
    div idiv truediv itruediv divide true_divide neg negative abs sum nansum mean nanmean amax amin
    masked_fill nan_to_num float double cpu clone contiguous detach view reshape flatten squeeze
    unsqueeze expand t transpose permute getitem select narrow unbind split chunk
    """.split()  # noqa: SIM905
)
# the first, since the others give only a dtype or a shape.
_LIKE = frozenset(("to", "type_as", "view_as", "reshape_as", "expand_as"))
# These would show or store the class.
_COPIERS = (Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__)


class Origin(NamedTuple):
    """Where a scaled tensor comes from."""

    backward: Callable[..., None]  # takes the loss, `factor`, and the arguments of a backward
    factor: Tensor | None  # None if the scaler is disabled
    fault: str | None = None


class Scaled(Tensor):
    """An output that a run's scaler has scaled, or something made of such."""

    origin: Origin

    def backward(
        self,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """A method of its own, since a function mode would be asked before the class."""
        _backward([self], [gradient], retain_graph, create_graph, inputs)

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward) and _scaled_in(args[0]):
            if func is Tensor.backward:
                return cls.backward(*args, **kwargs)
            return _backward(*args, **kwargs)
        if func is torch.autograd.grad:  # its results are the caller's to unscale
            args = plain(args[0]), *args[1:]
            kwargs = {**kwargs, "grad_outputs": plain(kwargs.get("grad_outputs"))}
            if not _scaled_in((args, kwargs)):
                return func(*args, **kwargs)
        if func in _COPIERS:
            return func(*plain(args), **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        is_lookup = name == "get" or func is torch.autograd.grad  # as of the attribute `grad`
        with subclasses.disable_subclass_functions():  # first, since the call may write in place
            origin = None if is_lookup else _origin_after(name, tensors_in((args, kwargs)))
        if any(kind not in (cls, Tensor, nn.Parameter) for kind in types):
            result = func(*plain(args), **plain(kwargs))  # the other subclass has its turn
        else:
            with subclasses.disable_subclass_functions():
                result = func(*args, **kwargs)
        with subclasses.disable_subclass_functions():
            if name == "setitem":
                _follow(args[0], origin)
            return map_nested(lambda each: _follow(each, origin), result)


def marked(tensor: Tensor, origin: Origin) -> Tensor:
    """A view of it with the class. One that can have none stays as it is."""
    if tensor.layout is not torch.strided or tensor.is_nested or internals.inner_tensors(tensor):
        return tensor
    result: Any = _view(tensor, Scaled)
    result.origin = origin
    return result


def plain(value: Any) -> Any:
    """With views that are plain tensors in place of the scaled ones."""
    return map_nested(lambda tensor: _view(tensor, Tensor), value, Scaled)


def carries_scale(value: object) -> bool:
    return isinstance(value, Scaled) and value.origin.factor is not None


def _view(tensor: Tensor, kind: Any) -> Tensor:
    with torch.enable_grad():
        return tensor.as_subclass(kind)


def _scaled_in(value: Any) -> list[Scaled]:
    return [tensor for tensor in tensors_in(value) if isinstance(tensor, Scaled)]


def _follow(result: Tensor, origin: Origin | None) -> Tensor:
    if origin is None or not (result.is_floating_point() or result.is_complex()):
        return result
    if isinstance(result, Scaled):  # written in place
        result.origin = origin
        return result
    # Without a graph it matters only as an operand, as in `scaled / scaled.detach()`.
    is_operand = origin.factor is not None and origin.fault is None
    return marked(result, origin) if result.requires_grad or is_operand else result


def _origin_after(name: str, operands: Sequence[Tensor]) -> Origin | None:
    operands = operands[:1] if name in _LIKE else operands
    scaled = [each.origin for each in _scaled_in(operands) if carries_scale(each)]
    if not scaled:  # anything is right, but the losses of several runs belong to none
        origins = [each.origin for each in _scaled_in(operands)]
        return origins[0] if len({each.backward for each in origins}) == 1 else None
    origin = next((each for each in scaled if each.fault), scaled[0])
    if name in _SUMS:
        fault = "was combined with a term that is not scaled"
        if any(each.factor is not origin.factor for each in scaled):
            fault = "was combined with one from another scaler or another step"
        elif all(carries_scale(each) or not each.requires_grad for each in operands):
            return origin
    else:
        is_linear = name in _LINEAR | _LIKE and carries_scale(operands[0])
        if len(scaled) == 1 and (is_linear or name in _PRODUCTS):
            return origin
        fault = f"went through `{name}`, which may not keep the scale"
    return origin._replace(fault=origin.fault or fault)


@internals.outside_graphs
def _backward(
    tensors: Sequence[Any],
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """With the arguments of `torch.autograd.backward`."""
    origin = _origin_after("add", tensors_in(list(tensors)))
    if origin is not None and origin.fault is not None:
        raise RuntimeError(
            f"After scaler.scale(), this loss {origin.fault}, so its gradients could not be "
            "unscaled. Compute the whole loss first, then call `scaler.scale(loss).backward()`."
        )
    given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
    roots, slopes = plain(list(tensors)), plain(list(given or [None] * len(tensors)))
    if origin is None or len(tensors_in(roots)) < len(roots):  # some are edges of a graph
        torch.autograd.backward(roots, slopes, retain_graph, create_graph, inputs=inputs)
        return
    with torch.enable_grad():
        loss, slope = (*roots, *slopes) if len(roots) == len(slopes) == 1 else _join(roots, slopes)
        origin.backward(loss, origin.factor, slope, retain_graph, create_graph, inputs)


def _join(roots: list[Tensor], slopes: list[Tensor | None]) -> tuple[Tensor, None]:
    """One loss whose backward is that of them all."""
    fits = len(roots) == len(slopes) and all(
        root.requires_grad and (root.numel() == 1 if slope is None else root.shape == slope.shape)
        for root, slope in zip(roots, slopes, strict=True)
    )
    if not fits:
        raise RuntimeError(
            "Each tensor of torch.autograd.backward() must require grad, and be a scalar or have "
            "an entry of its own shape in grad_tensors."
        )
    pairs = zip(roots, slopes, strict=True)
    return _Roots.apply([torch.ones_like(r) if s is None else s for r, s in pairs], *roots), None


class _Roots(torch.autograd.Function):
    """A scalar that hands each of its inputs a given gradient."""

    @staticmethod
    def forward(ctx: Any, slopes: list[Tensor], *roots: Tensor) -> Tensor:
        ctx.slopes = slopes
        return roots[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *(slope * grad.to(slope.device) for slope in ctx.slopes)
