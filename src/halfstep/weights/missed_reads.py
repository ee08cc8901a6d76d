"""Sum in fp32 the gradients of repeated entries that were read where the policy does not apply.

A loss may index a 16-bit weight, and so may TorchScript or an exported graph. Torch adds up such a
gradient in 16 bits, where a sum of ones stops at 256. The node shows in the backward graph, so it
gets a hook that makes the gradient again. A read by index is repeated under the policy, which needs
no fp32 copy of a large table. Any other node runs again in fp32.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep import devices, errors, internals
from halfstep.internals.nodes import home_of, register_first
from halfstep.tensors import HALF, at_least_fp32

_Saved = Callable[[str], Any]  # gives an argument of the node's operation, by its name

FEW_OVERLAPS = 2  # windows along each dimension, whose terms torch may add up in 16 bits
_EXEMPT = "halfstep.sums_in_fp32"
_REPEATABLE_HOOKS = ("halfstep.memory.", "torch.autograd.graph")
_MODES = ("sum", "mean", "max")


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
    internals.node_types(name)[0]: read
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
_RUN_AGAIN = (
    *("Unfold", "AsStrided"),  # no rule can widen these in forward, since they must stay views
    *("NativeLayerNorm", "Im2Col", "GridSampler2D", "GridSampler3D"),
    *("ReplicationPad1D", "ReplicationPad2D", "ReplicationPad3D"),
)
_KINDS = frozenset(kind for name in _RUN_AGAIN for kind in internals.node_types(name)).union(_READS)


class _Widening(internals.QuickDispatchMode):
    """Gives a node's operations fp32 copies of what it has saved."""

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name().endswith("_backward"):  # and not those of a replay
            args = [at_least_fp32(each) if isinstance(each, Tensor) else each for each in args]
        return func(*args, **(kwargs or {}))


def exempt(result: Tensor) -> Tensor:
    """Of a read in which the policy has found that no entry can repeat."""
    if not internals.is_transforming() and type(node := result.grad_fn) in _READS:
        node.metadata[_EXEMPT] = True  # type: ignore[union-attr,index]
    return result


def mend(nodes: Iterable[Any], hooks: ExitStack) -> None:
    """For a backward that runs under the policy. `hooks` undoes it."""
    for node in [node for node in nodes if type(node) in _KINDS]:
        is_missed = internals.gradient_dtype(node, 0) in HALF and _EXEMPT not in node.metadata
        if is_missed and _may_repeat(node):
            node.metadata[_EXEMPT] = True  # an inner backward may reach it too
            hooks.callback(node.metadata.pop, _EXEMPT)
            hooks.enter_context(register_first(node, partial(_summed_in_fp32, node)))


def _may_repeat(node: Any) -> bool:
    """Views are common, but few read an entry more than twice. Of a norm only the weights do."""
    saved, name = partial(internals.argument_of, node), type(node).__name__
    if name.startswith("NativeLayerNorm"):
        return any(weight is not None for weight, _ in node.next_functions[1:])
    if name.startswith("Unfold"):
        return saved("size") > FEW_OVERLAPS * saved("step")
    if not name.startswith("AsStrided"):
        return True
    reads = span = 1
    for stride, size in sorted(zip(saved("stride"), saved("size"), strict=True)):
        reads, span = reads * size, span + (size - 1) * stride
        if reads > FEW_OVERLAPS * span:
            return True
    return False


def _summed_in_fp32(node: Any, grads: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
    d_out, made = given[0], [grad for grad in grads if grad is not None]
    is_dense = all(type(each) is Tensor and each.layout is torch.strided for each in (d_out, *made))
    if not (made and is_dense) or _is_summed_in_fp32(node, d_out):
        return None
    if not all(map(_may_unpack_again, internals.slots_of(node))):
        errors.warn(
            f"In a checkpoint or under saved-tensor hooks, {node.name()} works on a 16-bit tensor "
            "where halfstep's policy does not apply. If it uses an entry many times, as a repeated "
            "index or a bias is, that gradient is summed in 16 bits. Call `.float()` on the tensor "
            "first, or put the code under run.autocast()."
        )
        return None
    totals = _read_again(node, grads, d_out) if type(node) in _READS else _run_again(node, d_out)
    pairs = zip(grads, totals, strict=True)
    return tuple(old if old is None else new.to(old.dtype) for old, new in pairs)


def _is_summed_in_fp32(node: Any, d_out: Tensor) -> bool:
    """By the device's own kernel."""
    if node.name() == "EmbeddingBackward0":
        return not devices.rounds_embedding_sums(d_out.device, d_out.shape[:-1].numel())
    return node.name() == "NativeLayerNormBackward0" and not d_out.is_cpu


def _may_unpack_again(slot: Any) -> bool:
    """The node has had its saved tensors, and most hooks give each only once."""
    hook = getattr(slot, "unpack_hook", None)
    return hook is None or home_of(hook).startswith(_REPEATABLE_HOOKS)


def _read_again(node: Any, grads: tuple[Any, ...], d_out: Tensor) -> tuple[Any, ...]:
    if grads[0] is None:  # a bag's factors alone want theirs
        return grads
    source = torch.zeros((), dtype=d_out.dtype, device=d_out.device).expand(grads[0].shape)
    saved, keeps_graph = partial(internals.argument_of, node), torch.is_grad_enabled()
    with torch.enable_grad():
        values = _READS[type(node)](source.requires_grad_(), saved, d_out)
    return *torch.autograd.grad(values, source, d_out, create_graph=keeps_graph), *grads[1:]


def _run_again(node: Any, d_out: Tensor) -> tuple[Any, ...]:
    wide = d_out.float()
    with _Widening():
        totals = node(wide)
    return totals if isinstance(totals, tuple) else (totals,)
