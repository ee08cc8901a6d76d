"""What a kernel needs to stay in a graph of torch.compile.

The compiler cannot follow a kernel, nor the checks of an eager call. So a cast rule asks
`compiler_takes_operators`, tests its operands with the functions here, and calls an operator that
`define` has made. `compiled.py` has those of products and attention.
"""

import sys
import zlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from halfstep import internals


def has_own_memory(tensor: Tensor) -> bool:
    """As `internals.has_own_memory`, also while tracing: the compiler takes no sparse tensors."""
    if not is_dynamo_compiling():
        return internals.has_own_memory(tensor)
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested


def are_plain_on_cpu(values: Iterable[Any], dtypes: Container[torch.dtype]) -> bool:
    """As `internals.are_plain_on_cpu`, also while tracing."""
    if not is_dynamo_compiling():
        return internals.are_plain_on_cpu(values, dtypes)
    return all(t is None or (has_own_memory(t) and t.is_cpu and t.dtype in dtypes) for t in values)


def surely(claim: Any) -> bool:
    """Of sizes. False if they are symbols that leave it open, so the operator must cope."""
    if not is_dynamo_compiling():
        return claim
    return torch.fx.experimental.symbolic_shapes.statically_known_true(claim)


def is_traced(d_out: Tensor) -> bool:
    """Whether a backward formula is being put in a graph. The "eager" backend runs it as it is."""
    return type(d_out) is not Tensor and not torch.is_grad_enabled()


def define(
    name: str,
    schema: str,
    compute: Callable[..., Any],
    blanks: Callable[..., Any],
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Any:
    """An operator for the CPU, which only compiled graphs call.

    Args:
        blanks: Makes results with exactly the strides of `compute`'s. Sizes may be symbols, so it
            must not loop over them or take their `len`.
        autograd: The `setup_context` and `backward` of `torch.library.register_autograd`.
    """
    # The compiler's caches hold the traced backward and the blanks' strides, but know an operator
    # only by its name. So the name changes with the release, and with the files that define it.
    source = sys.modules["halfstep"].__version__.encode()  # the package imports this module
    for function in (compute, blanks):
        module: Any = sys.modules[function.__module__]
        source += module.__loader__.get_data(module.__file__)
    overload = f"compiled_{zlib.crc32(source):08x}"
    qualified = f"halfstep::{name}.{overload}"
    torch.library.define(qualified, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(qualified, "CPU", internals.never_compiled(compute))
    torch.library.impl(qualified, "Meta", blanks)
    operator = getattr(getattr(torch.ops.halfstep, name), overload)
    if autograd is not None:
        torch.library.register_autograd(operator, autograd[1], setup_context=autograd[0])
    return operator
