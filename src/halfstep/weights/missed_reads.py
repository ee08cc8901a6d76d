"""Sum in fp32 the gradients of repeated entries that were read where the policy does not apply.

A loss may index a 16-bit weight, and so may TorchScript or a custom operator. Torch adds up such a
gradient in 16 bits, where a sum of ones stops at 256. The node shows in the backward graph, so it
gets a hook that reads the same entries under the policy, and returns the gradient of that.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from halfstep import errors, internals
from halfstep.internals.nodes import has_hooks_beyond
from halfstep.tensors import HALF

_Saved = Callable[[str], Any]  # gives an argument of the node's operation, by its name

_EXEMPT = "halfstep.no_repeats"
_HARMLESS_OVERLAP = 2
_MODES = ("sum", "mean", "max")
_ONLY_WATCHING = ("halfstep.memory.",)  # what any other hook returns, ours would undo


def _subscript(source: Tensor, saved: _Saved, _: Tensor) -> Tensor:
    return source[tuple(slice(None) if each is None else each for each in saved("indices"))]


def _options(saved: _Saved) -> dict[str, Any]:
    padding = saved("padding_idx")
    return {
        "padding_idx": None if padding < 0 else padding,
        "scale_grad_by_freq": saved("scale_grad_by_freq"),
    }


def _bags(source: Tensor, saved: _Saved, d_out: Tensor) -> Tensor:
    mode, offsets, factors = _MODES[saved("mode")], saved("offsets"), saved("per_sample_weights")
    if mode == "max":  # the node has the size of each bag, and the row of each maximum
        is_filled = saved("result2")[: len(d_out), None] > 0
        return source.gather(0, saved("result3").long().clamp(min=0)).where(is_filled, 0)
    return F.embedding_bag(
        saved("indices"),
        source,
        offsets,
        mode=mode,
        per_sample_weights=None if factors is None else factors.detach(),
        include_last_offset=len(offsets) > len(d_out),
        **_options(saved),
    )


_READS: dict[type, Callable[[Tensor, _Saved, Tensor], Tensor]] = {
    internals.node_type(name): read
    for name, read in {
        "Index": _subscript,
        "UnsafeIndex": _subscript,
        "IndexSelect": lambda x, saved, _: x.index_select(saved("dim"), saved("index")),
        "Gather": lambda x, saved, _: x.gather(saved("dim"), saved("index")),
        "Take": lambda x, saved, _: x.take(saved("index")),
        "Embedding": lambda x, saved, _: F.embedding(saved("indices"), x, **_options(saved)),
        "EmbeddingBag": _bags,
    }.items()
}
# No rule can widen these in forward, since they must stay views.
_VIEWS = frozenset(map(internals.node_type, ("Unfold", "AsStrided")))
_KINDS = _VIEWS.union(_READS)


def exempt(result: Tensor) -> Tensor:
    """Of a read in which the policy has found that no entry can repeat."""
    if not internals.is_transforming() and type(node := result.grad_fn) in _READS:
        node.metadata[_EXEMPT] = True  # type: ignore[union-attr,index]
    return result


def mend(nodes: Iterable[Any], hooks: ExitStack) -> None:
    """For a backward that runs under the policy. `hooks` undoes it."""
    for node in [node for node in nodes if type(node) in _KINDS]:
        is_missed = internals.gradient_dtype(node, 0) in HALF and _EXEMPT not in node.metadata
        if is_missed and not has_hooks_beyond(_ONLY_WATCHING, node.register_hook):
            hooks.enter_context(node.register_hook(partial(_summed_in_fp32, node)))


def _summed_in_fp32(node: Any, grads: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
    grad, d_out = grads[0], given[0]
    if type(d_out) is not Tensor or type(grad) is not Tensor or grad.layout is not torch.strided:
        return None
    if type(node) in _VIEWS:
        overlaps = d_out.numel() > _HARMLESS_OVERLAP * grad.numel()
        return (node(d_out.float()).to(grad.dtype),) if overlaps else None
    if not d_out.is_cpu and type(node) is internals.node_type("Embedding"):
        return None  # that kernel sums in fp32
    source = torch.zeros((), dtype=d_out.dtype, device=d_out.device).expand(grad.shape)
    keeps_graph = torch.is_grad_enabled()
    try:
        with torch.enable_grad():
            saved = partial(internals.argument_of, node)
            values = _READS[type(node)](source.requires_grad_(), saved, d_out)
    except CheckpointError:  # it gives each saved tensor once, and the node has had it
        errors.warn(
            "Inside torch.utils.checkpoint, code that halfstep's policy does not reach indexes a "
            "16-bit tensor, so the gradient of a repeated entry is summed in 16 bits. Call "
            "`.float()` on that tensor first, or use `memory=` in place of the checkpoint."
        )
        return None
    (total,) = torch.autograd.grad(values, source, d_out, create_graph=keeps_graph)
    return (total.to(grad.dtype), *grads[1:])
