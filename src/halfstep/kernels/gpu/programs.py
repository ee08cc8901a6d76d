"""The kernels. One launch serves a whole table of tensors, and one program a chunk of one tensor.

A table is int64: a header, and then a row for each tensor. The header holds `rules.settings` as
eight fp32, and then Adam's learning rate and betas as three fp64.
"""

import triton
import triton.language as tl

from halfstep.kernels.gpu import formats, packing, rules
from halfstep.kernels.gpu.formats import FP32, as_bits, as_float, pointer
from halfstep.kernels.gpu.packing import GROUP

HEADER, COLUMNS = tl.constexpr(8), tl.constexpr(14)
# The host fills a row up to MOMENTS + 4. For a sum, WEIGHT is the index of the result.
FIRST_CHUNK, SIZE, GRAD, WEIGHT, EXTRA, STEP, SEED, MOMENTS = map(tl.constexpr, range(8))
KEY, STEP_SIZE, CORRECTION = map(tl.constexpr, range(11, 14))

TILE, CHUNK = tl.constexpr(1024), tl.constexpr(8192)
ROWS_AT_ONCE = tl.constexpr(128)

# Or Triton would compile again for a count of 1, and for a multiple of 16.
_kernel = triton.jit(do_not_specialize=["rows"])


@triton.jit
def _find_chunk(table: tl.tensor, rows: tl.tensor, aligned: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, the index of its first element, and how many it has."""
    chunk = tl.program_id(0)
    low = chunk * 0
    high = low + rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + HEADER + middle * COLUMNS + FIRST_CHUNK) <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + HEADER + low * COLUMNS
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK
    count = tl.minimum(tl.load(row + SIZE) - start, CHUNK).to(tl.int32)
    if aligned:
        count = tl.multiple_of(count, 16)
    return row, start, count


@_kernel
def sum_chunks(
    table: tl.tensor, rows: tl.tensor, partial: tl.tensor, kind: tl.constexpr, aligned: tl.constexpr
) -> None:
    row, start, count = _find_chunk(table, rows, aligned)
    within = tl.arange(0, CHUNK)
    values = formats.load(row + GRAD, start + within, within < count, kind, aligned).to(tl.float64)
    tl.store(partial + tl.program_id(0), tl.sum(values * values))


@triton.jit
def sum_rows(table: tl.tensor, partial: tl.tensor, sums: tl.tensor) -> None:
    """In a fixed order: atomic additions would not repeat."""
    row = table + HEADER + tl.program_id(0) * COLUMNS
    first = tl.load(row + FIRST_CHUNK)
    stop = first + (tl.load(row + SIZE) + CHUNK - 1) // CHUNK
    total = tl.zeros((TILE,), tl.float64)
    while first < stop:
        at = first + tl.arange(0, TILE)
        total += tl.load(partial + at, at < stop, 0)
        first += TILE
    tl.store(sums + tl.load(row + WEIGHT), tl.sum(total))


@_kernel
def advance_steps(table: tl.tensor, rows: tl.tensor, applied: tl.tensor) -> None:
    """Also notes in each row what follows from its count, since GPUs are slow at fp64."""
    index = tl.program_id(0) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    row, wanted = table + HEADER + index * COLUMNS, index < tl.where(tl.load(applied) != 0, rows, 0)
    counts = tl.load(row + STEP, wanted, 0).to(tl.pointer_type(tl.float32))
    step = tl.load(counts, wanted, 0) + 1
    tl.store(counts, step, wanted)
    whole = step.to(tl.int32)
    key = packing.mix(packing.mix(whole) + tl.load(row + SEED, wanted, 0).to(tl.int32))
    tl.store(row + KEY, key.to(tl.int64), wanted)
    lr = tl.load(table + 4).to(tl.float64, bitcast=True)
    step_size = lr / (1 - _power(tl.load(table + 5).to(tl.float64, bitcast=True), whole))
    correction = 1 / tl.sqrt(1 - _power(tl.load(table + 6).to(tl.float64, bitcast=True), whole))
    tl.store(row + STEP_SIZE, as_bits(step_size.to(tl.float32)).to(tl.int64), wanted)
    tl.store(row + CORRECTION, as_bits(correction.to(tl.float32)).to(tl.int64), wanted)


@triton.jit
def _power(base: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    result = tl.full(exponents.shape, 1, tl.float64)
    for bit in tl.static_range(31):
        result = tl.where((exponents >> bit & 1) != 0, result * base, result)
        base = base * base
    return result


@_kernel
def update(
    table: tl.tensor,
    rows: tl.tensor,
    multiplier: tl.tensor,
    applied: tl.tensor,
    weight_kind: tl.constexpr,
    grad_kind: tl.constexpr,
    moments: tl.constexpr,
    compact: tl.constexpr,
    aligned: tl.constexpr,
) -> None:
    """SGD has one moment or none, Adam two, and three with amsgrad."""
    row, start, count = _find_chunk(table, rows, aligned)
    count = tl.where(tl.load(applied) != 0, count, 0)
    given, factor = table.to(tl.pointer_type(tl.float32)), tl.load(multiplier)
    done = tl.program_id(0) * 0
    while done < count:
        local = done // GROUP + tl.arange(0, TILE // GROUP)
        within = local[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        at, inside = start + within, within < count
        group, used = start // GROUP + local, local * GROUP < count
        master = formats.read_master(
            row + WEIGHT, row + EXTRA, at, inside, weight_kind, compact, aligned
        )
        grad = formats.load(row + GRAD, at, inside, grad_kind, aligned)
        grad = rules.penalised(given, master, grad, factor)
        noise = packing.mix(at.to(tl.int32) + tl.load(row + KEY).to(tl.int32))
        cells = row + MOMENTS

        if compact:
            if moments >= 1:
                mean = packing.read_means(cells, at, group, used, aligned)
            if moments == 2:
                mean, square = packing.read_squares(cells + 2, at, group, used, mean, aligned)
        else:
            if moments >= 1:
                mean = formats.load(cells, at, inside, FP32, aligned)
            if moments >= 2:
                square = formats.load(cells + 1, at, inside, FP32, aligned)

        if moments >= 2:
            mean, square = rules.adam_moments(given, grad, mean, square)
            largest = square
            if moments == 3:
                largest = formats.load(cells + 2, at, inside, FP32, aligned)
                largest = tl.where(largest > square, largest, square)
                tl.store(pointer(cells + 2, tl.float32, aligned) + at, largest, inside)
            step_size = as_float(tl.load(row + STEP_SIZE).to(tl.int32))
            correction = as_float(tl.load(row + CORRECTION).to(tl.int32))
            master = rules.adam_master(given, step_size, correction, master, mean, largest)
        else:
            if moments == 1:
                grad, mean = rules.sgd_momentum(given, grad, mean)
            master = rules.sgd_master(given, master, grad)

        # Threads may hold copies of a group's scale: all must have read it before one writes it.
        tl.debug_barrier()
        formats.write_master(
            row + WEIGHT, row + EXTRA, at, inside, master, noise, weight_kind, compact, aligned
        )
        if compact:
            if moments == 2:
                mean = packing.write_squares(
                    cells + 2, at, group, used, mean, square, noise, aligned
                )
            if moments >= 1:
                packing.write_means(cells, at, group, used, mean, noise, aligned)
        else:
            if moments >= 1:
                tl.store(pointer(cells, tl.float32, aligned) + at, mean, inside)
            if moments >= 2:
                tl.store(pointer(cells + 1, tl.float32, aligned) + at, square, inside)
        done += TILE
