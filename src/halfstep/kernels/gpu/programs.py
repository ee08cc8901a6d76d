"""The kernels. One launch serves a whole table of tensors, and one program a chunk of one tensor.

A table is int64: a row of `width` for each tensor, and then the rule's numbers as fp64. A rule
comes as instructions, which `_run` unrolls while the kernel is compiled.
"""

import triton
import triton.language as tl

from halfstep.kernels.gpu import formats, moments
from halfstep.kernels.gpu.formats import FP32, as_bits, as_float, pointer
from halfstep.kernels.gpu.moments import GROUP

# For a sum, WEIGHT is the index of the result. The rule's scalars follow the moments' addresses.
FIRST_CHUNK, SIZE, GRAD, WEIGHT, EXTRA, STEP, SEED, MOMENTS = map(tl.constexpr, range(8))
SUM_WIDTH = tl.constexpr(4)
TILE, CHUNK = tl.constexpr(1024), tl.constexpr(8192)
ROWS_AT_ONCE = tl.constexpr(128)

# Or Triton would compile again for a count of 1, and for a multiple of 16.
_kernel = triton.jit(do_not_specialize=["rows"])


@triton.jit
def _find_chunk(
    table: tl.tensor, rows: tl.tensor, width: tl.constexpr, aligned: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's row, the index of its first element, and how many it has."""
    chunk = tl.program_id(0)
    low = chunk * 0
    high = low + rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * width + FIRST_CHUNK) <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * width
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK
    count = tl.minimum(tl.load(row + SIZE) - start, CHUNK).to(tl.int32)
    if aligned:
        count = tl.multiple_of(count, 16)
    return row, start, count


@_kernel
def sum_chunks(
    table: tl.tensor, rows: tl.tensor, partial: tl.tensor, kind: tl.constexpr, aligned: tl.constexpr
) -> None:
    row, start, count = _find_chunk(table, rows, SUM_WIDTH, aligned)
    within = tl.arange(0, CHUNK)
    values = formats.load(row + GRAD, start + within, within < count, kind, aligned).to(tl.float64)
    tl.store(partial + tl.program_id(0), tl.sum(values * values))


@triton.jit
def sum_rows(table: tl.tensor, partial: tl.tensor, sums: tl.tensor) -> None:
    """In a fixed order: atomic additions would not repeat."""
    row = table + tl.program_id(0) * SUM_WIDTH
    first = tl.load(row + FIRST_CHUNK)
    stop = first + (tl.load(row + SIZE) + CHUNK - 1) // CHUNK
    total = tl.zeros((TILE,), tl.float64)
    while first < stop:
        at = first + tl.arange(0, TILE)
        total += tl.load(partial + at, at < stop, 0)
        first += TILE
    tl.store(sums + tl.load(row + WEIGHT), tl.sum(total))


@_kernel
def prepare_rows(
    table: tl.tensor, rows: tl.tensor, applied: tl.tensor,
    program: tl.constexpr, results: tl.constexpr, width: tl.constexpr, counted: tl.constexpr,
) -> None:  # fmt: skip
    """Advance each step count, and note in its row the rule's scalars and the noise's key.

    GPUs are slow at fp64, so the update itself does none.
    """
    index = tl.program_id(0) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    row, wanted = table + index * width, index < tl.where(tl.load(applied) != 0, rows, 0)
    step = tl.zeros((ROWS_AT_ONCE,), tl.float32)
    if counted:
        counts = tl.load(row + STEP, wanted, 0).to(tl.pointer_type(tl.float32))
        step = tl.load(counts, wanted, 0) + 1
        tl.store(counts, step, wanted)
    key = moments.mix(moments.mix(step.to(tl.int32)) + tl.load(row + SEED, wanted, 0).to(tl.int32))
    tl.store(row + SEED, key.to(tl.int64), wanted)
    values = _run(program, (step.to(tl.float64),), table + rows * width)
    for k in tl.static_range(len(results)):
        scalar = as_bits(values[results[k]].to(tl.float32)).to(tl.int64)
        tl.store(row + (width - len(results) + k), scalar, wanted)


@triton.jit
def _run(program: tl.constexpr, values: tl.tuple, cells: tl.tensor) -> tl.tuple:
    """Each instruction adds a value. Its operands are earlier values, or a place in `cells`."""
    for i in tl.static_range(len(program)):
        values = values + (_instruction(program[i], values, cells),)  # noqa: RUF005
    return values


@triton.jit
def _instruction(code: tl.constexpr, values: tl.tuple, cells: tl.tensor) -> tl.tensor:
    if code[0] == "number":
        result = tl.load(cells + code[1]).to(tl.float64, bitcast=True)
    elif code[0] == "scalar":
        result = as_float(tl.load(cells + code[1]).to(tl.int32))
    else:
        a, b = values[code[1]], values[code[len(code) - 1]]
        if code[0] == "add":
            result = a + b
        elif code[0] == "sub":
            result = a - b
        elif code[0] == "mul":
            result = a * b
        elif code[0] == "truediv":  # in fp32, Triton's `/` and `sqrt` are approximate
            result = tl.div_rn(a, b) if a.dtype == tl.float32 else a / b
        elif code[0] == "sqrt":
            result = tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
        elif code[0] == "lt":
            result = a < b
        elif code[0] == "gt":
            result = a > b
        elif code[0] == "power":
            result = _power(a, b.to(tl.int32))
        else:
            result = tl.where(a, values[code[2]], b)
    return result


@triton.jit
def _power(base: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    result = tl.full(exponents.shape, 1, tl.float64)
    for bit in tl.static_range(31):
        result = tl.where((exponents >> bit & 1) != 0, result * base, result)
        base = base * base
    return result


@_kernel
def update(
    table: tl.tensor, rows: tl.tensor, multiplier: tl.tensor, applied: tl.tensor,
    program: tl.constexpr, results: tl.constexpr, width: tl.constexpr,
    weight_kind: tl.constexpr, grad_kind: tl.constexpr, codecs: tl.constexpr, aligned: tl.constexpr,
) -> None:  # fmt: skip
    """`results` are the new master and moments. `codecs` names them if they are compact."""
    row, start, count = _find_chunk(table, rows, width, aligned)
    count = tl.where(tl.load(applied) != 0, count, 0)
    compact: tl.constexpr = codecs is not None
    factor, cells = tl.load(multiplier), row + MOMENTS
    done = tl.program_id(0) * 0
    while done < count:
        local = done // GROUP + tl.arange(0, TILE // GROUP)
        within = local[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        at, inside = start + within, within < count
        group, used = start // GROUP + local, local * GROUP < count
        master = formats.read_master(
            row + WEIGHT, row + EXTRA, at, inside, weight_kind, compact, aligned
        )
        old: tl.tuple = (master, formats.load(row + GRAD, at, inside, grad_kind, aligned) * factor)
        if not compact:
            for k in tl.static_range(len(results) - 1):
                old = old + (formats.load(cells + k, at, inside, FP32, aligned),)  # noqa: RUF005
        elif codecs == "MEAN":
            old = old + (moments.read_means(cells, at, group, used, aligned),)  # noqa: RUF005
        elif codecs == "MEAN SQUARE":
            means = moments.read_means(cells, at, group, used, aligned)
            old = old + moments.read_squares(cells + 2, at, group, used, means, aligned)
        new = _run(program, old, row)
        noise = moments.mix(at.to(tl.int32) + tl.load(row + SEED).to(tl.int32))

        # Threads may hold copies of a group's scale: all must have read it before one writes it.
        tl.debug_barrier()
        master = new[results[0]]
        formats.write_master(
            row + WEIGHT, row + EXTRA, at, inside, master, noise, weight_kind, compact, aligned
        )
        if not compact:
            for k in tl.static_range(len(results) - 1):
                tl.store(pointer(cells + k, tl.float32, aligned) + at, new[results[k + 1]], inside)
        elif codecs != "":
            means = tl.where(inside, new[results[1]], 0.0)  # the rest of the last group is zero
            if codecs == "MEAN SQUARE":
                squares = tl.where(inside, new[results[2]], 0.0)
                means = moments.write_squares(
                    cells + 2, at, group, used, means, squares, noise, aligned
                )
            moments.write_means(cells, at, group, used, means, noise, aligned)
        done += TILE
