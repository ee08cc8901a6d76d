"""What a graph of torch.compile needs, once the cast policy has been traced into it."""

from torch.fx import GraphModule

from halfstep import errors
from halfstep.internals import tracing

_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl")


@tracing.while_tracing
def note_casts() -> None:
    """Its backward runs as an eager one does, so that what was fp32 stays so."""
    tracing.trace_backward_without_autocast()
    tracing.finish_graph_with(_warn_of_unseen)


def _warn_of_unseen(module: GraphModule) -> None:
    """The compiler follows the code of these when our mode is off."""
    from halfstep.internals.traced_checkpoints import calls_untraced_code, nodes_within

    for node in nodes_within(module):
        name = getattr(node.target, "__name__", "")
        is_branch = name in _CONTROL_FLOW and hasattr(node.target, "namespace")
        if is_branch or (calls_untraced_code(node) and "einops" not in node.target.__module__):
            errors.warn(
                f"The operations within {name!r} get the casts of torch's autocast, and not those "
                "of halfstep's policy, because torch.compile does not trace them with the model. "
                "Put whatever needs fp32 there under torch.autocast(..., enabled=False), and call "
                "`.float()` on its inputs."
            )
