"""The temporaries of torch's backward formulas, which no hook on a node can see.

Each count is of tensors as large as the largest gradient, and was read off the allocator.
`tests/memory/test_formulas.py` holds them to that.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from torch import Tensor

from halfstep import internals
from halfstep.memory.scratch import TO_SELECT
from halfstep.tensors import HALF, size_of

Grads = Sequence[Tensor | None]

# One kernel, with no scratch space to speak of.
_LEAN = (
    *("Add", "Sub", "Mul", "Gelu", "Relu", "Silu", "Tanh", "Sigmoid", "Threshold", "ToCopy"),
    *("Softmax", "LogSoftmax", "NllLoss", "NativeLayerNorm", "NativeBatchNorm", "Embedding"),
    *("View", "UnsafeView", "Reshape", "T", "Transpose", "Permute", "Slice", "Select", "Clone"),
)
PRODUCTS = ("Mm", "Addmm", "Bmm")

# A number after a name is that of the overload. "Backward" marks a second derivative.
_BY_COUNT = {
    2: "Amax Amin Atan Cos Cumsum Logsumexp Nansum NanToNum Pow Reciprocal Roll Rsqrt StdMean Tan "
    "VarMean SoftMarginLoss LogSoftmaxBackwardData MseLossBackward",
    3: "Acosh Aminmax Asinh Atanh Max1 Median Min1 Nanmedian SpecialEntr SpecialErfcx "
    "SigmoidBackward FftR2C Polar",
    4: "Asin Cumprod Erf Erfc Erfinv SpecialI0E SpecialNdtri GeluBackward LogSigmoidBackward",
    5: "Acos Angle EluBackward GluBackward NativeBatchNormBackward NativeLayerNormBackward",
    6: "IndexReduce SpecialLogNdtr SoftmaxBackwardData",
    7: "Logcumsumexp Sinc SoftplusBackward",
    8: "Renorm ScatterReduce",
    11: "BinaryCrossEntropyBackward",
}
_FOR_MAX_NORM, _FOR_TANH_GELU = 4, 15
_COUNTS = {name: count for count, names in _BY_COUNT.items() for name in names.split()}
# On a CPU, bytes for each element that 16 bits do not halve: a scatter goes through fp32, and ties
# are counted in a mask and a long.
_IN_16_BITS = {
    **dict.fromkeys(("Gather", "Kthvalue", "Median1", "Mode", "Sort", "Topk", "Max", "Min"), 4),
    **dict.fromkeys(("Max1", "Min1", "Median", "Nanmedian"), 9),
}
# For each operand, if its gradient is wanted. That is made at full size, and then summed down.
_BROADCASTING = {
    **dict.fromkeys(("Mul", "Sub", "Copysign", "Ldexp"), (0, 0)),
    **dict.fromkeys(("Where", "Hypot"), (1, 1)),
    **dict.fromkeys(("Maximum", "Minimum", "Fmax", "Fmin"), (2, 2)),
    **dict.fromkeys(("Fmod1", "Remainder1"), (0, 2)),
    **dict.fromkeys(("Logaddexp", "Xlogy", "SpecialXlog1Py"), (3, 3)),
    **dict.fromkeys(("Pow1", "Atan2"), (5, 5)),
    "Div": (0, 3),
    "Addcmul": (0, 1, 1),
    "Addcdiv": (0, 1, 4),
}


def kind_of(node: Any) -> tuple[str, str]:
    """A backward node's operation, and the number of its overload unless that is the first."""
    kind, _, overload = node.name().rpartition("Backward")
    return kind, overload.lstrip("0")


def temporaries(node: Any, made: Grads, given: Grads) -> int:
    """The most bytes that a node holds beside the gradients that it makes and is given.

    A formula that is not listed is taken to hold its gradients once more.
    """
    sizes = ([0 if each is None else size_of(each) for each in side] for side in (made, given))
    return max(_by_sizes(node, *sizes), _by_contents(node, made, given))


def _by_contents(node: Any, made: Grads, given: Grads) -> int:
    """What depends on a dtype, or on a mask."""
    kind, grads = "".join(kind_of(node)), [each for each in (*made, *given) if each is not None]
    if not grads:
        return 0
    largest = max(grads, key=size_of)
    if kind in ("Index", "IndexPut"):
        whole, values = (made[0], given[0]) if kind == "Index" else (given[0], made[1])
        has_one_index = len(list(internals.saved_by(node))) == 1
        if has_one_index and whole is not None and values is not None and values.ndim == 1:
            return 8 * whole.ndim * values.numel()  # a mask of elements, turned into longs
    if largest.is_cpu and kind == "MaskedScatter" and made[1] is not None:
        return TO_SELECT * largest.numel()
    if largest.is_cpu and largest.dtype in HALF:
        return _IN_16_BITS.get(kind, 0) * largest.numel()
    is_conjugated = largest.is_complex() and kind in ("Mul", "Abs")
    return 2 * size_of(largest) * is_conjugated


def _by_sizes(node: Any, made: Sequence[int], given: Sequence[int]) -> int:
    kind, overload = kind_of(node)
    if kind in PRODUCTS:  # operands that were widened or made contiguous
        return sum(made)
    if kind == "Convolution":
        # With a stride and no groups, oneDNN makes the input's gradient in two more layouts.
        stride, groups = (internals.argument_of(node, name) for name in ("stride", "groups"))
        return sum(made) + max(sum(given), made[0] * (groups == 1 and max(stride) > 1))
    largest = max((*made, *given), default=0)
    count = _COUNTS.get(kind + overload, 0)
    if kind == "LinalgVectorNorm" and internals.argument_of(node, "ord") in (inf, -inf):
        count = _FOR_MAX_NORM
    elif kind == "GeluBackward" and internals.argument_of(node, "approximate") == "tanh":
        count = _FOR_TANH_GELU
    operands = zip(_BROADCASTING.get(kind + overload, ()), made, strict=False)
    if wanted := [(own, size) for own, size in operands if size]:
        count = max(own for own, _ in wanted) + sum(2 * size <= largest for _, size in wanted)
    return max(count * largest, 0 if kind in _LEAN else max(sum(made), sum(given)))
