"""Keep the probabilities of a hand-written attention once for backward, and not twice.

A softmax saves its fp32 result, and the product after it a 16-bit copy: six bytes an element in
each layer, where fp32 takes four. Here the product's backward makes that copy again, to the bit.
Models often cast the result themselves, so the two are matched through the graph.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.ops import deferred, places, wide
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Rule, Target
from halfstep.tensors import HALF

_SAVING_THEIR_RESULT = ("SoftmaxBackward0", "ExpBackward0")
_EXPOSED = "halfstep.exposed"
# Edits through these leave no trace in a tensor's version.
UNTRACKED = (Tensor.data.__get__, Tensor.data.__set__, Tensor.data_ptr)  # type: ignore[attr-defined]


def expose(func: Func, args: Args, kwargs: Kwargs) -> Any:
    """Call one of `UNTRACKED`: from now on a cast and its original may differ."""
    is_eager = type(args[0]) is Tensor and not torch.compiler.is_compiling()
    base = internals.view_base(args[0]) if is_eager else None
    if base is not None and base.grad_fn is not None:
        base.grad_fn.metadata[_EXPOSED] = True  # type: ignore[index]
    if isinstance(args[-1], deferred.Deferred) and len(args) == 2:  # torch asks only the target
        args = args[0], args[1].data
    return func(*args, **kwargs)


def saved_in_fp32(value: Any) -> Tensor | None:
    """The large result that this is, or is an unedited cast of, if backward holds that anyway."""
    last: Any = value.grad_fn if type(value) is Tensor else None
    if (node := last) is None:
        return None
    if (name := node.name()) == "ToCopyBackward0" and value.dtype in HALF:
        name = (node := node.next_functions[0][0]).name()
    if name not in _SAVING_THEIR_RESULT or not internals.has_own_memory(value):
        return None
    # A checkpoint or a region holds neither, and has its own handle in the result's place.
    if internals.saved_tensor_hooks() is not None or internals.version(value):
        return None
    if not value.untyped_storage().resizable():  # NumPy has a view of it
        return None
    if not places.is_large(value, value.numel()) or internals.needs_stock_operations():
        return None
    result = wide.packed_source(next(internals.saved_by(node), None))
    if type(result) is not Tensor or result.dtype is not torch.float32:
        return None
    if any(_EXPOSED in each.metadata for each in (node, last)):
        return None
    return result if (result.device, result.stride()) == (value.device, value.stride()) else None


def around(rule: Rule) -> Rule:
    """For the cast rule of a product."""

    def product(func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        if dtype in HALF and not torch.compiler.is_compiling():
            for position, operand in enumerate(args):
                result = saved_in_fp32(operand)
                if result is not None and operand.dtype in (dtype, torch.float32):
                    narrow = operand.to(dtype)
                    recipe = wide.Recipe(result, functools.partial(Tensor.to, dtype=dtype))
                    used = (*args[:position], narrow, *args[position + 1 :])
                    call = (func, used, kwargs, dtype, native)
                    return wide.without_saving([(narrow, recipe)], rule, call)
        return rule(func, args, kwargs, dtype, native)

    return product
