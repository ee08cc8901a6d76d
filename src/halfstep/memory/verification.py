"""Replay a new sequence of operations while its results are still here, and compare the two.

The last values go first, and each is freed once it has passed. So an operation runs again beside
what its forward pass had beside it, and not beside all that the region has saved since.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import UntypedStorage

from halfstep import internals
from halfstep.memory import storages
from halfstep.memory.program import Program
from halfstep.memory.schedule import Schedule, Values, storage_of
from halfstep.memory.storages import Resident

_ROUNDS = 16  # at most, since each makes again what it needs and nobody has saved

# Is shown what is alive after each operation, and the bytes that its kernel has held beside that.
Count = Callable[[Iterable[UntypedStorage], int], None]


class Verification:
    """Of one call of a region.

    Attributes:
        differing: The values that came out otherwise.
        has_met_zeros: Whether any result was all zeros.
    """

    def __init__(self, program: Program, held: dict[int, Resident], count: Count | None) -> None:
        self._program, self._held, self._count = program, held, count
        self.differing: set[int] = set()
        self.has_met_zeros = False
        self._blamed: dict[int, str] = {}  # by the operation

    def passing(self, sizes: dict[int, int]) -> Iterator[int]:
        """Those of these values that are replayed to the bit. Each may then leave `held`."""
        for values in self._rounds(sizes):
            self._replay(values)
            yield from values - self.differing

    def warn(self, region: str) -> None:
        """Of the first operation that differed, if any did."""
        if self._blamed:
            warnings.warn(
                f"Replaying {region} differs from its forward pass at "
                f"{self._blamed[min(self._blamed)]}: an operation is not deterministic, or memory "
                "is written outside PyTorch. The tensors affected are kept, so gradients are right "
                "and less memory is saved.",
                stacklevel=1,
            )

    def _rounds(self, sizes: dict[int, int]) -> Iterator[set[int]]:
        """Of about equal bytes. An operation's results stay together."""
        producers, share = self._program.producers, sum(sizes.values()) / _ROUNDS
        values: set[int] = set()
        size = producer = 0
        for value in sorted(sizes, key=producers.__getitem__, reverse=True):
            if size > share and producers[value] != producer:
                yield values
                values, size = set(), 0
            values.add(value)
            size, producer = size + sizes[value], producers[value]
        yield values

    def _replay(self, values: set[int]) -> None:
        def inspect(index: int, alive: Values, scratch: int) -> None:
            if self._count is not None:
                self._count(map(storage_of, alive.values()), scratch)
            results = self._program.operations[index].results()
            if internals.faking_mode() is None:  # a plan counts the replay's memory alone
                self._compare(index, values, alive)
            alive.update({value: held[value].storage for value in values.intersection(results)})

        held = self._held
        schedule = Schedule(self._program, values, held.keys() - values, keep=False)
        try:
            schedule.run(self._program, {v: held[v].storage for v in schedule.starts}, inspect)
        except torch.OutOfMemoryError:  # which says nothing of the operations
            raise
        except (RuntimeError, IndexError) as error:  # such as indices that NumPy had put right
            self.differing |= values
            self._blamed[-1] = repr(str(error).partition("\n")[0])

    def _compare(self, index: int, values: set[int], alive: Values) -> None:
        operation = self._program.operations[index]
        func, results = str(operation.func), operation.results()
        self.has_met_zeros |= any(storages.is_zero(storage_of(alive[v])) for v in results[:1])
        for value in values.intersection(results):
            if func == "aten.mkldnn_rnn_layer.default" and results.index(value) == 3:
                continue  # a workspace with unset bytes, so two runs cannot be compared
            if not storages.same_bytes(storage_of(alive[value]), self._held[value].storage):
                self.differing.add(value)
                if value == results[0]:  # later results may be workspaces with unset bytes
                    self._blamed[index] = func
