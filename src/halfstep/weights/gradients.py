"""Run a backward pass, and know whose gradients each `.grad` holds.

Gradients live only in `.grad`, so `zero_grad()` on the model or the optimizer really clears them.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import internals
from halfstep.changes import Changes
from halfstep.internals import fsdp
from halfstep.tensors import HALF, at_least_fp32
from halfstep.weights import fp32_sums
from halfstep.weights.state import ParameterState


def is_watched(tensor: Tensor) -> bool:
    """Whether the tensor belongs to a run."""
    return any(isinstance(hook, _Watch) for hook in internals.gradient_hook_table(tensor).values())


def inverse_of(scale: Tensor) -> Tensor:
    return scale.double().reciprocal().to(torch.promote_types(scale.dtype, torch.float32))


def times(tensor: Tensor, factor: Tensor, *, reuse: bool = False) -> Tensor:
    """How every loss is scaled and every gradient unscaled: in at least fp32, keeping any graph.

    With `reuse` the result may be written over the tensor.
    """
    wide, factor = at_least_fp32(tensor), factor.to(tensor.device)
    recorded = wide.requires_grad and torch.is_grad_enabled()
    if (reuse or wide is not tensor) and wide.layout is torch.strided and not recorded:
        return wide.mul_(factor)
    return wide * factor


def true_gradient(grad: Tensor, factor: Tensor | None, *, reuse: bool = False) -> Tensor:
    """`times` without the graph, and with the repeats of a sparse gradient summed."""
    grad = grad.detach()
    grad = at_least_fp32(grad) if factor is None else times(grad, factor, reuse=reuse)
    return grad.coalesce() if grad.is_sparse else grad


def real_values(grad: Tensor) -> Tensor:
    """The entries of a gradient as a dense real tensor, for its norm."""
    if type(grad) is not Tensor:
        grad = fsdp.local(grad)
    if grad.layout is not torch.strided:
        grad = internals.sparse_values(true_gradient(grad, None))
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


class Gradients:
    """Hooks a run's parameters, to keep other runs' gradients out and to add its own in fp32.

    Attributes:
        watched: The record of each of the run's parameters, by the model's object.
        stray: Those that a backward outside any run has reached.
        expected: During our own backward, the ids of those whose next gradient is their first and
            so needs no decision. This spares nearly every call of a hook its work.
        added: Whether the latest backward may have added to a gradient that was there.
        were_scaled: Whether its loss was scaled.
    """

    def __init__(self) -> None:
        self.watched: dict[Tensor, ParameterState] = {}
        self.stray: set[Tensor] = set()
        self.expected: set[int] = set()
        self.added = self.were_scaled = False
        self._pinned: Container[Tensor] = ()

    def watch(self, state: ParameterState, name: str, changes: Changes) -> None:
        tensor = state.parameter
        if tensor in self.watched:
            return
        handles: list[Any] = []
        changes.add(lambda: (self.watched.pop(tensor, None), [each.remove() for each in handles]))
        self.watched[tensor], state.name = state, name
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
        policy: AbstractContextManager[object],
        relays: frozenset[Tensor] | None,
        arguments: tuple[Any, ...],
    ) -> None:
        """`relays`: leaves that only pass gradients on. None: the graph has no 16-bit tensors."""
        with ExitStack() as stack:
            self.expected, self.were_scaled = set(), scale is not None
            for tensor, state in self.watched.items():
                if tensor.grad is None:
                    self.expected.add(id(tensor))
                    if state.widened:
                        state.narrow_gradient()
            stack.callback(self.expected.clear)
            loss = loss if scale is None else times(loss, scale)
            if relays is not None or scale is not None:
                self._hook_graph(loss, scale, stack, set(), relays or frozenset())
            stack.enter_context(internals.owning_backward(self))
            stack.enter_context(policy)
            loss.backward(*arguments)

    def _hook_graph(
        self, outputs: Any, scale: Any, hooks: ExitStack, done: set[Any], relays: frozenset[Tensor]
    ) -> None:
        """`done`: the nodes that already unscale."""
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        roots = [t.grad_fn for t in outputs if isinstance(t, Tensor) and t.grad_fn is not None]
        nodes, edges = fp32_sums.reachable(dict.fromkeys(roots))
        fp32_sums.widen_sums(nodes, edges, self.widen, hooks)

        def replay(function: Callable[..., Any], *inputs: Any) -> Any:
            result = function(*inputs)
            detached = {value for value in inputs if isinstance(value, Tensor)}
            self._hook_graph(result, scale, hooks, done, relays | detached)
            return result

        for node in nodes:
            if type(node) is internals.ReentrantCheckpoint:  # its graph exists only once it replays
                hooks.callback(setattr, node, "run_function", node.run_function)
                node.run_function = partial(replay, node.run_function)
            elif scale is not None and type(node) is internals.AccumulateGrad:
                # Nobody else would unscale inputs, and tensors that another optimizer steps.
                leaf = node.variable
                if leaf not in self.watched and leaf not in relays and node not in done:
                    done.add(node)
                    hooks.enter_context(node.register_prehook(partial(_unscaled, scale)))

    def widen(self, tensor: Tensor) -> bool:
        """Returns whether its gradient now adds up in fp32."""
        state = self.watched.get(tensor)
        return state is not None and tensor not in self._pinned and state.widen_gradient()

    @contextmanager
    def kept_narrow(self, tensors: set[Tensor]) -> Iterator[None]:
        """Round these gradients to their weights' dtype, and keep them in it meanwhile."""
        for tensor in tensors:
            self.watched[tensor].narrow_gradient()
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
        return [self.watched[t].name for t in held if real_values(t.grad).any()]  # type: ignore[arg-type]

    def take_back(self, earlier: list[Tensor]) -> bool:
        """Remove the latest backward's gradients, unless they have joined those of `earlier`."""
        if earlier and self.added:
            return False
        for tensor in set(self.present()).difference(earlier):
            tensor.grad = None
        return True

    def multiply(self, factor: Tensor) -> None:
        for tensor in self.present():
            self.widen(tensor)  # a true gradient would underflow fp16
            tensor.grad = times(tensor.grad, factor)  # type: ignore[arg-type]

    def clear(self) -> None:
        for tensor, state in self.watched.items():
            tensor.grad = None
            if state.widened:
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
        self._gradients, self._tensor = gradients, tensor

    def __call__(self, grad: Tensor) -> None:
        gradients, tensor = self._gradients, self._tensor
        if id(tensor) in gradients.expected:
            gradients.expected.remove(id(tensor))
            return
        gradients.added = True
        with internals.disable_function_modes():
            if internals.backward_owner() is not gradients:
                # `autograd.grad` comes here too, but only accumulation runs the node's own hooks.
                node = torch.autograd.graph.get_gradient_edge(tensor).node
                if gradients not in node.metadata:  # type: ignore[operator]
                    admit = partial(gradients.admit, tensor)
                    node.metadata[gradients] = node.register_prehook(admit)  # type: ignore[index]
            if tensor.grad is not None and tensor.grad.dtype in HALF:
                gradients.widen(tensor)


def _unscaled(scale: Tensor, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(g if g is None else times(g, inverse_of(scale)).to(g.dtype) for g in grads)
