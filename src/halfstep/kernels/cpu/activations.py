"""The kernel of `kernels.activations`, with the same bits."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from halfstep.kernels import bounds
from halfstep.kernels.activations import tables
from halfstep.kernels.cpu.compiler import span_of
from halfstep.kernels.cpu.formats import Floats
from halfstep.kernels.cpu.loops import LANES, Array, loop, on_stack, sweep
from halfstep.kernels.cpu.threads import Plan, Worker
from halfstep.kernels.cpu.values import F32, I16, I64, Value, minimum
from halfstep.kernels.formats import KINDS
from halfstep.kernels.pages import in_huge_pages

_JOB, _STRETCH = 1 << 15, 256  # elements
_ROLE = "the input of an activation function"


def _stretches(worker: Worker) -> Iterator[tuple[Value, Value]]:
    """A loop over the start and the length of each that this thread takes."""
    size = worker.arguments[0]
    for job in worker.jobs():
        for start in loop(job * _JOB, minimum((job + 1) * _JOB, size), _STRETCH):
            yield start, minimum(size - start, _STRETCH)


def _look_up(into: Array, table: Array, keys: Array, count: Value) -> None:
    """One at a time: a gather instruction is no faster, and on many CPUs slower."""
    for first, unrolled in sweep(0, count, 8):
        for i in (first + step for step in range(unrolled)):
            into[i] = table[keys[i].to(I64, signed=False)]


def _activate(*given: Value) -> None:
    worker = Worker(*given)
    out, table, input = (Array(worker.addresses[i], I16) for i in range(3))
    for start, count in _stretches(worker):
        _look_up(out + start, table, input + start, count)


def _activate_back(kind: int, *given: Value) -> None:
    worker = Worker(*given)
    out, table, input, d_out = (worker.addresses[i] for i in range(4))
    slopes = on_stack(out, F32, _STRETCH)
    for start, count in _stretches(worker):
        _look_up(slopes, Array(table, F32), Array(input, I16) + start, count)
        for i, lanes in sweep(0, count, 2 * LANES):
            Floats(kind, out)[start + i] = Floats(kind, d_out)[start + i, lanes] * slopes[i, lanes]


@functools.lru_cache(maxsize=256)
def _plan(size: int, threads: int, body: Callable[..., None], *variant: int) -> Plan:
    return Plan(span_of(body, *variant), [size], -(-size // _JOB), 0, threads)


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    """The tensor's values, in the layout and the dtype of a dense one."""
    same = tensor.stride() == other.stride() and tensor.shape == other.shape
    return tensor if same and tensor.dtype is other.dtype else torch.empty_like(other).copy_(tensor)


def forward(input: Tensor, name: str) -> Tensor:
    """As `kernels.activations.forward`."""
    bounds.check_storages((input,), _ROLE)
    out = in_huge_pages(torch.empty_like(input))
    launch = _plan(out.numel(), torch.get_num_threads(), _activate)
    launch.run(out, tables(name, out.dtype)[0], _like(input, out))
    return out


def backward(d_out: Tensor, input: Tensor, name: str) -> Tensor:
    """As `kernels.activations.backward`."""
    bounds.check_incoming(d_out, _ROLE)
    bounds.check_storages((input,), _ROLE)
    out = in_huge_pages(torch.empty_like(input))
    launch = _plan(out.numel(), torch.get_num_threads(), _activate_back, KINDS[out.dtype])
    launch.run(out, tables(name, out.dtype)[1], _like(input, out), _like(d_out, out))
    return out
