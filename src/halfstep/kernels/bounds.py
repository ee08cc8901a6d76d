"""Check that an address and strides stay within a tensor's memory, before a kernel uses them.

Torch keeps a tensor's shape when its storage is resized, and lets `.data` and an optimizer's state
be anything. Each question to a tensor takes about 0.1 µs, so the usual case asks as few as it can.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.kernels.layout import Slot

_MOST_KEPT = 64
_CURE = "Bring its storage back first: sharding and offloading free it between uses."


def check_storages(tensors: Iterable[Tensor | None], role: str) -> None:
    """Of tensors with any strides. `role` completes "the storage of ..."."""
    for tensor in tensors:
        if tensor is not None and (
            tensor.untyped_storage().nbytes() < tensor.nbytes
            or tensor.storage_offset()
            or not tensor.is_contiguous()
        ):
            _check_storage(tensor, role)


def check_incoming(grad: Tensor, role: str) -> None:
    """Has torch check it: autograd adds in place only to a storage that Python has never seen."""
    try:
        grad.as_strided(grad.shape, grad.stride())
    except RuntimeError:
        _check_storage(grad, role)
        raise


class SlotCheck:
    """Checks what `weights` has not made sure of while it filled the slots.

    A tensor is within its storage when it is made, and leaves it only if that is resized, which
    moves it. So slots that lie where they lay when they passed need no second look. Gradients are
    new at each step: `check_storages` is for them.
    """

    def __init__(self) -> None:
        self._passed: set[int] = set()

    def __call__(self, slots: Sequence[Slot], name_of: Callable[[Tensor], str]) -> None:
        seen: list[Any] = []
        for weight, extra, grad, moments, step, _ in slots:
            seen += (
                weight.data_ptr(),
                weight.is_contiguous() or weight.stride(),
                (weight.is_cpu and grad.is_cpu) or weight.device == grad.device,
                extra is None or extra.data_ptr(),
                step is None or step.data_ptr(),
                *map(Tensor.data_ptr, moments),
            )
        if (facts := hash(tuple(seen))) not in self._passed:
            for slot in slots:
                _check_slot(slot, name_of)
            _check_own_memory(slots, name_of)
            self._passed = {facts, *self._passed} if len(self._passed) < _MOST_KEPT else {facts}


def extent(storage: UntypedStorage) -> tuple[int, int]:
    """The address and the size of a storage that the CPU can read."""
    address, size = storage.data_ptr(), storage.nbytes()
    if storage.device.type != "cpu" or (size and not address):
        raise RuntimeError(f"A storage on {storage.device} has no memory that the CPU can read.")
    return address, size


def _label(weight: Tensor, name_of: Callable[[Tensor], str]) -> str:
    return repr(name) if (name := name_of(weight)) else f"a parameter of shape {list(weight.shape)}"


def _span(tensor: Tensor) -> int:
    """From its first element in memory to its last, inclusive."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum([(size - 1) * stride for size, stride in steps])


def _check_storage(tensor: Tensor, role: str) -> None:
    span = tensor.numel() if tensor.is_contiguous() else _span(tensor)
    needed, present = (tensor.storage_offset() + span) * tensor.itemsize, tensor.untyped_storage()
    if span and present.nbytes() < needed and internals.has_own_memory(tensor):
        raise RuntimeError(
            f"The storage of {role} has been freed or shrunk: a tensor of shape "
            f"{list(tensor.shape)} needs {needed} bytes, and has {present.nbytes()}. {_CURE}"
        )


def _check_slot(slot: Slot, name_of: Callable[[Tensor], str]) -> None:
    weight, extra, grad, moments, step, _ = slot
    label = _label(weight, name_of)
    check_storages([weight], label)
    check_storages([grad], f"the gradient of {label}")
    check_storages([extra, step, *moments], f"the master or the optimizer's state of {label}")
    if grad.shape != weight.shape or grad.device != weight.device:
        raise RuntimeError(
            f"The gradient of {label} is {list(grad.shape)} on {grad.device}, "
            f"but the weight is {list(weight.shape)} on {weight.device}. Do not assign to `.data` "
            "between backward and the step, or discard the gradient with zero_grad()."
        )
    if not weight.is_contiguous() and _overlaps_itself(weight):
        raise RuntimeError(
            f"Several elements of {label} share one place in memory, as after expand(), so it "
            "cannot be updated. Make the parameter from a clone()."
        )


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:  # the dimensions interleave, which only counting settles
            places = torch.arange(_span(tensor), device="cpu")
            return len(places.as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()
        reach += (size - 1) * stride
    return False


def _check_own_memory(slots: Sequence[Slot], name_of: Callable[[Tensor], str]) -> None:
    users = Counter(t.data_ptr() for s in slots for t in (*s.moments, s.step) if t is not None)
    for slot in slots:
        for tensor in (*slot.moments, slot.step):
            if tensor is None or tensor.is_meta or not tensor.numel():
                continue
            if not tensor.data_ptr() or users[tensor.data_ptr()] > 1:
                raise RuntimeError(
                    f"The optimizer's state for {_label(slot.weight, name_of)} has a tensor with "
                    "no memory of its own. Give each moment and step count a plain clone()."
                )
