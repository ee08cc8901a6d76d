"""Send each tensor to the back end for its device."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from halfstep import devices, errors, internals
from halfstep.devices.late import moved_to
from halfstep.kernels import bounds, pieces, products, reference, self_test
from halfstep.kernels.layout import Slot
from halfstep.kernels.rules import Rule


class Backend(Protocol):
    """What a module must offer to serve a kind of device."""

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """One fp64 sum a tensor, whatever the thread count. Finite exactly if the tensor is."""

    def update(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        """Step on `grad * multiplier`, unless `applied` is false. Gradients are only read.

        The slots are all exact or all compact.
        """


class Kernels:
    """The back ends that `HALFSTEP_KERNELS` allows, as read when this object is made."""

    def __init__(self) -> None:
        self._forced = errors.forced("HALFSTEP_KERNELS", ("reference", "numba", "triton"))
        self.check = bounds.SlotCheck()

    def backend(self, device: torch.device) -> Backend:
        """The one that serves a device. Raises if the forced one cannot."""
        if self._forced == "numba" and device.type != "cpu":
            raise _cannot_run("numba", device, "it serves only the CPU")
        if self._forced != "reference" and devices.lacks_fp64(device):
            if self._forced == "triton":
                raise _cannot_run("triton", device, "it needs fp64")
            return reference
        if self._forced == "triton":
            if (obstacle := _triton_obstacle(device)) is not None:
                raise _cannot_run("triton", device, obstacle)
            return _triton()
        if self._forced is None and devices.has_triton(device):
            return _default_for_cuda(device)
        if self._forced == "reference" or device.type != "cpu":
            return reference
        return _numba()

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of dense, real tensors. The sums are where the first one's device keeps its fp64."""
        bounds.check_storages(tensors, "a gradient or a buffer")
        places = _by_device(tensors)
        if len(places) == 1:
            return self.backend(tensors[0].device).sum_squares(tensors)
        home = devices.home_of_fp64(tensors[0].device)
        sums: dict[int, Tensor] = {}
        for device, indices in places.items():
            found = self.backend(device).sum_squares([tensors[i] for i in indices])
            sums.update(zip(indices, found.to(home), strict=True))
        return torch.stack([sums[i] for i in range(len(tensors))])

    def temporaries(self, weights: Sequence[Tensor]) -> int:
        """The most bytes that updating these weights of one device holds beside their state."""
        if not weights or self.backend(device := weights[0].device) is not reference:
            return 0
        sizes = [weight.numel() for weight in weights]
        joined = min(sum(sizes), pieces.most_joined(sum(sizes), device))
        return reference.TEMPORARY_BYTES * max(joined, min(max(sizes), devices.piece(device)))

    def operation(self, name: str) -> Any:
        """The module that serves an operation, such as "linear", for tensors on the CPU."""
        return _operation(name, self._forced in (None, "numba"))

    def product(self, device: torch.device) -> products.Product:
        """For bf16 matrices. The choice of back end changes none of its bits."""
        if device.type != "cpu":
            return products.WIDE if devices.lacks_bf16(device) else products.NATIVE
        if torch.bfloat16 in products.native_dtypes():
            return products.NATIVE
        suits = internals.cpu_suits_our_kernels()
        return self.operation("products").product if suits else products.WIDE

    def checksum(self) -> Callable[[torch.UntypedStorage], int]:
        """For storages on the CPU. Values compare only within one function."""
        if self._forced in (None, "numba"):
            return _numba().checksum
        return reference.checksum

    def update(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        """As `Backend.update`, for slots on any devices."""
        bounds.check_storages([slot.grad for slot in slots], "a gradient")
        self.check(slots, lambda weight: "")
        rule.apply(self, slots, multiplier, applied)

    def launch(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        """One elementwise pass. The slots have passed `check`, their gradients `sum_squares`."""
        for device, indices in _by_device([slot.weight for slot in slots]).items():
            here = slots if len(indices) == len(slots) else [slots[i] for i in indices]
            near = [t if t.device == device else moved_to(device, t) for t in (multiplier, applied)]
            self.backend(device).update(rule, here, *near)


def _cannot_run(name: str, device: torch.device, obstacle: str) -> RuntimeError:
    return RuntimeError(
        f"HALFSTEP_KERNELS={name} cannot run on {device}: {obstacle}. Unset it, or choose what "
        "works: 'numba' on the CPU, 'triton' on CUDA (or on the CPU with TRITON_INTERPRET=1), "
        "'reference' anywhere."
    )


@functools.cache
def _numba() -> Any:
    try:
        return importlib.import_module("halfstep.kernels.cpu")
    except ImportError as error:
        raise ImportError(
            f"The CPU kernels need Numba, which did not load ({error}). Repair it with "
            "`pip install -U numba`, or set HALFSTEP_KERNELS=reference for slower ones."
        ) from error


@functools.cache
def _operation(name: str, compiled: bool) -> Any:
    package = _numba().__name__ if compiled else __package__
    return importlib.import_module(f"{package}.{name}")


def _triton() -> Any:
    return importlib.import_module("halfstep.kernels.gpu")


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    try:
        backend = _triton()
    except ImportError as error:
        return f"Triton did not load ({error}); `pip install triton` adds it"
    if backend.is_interpreted() and device.type != "cpu":
        return "with TRITON_INTERPRET=1 it serves only the CPU"
    if not backend.is_interpreted() and not devices.has_triton(device):
        return "it serves only CUDA"
    try:
        return self_test.fault(backend, device)
    except Exception as error:  # no C compiler, an old driver, an unknown GPU: each has its own
        return f"its trial run failed with {error!r}"


@functools.cache
def _default_for_cuda(device: torch.device) -> Backend:
    if (obstacle := _triton_obstacle(device)) is None:
        return _triton()
    errors.warn(
        f"halfstep cannot use its Triton back end on {device}: {obstacle}. It steps in plain torch "
        "instead, which is slower. HALFSTEP_KERNELS=reference chooses that without this warning."
    )
    return reference


def _by_device(tensors: Sequence[Tensor]) -> Mapping[torch.device, Sequence[int]]:
    if len(found := set(map(attrgetter("device"), tensors))) == 1:
        return {found.pop(): range(len(tensors))}
    places = defaultdict(list)
    for index, tensor in enumerate(tensors):
        places[tensor.device].append(index)
    return places
