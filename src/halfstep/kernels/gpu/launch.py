"""Turn tensors into tables of addresses on the device, and launch. The host never waits."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from halfstep.kernels import reference
from halfstep.kernels.formats import KINDS
from halfstep.kernels.gpu import programs
from halfstep.kernels.layout import Slot, addresses, is_dense
from halfstep.kernels.rules import OPERATORS, Formula, Rule, Term, evaluate, trace

OPTIONS = {"enable_fp_fusion": False}  # a fused multiply-add would round unlike the other back ends

Row = tuple[int, ...]  # from SIZE on


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET=1 was set when the kernels were defined."""
    return not isinstance(programs.update, triton.JITFunction)


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    dense = [tensor if is_dense(tensor) else tensor.contiguous() for tensor in tensors]
    launches: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for index, tensor in enumerate(dense):
        size, address = tensor.numel(), tensor.data_ptr()
        if tensor.dtype not in KINDS or (size and not address):  # a subclass may only wrap values
            sums[index] = reference.sum_squares([tensor])[0]
        elif size:
            launches[KINDS[tensor.dtype], _aligned(size, address)].append((size, address, index))
    with _launching_on(device):
        for variant, rows in launches.items():
            table, chunks = _table(rows, programs.SUM_WIDTH.value, device)
            partial = sums.new_empty(chunks)
            programs.sum_chunks[(chunks,)](table, len(rows), partial, *variant, num_warps=8)
            programs.sum_rows[(len(rows),)](table, partial, sums)
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    formula, numbers = trace(rule)
    dense, all_rows, scattered = addresses(slots)
    launches: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for slot, row in zip(dense, all_rows, strict=True):
        kinds = KINDS[slot.weight.dtype], KINDS[slot.grad.dtype]
        launches[*kinds, _aligned(*row[:4], *row[6:])].append(row)
    with _launching_on(applied.device):
        for (*dtypes, aligned), rows in launches.items():
            scalars, elements, width, codecs = translate(formula, dense[0].seed is not None)
            table, chunks = _table(rows, width, applied.device, numbers)
            blocks = triton.cdiv(len(rows), programs.ROWS_AT_ONCE.value)
            programs.prepare_rows[(blocks,)](
                table, len(rows), applied, *scalars, width, dense[0].step is not None, **OPTIONS
            )
            if chunks:
                constants = *elements, width, *dtypes, codecs, aligned
                programs.update[(chunks,)](
                    table, len(rows), multiplier, applied, *constants, **OPTIONS
                )
    # Lets autograd notice a graph that still needs the old weights.
    torch.autograd.graph.increment_version([slot.weight for slot in dense])
    reference.update(rule, scattered, multiplier, applied)


@functools.cache
def translate(formula: Formula, compact: bool) -> tuple[Any, Any, int, str | None]:
    """The programs for the scalars and the elements, the width of a row, and the codecs."""
    first_scalar = programs.MOMENTS.value + len(formula.moments) * (2 if compact else 1)

    def instructions(inputs: list[Term], wanted: Sequence[Term]) -> Any:
        program: list[tuple[Any, ...]] = []

        def add(name: str, *operands: int) -> int:
            program.append((name, *operands))
            return len(inputs) + len(program) - 1

        names = (*OPERATORS, "where", "sqrt", "power", "number")
        functions: dict[str, Any] = {name: functools.partial(add, name) for name in names}
        functions["scalar"] = lambda index: add("scalar", first_scalar + index)
        known = {term: place for place, term in enumerate(inputs)}
        results = tuple(evaluate(term, functions, known) for term in wanted)
        return tuple(program), results

    inputs = [("weight",), ("grad",), *(("moment", k) for k in range(len(formula.moments)))]
    return (
        instructions([("step",)], formula.scalars),
        instructions(inputs, (formula.weight, *formula.moments)),
        first_scalar + len(formula.scalars),
        " ".join(codec.name for codec in formula.codecs if codec) if compact else None,
    )


def _aligned(*sizes_and_addresses: int) -> bool:
    return functools.reduce(operator.or_, sizes_and_addresses) % 16 == 0


def _table(
    rows: list[Row], width: int, device: torch.device, numbers: Sequence[float] = ()
) -> tuple[Tensor, int]:
    """Also returns the number of chunks."""
    size = len(rows) * width
    # Torch reuses pinned memory only once the copy from it has finished.
    pinned = device.type == "cuda"
    host = torch.zeros(size + len(numbers), dtype=torch.int64, device="cpu", pin_memory=pinned)
    host.numpy()[size:].view(np.float64)[:] = numbers
    body = host.numpy()[:size].reshape(len(rows), width)
    body[:, 1 : 1 + len(rows[0])] = rows
    chunks = -(-body[:, programs.SIZE.value] // programs.CHUNK.value)
    body[:, programs.FIRST_CHUNK.value] = chunks.cumsum() - chunks
    return host.to(device, non_blocking=True), int(chunks.sum())


def _launching_on(device: torch.device) -> AbstractContextManager[Any]:
    # The interpreter computes with NumPy, which warns of what IEEE arithmetic does by design.
    return torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
