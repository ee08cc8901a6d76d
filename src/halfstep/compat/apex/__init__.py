"""apex.amp, and what programs import beside it."""

from halfstep.compat._imports import explain_missing_names
from halfstep.compat.apex import (
    amp,
    contrib,
    fp16_utils,
    multi_tensor_apply,
    normalization,
    optimizers,
    parallel,
)

__all__ = [
    "amp",
    "contrib",
    "fp16_utils",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
]
explain_missing_names(__name__)
