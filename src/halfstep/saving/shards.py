"""Pass sharded tensors through `torch.distributed.checkpoint`, a few at a time.

It would hold all that one call is given, and the fp32 form of a run's state is larger than the run.
"""

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.ranks.fsdp import ShardState
from halfstep.saving import files
from halfstep.weights.slices import SLICE

T = TypeVar("T")
Source = tuple[ShardState, Callable[[], Tensor]]  # whose it is, and what makes this rank's part

_BATCHES = 32  # each costs a file, or a round of communication


def batches(sizes: Mapping[T, int]) -> Iterator[list[T]]:
    limit, batch, held = max(sum(sizes.values()) // _BATCHES, SLICE), list[T](), 0
    for key, size in sizes.items():
        if batch and held + size > limit:
            yield batch
            batch, held = [], 0
        batch.append(key)
        held += size
    if batch:
        yield batch


def _dtype(state: ShardState, codes: Container[Tensor]) -> torch.dtype:
    """Quantised weights stay as they are: a cast would change the codes that read as NaN."""
    dtype = state.weight.dtype
    return dtype if state.parameter in codes else torch.promote_types(dtype, torch.float32)


def blank(state: ShardState, codes: Container[Tensor]) -> Tensor:
    """On the host. Only this one part passes through the device, where torch builds it."""
    return state.spread(torch.empty_like(state.weight, dtype=_dtype(state, codes))).cpu()


def write(
    folder: Path, sources: Mapping[str, Source], shown: files.PathLike, codes: Container[Tensor]
) -> None:
    dcp = _checkpoint()
    planner, writer = (
        dcp.DefaultSavePlanner(),
        dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
    )
    start_writing = writer.write_data

    def resolve(item: Any) -> Tensor:
        state, read = sources[item.index.fqn]
        return read().detach().to("cpu", _dtype(state, codes))

    def write_data(plan: Any, planner: Any) -> Any:
        sizes = {i: item.tensor_data.chunk.sizes.numel() for i, item in enumerate(plan.items)}
        place, results = plan.storage_data, []
        with files.saving_to(shown):  # here, as an error loses its cause on the way to other ranks
            for number, batch in enumerate(batches(sizes)):
                named = dataclasses.replace(
                    place, prefix=place.prefix + f"{number}_" * bool(number)
                )
                items = [plan.items[index] for index in batch]
                some = dataclasses.replace(plan, items=items, storage_data=named)
                results += start_writing(some, planner).wait()
        written: Any = torch.futures.Future()
        written.set_result(results)
        return written

    planner.resolve_data, writer.write_data = resolve, write_data
    forms = {  # they only tell torch where each part belongs
        key: state.spread(
            state.weight.new_zeros((), dtype=_dtype(state, codes)).expand(state.weight.shape)
        )
        for key, (state, _) in sources.items()
    }
    with _plain_errors():
        dcp.save(forms, storage_writer=writer, planner=planner)


def read(folder: Path, blanks: dict[str, Tensor]) -> None:
    with _plain_errors():
        _checkpoint().load(blanks, checkpoint_id=folder)


def _checkpoint() -> Any:
    import torch.distributed.checkpoint as dcp  # it takes a second

    return dcp


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Torch wraps the ranks' errors in one that `except Exception` does not even catch."""
    try:
        yield
    except _checkpoint().CheckpointException as error:
        failures = error.failures
        raise failures.get(dist.get_rank(), failures[min(failures)])[0] from error
