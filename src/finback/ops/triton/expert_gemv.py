"""The GEMV kernel of routed experts with integer weights, on the int8 inputs of `int8.py`.

`gemm.py` defines members, jobs, blocks and bands. A program takes one block of jobs. Its warps form
*sets* that split K, and each set has two bands: the same one of gate and up, or two of down.

The order of the additions follows from K alone, so a job has the same bits in any step, on any GPU,
and on the CPU. Unit u of a row is added to the (u % 16)th of 16 sums, in ascending order. So every
fourth tile belongs to one *leaf*, whose four sums lie in the four threads of a row. A warp takes
one leaf or two. The leaves are then added in pairs, and after them the threads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from finback.ops.triton import int8
from finback.ops.triton.primitives import await_inputs, keep_order, stack
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import (
    decode_tiles,
    load_whole_tiles,
    member_start,
    prefetch_bands,
    spread_codec_tables,
)

THREADS = tl.constexpr(256)


class GemvShape(NamedTuple):
    """A matrix's size and how a program divides it, which the kernel takes as a constant."""

    tiles: int  # of a member
    k_tiles: int
    leaves: int  # of a warp
    unroll: int  # iterations of the K loop, each of four tiles


@triton.jit
def _leaf_tile(start, leaf: tl.constexpr, SHAPE: tl.constexpr):
    """Returns each warp's tile of a leaf among the four from `start` on, and whether it exists.

    The tile's place along K comes as two terms, of which the second is the same in all threads.
    """
    own = tl.arange(0, THREADS) // 32 * SHAPE.leaves % 4 + leaf
    if SHAPE.k_tiles % 4 == 0:
        return own.to(tl.uint32), start, True
    else:  # surplus warps repeat the last tile
        return tl.minimum(start + own, SHAPE.k_tiles - 1), 0, start + own < SHAPE.k_tiles


@triton.jit
def _load_weights(
    matrices,
    first,
    start,
    leaf: tl.constexpr,
    SHAPE: tl.constexpr,
    CODEC: tl.constexpr,
    OTHER: tl.constexpr,
    PTX: tl.constexpr,
):
    """Loads each warp's tile of both bands. With one matrix, the second band is the next one."""
    own, skip, _ = _leaf_tile(start, leaf, SHAPE)
    tile, thread = first + own, tl.arange(0, THREADS) % 32
    NEXT: tl.constexpr = SHAPE.k_tiles if len(matrices) == 1 else 0
    return (
        load_whole_tiles(matrices[0], tile, skip, thread, SHAPE.tiles, CODEC, PTX),
        load_whole_tiles(
            matrices[len(matrices) - 1], tile, skip + NEXT, thread, SHAPE.tiles, OTHER, PTX
        ),
    )


@triton.jit
def _multiply(
    matrices,
    first,
    tables,
    loaded,
    rows,
    COUNT: tl.constexpr,
    SHAPE: tl.constexpr,
    CODEC: tl.constexpr,
    OTHER: tl.constexpr,
    PTX: tl.constexpr,
):
    """Runs the K loop for the first COUNT jobs, whose inputs are at `rows`.

    `first` is each warp's first band's first tile, and `loaded` its first weights. Returns a sum of
    the warp's leaves for each of `rows`, each band and each half.
    """
    K_TILES: tl.constexpr = SHAPE.k_tiles
    LEAVES: tl.constexpr = SHAPE.leaves
    thread = tl.arange(0, THREADS) % 32
    zero, acc = tl.zeros(thread.shape, tl.float32), ()
    for _ in tl.static_range(LEAVES * 4 * COUNT):
        acc += (zero,)
    for start in tl.range(0, K_TILES, 4, loop_unroll_factor=SHAPE.unroll):
        updated = ()
        for leaf in tl.static_range(LEAVES):
            own, skip, present = _leaf_tile(start, leaf, SHAPE)
            unit, inputs, current = 4 * own + thread % 4, (), loaded
            for job in tl.static_range(COUNT):
                codes, header = rows[job] + 8 * unit, rows[job] + 32 * K_TILES + 2 * unit
                inputs += (int8.load_unit(codes + 32 * skip, header + 8 * skip, PTX),)
            following = (
                start if leaf + 1 < LEAVES else tl.minimum(start + 4, (K_TILES - 1) // 4 * 4)
            )
            loaded = _load_weights(
                matrices, first, following, (leaf + 1) % LEAVES, SHAPE, CODEC, OTHER, PTX
            )
            keep_order(PTX)
            for band in tl.static_range(2):
                units = decode_tiles(
                    current[band], own, thread, tables[band], OTHER if band else CODEC, PTX
                )
                for i in tl.static_range(2 * COUNT):
                    value = int8.product(units[i // COUNT], inputs[i % COUNT], PTX)
                    scale = tl.where(present, inputs[i % COUNT][1], 0.0)
                    updated += (tl.fma(value, scale, acc[len(updated)]),)
        acc = updated
    sums = ()
    for job in tl.static_range(len(rows)):
        for i in tl.static_range(job, job + 4 * COUNT, COUNT):
            if job >= COUNT:
                sums += (zero,)
            else:
                sums += (acc[i] if LEAVES == 1 else acc[i] + acc[4 * COUNT + i],)
    return sums


@triton.jit
def _totals(sums, SHAPE: tl.constexpr):
    """Adds each row's sums from `_multiply` -> f32 [jobs, sets of warps, 2 bands, 16 rows]."""
    JOBS: tl.constexpr = len(sums) // 4
    SPLIT: tl.constexpr = 4 // SHAPE.leaves
    SETS: tl.constexpr = THREADS // 32 // SPLIT
    # The axes are set, warp, g, t, job, band and half.
    parts = stack(sums).reshape(SETS, SPLIT, 8, 4, JOBS, 2, 2).permute(4, 0, 5, 6, 2, 3, 1)
    parts = parts.reshape(JOBS, SETS, 2, 16, 4 * SPLIT)
    for _ in tl.static_range(2 + SPLIT // 2):
        even, odd = parts.reshape(JOBS, SETS, 2, 16, parts.shape[4] // 2, 2).split()
        parts = even + odd
    return parts.reshape(JOBS, SETS, 2, 16)


@triton.jit
def expert_gemv_kernel(
    x,
    matrix,
    up_matrix,
    codebook,
    out,
    experts,
    slots,
    job_lists,
    weights,
    limit,
    SHAPE: tl.constexpr,
    JOBS_PER_INPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    CODEC: tl.constexpr,
    OTHER: tl.constexpr,
    JOBS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMV for the blocks of a `Dispatch`. The grid is (blocks, groups of rows).

    `x` holds quantised rows. With `up_matrix`, whose format is OTHER, `out` takes the SwiGLU's
    quantised rows. Without, OTHER is CODEC, and `out` takes [jobs, outputs] times `weights`.
    Each matrix's members are its STRIDE words apart. `slots` is None, or each expert's member.
    """
    K_TILES: tl.constexpr = SHAPE.k_tiles
    OUTPUTS: tl.constexpr = 16 * SHAPE.tiles // K_TILES
    SETS: tl.constexpr = THREADS // 128 * SHAPE.leaves
    BANDS: tl.constexpr = 2 * SETS if up_matrix is None else SETS
    # The sums and the tables together must stay within the 48 KiB that need no asking for.
    ROOM: tl.constexpr = 16384 // JOBS
    block, group, thread = tl.program_id(0), tl.program_id(1), tl.arange(0, THREADS)
    if job_lists is None:  # every block is used
        tables = spread_codec_tables(codebook, thread, CODEC, OTHER, ROOM, PTX)
    # The dispatch was complete before gate and up started, so down may read it at once.
    await_inputs(PDL and up_matrix is not None)
    member, jobs = tl.load(experts + block, volatile=True), ()
    for i in tl.static_range(JOBS):
        if job_lists is None:
            jobs += (tl.where(i == 0, block, -1),)
        else:
            jobs += (tl.load(job_lists + block * JOBS + i, volatile=True),)
    if slots is not None:
        member = tl.load(slots + member, mask=member >= 0, other=-1, volatile=True)
    if member < 0:
        await_inputs(PDL and up_matrix is None)
        return
    matrices = (member_start(matrix, member, STRIDE[0], PTX),)
    if up_matrix is not None:
        matrices += (member_start(up_matrix, member, STRIDE[1], PTX),)
    first = (group * BANDS + thread // (THREADS // SETS) * (BANDS // SETS)).to(tl.uint32) * K_TILES
    if up_matrix is not None:
        loaded = _load_weights(matrices, first, 0, 0, SHAPE, CODEC, OTHER, PTX)
    elif PDL:  # for gate and up this is slower, as it delays their first loads
        prefetch_bands(matrices[0], group * BANDS * K_TILES, BANDS * K_TILES, SHAPE.tiles, CODEC)
    if job_lists is not None:
        tables = spread_codec_tables(codebook, thread, CODEC, OTHER, ROOM, PTX)
    if up_matrix is None:
        await_inputs(PDL)
        loaded = _load_weights(matrices, first, 0, 0, SHAPE, CODEC, OTHER, PTX)
    job, rows = tl.full((JOBS,), -1, tl.int32), ()
    for i in tl.static_range(JOBS):
        job = tl.where(tl.arange(0, JOBS) == i, jobs[i], job)
        source = tl.where(jobs[i] < 0, jobs[0], jobs[i]) // JOBS_PER_INPUT  # padding repeats a job
        rows += (member_start(x, source, int8.row_words(128 * K_TILES), PTX),)
    if up_matrix is None:
        weight = tl.load(weights + job, mask=job >= 0, other=0.0)
    tables = await_table(tables[0]), await_table(tables[1])

    if job_lists is None:
        sums = _multiply(matrices, first, tables, loaded, rows, 1, SHAPE, CODEC, OTHER, PTX)
    elif jobs[JOBS // 2] < 0:
        sums = _multiply(matrices, first, tables, loaded, rows, JOBS // 2, SHAPE, CODEC, OTHER, PTX)
    else:
        sums = _multiply(matrices, first, tables, loaded, rows, JOBS, SHAPE, CODEC, OTHER, PTX)

    totals = _totals(sums, SHAPE)
    if up_matrix is None:
        output = group * 16 * BANDS + tl.arange(0, 16 * BANDS)
        place = out + job.to(tl.int64)[:, None] * OUTPUTS + output
        tl.store(place, totals.reshape(JOBS, 16 * BANDS) * weight[:, None], mask=job[:, None] >= 0)
    else:
        UNITS: tl.constexpr = SETS // 2
        gate, up = totals.permute(0, 1, 3, 2).reshape(JOBS * UNITS, 32, 2).split()
        job = tl.broadcast_to(job[:, None], (JOBS, UNITS)).reshape(JOBS * UNITS)
        row = out + job * int8.row_words(OUTPUTS)
        unit = group * UNITS + tl.arange(0, JOBS * UNITS) % UNITS
        int8.store_units(row, unit, int8.swiglu(gate, up, limit), job >= 0, OUTPUTS)
