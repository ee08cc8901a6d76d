"""What a budget says when it cannot be met."""

import torch

from halfstep.memory.footprint import Footprint
from halfstep.tensors import size_name

_HEADROOM = 1.005  # on the size that a refusal recommends, for step counts and the like
_NOTABLE = 10  # earlier graphs are named if they hold more than one such part of a pass's bytes
_DETACH = (
    "Call .detach() or .item() on any output or loss that you keep or add up, and evaluate under "
    "torch.no_grad()."
)
_PLAN = (
    "halfstep.plan(), or the command `halfstep plan` for a Hugging Face model, says what would fit."
)
COMPILED_UNSEEN = (
    "A memory budget cannot measure a compiled model whose code does not run from Python, as with "
    "cpp_wrapper or CUDA graphs. The temporaries of its graphs are left out, so the step may go "
    "over the limit. Compile without that option, or say memory='min' to accept this."
)


def cannot_be_met(
    limit: int, least: int, footprint: Footprint, waiting: int, whole: bool = True
) -> Exception:
    """The error for a step that needs `least` bytes, or more if its pass was not run `whole`.

    `waiting`: those of them that earlier passes hold.
    """
    offloading, footprint = _on_offloading(footprint), footprint.smallest or footprint
    if whole:
        need = f"at least {size_name(least * _HEADROOM, round_up=True)}"
        gradients = footprint.summed
    else:
        need = f"more than {size_name(least)}, so it was stopped before it took them"
        gradients = footprint.summed if least == footprint.at_update else 0
    gathered = 0 if least == footprint.at_update else footprint.gathered
    rest = least - footprint.weights - footprint.state - gradients - gathered
    parts = (
        f"gradients {size_name(gradients)}, and activations and temporaries"
        if gradients
        else "and gradients, activations and temporaries"
    )
    if gathered:
        parts = f"what FSDP gathers {size_name(gathered)}, {parts}"
    earlier = (
        f"Of the last, {size_name(waiting)} belong to earlier passes whose autograd graphs are "
        f"still alive. {_DETACH} "
        if _NOTABLE * waiting > rest > 0
        else ""
    )
    # Accelerate and Lightning go by the words of the last sentence, not by the type.
    return torch.OutOfMemoryError(
        f"The memory budget of {size_name(limit)} cannot be met: this step needs {need}. "
        f"Weights take {size_name(footprint.weights)}, masters and optimizer state "
        f"{size_name(footprint.state)}, {parts} {size_name(rest)} more. {earlier}No weight was "
        "changed, and the gradients are discarded. Raise memory=, use smaller batches, or choose a "
        f"16-bit precision. {offloading}{_PLAN} print(run.report()) shows where the bytes go, and "
        "what each region has to keep. The limit is the budget's and not the device's, but "
        "batch-size finders treat it like 'CUDA out of memory.'"
    )


def state_is_over(limit: int, footprint: Footprint, trains: bool) -> str | None:
    """The warning for a model that does not fit with a batch of any size."""
    offloading, footprint = _on_offloading(footprint), footprint.smallest or footprint
    least = footprint.at_update if trains else footprint.weights
    if least <= limit:
        return None
    parts = f"the weights take {size_name(footprint.weights)}"
    if trains:
        parts += (
            f", masters and optimizer state {size_name(footprint.state)}, and gradients and the "
            f"update {size_name(footprint.summed + footprint.update)}"
        )
    return (
        f"The memory budget of {size_name(limit)} cannot be met with any batch: {parts}. Raise "
        f"memory= above {size_name(least, round_up=True)}, train fewer parameters, or use "
        f"precision='bf16' and state='compact'. {offloading}{_PLAN}"
    )


def _on_offloading(footprint: Footprint) -> str:
    if footprint.smallest is not None:
        return "All that can be offloaded is left out of these figures, but for the blocks in use. "
    return "" if footprint.gathered else "With offload=, weights and state can wait elsewhere. "


def graphs_pile_up(count: int) -> str:
    """The warning for a loop that never frees its graphs."""
    return (
        f"The autograd graphs of {count} earlier passes are still alive, and take a growing share "
        f"of the memory budget. {_DETACH}"
    )


def evaluation_is_over(limit: int, peak: int, fixed: int) -> str:
    """The warning for a pass without gradients."""
    return (
        f"An evaluation pass goes over the memory budget of {size_name(limit)}: it needs at least "
        f"{size_name(peak)}, of which the weights and the training state take {size_name(fixed)}. "
        "A pass without gradients has nothing to recompute, so use smaller or shorter batches for "
        "it, or raise memory=."
    )
