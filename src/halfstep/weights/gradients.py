"""Run a backward pass, and know whose gradients each `.grad` holds.

Gradients live only in `.grad`, so `zero_grad()` on the model or the optimizer really clears them.
"""

import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import devices, internals
from halfstep.changes import Changes
from halfstep.kernels.pages import in_huge_pages
from halfstep.tensors import CASTABLE, HALF, total_bytes
from halfstep.weights import masters
from halfstep.weights.fp32_sums import PlainPasses
from halfstep.weights.gradient_values import real_values, times
from halfstep.weights.graph_hooks import GraphHooks
from halfstep.weights.long_chains import LongChains
from halfstep.weights.remainders import Remainders
from halfstep.weights.stale import StaleGradients
from halfstep.weights.state import ParameterState, in_place_of

_LARGE = 1 << 18  # elements; how a smaller gradient is kept does not show in the peak
_EARLY_SHARE = 1 / 16  # of all 16-bit gradients; one that is larger is widened before backward


def is_watched(tensor: Tensor) -> bool:
    """Whether the tensor belongs to a run."""
    return any(isinstance(hook, _Watch) for hook in internals.gradient_hook_table(tensor).values())


def bytes_of_sum(tensor: Tensor, device: torch.device) -> int:
    """Of `.grad` and its remainder."""
    grad, hooks = tensor.grad, internals.gradient_hook_table(tensor).values()
    runs = [hook.gradients for hook in hooks if isinstance(hook, _Watch) and grad is not None]
    return total_bytes([grad, *(run.remainders.of(grad) for run in runs)], device)  # type: ignore[arg-type]


def bytes_to_widen(weights: Iterable[Tensor]) -> int:
    """The most that widening their gradients holds beyond the size of all in fp32."""
    sizes = sorted(weight.numel() for weight in weights if weight.dtype in HALF)
    if not sizes or sizes[-1] < _LARGE:
        return 0
    whole = sum(sizes)
    late = [size for size in sizes if size < _EARLY_SHARE * whole]
    return 2 * max(0, 2 * sizes[-1] - whole, *late[-1:])


class Gradients:
    """Hooks a run's parameters, to keep other runs' gradients out and to add its own in fp32.

    Attributes:
        watched: The record of each of the run's parameters, by the model's object.
        stray: Those that a backward outside any run has reached.
        expected: During our own backward, the ids of those whose next gradient is their first and
            so needs no decision. This spares nearly every call of a hook its work.
        direct: During our own backward, the ids of those that an operation has added to by itself,
            and whether that sum is still a single term.
        remainders: Of the sums that have 24 bits.
        added: Whether the latest backward may have added to a gradient that was there.
        were_scaled: Whether its loss was scaled.
        graph: During our own backward, the hooks on its graph, if it needs any.
    """

    def __init__(self) -> None:
        self.watched: dict[Tensor, ParameterState] = {}
        self.stray: set[Tensor] = set()
        self.expected: set[int] = set()
        self.direct: dict[int, bool] = {}
        self.remainders, self.stale = Remainders(), StaleGradients(self.watched)
        self.plain, self._chains = PlainPasses(), LongChains()
        self.added = self.were_scaled = False
        self.graph: GraphHooks | None = None
        self._streams: dict[torch.device, Any] = {}  # on which our own backward was called
        self._in_24_bits: set[int] = set()  # the ids of those that have had a remainder this step
        self._pinned: Container[Tensor] = ()

    def watch(self, state: ParameterState, name: str, changes: Changes) -> None:
        tensor = state.parameter
        if tensor in self.watched:
            return
        handles: list[Any] = []
        changes.add(lambda: (self.watched.pop(tensor, None), [each.remove() for each in handles]))
        self.watched[tensor], state.name = state, name
        if tensor.grad is not None:
            self.stray.add(tensor)
        if tensor.is_floating_point() or tensor.is_complex():
            hook, wanted = _Watch(self, tensor), tensor.requires_grad
            tensor.requires_grad = True  # a frozen one may be unfrozen later
            handles.append(tensor.register_hook(hook))
            tensor.requires_grad = wanted

    def backward(
        self,
        loss: Tensor,
        scale: Tensor | None,
        policy: AbstractContextManager[object] | None,
        relays: frozenset[Tensor] | None,
        arguments: tuple[Any, ...],
        scaled_by: Tensor | None = None,
    ) -> None:
        """Add the gradients of `loss` times `scale`.

        Args:
            policy: What puts the cast policy on. None: it casts nothing.
            relays: Leaves that only pass gradients on. None: the graph has no 16-bit tensors.
            scaled_by: What the caller has multiplied the loss by. It then unscales other leaves.
        """
        with ExitStack() as stack:
            self.expected, self.were_scaled = set(), scale is not None
            narrow, were_wide, self._streams = [], [], {}
            for tensor, state in self.watched.items():
                if (grad := tensor.grad) is None:
                    self.expected.add(id(tensor))
                    if state.widened:
                        were_wide.append(state)
                        state.narrow_gradient()
                elif grad.dtype in HALF:
                    narrow.append(tensor)
                elif state.widened:
                    state.widen_gradient()
                if not tensor.is_cpu and tensor.device not in self._streams:
                    self._streams[tensor.device] = _stream_on(tensor.device)
            grad = None
            self._in_24_bits -= self.expected
            stack.callback(self._allow_any, were_wide)
            stack.callback(self.expected.clear)
            stack.callback(self.direct.clear)
            stack.callback(self._streams.clear)
            if scale is not None:
                loss = times(loss, scale if scaled_by is None else scale / scaled_by)
            if relays is not None or scale is not None:
                outside = scale if scaled_by is None else None
                stack.callback(setattr, self, "graph", self.graph)
                self.graph = GraphHooks(
                    self.watched,
                    self.widen,
                    outside,
                    relays or frozenset(),
                    policy is not None,
                    stack,
                )
                nodes = self.graph.cover(loss)
                self._widen_largest(narrow, nodes)
                self._chains.look(nodes)
                del nodes  # backward frees each as it goes
            stack.enter_context(internals.owning_backward(self))
            if policy is not None:
                stack.enter_context(policy)
            loss.backward(*arguments)

    def _allow_any(self, were_wide: list[ParameterState]) -> None:
        """A loop may have set an fp32 sum aside, and put it back after this pass."""
        for state in [*were_wide, *(each for each in self.watched.values() if each.widened)]:
            state.allow_any_gradient()

    def _widen_largest(self, narrow: list[Tensor], nodes: list[Any]) -> None:
        """Widening needs both forms at once, which is no new peak while most sums are narrow."""
        least = max(_LARGE, _EARLY_SHARE * sum(map(Tensor.numel, narrow)))
        if large := {tensor for tensor in narrow if tensor.numel() >= least}:
            reached = [node.variable for node in nodes if type(node) is internals.AccumulateGrad]
            for tensor in sorted(large.intersection(reached), key=Tensor.numel, reverse=True):
                if not (self._suits_24_bits(tensor) and self.is_open(tensor)):
                    self.widen(tensor)

    def widen(self, tensor: Tensor) -> bool:
        """Returns whether its gradient now adds up in fp32."""
        state = self.watched.get(tensor)
        if state is None or tensor in self._pinned or tensor.dtype not in HALF:
            return False
        grad = tensor.grad
        if grad is not None and grad.dtype in HALF:  # first, so that a failure here loses nothing
            wide = self._in_fp32(state, grad)
            self.stale.before_widening(state, grad)
            tensor.grad = None
            state.widen_gradient()
            tensor.grad = in_place_of(grad, wide)
        is_wide = state.widen_gradient()
        if tensor.grad is not None and internals.backward_owner() is not self:
            state.allow_any_gradient()
        return is_wide

    def _in_fp32(self, state: ParameterState, grad: Tensor) -> Tensor:
        plain = internals.has_own_memory(grad) and not grad.requires_grad
        if plain and (wide := state.home.for_gradient(grad, torch.float32)) is not None:
            with torch.no_grad():
                masters.write(wide, None, grad, self.remainders.of(grad))
            return wide
        grad = self.remainders.whole(grad)
        is_narrow = plain and grad.dtype in HALF
        return _blank_like(grad, torch.float32).copy_(grad) if is_narrow else grad.float()

    def is_open(self, tensor: Tensor) -> bool:
        """Whether an operation may now add to `.grad` by itself, as `ops.sums` describes."""
        if tensor not in self.watched or not (tensor.requires_grad and _is_dense_matrix(tensor)):
            return False
        hooks = internals.gradient_hook_table(tensor).values()
        if internals.accumulation_hook_table(tensor) or any(type(h) is not _Watch for h in hooks):
            return False
        if not tensor.is_cpu and _stream_on(tensor.device) != self._streams.get(tensor.device):
            return False  # autograd orders the terms of several streams, and we would not
        grad = tensor.grad
        if grad is None:
            return tensor.dtype in CASTABLE and tensor.grad_dtype in (tensor.dtype, torch.float32)
        fits = (grad.shape, grad.device) == (tensor.shape, tensor.device)
        usable = grad.dtype in (tensor.dtype, torch.float32) and not grad.requires_grad
        return fits and usable and _is_dense_matrix(grad)

    def sum_in_fp32(self, tensor: Tensor, start: bool) -> Tensor | None:
        """Unless `start`, None while this term may add up in 16 bits."""
        dtype = tensor.grad_dtype if tensor.grad is None else tensor.grad.dtype
        if dtype in HALF and not ((start or not self._may_round(tensor)) and self.widen(tensor)):
            return None
        return self._open(tensor)

    def sum_in_24_bits(self, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """`.grad` and its remainder, if compact state keeps those in place of an fp32 sum."""
        grad = tensor.grad
        if grad is None or grad.dtype is not torch.bfloat16 or self._may_round(tensor):
            return None
        # After an edit it goes on in fp32, or a loop that edits would round it in every pass.
        edited = id(tensor) in self._in_24_bits and self.remainders.of(grad) is None
        if edited or not self._suits_24_bits(tensor):
            return None
        self._note_term(tensor)
        self._in_24_bits.add(id(tensor))
        return grad, self.remainders.ensure(grad)

    def _suits_24_bits(self, tensor: Tensor) -> bool:
        """A sum could overflow fp16, and only the CPU has kernels for the format."""
        fits = tensor.dtype is torch.bfloat16 and tensor.is_cpu and tensor.numel() >= _LARGE
        return fits and self.watched[tensor].compact and tensor not in self._pinned

    def resume_in_24_bits(self, tensor: Tensor) -> None:
        """Such a sum is saved in fp32."""
        grad = tensor.grad
        if grad is None or grad.dtype is not torch.float32 or not self._suits_24_bits(tensor):
            return
        if _is_dense_matrix(grad) and (narrow := self.remainders.split(grad)) is not None:
            tensor.grad = None
            self.watched[tensor].narrow_gradient()
            tensor.grad = narrow
            self._in_24_bits.add(id(tensor))

    def sum_in_16_bits(self, tensor: Tensor) -> Tensor | None:
        return self._open(tensor) if self._may_round(tensor) else None

    def begin_sum(self, tensor: Tensor, term: Tensor) -> bool:
        """Returns whether `term` has become the gradient."""
        fits = (term.shape, term.stride()) == (tensor.shape, tensor.stride())
        if tensor.grad is not None or not fits or term.dtype is not tensor.grad_dtype:
            return False
        self._note_term(tensor)
        tensor.grad = term.detach()
        return True

    def _may_round(self, tensor: Tensor) -> bool:
        """Two terms of one pass add up in 16 bits, as in `fp32_sums`."""
        return tensor.grad is None or self.direct.get(id(tensor), False)

    def _open(self, tensor: Tensor) -> Tensor | None:
        self._note_term(tensor)
        if tensor.grad is None:
            tensor.grad = _blank_like(tensor, tensor.grad_dtype).zero_()
        return tensor.grad

    def _note_term(self, tensor: Tensor) -> None:
        self.added |= not self._may_round(tensor)
        self.expected.discard(id(tensor))
        self.direct[id(tensor)] = tensor.grad is None

    def close_direct(self, tensor: Tensor) -> bool:
        """As autograd reaches a sum that operations added to. Returns whether it is one term."""
        stream = self._streams.get(tensor.device)
        if stream is not None and (current := _stream_on(tensor.device)) != stream:
            current.wait_stream(stream)  # no gradient has come this way, so autograd did not wait
        return self.direct.pop(id(tensor))

    @contextmanager
    def kept_narrow(self, tensors: set[Tensor]) -> Iterator[None]:
        """Round these gradients to their weights' dtype, and keep them in it meanwhile."""
        for tensor in tensors:
            self.watched[tensor].narrow_gradient()
            if id(tensor) in self._in_24_bits:
                self.remainders.drop(tensor.grad)
        self._pinned = tensors
        try:
            yield
        finally:
            self._pinned = ()

    def present(self) -> list[Tensor]:
        return [tensor for tensor in self.watched if tensor.grad is not None]

    def nonzero(self, tensors: Iterable[Tensor]) -> list[str]:
        """The names of those that hold a gradient; `zero_grad(set_to_none=False)` leaves zeros."""
        held = (t for t in tensors if t.grad is not None and t in self.watched)
        names = []
        for tensor in held:
            names += [self.watched[tensor].name] * bool(real_values(tensor.grad).any())  # type: ignore[arg-type]
            self.watched[tensor].home.put_away()
        return names

    def take_back(self, earlier: list[Tensor]) -> bool:
        """Remove the latest backward's gradients, unless they have joined those of `earlier`."""
        if earlier and self.added:
            return False
        for tensor in set(self.present()).difference(earlier):
            tensor.grad = None
        return True

    def multiply(self, tensors: Iterable[Tensor], factor: Tensor, in_place: set[Tensor]) -> None:
        for tensor in tensors:
            self.remainders.drop(tensor.grad)  # the update would not have used it either
            reuse = tensor.grad.dtype in HALF or tensor in in_place  # type: ignore[union-attr]
            self.widen(tensor)  # a true gradient would underflow fp16
            grad: Any = tensor.grad
            new, tensor.grad = times(grad, factor, reuse=reuse), None
            tensor.grad = in_place_of(grad, new)
            self.watched[tensor].home.put_away()

    def clear(self) -> None:
        for tensor, state in self.watched.items():
            if not state.widened:
                tensor.grad = None
                continue
            grad = None if tensor.grad is None else weakref.ref(tensor.grad)
            tensor.grad = None
            if grad is None or grad() is None:  # else the user has it, and may assign it again
                state.narrow_gradient()
        self.stray.clear()

    def admit(self, tensor: Tensor, grads: object = None) -> tuple[None] | None:
        """Decide on a gradient that is about to be added to `tensor.grad`."""
        owner = internals.backward_owner()
        if owner is None:
            self.stray.add(tensor)
        return None if owner is None or owner is self else (None,)


class _Watch:
    """Runs whenever a gradient for one parameter is ready."""

    __torch_unserializable__ = True  # copies are meant to lose it

    def __init__(self, gradients: Gradients, tensor: Tensor) -> None:
        self.gradients, self._tensor = gradients, tensor

    def __call__(self, grad: Tensor | None) -> None:
        gradients, tensor = self.gradients, self._tensor
        if id(tensor) in gradients.expected:
            gradients.expected.remove(id(tensor))
            return
        is_direct = id(tensor) in gradients.direct and internals.backward_owner() is gradients
        if is_direct and (gradients.close_direct(tensor) or grad is None):
            return
        gradients.added = True
        with internals.disable_function_modes():
            if (owner := internals.backward_owner()) is not gradients:
                # `autograd.grad` comes here too, but only accumulation runs the node's own hooks.
                node = torch.autograd.graph.get_gradient_edge(tensor).node
                if gradients not in node.metadata:  # type: ignore[operator]
                    admit = partial(gradients.admit, tensor)
                    node.metadata[gradients] = node.register_prehook(admit)  # type: ignore[index]
            if owner is None and tensor.dtype in HALF:
                gradients.plain.note(tensor, gradients.watched[tensor].name)
            if tensor.grad is not None and tensor.grad.dtype in HALF:
                gradients.widen(tensor)


def _is_dense_matrix(tensor: Tensor) -> bool:
    if not (internals.has_own_memory(tensor) and tensor.ndim == 2):
        return False
    return tensor.stride() in ((tensor.shape[1], 1), (1, tensor.shape[0]))


def _blank_like(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    blank = torch.empty_like(tensor, dtype=dtype)
    return in_huge_pages(blank) if blank.is_cpu else blank


def _stream_on(device: torch.device) -> Any:
    has_streams = device.type == devices.kinds()[-1]
    return torch.accelerator.current_stream(device) if has_streams else None
