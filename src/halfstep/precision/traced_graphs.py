"""What a graph of torch.compile needs, once the cast policy has been traced into it."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from halfstep import errors, internals
from halfstep.internals import tracing

# The operators whose code the compiler follows with our mode off.
UNSEEN = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flat_apply")
_ONLY_MOVING = ("rearrange", "repeat", "pack", "unpack")  # of einops


@tracing.while_tracing
def note_casts() -> None:
    """Its derivatives are taken as in eager mode, without autocast, so that fp32 stays fp32."""
    tracing.trace_backward_without_autocast()
    tracing.finish_graph_with(_finish)


def _finish(module: GraphModule) -> None:
    from halfstep.internals import traced_checkpoints as traced

    for node in traced.nodes_within(module):
        name = getattr(node.target, "__name__", "")
        is_operator = name in UNSEEN and hasattr(node.target, "namespace")
        if traced.differentiates(node):
            node.target = _without_autocast(node.target)
            node.graph.owning_module.recompile()  # type: ignore[union-attr]
        elif is_operator or (traced.calls_untraced_code(node) and name not in _ONLY_MOVING):
            errors.warn(
                f"The operations within {name!r} get the casts of torch's autocast, and not those "
                "of halfstep's policy, because torch.compile does not trace them with the model. "
                "Put whatever needs fp32 there under torch.autocast(..., enabled=False), and call "
                "`.float()` on its inputs."
            )


def _without_autocast(function: Any) -> Callable[..., Any]:
    def uncast(*args: Any, **kwargs: Any) -> Any:
        with internals.disable_autocast():
            return function(*args, **kwargs)

    return uncast
