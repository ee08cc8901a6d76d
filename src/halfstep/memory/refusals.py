"""What a budget says when it cannot be met."""

import torch

from halfstep.memory.footprint import Footprint
from halfstep.tensors import size_name

_HEADROOM = 1.005  # on the size that a refusal recommends, for step counts and the like


def cannot_be_met(limit: int, least: int, footprint: Footprint) -> Exception:
    """The error for a step that needs `least` bytes."""
    gradients = footprint.summed
    rest = least - footprint.weights - footprint.state - gradients
    # Accelerate and Lightning go by the words of the last sentence, not by the type.
    return torch.OutOfMemoryError(
        f"The memory budget of {size_name(limit)} cannot be met: this step needs at "
        f"least {size_name(least * _HEADROOM, round_up=True)}. Weights take "
        f"{size_name(footprint.weights)}, masters and optimizer state "
        f"{size_name(footprint.state)}, gradients {size_name(gradients)}, and activations "
        f"and temporaries {size_name(rest)} more. No weight was changed, and the gradients "
        "are discarded. Raise memory=, use smaller batches, or choose a 16-bit precision. "
        "print(run.report()) shows where the bytes go, and what each region has to keep. "
        "The limit is the budget's and not the device's, but batch-size finders treat it like "
        "'CUDA out of memory.'"
    )
