"""Send products and attention to our own operations, where those cover them."""

import importlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from halfstep import devices, internals
from halfstep.internals.tracing import compiler_takes_operators, while_tracing
from halfstep.kernels import Kernels
from halfstep.ops import compiling, sums
from halfstep.ops.attention import attention
from halfstep.ops.casts import cast, widest
from halfstep.ops.compiling import surely
from halfstep.ops.linear import linear
from halfstep.precision import cast_rules, masks
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.tensors import CASTABLE, HALF

ANY_REAL = (*CASTABLE, torch.float64, torch.bool, torch.long, torch.uint8)
_OPERANDS = ("query", "key", "value")
_SHORTEST = 16  # positions; below that, torch's fp32 kernel can be the quicker
# The compiler sets a length of 1 apart anyway. Any other limit would take a second graph.
_SHORTEST_IF_COMPILED = 2


class _Form(NamedTuple):
    """How a product function is called."""

    operands: int
    takes_batches: bool


_PRODUCTS: dict[Func, _Form] = {
    **dict.fromkeys((torch.addmm, Tensor.addmm), _Form(3, False)),
    **dict.fromkeys((torch.mm, Tensor.mm), _Form(2, False)),
    **dict.fromkeys((torch.matmul, Tensor.matmul, torch.linalg.matmul), _Form(2, True)),
}


class FastPaths:
    """The cast rules that may use our kernels. They note whose code served, for the report.

    Attributes:
        kernels: For the rules of other files too.
        suits_cpu: Whether our kernels beat torch's on this kind of CPU.
    """

    def __init__(self) -> None:
        self._taken: set[tuple[str, str | None]] = set()
        self.kernels = Kernels()
        self.suits_cpu = internals.cpu_suits_our_kernels()
        importlib.import_module("halfstep.ops.registry")
        self._in_graphs = importlib.import_module("halfstep.ops.compiled")
        importlib.import_module("halfstep.ops.flops")

    def matrix(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """For `linear` and `addmm`."""
        result = self._own_product(func, args, kwargs, dtype, native)
        return cast_rules.matrix(func, args, kwargs, dtype, native) if result is None else result

    def product(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """For `mm` and `matmul`."""
        result = self._own_product(func, args, kwargs, dtype, native)
        return cast_rules.product(func, args, kwargs, dtype, native) if result is None else result

    def _own_product(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Any, native: Native
    ) -> Tensor | None:
        if dtype not in HALF:
            return None
        given = _matrix_in(func, args, kwargs)
        first = args[0] if args else kwargs.get("input")
        is_wide = dtype not in native and getattr(first, "is_cpu", False)
        if not (is_wide or _is_large_weight(given)) or _steps_aside():
            return None
        operands = _linear_operands(func, args, kwargs)
        if is_wide:
            if not self.takes("wide product", self._linear_obstacle(*operands)):
                return None
        elif not _suit_native_product(*operands):
            return None
        narrow = [t if t is None or t.dtype is dtype else t.to(dtype=dtype) for t in operands]
        if is_dynamo_compiling():
            return self._in_graphs.linear(*narrow)
        kernel = self.kernels.operation("linear") if is_wide else None
        adder = self.adder(narrow[1].is_cpu, dtype, native)
        return linear(*narrow, (kernel, adder, sums.source_of(given)))

    def adder(self, is_cpu: bool, dtype: torch.dtype, native: Native) -> sums.Adder:
        """Ours multiplies natively only in bf16."""
        paired = dtype in native
        if is_cpu and self.suits_cpu and dtype in HALF and (dtype is torch.bfloat16 or not paired):
            return sums.Adder(self.kernels.operation("linear"), paired)
        return sums.Adder()

    def attention(
        self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native
    ) -> Any:
        named = cast_rules.attention_arguments(args, kwargs)
        # Without AMX torch's fp32 kernel is the faster, and its 16-bit one rounds partial sums.
        native = frozenset() if self.suits_cpu else native
        if _steps_aside():
            return cast_rules.attention(func, (), named, dtype, native)
        if named.get("is_causal") and self._may_cover_a_row(named.get("attn_mask"), causal=True):
            named = masks.with_causal_merged(named)
        if not self.takes("attention", self._attention_obstacle(named, dtype)):
            return cast_rules.attention(func, (), named, dtype, native)
        dtype = dtype or widest([named[name] for name in _OPERANDS], {})
        query, key, value = (cast(named[name], dtype) for name in _OPERANDS)
        if key.stride(3) != 1 or value.stride(3) != 1:  # torch's output is then contiguous
            query = query.contiguous()
        mask, causal = named.get("attn_mask"), bool(named.get("is_causal"))
        if is_dynamo_compiling():
            return self._in_graphs.attention(query, key, value, mask, causal, named.get("scale"))
        scale = query.shape[-1] ** -0.5 if named.get("scale") is None else float(named["scale"])
        return attention(
            self.kernels.operation("attention"), query, key, value, mask, causal, scale
        )

    def taken(self) -> list[str]:
        return sorted(
            f"{name}: halfstep's" if obstacle is None else f"{name}: torch's ({obstacle})"
            for name, obstacle in self._taken
        )

    def takes(self, name: str, obstacle: str | None) -> bool:
        """Note a call, and say whether our code serves it."""
        self._note(name, obstacle)
        return obstacle is None

    @while_tracing  # a compiled checkpoint may have no side effects
    def _note(self, name: str, obstacle: str | None) -> None:
        self._taken.add((name, obstacle))

    def _may_cover_a_row(self, mask: Any, causal: bool = False) -> bool:
        """A graph cannot read its mask. On another kind of CPU, our kernel is too slow to guess."""
        if is_dynamo_compiling():
            return self.suits_cpu and masks.is_additive(mask) and mask.is_cpu
        return masks.may_cover_a_row(mask, causal)

    def _linear_obstacle(self, input: Any, weight: Any, bias: Any) -> str | None:
        if input is None or weight is None:
            return "not by one matrix, or with options"
        if not compiling.are_plain_on_cpu((input, weight, bias), CASTABLE):
            return "not dense tensors on the CPU, in 16 or 32 bits"
        if not self.suits_cpu:
            return "another kind of CPU"
        return _shape_obstacle(input, weight, bias)

    def _attention_obstacle(self, named: Kwargs, dtype: Target) -> str | None:
        query, key, value = operands = [named[name] for name in _OPERANDS]
        mask = named.get("attn_mask")
        if query.is_nested or key.is_nested:
            return "not dense tensors on the CPU"
        if query.ndim != 4 or key.ndim != 4:
            return "not 4 dimensions"
        shortest = _SHORTEST_IF_COMPILED if is_dynamo_compiling() else _SHORTEST
        is_short = surely(query.shape[2] < shortest) or surely(key.shape[2] < shortest)
        is_torch_better = is_short or not self.suits_cpu or dtype not in HALF
        is_needed = is_torch_better and self._may_cover_a_row(mask)
        if (is_short and not is_needed) or surely(query.numel() == 0) or surely(key.numel() == 0):
            return f"fewer than {shortest} positions"
        if not compiling.are_plain_on_cpu((*operands, mask), ANY_REAL):
            return "not dense tensors on the CPU"
        if not (dtype in HALF or is_needed) or any(t.dtype not in CASTABLE for t in operands):
            return "not in 16 bits"
        if not (self.suits_cpu or is_needed):
            return "another kind of CPU"
        if named.get("dropout_p"):
            return "dropout"
        if not _allows_fused_attention():
            return "another back end was chosen"
        grouped = named.get("enable_gqa") and query.shape[1] % key.shape[1] == 0
        heads = key.shape[1] if grouped else query.shape[1]
        if not key.shape == value.shape == (len(query), heads, key.shape[2], query.shape[3]):
            return "broadcast or unequal shapes"
        if mask is not None and not _is_usable_mask(mask, query, key, named.get("is_causal")):
            return "a learned or unusual mask"
        return None


@while_tracing  # as the compiler reads it for torch's own attention
def _allows_fused_attention() -> bool:
    return devices.allows_fused_attention()


def _steps_aside() -> bool:
    return internals.needs_stock_operations() and not compiler_takes_operators()


def _shape_obstacle(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    shape = weight.shape
    fits = len(shape) == 2 and input.shape[-1:] == shape[1:]
    if not (fits and (bias is None or bias.shape == shape[:1])):
        return "unusual shapes"
    is_empty = surely(shape[0] == 0) or surely(shape[1] < 2) or surely(input.numel() == 0)
    return "nothing to sum" if is_empty else None


def _matrix_in(func: Func, args: Args, kwargs: Kwargs) -> Any:
    """The operand that may be a weight, as the model has passed it."""
    if func is F.linear:
        return args[1] if len(args) > 1 else kwargs.get("weight")
    return args[-1] if args else None


def _is_large_weight(given: Any) -> bool:
    """Not whether it has a gradient yet: a checkpoint's replay must decide as its forward did."""
    if not isinstance(given, Tensor) or not given.requires_grad:
        return False
    if internals.needs_stock_operations():  # where a size may be a symbol
        return False
    return given.numel() > sums.tile(given) and sums.source_of(given) is not None


def _suit_native_product(input: Any, weight: Any, bias: Any) -> bool:
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        all(internals.has_own_memory(t) and t.dtype in CASTABLE for t in tensors)
        and all(t.device == weight.device for t in tensors)
        and _shape_obstacle(input, weight, bias) is None
    )


def _linear_operands(func: Func, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """The input, weight and bias of the `F.linear` that does the same; else three Nones."""
    if func is F.linear and "out" not in kwargs:
        return (*args, *map(kwargs.get, ("input", "weight", "bias")[len(args) :]))
    form = _PRODUCTS.get(func)
    if form is not None and len(args) == form.operands and not kwargs:
        *bias, input, matrix = args
        dense = compiling.has_own_memory(matrix) and matrix.ndim == 2
        if dense and (form.takes_batches or input.ndim == 2):
            return input, matrix.t(), bias[0] if bias else None
    return None, None, None


def _is_usable_mask(mask: Tensor, query: Tensor, key: Tensor, causal: object) -> bool:
    if causal or mask.requires_grad or mask.dtype not in (torch.bool, *CASTABLE):
        return False
    full = (*query.shape[:3], key.shape[2])
    pairs = zip(mask.shape[::-1], full[::-1], strict=False)
    fits = all(surely(size == 1) or size == wanted for size, wanted in pairs)
    return fits and mask.ndim in (2, 4)
