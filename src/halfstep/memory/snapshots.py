"""Let a compiled checkpoint recompute from state as it was, though forward has updated it.

The compiler keeps the graph's input itself for that, and backward would read the new values of a
codebook or a spectral norm's vectors. So the graph first copies such an input onto itself, through
an operator that the compiler cannot see through. It then keeps that operator's result.

Importing this tells torch of the operator, so it waits until a graph needs it.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from halfstep import errors
from halfstep.internals.traced_checkpoints import undo_checkpoint
from halfstep.internals.traced_writes import overwritten_inputs

torch.library.define("halfstep::snapshot", "(Tensor state) -> Tensor")
torch.library.impl("halfstep::snapshot", "CompositeExplicitAutograd", lambda state: state.clone())


def take_snapshots(module: GraphModule) -> None:
    """For a graph that has just been traced."""
    overwritten = overwritten_inputs(module)
    for state in overwritten:
        if state.is_simple:
            first = next(node for node in module.graph.nodes if node.op != "placeholder")
            with module.graph.inserting_before(first):
                module.graph.call_function(_renew, (*state.inputs,))
        else:  # inductor gets such a copy wrong, and autograd refuses it
            for checkpoint in state.checkpoints:
                undo_checkpoint(checkpoint)
            errors.warn(
                "A compiled region keeps its activations, because it reads a tensor that its graph "
                "edits in place, and that shares memory with another or is an earlier layer's "
                "result. To have it recomputed, make that edit out of place."
            )
    if overwritten:
        module.recompile()


def _renew(state: Tensor) -> None:
    with torch.no_grad():
        state.copy_(torch.ops.halfstep.snapshot(state))
