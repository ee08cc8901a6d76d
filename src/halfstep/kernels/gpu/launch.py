"""Turn tensors into tables of addresses on the device, and launch. The host never waits."""

import functools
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
from halfstep.kernels.layout import Slot, addresses, sum_table
from halfstep.kernels.rules import OPERATORS, Formula, Rule, Term, evaluate, trace

OPTIONS = {"enable_fp_fusion": False}  # a fused multiply-add would round unlike the other back ends


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET=1 was set when the kernels were defined."""
    return not isinstance(programs.update, triton.JITFunction)


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    dense, found = sum_table(tensors)
    kinds, all_rows = found[:, 0], np.column_stack([found[:, 1:], np.arange(len(found))])
    for index in np.flatnonzero(kinds < 0).tolist():
        sums[index] = reference.sum_squares([dense[index]])[0]
    launches = [
        ((kind, aligned), rows)
        for kind in sorted(set(kinds.tolist()) - {-1})
        for aligned, rows in _by_alignment(all_rows[(kinds == kind) & (found[:, 1] > 0)], [0, 1])
    ]
    with _launching_on(device):
        for variant, rows in launches:
            table, chunks = _table(rows, programs.SUM_WIDTH.value, device)
            partial = sums.new_empty(chunks)
            programs.sum_chunks[(chunks,)](table, len(rows), partial, *variant, num_warps=8)
            programs.sum_rows[(len(rows),)](table, partial, sums)
    return sums


def update(rule: Rule, slots: Sequence[Slot], multiplier: Tensor, applied: Tensor) -> None:
    formula, numbers = trace(rule)
    dense, (all_rows, by_dtypes), scattered = addresses(slots)
    columns = [0, 1, 2, 3, *range(6, all_rows.shape[-1])]  # all but the step and the seed
    launches = [
        ([KINDS[dtype] for dtype in key], aligned, rows)
        for key, places in by_dtypes.items()
        for aligned, rows in _by_alignment(all_rows[places], columns)
    ]
    with _launching_on(applied.device):
        for dtypes, aligned, rows in launches:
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


def _by_alignment(rows: np.ndarray, columns: list[int]) -> list[tuple[bool, np.ndarray]]:
    """Those whose sizes and addresses, in `columns`, are all multiples of 16, and the others."""
    aligned = np.bitwise_or.reduce(rows[:, columns], axis=1) % 16 == 0
    return [(kind, rows[aligned == kind]) for kind in set(aligned.tolist())]


def _table(
    rows: np.ndarray, width: int, device: torch.device, numbers: Sequence[float] = ()
) -> tuple[Tensor, int]:
    """Of rows that start at SIZE. Also returns the number of chunks."""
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
