"""Follow the bytes that are alive through one forward and backward pass.

Forward is watched by a dispatch mode. Backward is watched by hooks on its nodes, because under a
dispatch mode torch switches to other gradient formulas, and the bits would change.
"""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.memory import storages
from halfstep.memory.program import flatten
from halfstep.weights import fp32_sums

# Backward nodes that are one kernel with no scratch space to speak of.
_LEAN_NODES = (
    *("Add", "Sub", "Mul", "Gelu", "Relu", "Silu", "Tanh", "Sigmoid", "Threshold", "ToCopy"),
    *("Softmax", "LogSoftmax", "NllLoss", "NativeLayerNorm", "NativeBatchNorm", "Embedding"),
    *("View", "UnsafeView", "Reshape", "T", "Transpose", "Permute", "Slice", "Select", "Clone"),
)
_PRODUCT_NODES = ("Mm", "Addmm", "Bmm")


class Meter(internals.TorchDispatchMode):
    """Keeps two peaks for each stretch between marks: with this pass's gradients, and without."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, resident: Iterable[Tensor]) -> None:
        super().__init__()
        self.with_gradients, self.without_gradients = [0], [0]
        self.live = self.gradients = 0
        self._device = device
        self._resident = {id(t.untyped_storage()) for t in resident if storages.has_storage(t)}
        self._tracked: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = self.track_all(flatten(result))
        # oneDNN and cuDNN convert a convolution's operands to layouts of their own.
        self.sample(made + _bytes(args[:2]) if "convolution" in str(func) else 0)
        return result

    def mark(self) -> int:
        """Start a new stretch, and return its number."""
        self.with_gradients.append(0)
        self.without_gradients.append(0)
        self.sample()
        return len(self.with_gradients) - 1

    def sample(self, scratch: int = 0) -> None:
        now = self.live + scratch
        self.without_gradients[-1] = max(self.without_gradients[-1], now)
        self.with_gradients[-1] = max(self.with_gradients[-1], now + self.gradients)

    def track(self, storage: UntypedStorage) -> int:
        """Count it for as long as it lives. Returns its size, if it is new."""
        key = id(storage)
        if key in self._tracked or key in self._resident or storage.device != self._device:
            return 0
        size = storage.nbytes()
        self._tracked[key] = (weakref.ref(storage, partial(_freed, weakref.ref(self), key)), size)
        self.live += size
        return size

    def track_all(self, values: Iterable[Any]) -> int:
        tensors = (v for v in values if isinstance(v, Tensor) and storages.has_storage(v))
        return sum(self.track(tensor.untyped_storage()) for tensor in tensors)

    def untrack(self, key: int) -> None:
        self.live -= self._tracked.pop(key, (None, 0))[1]

    def watch_backward(self, loss: Tensor, hooks: ExitStack) -> None:
        for node in fp32_sums.graph_of(loss):
            self.track_all(internals.saved_by(node))  # the loss is computed outside the model
            if isinstance(node, internals.AccumulateGrad):
                hooks.enter_context(node.register_prehook(self._accumulate))  # type: ignore[attr-defined]
            else:
                kind = node.name().partition("Backward")[0]
                hooks.enter_context(node.register_hook(partial(self._after_node, kind)))
        self.sample()

    def _after_node(self, kind: str, made: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        with internals.disable_function_modes():
            self.track_all((*made, *given))
            if kind in _LEAN_NODES:
                self.sample()
            elif kind in _PRODUCT_NODES:  # operands that were widened or made contiguous
                self.sample(_bytes(made))
            elif kind == "Convolution":
                self.sample(_bytes(made) + _bytes(given))
            else:
                self.sample(max(_bytes(made), _bytes(given)))

    def _accumulate(self, grads: tuple[Any, ...]) -> None:
        with internals.disable_function_modes():
            if grads[0] is not None and storages.has_storage(grads[0]):
                self.track_all(grads)
                self.sample()
                if not _is_shared(grads[0]):
                    self.untrack(id(grads[0].untyped_storage()))
                self.gradients += _bytes(grads) if grads[0].device == self._device else 0


def _is_shared(grad: Tensor) -> bool:
    """Whether it is a part or a broadcast of a tensor that lives on as something else."""
    return _bytes([grad]) != grad.untyped_storage().nbytes()


def _freed(meter: "weakref.ref[Meter]", key: int, _: object) -> None:
    if (alive := meter()) is not None:
        alive.untrack(key)


def _bytes(values: Iterable[Any]) -> int:
    tensors = (v for v in values if isinstance(v, Tensor) and storages.has_storage(v))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
