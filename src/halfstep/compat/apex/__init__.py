"""apex.amp, and what programs import beside it."""

from halfstep.compat._imports import refusal
from halfstep.compat.apex import (
    amp,
    fp16_utils,
    multi_tensor_apply,
    normalization,
    optimizers,
    parallel,
)

__all__ = ["amp", "fp16_utils", "multi_tensor_apply", "normalization", "optimizers", "parallel"]
__getattr__ = refusal(__name__)
