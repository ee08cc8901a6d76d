"""The temporaries of torch's backward formulas, which no hook on a node can see.

Each count is of tensors as large as the largest gradient, and was read off the allocator.
`tests/memory/test_formulas.py` holds them to that.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from halfstep import internals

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
    "SigmoidBackward",
    4: "Asin Cumprod Erf Erfc Erfinv SpecialI0E SpecialNdtri GeluBackward LogSigmoidBackward",
    5: "Acos EluBackward GluBackward NativeBatchNormBackward NativeLayerNormBackward",
    6: "IndexReduce SpecialLogNdtr SoftmaxBackwardData",
    7: "Logcumsumexp Sinc SoftplusBackward",
    8: "Renorm ScatterReduce",
    11: "BinaryCrossEntropyBackward",
}
_FOR_MAX_NORM, _FOR_TANH_GELU = 4, 15
_COUNTS = {name: count for count, names in _BY_COUNT.items() for name in names.split()}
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


def temporaries(node: Any, made: Sequence[int], given: Sequence[int]) -> int:
    """The most bytes that a node holds beside its gradients, which have these sizes.

    A formula that is not listed is taken to hold its gradients once more.
    """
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
