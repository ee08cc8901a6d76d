"""At a region's end, sort what autograd saved into what can be replayed and what must stay."""

import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from halfstep.memory import storages
from halfstep.memory.holders import Resident
from halfstep.memory.operations import is_workspace
from halfstep.memory.program import SOURCE, Program
from halfstep.memory.saved import Replayer, Saved
from halfstep.memory.tape import Tape

_WORTH_A_COPY = 1 << 14  # bytes; buffers this small are copied, so later edits do no harm
_MOST_VERDICTS = 256


class Closed(NamedTuple):
    replayer: Replayer
    structure: int
    sizes: dict[int, int]  # of the values that can be dropped
    staying: list[Saved]
    seconds: list[float] | None


class Verdicts:
    """Which values replay faithfully, for each sequence of operations that a region has run."""

    def __init__(self) -> None:
        self._unfaithful: dict[int, frozenset[int]] = {}

    def unfaithful(
        self, region: str, structure: int, program: Program, held: dict[int, Resident], of: set[int]
    ) -> frozenset[int]:
        if structure not in self._unfaithful:
            if len(self._unfaithful) >= _MOST_VERDICTS:
                del self._unfaithful[next(iter(self._unfaithful))]
            self._unfaithful[structure] = _verify(region, program, held, of)
        return self._unfaithful[structure]


def close(
    region: str, tape: Tape, saved: Iterable[Saved], outputs: list[Tensor], verdicts: Verdicts
) -> Closed:
    program, held = tape.program, dict(tape.sources)
    # What the region returns stays alive anyway.
    returned = {id(tensor.untyped_storage()) for tensor in outputs if storages.is_plain(tensor)}
    users: dict[int, list[Saved]] = {}
    staying = []
    for each in saved:
        cell, each.cell = each.cell, None
        if cell is None or each.tensor is None or each.is_edited():
            continue
        # As without us, backward sees the storage as it is now, even after a write to `.data`.
        value, storage = cell.value, each.tensor.untyped_storage()
        if program.producers[value] == SOURCE or value in tape.blank or not storage.resizable():
            each.reason = "input" if cell.outside else "not replayable"
            staying.append(each)
            continue
        held.setdefault(value, Resident(storage, each.tensor))
        if id(storage) in returned or not storage.nbytes():
            each.reason = "returned"
            staying.append(each)
        else:
            users.setdefault(value, []).append(each)

    structure = hash((program.structure(), *users))
    unfaithful = verdicts.unfaithful(region, structure, program, held, set(users))
    for value in unfaithful:
        for each in users.pop(value):
            each.reason = "differed in verification"
            staying.append(each)

    replayer = Replayer(region, program)
    _, starts = program.needed(users, held.keys() - users.keys())
    for value in (*starts, *users):
        holder = held[value]
        if value in tape.state or (value in tape.sources and _is_small_buffer(holder)):
            holder = (
                Resident(storages.copy_of(holder.storage)) if holder.witness is not None else holder
            )
        holder.seal(region)
        replayer.holders[value] = holder
    for value, group in users.items():
        replayer.users[value] = [weakref.ref(each) for each in group]
        for each in group:
            each.replayer = replayer
    sizes = {value: held[value].storage.nbytes() for value in users}
    replayer.origins = sizes, tape.unreplayable, unfaithful
    return Closed(replayer, structure, sizes, staying, tape.seconds)


def _is_small_buffer(holder: Resident) -> bool:
    witness = holder.witness
    if witness is None or witness.requires_grad or storages.is_weight(witness):
        return False
    return holder.storage.nbytes() <= _WORTH_A_COPY


def _verify(
    region: str, program: Program, held: dict[int, Resident], values: set[int]
) -> frozenset[int]:
    """Replay while the originals are still here, and return the values that come out otherwise."""
    differing: set[int] = set()
    blamed = []

    def compare(index: int, alive: dict[int, UntypedStorage]) -> None:
        results = program.operations[index].results()
        for value in values.intersection(results):
            if is_workspace(program.operations[index].func, results.index(value)):
                continue
            if not storages.same_bytes(alive[value], held[value].storage):
                differing.add(value)
                if value == results[0]:  # later results may be workspaces with unset bytes
                    blamed.append(str(program.operations[index].func))
            alive[value] = held[value].storage

    order, starts = program.needed(values, held.keys() - values)
    try:
        program.replay(order, {value: held[value].storage for value in starts}, (), compare)
    except (RuntimeError, IndexError) as error:  # such as indices that NumPy had put right
        differing, blamed = values, [repr(str(error).partition("\n")[0])]
    if blamed:
        warnings.warn(
            f"Replaying {region} differs from its forward pass at {blamed[0]}: an operation is not "
            "deterministic, or memory is written outside PyTorch. The tensors affected are kept, "
            "so gradients are right and less memory is saved.",
            stacklevel=1,
        )
    return frozenset(differing)
