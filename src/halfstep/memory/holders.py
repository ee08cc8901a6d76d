"""Ways to hold a storage from forward until backward."""

from typing import Protocol

from torch import Tensor, UntypedStorage

from halfstep import errors, internals
from halfstep.memory import storages


class Holder(Protocol):
    def load(self) -> UntypedStorage: ...


class Resident:
    """The storage itself. Autograd does not check hooked tensors for edits, so `witness` does."""

    __slots__ = ("nbytes", "region", "storage", "version", "weight", "witness")

    def __init__(self, storage: UntypedStorage, witness: Tensor | None = None) -> None:
        self.storage, self.witness = storage, witness  # a private copy needs no witness
        self.weight = False

    def seal(self, region: str) -> None:
        """From now on, edits are errors."""
        self.region, self.nbytes = region, self.storage.nbytes()
        if self.witness is not None:
            self.weight = storages.is_weight(self.witness)
            self.witness = self.witness.detach()  # its graph may come to hold us
            self.version = internals.version(self.witness)

    def load(self) -> UntypedStorage:
        witness = self.witness
        if witness is not None and (
            internals.version(witness) != self.version or self.storage.nbytes() != self.nbytes
        ):
            raise errors.edited(self.region, witness.shape)
        return self.storage
