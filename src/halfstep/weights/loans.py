"""Lend a weight to deferred logits, which must keep their values when it changes.

Whatever halfstep writes, it first recalls the loans, and those still alive get a copy. Other writes
give no notice, and through `.data` or NumPy leave no trace. So every read compares a checksum.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from halfstep import internals
from halfstep.devices.streams import Reading
from halfstep.kernels import checksums
from halfstep.kernels.layout import is_dense


@contextmanager
def _unobserved() -> Iterator[None]:
    with (
        internals.disable_function_modes(),
        internals.disable_dispatch_modes(),
        torch.inference_mode(False),
    ):
        yield


def _changed(name: str, aftermath: str = "") -> RuntimeError:
    return RuntimeError(
        f"Deferred logits were used after {name!r}, the weight that they are computed from, had "
        f"been edited in place or freed outside run.step() and load_state_dict().{aftermath} Use "
        "them before the edit, or take `logits.data` before it, which computes them, or prepare "
        "the model with Policy(defer_logits=False)."
    )


def can_lend(view: Tensor) -> bool:
    """Whether it has a checksum, and a copy of it has the same."""
    return is_dense(view) and view.storage_offset() * view.itemsize % 8 == 0


class Loan:
    """A dense weight as one forward pass saw it.

    Attributes:
        weight: The parameter's own memory, until the loan is recalled.
    """

    def __init__(self, weight: Tensor, name: str, unread: list[Reading]) -> None:
        self._name, self._unread = name, unread
        with _unobserved():
            self.weight = weight.detach()
            self._checksum = checksums.of_dense(self.weight)
        self._version, self._size = internals.version(weight), weight.untyped_storage().nbytes()

    def is_freed(self) -> bool:
        return self.weight.untyped_storage().nbytes() < self._size

    def take(self, copy: Tensor) -> None:
        """The checksum stays, since the weight may have been edited before it was copied."""
        was_written = internals.version(self.weight) != self._version
        self.weight, self._size = copy, copy.nbytes
        self._version = internals.version(copy) - was_written

    def check(self, input: Tensor) -> None:
        """Raise if the weight has changed.

        The host waits for a device only if it knows of a write. Otherwise the device fills the
        head's `input` with NaN, so that no wrong number is used, and the next loan raises.
        """
        if self.is_freed():
            raise _changed(self._name)
        with _unobserved():
            differs = checksums.of_dense(self.weight).ne(self._checksum).any()
            if not differs.is_cpu and internals.version(self.weight) == self._version:
                input.data.masked_fill_(differs, torch.nan)
                self._unread.append(Reading(differs))
            elif differs:
                raise _changed(self._name)


class Loans:
    """Those of one parameter. It keeps none alive."""

    def __init__(self) -> None:
        self._open: list[weakref.ref[Loan]] = []
        self._unread: list[Reading] = []  # of checks on a device

    def lend(self, view: Tensor, name: str) -> Loan:
        while self._unread and self._unread[0].has_arrived():
            if self._unread.pop(0).result():
                self._unread.clear()
                raise _changed(name, " On a GPU this is found out late: they were all NaN.")
        loan = Loan(view, name, self._unread)
        self._open = [*(each for each in self._open if each() is not None), weakref.ref(loan)]
        return loan

    def recall(self) -> None:
        """Give the borrowers that are alive one copy to share."""
        if not self._open:
            return
        copies: dict[object, Tensor] = {}
        with _unobserved():
            for loan in filter(None, (each() for each in self._open)):
                if not loan.is_freed():
                    view = loan.weight
                    place = view.storage_offset(), view.shape, view.stride()
                    if (key := (internals.storage_id(view), place)) not in copies:
                        copies[key] = view.clone()
                    loan.take(copies[key])
        self._open = []
