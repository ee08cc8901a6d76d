"""Let a compiled checkpoint recompute from state as it was, though forward has updated it.

The compiler keeps the graph's input itself for that, and backward would read the new values of a
codebook or a spectral norm's vectors. So the graph first copies such an input onto itself, through
an operator that the compiler cannot see through. It then keeps that operator's result.

Importing this tells torch of the operator, so it waits until a graph needs it.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from halfstep.internals.traced_writes import overwritten_inputs

torch.library.define("halfstep::snapshot", "(Tensor state) -> Tensor")
torch.library.impl("halfstep::snapshot", "CompositeExplicitAutograd", lambda state: state.clone())


def take_snapshots(module: GraphModule) -> None:
    """For a graph that has just been traced."""
    if not (inputs := overwritten_inputs(module)):
        return
    first = next(node for node in module.graph.nodes if node.op != "placeholder")
    with module.graph.inserting_before(first):
        for node in inputs:
            module.graph.call_function(_renew, (node,))
    module.recompile()


def _renew(state: Tensor) -> None:
    with torch.no_grad():
        state.copy_(torch.ops.halfstep.snapshot(state))
