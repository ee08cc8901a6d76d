"""apex's fused norms, computed by torch's functions."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Norm(nn.Module):
    """Their base. It is none of torch's norms, since programs tell them apart by `isinstance`."""

    weight: Any
    _parameter_names: tuple[str, ...]

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        is_number = isinstance(normalized_shape, numbers.Integral)
        shape: Sequence[int] = (normalized_shape,) if is_number else normalized_shape
        self.normalized_shape, self.eps = torch.Size(shape), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        for name in self._parameter_names:
            value = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, weight in self.named_parameters(recurse=False):
            nn.init.constant_(weight, 1 if name == "weight" else 0)

    def extra_repr(self) -> str:
        shape = tuple(self.normalized_shape)
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def forward(self, input: Tensor) -> Tensor:
        weights = [getattr(self, name) for name in self._parameter_names]
        if self.weight is None or self.weight.dtype is input.dtype:
            return self._normalize(input, *weights)
        wide = torch.promote_types(input.dtype, self.weight.dtype)
        result = self._normalize(input.to(wide), *(weight.to(wide) for weight in weights))
        return result.to(self._output_dtype(input))

    def _output_dtype(self, input: Tensor) -> torch.dtype:
        return input.dtype

    def _normalize(self, input: Tensor, *weights: Tensor) -> Tensor:
        raise NotImplementedError


class FusedLayerNorm(_Norm):
    """As `nn.LayerNorm`, but the input and the weights may differ in dtype."""

    _parameter_names = ("weight", "bias")

    def _normalize(self, input: Tensor, *weights: Tensor) -> Tensor:
        weight, bias = weights
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class FusedRMSNorm(_Norm):
    """As `nn.RMSNorm`, but the input and the weights may differ in dtype."""

    _parameter_names = ("weight",)

    def _normalize(self, input: Tensor, *weights: Tensor) -> Tensor:
        return F.rms_norm(input, list(self.normalized_shape), weights[0], self.eps)


class _Mixed(_Norm):
    """The output has the dtype of the weights."""

    def _output_dtype(self, input: Tensor) -> torch.dtype:
        return self.weight.dtype


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """`FusedLayerNorm`, with an output in the dtype of its weights."""


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """`FusedRMSNorm`, with an output in the dtype of its weights."""
