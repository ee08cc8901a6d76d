"""Let an optimizer's own code step on fp32 masters and true gradients, and foresee its state."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.containers import tensors_in
from halfstep.devices.late import Readings
from halfstep.kernels import Kernels
from halfstep.kernels.pieces import pieces
from halfstep.optim.fused import weights_of
from halfstep.tensors import CASTABLE, HALF, total_bytes
from halfstep.weights.gradient_values import inverse_of, real_values, times, true_gradient
from halfstep.weights.state import States, read_masters, write_masters

_LIKE_ADAM = 8.0  # bytes of state for each element


class SwappedMasters:
    """While shown, each parameter object of the optimizer holds its master.

    The objects are the same, so state, attributes and wrappers that are keyed on them all work.
    """

    def __init__(self, optimizer: Optimizer, states: States) -> None:
        self._weights, self._states = weights_of(optimizer), states
        self._swapped: list[tuple[Tensor, Tensor]] = []
        self._grads: list[tuple[Tensor, Tensor | None]] = []
        self._shown: list[tuple[Tensor, Any, int]] = []

    def show(
        self, multiplier: Tensor, scale: Tensor | None, only: Iterable[Tensor] | None = None
    ) -> None:
        """`scale`: what the gradients carry. With `only`, the others appear to have none."""
        chosen = set(self._weights if only is None else only)
        factor = None if multiplier == 1 else multiplier
        graphs: list[tuple[Tensor, Tensor, Tensor]] = []
        shown = [weight for weight in self._weights if weight in chosen]
        for weight in shown:
            if weight.requires_grad:
                self._states[weight].ensure_master()
        masters = read_masters(self._states[weight] for weight in shown)
        trues = _true_gradients(shown, factor)
        for weight in self._weights:
            leaf, grad = weight, weight.grad if weight in chosen else None
            true = trues.pop(weight, None)
            if self._states[weight] in masters:
                leaf = masters.pop(self._states[weight])
                leaf.grad = true
                internals.swap_contents(weight, leaf)
                self._swapped.append((weight, leaf))
            else:
                self._grads.append((weight, weight.grad))
                weight.grad = None if true is None else true.to(weight.grad_dtype or true.dtype)
            if grad is not None:
                graphs.append((weight, leaf, grad))
        if any(grad.requires_grad for _, _, grad in graphs):
            weights, leaves, grads = zip(*graphs, strict=True)
            with torch.enable_grad():
                linked = _Curvature.apply((leaves, grads, scale), *weights)
            for weight, grad in zip(weights, linked, strict=True):
                weight.grad = grad
        self._shown = [(w, w.grad, internals.version(w.grad)) for w, _, _ in graphs]  # type: ignore[arg-type]

    def were_edited(self) -> bool:
        """Whether the optimizer has edited or replaced the gradients that it was shown."""
        return any(
            w.grad is not None and (w.grad is not grad or internals.version(w.grad) != version)
            for w, grad, version in self._shown
        )

    def were_cleared(self) -> bool:
        """Whether the optimizer has called `zero_grad` on what it was shown."""
        return not any(w.grad is not None and w.grad.to_dense().any() for w in self._weights)

    def hide(self, *, keep: bool) -> None:
        self._shown = []
        while self._grads:
            weight, grad = self._grads.pop()
            weight.grad = grad
        stepped = {}
        while self._swapped:
            weight, master = self._swapped.pop()
            internals.swap_contents(weight, master)
            stepped[self._states[weight]] = master
        if keep:
            write_masters(stepped)

    def __enter__(self) -> "SwappedMasters":
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self.hide(keep=kind is None)


def _true_gradients(weights: Iterable[Tensor], factor: Tensor | None) -> dict[Tensor, Tensor]:
    """`true_gradient` of each that has one. The plain ones share their launches."""
    found, rows = {}, []
    for weight in weights:
        if (grad := weight.grad) is None:
            continue
        plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_cpu
        if plain and (grad.dtype in HALF or (factor is not None and grad.dtype in CASTABLE)):
            found[weight] = torch.empty_like(grad, dtype=torch.float32)
            rows.append((grad.detach(), found[weight]))
        else:
            found[weight] = true_gradient(grad, factor)
    for grad, true in pieces(rows, written=[1]):
        true.copy_(grad)
        if factor is not None:
            times(true, factor, reuse=True)
    return found


class _Curvature(torch.autograd.Function):
    """Gives the true gradients a graph that leads to the masters, for second-order optimizers.

    The graph that `create_graph` left is of scaled gradients, and leads to the 16-bit weights.
    """

    @staticmethod
    def forward(ctx: Any, recorded: Any, *weights: Any) -> tuple[Tensor, ...]:
        ctx.recorded = recorded
        ctx.set_materialize_grads(False)
        return tuple(weight.grad.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves, grads, scale = ctx.recorded
        used = [(g, v) for g, v in zip(grads, vectors, strict=True) if v is not None]
        used = [(grad, vector) for grad, vector in used if grad.requires_grad]
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        # The product carries the loss scale too, and is larger than a gradient: it may overflow.
        for shrink in (1.0,) if scale is None else (1.0, 2.0**-4, 2.0**-8, 2.0**-12):
            outputs, slopes = [g for g, _ in used], [(v * shrink).to(g.dtype) for g, v in used]
            found: Any = [None] * len(leaves)
            if used:
                found = torch.autograd.grad(outputs, leaves, slopes, allow_unused=True, **options)
            if scale is None or all(each is None or each.isfinite().all() for each in found):
                break
        factor = torch.ones(()) if scale is None else inverse_of(scale * shrink)
        return None, *(each if each is None else times(each, factor) for each in found)


class FiniteWatch:
    """Notes the weights' norms before an update, to tell afterwards what it has done to them."""

    def __init__(self, weights: Iterable[Tensor], states: States, kernels: Kernels) -> None:
        self._weights = [w for w in weights if w.requires_grad and internals.has_own_memory(w)]
        self._states, self._kernels = states, kernels
        self._before = self._squares()

    def _squares(self) -> Tensor:
        values = [real_values(weight.detach()) for weight in self._weights]
        return self._kernels.sum_squares(values) if values else torch.zeros(0)

    def is_unchanged(self) -> bool:
        return torch.equal(self._before.nan_to_num(), self._squares().nan_to_num())

    def check(self, optimizer: Optimizer, later: Readings | None = None) -> None:
        """With `later`, the error comes from that, and the host does not wait."""
        ruined = self._before.isfinite() & ~self._squares().isfinite()
        if later is None:
            self._refuse(optimizer, ruined)
        else:
            later.add(ruined, partial(self._refuse, optimizer))

    def _refuse(self, optimizer: Optimizer, ruined: Tensor) -> None:
        if names := [self._states[w].name for w in compress(self._weights, ruined.tolist())]:
            raise FloatingPointError(
                f"The gradients were finite, but {type(optimizer).__name__} made weights of them "
                f"that are not, in {errors.listing(names, 3)}. Check its settings, such as eps and "
                "lr, and any gradients that it collects itself; then resume with run.load()."
            )


class StateWatch:
    """Notes an optimizer's state without copying it, to tell whether a failed step changed it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._keys = optimizer, set(optimizer.state)
        self._before = self._marks()

    def _marks(self) -> list[object]:
        tables = [self._optimizer.state.get(key) for key in self._keys]
        return [
            (key, id(value), internals.version(value) if isinstance(value, Tensor) else 0)
            for table in (*tables, *self._optimizer.param_groups)
            for key, value in (table.items() if isinstance(table, dict) else [(None, table)])
        ]

    def take_back(self) -> bool:
        """Remove new entries. Returns whether the state is then as it was."""
        for key in set(self._optimizer.state) - self._keys:
            del self._optimizer.state[key]
        return self._marks() == self._before


def moment_bytes(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """Bytes of state for each element, from a step of a copy on a small tensor."""
    kind: Any = next(k for k in type(optimizer).__mro__ if not k.__module__.startswith("halfstep."))
    if kind.__module__.split(".")[:2] != ["torch", "optim"]:
        return _LIKE_ADAM  # nobody else's code is run for a guess
    weight = torch.ones(32, 32, dtype=torch.float32, device="cpu")
    weight.grad = torch.ones_like(weight)
    settings = {key: copy.copy(value) for key, value in group.items() if key != "param_names"}
    settings.update(params=[weight], capturable=False, fused=None)
    probe = kind.__new__(kind)
    try:
        probe.__setstate__(
            {
                "defaults": dict(optimizer.defaults),
                "state": defaultdict(dict),
                "param_groups": [settings],
            }
        )
        probe.step()
    except (RuntimeError, TypeError, KeyError, AttributeError):  # it wants a closure, or the like
        return _LIKE_ADAM
    full = [tensor for tensor in tensors_in(probe.state[weight]) if tensor.ndim]
    return total_bytes(full) / weight.numel()
