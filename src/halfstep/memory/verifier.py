"""What a region has learnt about each sequence of operations that it runs, and the checks on it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.kernels import Kernels
from halfstep.memory.checks import Checks, Pair, checksum_on_device, mismatch
from halfstep.memory.program import Program
from halfstep.memory.schedule import Schedule, Values, storage_of
from halfstep.memory.storages import Resident
from halfstep.memory.verification import Count, Verification

_MOST_ANALYSES, _MOST_SCHEDULES = 256, 8
_WHILE_ZEROS_LAST = 256  # calls, by when a layer that starts at zero has had an update
_NEGLIGIBLE = 128  # times smaller than a region's largest tensor


def worth_freeing(sizes: dict[int, int]) -> set[int]:
    """Statistics and the like free nothing, and may take a whole operation to replay."""
    least = max(sizes.values(), default=0) // _NEGLIGIBLE
    return {value for value, size in sizes.items() if size >= least}


class Freed(NamedTuple):
    """What is left of a value that has passed its verification."""

    nbytes: int
    checksum: int | Tensor


class Watcher(Protocol):
    """Counts the memory of a pass."""

    def before_verifying(self) -> Count:
        """Make room for the replay of operations that are new to a region."""


class _User(Protocol):
    """A saved tensor."""

    def give_up(self) -> None: ...


class Analysis:
    """What holds for all calls that differ only in sizes, so that it is worked out once.

    Attributes:
        structure: A hash of what those calls have in common.
        differing: The saved values that a replay did not give to the bit.
        starts: What a replay of all the others starts from.
        wary: For so many more calls, every value gets a checksum and not just the last ones.
    """

    def __init__(self, structure: int, differing: set[int], starts: set[int], wary: int) -> None:
        self.structure, self.differing, self.starts = structure, differing, starts
        self.wary = wary
        self._schedules: dict[frozenset[int], Schedule] = {}

    def schedule(self, program: Program, dropped: frozenset[int], held: Iterable[int]) -> Schedule:
        """For the values that are dropped, from which those that are held follow."""
        if (schedule := self._schedules.get(dropped)) is None:
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            schedule = self._schedules[dropped] = Schedule(program, dropped, set(held))
        return schedule


class Verifier:
    """Checks a region's replays: fully for each new sequence of operations, then by checksums."""

    def __init__(self) -> None:
        self.checks, self.has_met_a_device = Checks(), False
        self._analyses: dict[Hashable, Analysis] = {}

    def analysis(
        self,
        region: str,
        program: Program,
        held: dict[int, Resident],
        users: Mapping[int, Sequence[_User]],
        watcher: Watcher | None,
    ) -> tuple[Analysis, dict[int, Freed]]:
        """Of a call that has just ended, with the values that this has taken out of `held`.

        `users`: for each of those that may be dropped, the saved tensors that view it.
        """
        key = program.wiring(), tuple(program.producers), tuple(held), tuple(users)
        if (analysis := self._analyses.get(key)) is not None:
            if analysis.wary:
                analysis.wary -= 1
            return analysis, {}
        sizes = {value: held[value].nbytes for value in users}
        check = Verification(program, held, watcher.before_verifying() if watcher else None)
        large, freed = worth_freeing(sizes), {}
        for value in filter(large.__contains__, check.passing(sizes)):
            freed[value] = Freed(sizes[value], self.checksum(held.pop(value).storage))
            for saved in users[value]:
                saved.give_up()
        check.warn(region)
        rest = sizes.keys() - check.differing
        _, starts = program.needed(rest, held.keys() - rest)
        # Zeros can hide a fault from this replay, and from the last values of the next ones.
        wary = _WHILE_ZEROS_LAST if check.has_met_zeros else 0
        if len(self._analyses) >= _MOST_ANALYSES:
            del self._analyses[next(iter(self._analyses))]
        analysis = self._analyses[key] = Analysis(hash(key), check.differing, starts, wary)
        return analysis, freed

    @functools.cached_property
    def _checksum_on_cpu(self) -> Callable[[UntypedStorage], int]:
        return Kernels().checksum()

    def checksum(self, storage: UntypedStorage) -> int | Tensor:
        """A number on the CPU. On a device it is a tensor, and stays there."""
        if internals.faking_mode() is not None:  # there are no values
            return 0
        if storage.device.type == "cpu":
            return self._checksum_on_cpu(storage)
        self.has_met_a_device = True
        return checksum_on_device(storage)

    def compare(self, region: str, checksums: dict[int, int | Tensor], made: Values) -> None:
        """Raise if a value on the CPU differs. `checks` will tell of those on devices."""
        pairs = []
        for value, original in checksums.items():
            replayed = self.checksum(storage_of(made[value]))
            if isinstance(original, Tensor) and isinstance(replayed, Tensor):
                if original.shape != replayed.shape:  # the size depended on the data
                    raise mismatch(region)
                pairs.append(Pair(region, original, replayed))
            elif replayed != original:
                raise mismatch(region)
        if pairs:
            self.checks.add(pairs)
