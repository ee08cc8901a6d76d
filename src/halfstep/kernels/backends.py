"""Send each tensor to the back end for its device."""

import importlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from halfstep import errors
from halfstep.kernels import reference
from halfstep.kernels.interface import Backend, Rule, Slot


class Kernels:
    """The back ends that `HALFSTEP_KERNELS` allows, as read when this object is made."""

    def __init__(self) -> None:
        self._forced = errors.forced("HALFSTEP_KERNELS", ("reference", "numba"))

    def backend(self, device: torch.device) -> Backend:
        if self._forced == "numba" and device.type != "cpu":
            raise RuntimeError(
                f"HALFSTEP_KERNELS=numba serves only the CPU, but a tensor is on {device}. "
                "Unset it, or set it to 'reference'."
            )
        if self._forced == "reference" or device.type != "cpu":
            return reference
        try:
            return cast(Backend, importlib.import_module("halfstep.kernels.cpu"))
        except ImportError as error:
            raise ImportError(
                f"The CPU kernels need Numba, which did not load ({error}). Repair it with "
                "`pip install -U numba`, or set HALFSTEP_KERNELS=reference for a slower update."
            ) from error

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of dense, real tensors. The fp64 sums are on the first one's device."""
        places = _by_device(tensors)
        if len(places) == 1:
            return self.backend(tensors[0].device).sum_squares(tensors)
        home = tensors[0].device
        sums: dict[int, Tensor] = {}
        for device, indices in places.items():
            found = self.backend(device).sum_squares([tensors[i] for i in indices])
            sums.update(zip(indices, found.to(home), strict=True))
        return torch.stack([sums[i] for i in range(len(tensors))])

    def update(
        self, rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor
    ) -> None:
        for device, indices in _by_device([slot.weight for slot in slots]).items():
            self.backend(device).update(
                rule, [slots[i] for i in indices], multiplier.to(device), applied.to(device)
            )


def _by_device(tensors: Sequence[Tensor]) -> Mapping[torch.device, Sequence[int]]:
    if tensors and all([tensor.is_cpu for tensor in tensors]):  # noqa: C419 (a list is faster)
        return {tensors[0].device: range(len(tensors))}
    places = defaultdict(list)
    for index, tensor in enumerate(tensors):
        places[tensor.device].append(index)
    return places
