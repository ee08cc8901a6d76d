"""apex's fused norms, computed by torch's functions. `memory_efficient` is ignored.

The input and the weights may differ in dtype. The output has the input's, or in the "mixed" forms
that of the weights.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.casts import cast

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

Shape = int | Sequence[int]


# TorchScript compiles these two, and torch.fx traces them, so they do not branch on a dtype.


def _layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int], eps: float,
    mixed: bool,
) -> Tensor:  # fmt: skip
    if weight is None:
        return F.layer_norm(input, shape, None, bias, eps)
    wide = torch.promote_types(input.dtype, weight.dtype)
    shift = None if bias is None else bias.to(wide)
    result = F.layer_norm(input.to(wide), shape, weight.to(wide), shift, eps)
    return result.to(weight.dtype if mixed else input.dtype)


def _rms_norm(
    input: Tensor, weight: Tensor | None, shape: list[int], eps: float, mixed: bool
) -> Tensor:
    if weight is None:
        return F.rms_norm(input, shape, None, eps)
    wide = torch.promote_types(input.dtype, weight.dtype)
    result = F.rms_norm(input.to(wide), shape, weight.to(wide), eps)
    return result.to(weight.dtype if mixed else input.dtype)


def _sizes(shape: Any) -> list[int]:
    return [int(shape)] if isinstance(shape, numbers.Integral) else list(shape)


class _Function:
    """Called as an autograd function is. Programs read the signature of `forward`."""

    forward: Callable[..., Tensor]

    @classmethod
    def apply(cls, *args: Any) -> Tensor:
        return cls.forward(None, *args)


class FusedLayerNormFunction(_Function):
    """A layer norm without weights."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _layer_norm(input, None, None, _sizes(normalized_shape), eps, False)


class FusedLayerNormAffineFunction(_Function):
    """A layer norm."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return _layer_norm(input, weight, bias, _sizes(normalized_shape), eps, False)


class FusedLayerNormAffineMixedDtypesFunction(_Function):
    """A layer norm, with an output in the dtype of its weights."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return _layer_norm(input, weight, bias, _sizes(normalized_shape), eps, True)


class FusedRMSNormFunction(_Function):
    """An RMS norm without a weight."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _rms_norm(input, None, _sizes(normalized_shape), eps, False)


class FusedRMSNormAffineFunction(_Function):
    """An RMS norm."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return _rms_norm(input, weight, _sizes(normalized_shape), eps, False)


class FusedRMSNormAffineMixedDtypesFunction(_Function):
    """An RMS norm, with an output in the dtype of its weight."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return _rms_norm(input, weight, _sizes(normalized_shape), eps, True)


def _in_autocast_dtype(function: type[_Function], input: Tensor, *rest: Any) -> Tensor:
    """Under autocast apex's functions take and return 16 bits, where torch's would widen."""
    kind = input.device.type if isinstance(input, Tensor) else ""  # torch.fx passes a proxy
    if not (kind and kind != "meta" and torch.is_autocast_enabled(kind)):
        return function.apply(input, *rest)
    dtype = torch.get_autocast_dtype(kind)
    args = [cast(each, dtype) for each in (input, *rest)]
    with torch.autocast(kind, enabled=False):
        return function.apply(*args)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _in_autocast_dtype(FusedLayerNormFunction, input, normalized_shape, eps)


def fused_layer_norm_affine(
    input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    function = FusedLayerNormAffineFunction
    return _in_autocast_dtype(function, input, weight, bias, normalized_shape, eps)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    function = FusedLayerNormAffineMixedDtypesFunction
    return _in_autocast_dtype(function, input, weight, bias, normalized_shape, eps)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _in_autocast_dtype(FusedRMSNormFunction, input, normalized_shape, eps)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    return _in_autocast_dtype(FusedRMSNormAffineFunction, input, weight, normalized_shape, eps)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    function = FusedRMSNormAffineMixedDtypesFunction
    return _in_autocast_dtype(function, input, weight, normalized_shape, eps)


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """As in T5: the output is in 16 bits if the weight is, and else in at least fp32."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    return _rms_norm(wide, weight, _sizes(normalized_shape), eps, True)


class _Norm(nn.Module):
    """Their base. It is none of torch's norms, since programs tell them apart by `isinstance`."""

    __constants__ = ["normalized_shape", "eps", "elementwise_affine"]  # noqa: RUF012
    _parameter_names = ("weight", "bias")

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = torch.Size(_sizes(normalized_shape)), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        for name in self._parameter_names:
            value = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._parameter_names:
            if (weight := getattr(self, name)) is not None:
                nn.init.constant_(weight, 1 if name == "weight" else 0)

    def extra_repr(self) -> str:
        shape = tuple(self.normalized_shape)
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    """As `nn.LayerNorm`, but the input and the weights may differ in dtype."""

    def forward(self, input: Tensor) -> Tensor:
        shape = list(self.normalized_shape)
        return _layer_norm(input, self.weight, self.bias, shape, self.eps, False)  # type: ignore[arg-type]


class MixedFusedLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm`, with an output in the dtype of its weights."""

    def forward(self, input: Tensor) -> Tensor:
        shape = list(self.normalized_shape)
        return _layer_norm(input, self.weight, self.bias, shape, self.eps, True)  # type: ignore[arg-type]


class FusedRMSNorm(_Norm):
    """As `nn.RMSNorm`, but the input and the weights may differ in dtype."""

    _parameter_names = ("weight",)  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, self.weight, list(self.normalized_shape), self.eps, False)  # type: ignore[arg-type]


class MixedFusedRMSNorm(FusedRMSNorm):
    """`FusedRMSNorm`, with an output in the dtype of its weights."""

    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, self.weight, list(self.normalized_shape), self.eps, True)  # type: ignore[arg-type]
