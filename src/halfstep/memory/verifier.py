"""What a region has learnt about each sequence of operations that it runs, and the checks on it."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable

from torch import Tensor, UntypedStorage

from halfstep import internals
from halfstep.kernels import Kernels
from halfstep.memory import storages
from halfstep.memory.checks import Checks, Pair, checksum_on_device, mismatch
from halfstep.memory.program import Program
from halfstep.memory.schedule import Schedule, Values, storage_of
from halfstep.memory.storages import Resident

_MOST_ANALYSES, _MOST_SCHEDULES = 256, 8
_WHILE_ZEROS_LAST = 256  # calls, by when a layer that starts at zero has had an update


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
        self, region: str, program: Program, held: dict[int, Resident], saved: Iterable[int]
    ) -> Analysis:
        """Of a call that has just ended. `saved`: those among `held` that may be dropped."""
        key = program.wiring(), tuple(program.producers), tuple(held), tuple(saved)
        if (analysis := self._analyses.get(key)) is None:
            if len(self._analyses) >= _MOST_ANALYSES:
                del self._analyses[next(iter(self._analyses))]
            differing, met_zeros = _verify(region, program, held, set(saved))
            rest = set(saved) - differing
            _, starts = program.needed(rest, held.keys() - rest)
            # Zeros can hide a fault from this replay, and from the last values of the next ones.
            wary = _WHILE_ZEROS_LAST if met_zeros else 0
            analysis = self._analyses[key] = Analysis(hash(key), differing, starts, wary)
        elif analysis.wary:
            analysis.wary -= 1
        return analysis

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


def _verify(
    region: str, program: Program, held: dict[int, Resident], values: set[int]
) -> tuple[set[int], bool]:
    """Replay while the originals are still here.

    Returns the values that come out otherwise, and whether any result was all zeros.
    """
    differing: set[int] = set()
    blamed: list[str] = []
    zeros: list[bool] = []

    def compare(index: int, alive: Values) -> None:
        func, results = str(program.operations[index].func), program.operations[index].results()
        if internals.faking_mode() is not None:  # a plan counts the replay's memory alone
            alive.update({value: held[value].storage for value in values.intersection(results)})
            return
        zeros.extend(storages.is_zero(storage_of(alive[value])) for value in results[:1])
        for value in values.intersection(results):
            if func == "aten.mkldnn_rnn_layer.default" and results.index(value) == 3:
                continue  # a workspace with unset bytes, so two runs cannot be compared
            if not storages.same_bytes(storage_of(alive[value]), held[value].storage):
                differing.add(value)
                if value == results[0]:  # later results may be workspaces with unset bytes
                    blamed.append(func)
            alive[value] = held[value].storage

    schedule = Schedule(program, values, held.keys() - values, keep=False)
    try:
        schedule.run(program, {value: held[value].storage for value in schedule.starts}, compare)
    except (RuntimeError, IndexError) as error:  # such as indices that NumPy had put right
        differing, blamed = values, [repr(str(error).partition("\n")[0])]
    if blamed:
        warnings.warn(
            f"Replaying {region} differs from its forward pass at {blamed[0]}: an operation is not "
            "deterministic, or memory is written outside PyTorch. The tensors affected are kept, "
            "so gradients are right and less memory is saved.",
            stacklevel=1,
        )
    return differing, any(zeros)
