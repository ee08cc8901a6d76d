"""Mixed precision by opt level, as apex.amp had it."""

from halfstep.compat.apex.amp import amp, lists
from halfstep.compat.apex.amp._amp_state import _amp_state, disable_casts, master_params
from halfstep.compat.apex.amp._backward import scale_loss
from halfstep.compat.apex.amp.frontend import initialize, load_state_dict, state_dict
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
    "amp",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "lists",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
