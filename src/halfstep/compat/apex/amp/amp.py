"""What `from apex.amp import amp` gives."""

from halfstep.compat._imports import refusal
from halfstep.compat.apex.amp._amp_state import _amp_state, master_params
from halfstep.compat.apex.amp._backward import scale_loss
from halfstep.compat.apex.amp.frontend import initialize
from halfstep.compat.apex.amp.handle import (
    float_function,
    half_function,
    init,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)

__all__ = [
    "_amp_state",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
]
__getattr__ = refusal(__name__)
