"""Know what the `.grad` of a run's parameters hold: whose they are, and what factor they carry.

Gradients live only in `.grad`, so `zero_grad()` on the model or the optimizer really clears them.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep import _torch, errors
from halfstep import _torch_fsdp as fsdp
from halfstep.kernels.formats import HALF_DTYPES
from halfstep.weights import long_sums

SCALED = "halfstep.scaled"  # marks the backward node of a scaled loss


def is_watched(tensor: Tensor) -> bool:
    """Whether the tensor belongs to a run."""
    return any(isinstance(hook, _Watch) for hook in _torch.gradient_hooks(tensor))


def real_values(grad: Tensor) -> Tensor:
    """The entries of a gradient as a dense real tensor, for its norm."""
    if type(grad) is not Tensor:
        grad = fsdp.local(grad)
    if grad.layout is not torch.strided:
        grad = _torch.sparse_values(true_gradient(grad, None))
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def true_gradient(grad: Tensor, multiplier: Tensor | None) -> Tensor:
    """`grad * multiplier` in at least fp32, with the repeats of a sparse one summed."""
    grad = grad.detach().float() if grad.dtype in HALF_DTYPES else grad.detach()
    if multiplier is not None:
        grad = grad * multiplier.to(grad.device)
    return grad.coalesce() if grad.is_sparse else grad


class Gradients:
    def __init__(self, *, scaling: bool, narrow: bool) -> None:
        """`scaling`: losses are scaled. `narrow`: graphs hold 16-bit tensors."""
        self._scaling, self._narrow = scaling, narrow
        self.names: dict[Tensor, str] = {}
        self.scale: Tensor | None = None  # of this step's losses, from its first backward on
        self.unscaled = False
        # Around each backward, for an engine that reduces gradients between ranks.
        self.exchange: Callable[[], AbstractContextManager[None]] | None = None
        self.relays: frozenset[Tensor] = frozenset()  # the engine's leaves that pass gradients on
        self._pinned: set[Tensor] = set()
        self._stray: set[Tensor] = set()  # reached by a backward that was no run's
        # During our own backward: the parameters whose next gradient is their first, and so needs
        # no decision. This spares nearly every call of a hook its work.
        self.expected: set[int] = set()
        self._widened: set[Tensor] = set()
        self._versions: dict[Tensor, tuple[int, int]] = {}
        self._handles: list[Any] = []

    def watch(self, names: Mapping[Tensor, str]) -> None:
        for tensor, name in names.items():
            if tensor in self.names:
                continue
            self.names[tensor] = name
            self._stray.add(tensor)
            if tensor.is_floating_point() or tensor.is_complex():
                wanted = tensor.requires_grad  # a frozen one may be unfrozen later
                tensor.requires_grad = True
                self._handles.append(tensor.register_hook(_Watch(self, tensor)))
                tensor.requires_grad = wanted

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def backward(
        self, loss: Tensor, scale: Tensor, policy: AbstractContextManager[object], **options: Any
    ) -> None:
        if self.unscaled:
            if self._live(self.names):
                raise RuntimeError(
                    "run.backward() came after run.unscale(), and would add scaled gradients to "
                    "unscaled ones. Call run.unscale() after the step's last backward, or discard "
                    "the gradients with zero_grad()."
                )
            self.clear()
        self.check_origin()
        self._narrow_again([tensor for tensor in self._widened if tensor.grad is None])
        if self._scaling:
            if SCALED in getattr(loss.grad_fn, "metadata", ()):
                raise ValueError(
                    "This loss comes from scaler.scale(), and run.backward() would scale it a "
                    "second time. Pass the loss itself."
                )
            if self.scale is None:
                self.scale = scale.clone()  # the scaler may be shared, and move on before we step
            wide = loss.float() if loss.dtype in HALF_DTYPES else loss
            loss = wide * self.scale.to(loss.device)
        with ExitStack() as stack:
            if self.exchange is not None:
                stack.enter_context(self.exchange())
            if self._narrow or self._scaling:
                self._hook_graph(loss, stack, set(), self.relays)
            stack.enter_context(_torch.owning_backward(self))
            self.expected = {id(tensor) for tensor in self.names if tensor.grad is None}
            stack.callback(self.expected.clear)
            stack.enter_context(policy)
            loss.backward(**options)
        if self._scaling:
            self._versions = {t: _stamp(t.grad) for t in self.names if t.grad is not None}

    def _hook_graph(
        self, outputs: Any, hooks: ExitStack, unscaling: set[Any], relays: frozenset[Tensor]
    ) -> None:
        """`unscaling`: the nodes that do so already. `relays`: leaves that pass gradients on."""
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        roots = [t.grad_fn for t in outputs if isinstance(t, Tensor) and t.grad_fn is not None]
        nodes, edges = long_sums.reachable(dict.fromkeys(roots))
        long_sums.widen_sums(nodes, edges, self.widen, hooks)

        def replay(function: Callable[..., Any], *inputs: Any) -> Any:
            result = function(*inputs)
            detached = {value for value in inputs if isinstance(value, Tensor)}
            self._hook_graph(result, hooks, unscaling, relays | detached)
            return result

        for node in nodes:
            if type(node) is _torch.ReentrantCheckpoint:  # its graph exists only once it replays
                hooks.callback(setattr, node, "run_function", node.run_function)
                node.run_function = partial(replay, node.run_function)
            elif self.scale is not None and type(node) is _torch.AccumulateGrad:
                # Nobody else would unscale inputs, and tensors that another optimizer steps.
                leaf = node.variable
                if leaf not in self.names and leaf not in relays and node not in unscaling:
                    unscaling.add(node)
                    unscale = partial(_scaled_by, self.scale.reciprocal())
                    hooks.enter_context(node.register_prehook(unscale))

    def widen(self, tensor: Tensor) -> bool:
        """Have a 16-bit parameter's gradient add up in fp32 until the step ends."""
        if tensor.dtype not in HALF_DTYPES or tensor not in self.names or tensor in self._pinned:
            return False
        grad, tensor.grad = tensor.grad, None
        tensor.grad_dtype = torch.float32
        tensor.grad = None if grad is None else grad.float()
        self._widened.add(tensor)
        return True

    @contextmanager
    def kept_narrow(self, tensors: set[Tensor]) -> Iterator[None]:
        """Round these gradients to their weights' dtype, and keep them in it meanwhile."""
        for tensor in tensors & self._widened:
            grad, tensor.grad = tensor.grad, None
            self._narrow_again([tensor])
            tensor.grad = None if grad is None else grad.to(tensor.dtype)
        self._pinned = tensors
        try:
            yield
        finally:
            self._pinned = set()

    def check_origin(self) -> None:
        """Under loss scaling, refuse gradients that do not carry the scale."""
        if self._scaling:
            fresh = self.scale is None and not self.unscaled
            if stray := self._live(self.names if fresh else self._stray):
                raise RuntimeError(
                    f"The gradients of {errors.listing(sorted(stray), 3)} did not come from "
                    "run.backward(), so they lack the loss scale. Replace `loss.backward()` with "
                    "`run.backward(loss)`, and discard these with zero_grad()."
                )
        self._stray.clear()

    def unscale(self) -> None:
        if self.scale is not None and not self.unscaled:
            inverse = self.scale.double().reciprocal().float()
            for tensor in self.names:
                if tensor.grad is not None:
                    self.widen(tensor)  # the true gradient would underflow fp16
                    tensor.grad = tensor.grad * inverse.to(tensor.device)
        for tensor in self.names:
            if tensor.grad is not None and tensor.grad.dtype in HALF_DTYPES:
                tensor.grad_dtype = None  # so that an edit in fp32 can be assigned
                self._widened.add(tensor)
        self.unscaled = True

    def scale_again(self, scale: Tensor) -> None:
        """Undo `unscale` with today's scale, so that a further backward can add to what is here."""
        if self.unscaled and self._scaling:
            self.scale = scale.clone()
            for tensor in self.names:
                if tensor.grad is not None:
                    self.widen(tensor)
                    tensor.grad = tensor.grad * scale.to(tensor.device)
        self.unscaled = False

    def warn_if_edited_while_scaled(self, stepped: list[Tensor], finite: Tensor) -> None:
        """All of them edited is the mark of a `clip_grad_norm_` left over from another loop."""
        if self.scale is None or self.unscaled or len(stepped) < 2:
            return
        edited = all(self._versions.get(t) not in (None, _stamp(t.grad)) for t in stepped)
        if edited and finite:
            warnings.warn(
                "Every gradient was edited while it still carried the loss scale, so a limit such "
                "as clip_grad_norm_'s was far too tight. Call run.unscale() before editing, or "
                "pass clip_norm= to halfstep.prepare.",
                stacklevel=5,
            )

    def clear(self) -> None:
        for tensor in self.names:
            tensor.grad = None
        self._narrow_again(list(self._widened))
        self._stray.clear()
        self._versions.clear()
        self.scale, self.unscaled = None, False

    def restore(self, grads: Mapping[Tensor, Tensor], scale: Tensor | None, unscaled: bool) -> None:
        """Take up a step that was saved halfway."""
        self.clear()
        if grads and self._scaling and not unscaled:
            self.scale = torch.ones(()) if scale is None else scale.clone()
        factor = None if scale is None or self._scaling or unscaled else scale.reciprocal()
        for tensor, grad in grads.items():
            if grad.dtype is not tensor.dtype or factor is not None:
                self.widen(tensor)
                grad = true_gradient(grad, factor)
            tensor.grad = grad.to(tensor.device, copy=True)
        if grads and unscaled:
            self.scale, self.unscaled = (scale if self._scaling else None), True

    def admit(self, tensor: Tensor, grads: object) -> tuple[None] | None:
        """Decide on a gradient that is about to be added to `tensor.grad`."""
        owner = _torch.backward_owner()
        if owner is None:
            self._stray.add(tensor)
        return None if owner is None or owner is self else (None,)

    def _narrow_again(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            tensor.grad_dtype = tensor.dtype
            self._widened.discard(tensor)

    def _live(self, tensors: Iterable[Tensor]) -> list[str]:
        """The names of those that hold a gradient; `zero_grad(set_to_none=False)` leaves zeros."""
        return [self.names[t] for t in tensors if t.grad is not None and real_values(t.grad).any()]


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
        with _torch.disable_function_modes():
            if _torch.backward_owner() is not gradients:
                # `autograd.grad` comes here too, but only accumulation runs the node's own hooks.
                node = torch.autograd.graph.get_gradient_edge(tensor).node
                if gradients not in node.metadata:  # type: ignore[operator]
                    admit = partial(gradients.admit, tensor)
                    node.metadata[gradients] = node.register_prehook(admit)  # type: ignore[index]
            if tensor.grad is not None and tensor.grad.dtype in HALF_DTYPES:
                gradients.widen(tensor)


def _scaled_by(factor: Tensor, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if grad is None else grad * factor.to(grad.device) for grad in grads)


def _stamp(grad: Any) -> tuple[int, int]:
    return id(grad), _torch.version(grad)
