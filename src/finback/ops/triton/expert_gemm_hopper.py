"""Hopper's GEMM for routed experts with integer weights, on f16 inputs, in Gluon.

`gemm_kernel` is its portable twin, and `gemm.py` defines the terms. That kernel waits for each
product before it unpacks more weights, and multiplies whole blocks. This one converts each half
of a tile's K, a `k_half`, while the tensor cores still have the half before. It
multiplies only as many columns as its block's jobs need.

A program takes one block through some *rounds*, in each of which a warp has two bands: the same one
of gate and up, or two of down.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from finback.ops.triton.primitives import await_inputs, split_pair, stack
from finback.ops.triton.primitives_hopper import copy_async
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import (
    decode_tiles,
    dequantize,
    load_whole_tiles,
    member_start,
    prefetch_bodies,
    prefetch_headers,
    spread_codec_tables,
)

WARPS = 8
WIDTHS = gl.constexpr((8, 16, 32, 64, 96, 128))  # the numbers of columns that a block may take
# An asynchronous product takes as long for 8 columns as for 32, so narrow blocks do without.
MAX_SYNCHRONOUS = gl.constexpr(16)
AHEAD = gl.constexpr(4)  # tiles by which the prefetch of weights into L2 leads their use
TABLE_ROOM = gl.constexpr(8192)  # words of shared memory for copies of the lookup tables
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0]))  # of f16 [n, 128]
PROPAGATE = gl.constexpr(tl.PropagateNan.ALL)


class GemmShape(NamedTuple):
    """A matrix's size and a program's share of it, which the kernel takes as a constant."""

    bands: int  # of a member
    k_tiles: int  # an even number
    round_bands: int  # of each matrix in a round: 8 for gate and up, and 16 for down
    rounds: int
    jobs: int  # of a full block
    jobs_per_input: int
    buffers: int  # tiles of inputs in shared memory, a power of two
    fetched: int  # of those at a time, 1 or 2; the warps meet only then


@gluon.constexpr_function
def _part_columns(columns, part):
    """Returns the columns of one product. Gluon's shapes are powers of two, so 96 takes two."""
    return (64, 32)[part] if columns == 96 else columns


@gluon.constexpr_function
def _product_layout(columns):
    if columns <= MAX_SYNCHRONOUS:
        return gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, columns, 16])


@gluon.jit
def _offset(number, SHAPE: gl.constexpr):
    """Returns how far a warp's `number`th tile lies from its first. The last two repeat."""
    number = gl.minimum(number, SHAPE.rounds * SHAPE.k_tiles - 2).to(gl.uint32)
    return number // SHAPE.k_tiles * (SHAPE.round_bands * SHAPE.k_tiles) + number % SHAPE.k_tiles


@gluon.jit
def _load_weights(
    bands, number, ODD: gl.constexpr, SHAPE: gl.constexpr, CODEC: gl.constexpr, OTHER: gl.constexpr
):
    """Loads each warp's tile `number + ODD` of both its bands. `number` is even."""
    matrices, first, thread = bands
    skip, second = _offset(number, SHAPE), (SHAPE.round_bands - 8) * SHAPE.k_tiles
    TILES: gl.constexpr = SHAPE.bands * SHAPE.k_tiles
    return (
        load_whole_tiles(matrices[0], first + ODD, skip, thread, TILES, CODEC, True),
        load_whole_tiles(matrices[1], first + ODD, skip + second, thread, TILES, OTHER, True),
    )


@gluon.jit
def _prefetch_weights(bands, number, SHAPE: gl.constexpr, CODEC: gl.constexpr, OTHER: gl.constexpr):
    matrices, first, thread = bands
    skip, second = _offset(number, SHAPE), (SHAPE.round_bands - 8) * SHAPE.k_tiles
    prefetch_bodies(matrices[0], first, skip, thread, CODEC)
    prefetch_bodies(matrices[1], first, skip + second, thread, OTHER)


@gluon.jit
def _k_half_of(units, k_half: gl.constexpr, CODEC: gl.constexpr):
    """Dequantises one half of each warp's tile -> f16 [128, 64], in operand order."""
    upper = dequantize(units[0], CODEC, True)[8 * k_half : 8 * k_half + 8]
    lower = dequantize(units[1], CODEC, True)[8 * k_half : 8 * k_half + 8]
    # Without PTX the compiler sees that the halves are joined again, and copies nothing.
    values = split_pair(stack(upper + lower), False).reshape(8, 8, 4, 2, 8, 2)
    return values.permute(0, 3, 1, 4, 2, 5).reshape(128, 64)


@gluon.jit
def _open_inputs(x, job_list, COLUMNS: gl.constexpr, SHAPE: gl.constexpr):
    """Returns buffers for the tiles of COLUMNS jobs' inputs, their rows, and which are present."""
    BUFFERS: gl.constexpr = SHAPE.buffers
    buffers = gl.allocate_shared_memory(
        gl.float16, [BUFFERS, COLUMNS, 128], gl.NVMMASharedLayout(128, 16)
    )
    job = gl.load(job_list + gl.arange(0, COLUMNS, gl.SliceLayout(1, ROWS)))[:, None]
    row = x + (job // SHAPE.jobs_per_input).to(gl.int64) * (128 * SHAPE.k_tiles)
    return buffers, row + gl.arange(0, 128, gl.SliceLayout(0, ROWS))[None, :], job >= 0


@gluon.jit
def _fetch_inputs(inputs, number, SHAPE: gl.constexpr):
    """Starts to copy the inputs of the program's `number`th tile. Each round reads them again."""
    for part in gl.static_range(len(inputs)):
        buffers, rows, present = inputs[part]
        buffer = buffers.index(gl.cast(number & (SHAPE.buffers - 1), gl.int32))
        copy_async(buffer, rows + gl.cast(number, gl.uint32) % SHAPE.k_tiles * 128, present)
    async_copy.commit_group()


@gluon.jit
def _advance_inputs(inputs, number, SHAPE: gl.constexpr):
    """Refills the free buffers, and waits for the next tiles of inputs from the `number`th on.

    Products may still be reading the tile before those. Gluon puts a barrier before each copy, and
    another after the wait.
    """
    FETCHED: gl.constexpr = SHAPE.fetched
    for i in gl.static_range(FETCHED):
        _fetch_inputs(inputs, number + SHAPE.buffers - FETCHED - 1 + i, SHAPE)
    async_copy.wait_group(SHAPE.buffers - FETCHED - 1)


@gluon.jit
def _add_products(
    sums,
    held,
    values,
    inputs,
    number,
    k_half: gl.constexpr,
    ASYNC: gl.constexpr,
    SHAPE: gl.constexpr,
):
    """Starts to add one half's products to each part's sums, and waits for those before them.

    Returns the sums, and the operands that their products hold on to, as `held` were for the last.
    """
    added, operands = (), ()
    for part in gl.static_range(len(inputs)):
        left = gl.convert_layout(values, held[part].type.layout, assert_trivial=True)
        right = inputs[part][0].index(number & (SHAPE.buffers - 1))
        right = right.slice(64 * k_half, 64, 1).permute((1, 0))
        if ASYNC:
            added += (hopper.warpgroup_mma(left, right, sums[part], is_async=True),)
        else:
            right = right.load(gl.DotOperandLayout(1, sums[part].type.layout, 2))
            added += (hopper.mma_v2(left, right, sums[part]),)
        operands += (left,)
    if ASYNC:
        hopper.warpgroup_mma_wait(len(inputs), deps=held)
    return added, operands


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    """Returns a product's first sums, and a stand-in for the operand before its first."""
    LAYOUT: gl.constexpr = _product_layout(COLUMNS)
    sums = gl.zeros([128, COLUMNS], gl.float32, LAYOUT)
    held = gl.zeros([128, 64], gl.float16, gl.DotOperandLayout(0, LAYOUT, 2))
    return hopper.warpgroup_mma_init(sums) if COLUMNS > MAX_SYNCHRONOUS else sums, held


@gluon.jit
def _multiply(
    bands,
    tables,
    loaded,
    inputs,
    turn,
    COLUMNS: gl.constexpr,
    SHAPE: gl.constexpr,
    CODEC: gl.constexpr,
    OTHER: gl.constexpr,
):
    """Runs one round's K loop from its first weights, `loaded`.

    Returns the next round's first weights, and f32 [128, columns] for each band and part.
    """
    ASYNC: gl.constexpr = COLUMNS > MAX_SYNCHRONOUS
    _, first, thread = bands
    sums, held = (), ()
    for part in gl.static_range(len(inputs)):
        zeros, operand = _zeros(_part_columns(COLUMNS, part))
        sums += (zeros,)
        held += (operand,)
    acc = (sums, sums)
    for number in range(turn * SHAPE.k_tiles, (turn + 1) * SHAPE.k_tiles, 2):
        _prefetch_weights(bands, number + AHEAD, SHAPE, CODEC, OTHER)
        for odd in gl.static_range(2):
            current, updated = loaded, ()
            loaded = _load_weights(bands, number + 2 * odd, 1 - odd, SHAPE, CODEC, OTHER)
            for band in gl.static_range(2):
                sums = acc[band]
                units = decode_tiles(
                    current[band], first + odd, thread, tables[band], OTHER if band else CODEC, True
                )
                for k_half in gl.static_range(2):
                    values = _k_half_of(units, k_half, OTHER if band else CODEC)
                    if band == 0 and k_half == 0 and odd % SHAPE.fetched == 0:
                        _advance_inputs(inputs, number + odd, SHAPE)
                    sums, held = _add_products(
                        sums, held, values, inputs, number + odd, k_half, ASYNC, SHAPE
                    )
                updated += (sums,)
            acc = updated
    totals = acc[0] + acc[1]
    return loaded, hopper.warpgroup_mma_wait(0, deps=totals + held) if ASYNC else totals


@gluon.jit
def _store(out, values, job_list, weights, SHAPE: gl.constexpr):
    """Stores [jobs, 128] at `out` in each job's row, times its routing weight if that is given."""
    job = gl.load(job_list + gl.arange(0, values.shape[0], gl.SliceLayout(1, ROWS)))[:, None]
    column = gl.arange(0, 128, gl.SliceLayout(0, ROWS))[None, :]
    values = gl.convert_layout(values.to(out.dtype.element_ty), ROWS)
    if weights is not None:
        values *= gl.load(weights + job, mask=job >= 0, other=0.0)
    gl.store(out + job.to(gl.int64) * (16 * SHAPE.bands) + column, values, mask=job >= 0)


@gluon.jit
def _finish(out, first, second, job_list, weights, limit, SHAPE: gl.constexpr):
    """Stores two bands' sums, f32 [128, jobs]. With `weights`, they are a SwiGLU's gate and up."""
    if weights is None:
        _store(out, first.permute(1, 0), job_list, None, SHAPE)
        _store(out + 128, second.permute(1, 0), job_list, None, SHAPE)
    else:
        JOBS: gl.constexpr = first.shape[1]
        gate = gl.minimum(first, limit, propagate_nan=PROPAGATE)
        up = gl.maximum(second, -limit, propagate_nan=PROPAGATE)
        values = gl.fdiv(gate, 1 + gl.exp(-gate)) * gl.minimum(up, limit, propagate_nan=PROPAGATE)
        # They are one tile of the down projection's K, which it reads in operand order.
        values = values.reshape(4, 16, 2, JOBS).permute(3, 1, 0, 2).reshape(JOBS, 128)
        _store(out, values, job_list, weights, SHAPE)


@gluon.jit
def _run_rounds(
    x,
    bands,
    tables,
    loaded,
    out,
    job_list,
    weights,
    limit,
    COLUMNS: gl.constexpr,
    SHAPE: gl.constexpr,
    CODEC: gl.constexpr,
    OTHER: gl.constexpr,
):
    """Runs a program whose jobs fit in COLUMNS columns, as one or two *parts*."""
    PARTS: gl.constexpr = 2 if COLUMNS == 96 else 1
    inputs = ()
    for part in gl.static_range(PARTS):
        inputs += (_open_inputs(x, job_list + 64 * part, _part_columns(COLUMNS, part), SHAPE),)
    for number in gl.static_range(SHAPE.buffers - SHAPE.fetched - 1):
        _fetch_inputs(inputs, number, SHAPE)
    for turn in range(SHAPE.rounds):
        loaded, sums = _multiply(bands, tables, loaded, inputs, turn, COLUMNS, SHAPE, CODEC, OTHER)
        own = out + turn * (16 * SHAPE.round_bands)
        for part in gl.static_range(PARTS):
            _finish(
                own, sums[part], sums[PARTS + part], job_list + 64 * part, weights, limit, SHAPE
            )
    async_copy.wait_group(0)


@gluon.jit
def expert_gemm_kernel(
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
    SHAPE: gl.constexpr,
    STRIDE: gl.constexpr,
    CODEC: gl.constexpr,
    OTHER: gl.constexpr,
    PDL: gl.constexpr,
):
    """GEMM for the blocks of `routing.group_by_expert`. The grid is (blocks * programs for each,).

    Its arguments are those of `expert_gemv_kernel`, but `x` and the SwiGLU's `out` are f16 rows in
    operand order, and `weights` scale the SwiGLU's results and not the down projection's.
    """
    BANDS: gl.constexpr = SHAPE.round_bands * SHAPE.rounds
    TILES: gl.constexpr = SHAPE.bands * SHAPE.k_tiles
    thread = gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))
    block = gl.program_id(0) // (SHAPE.bands // BANDS)
    first_band = gl.program_id(0) % (SHAPE.bands // BANDS) * BANDS
    await_inputs(PDL)
    member = gl.load(experts + block)
    if slots is not None:
        member = gl.load(slots + member, mask=member >= 0, other=-1)
    if member < 0:
        return
    job_list, needed = job_lists + block * SHAPE.jobs, 0
    for choice in gl.static_range(len(WIDTHS)):
        if WIDTHS[choice] < SHAPE.jobs:
            needed += (gl.load(job_list + WIDTHS[choice]) >= 0).to(gl.int32)

    matrix = member_start(matrix, member, STRIDE[0], True)
    other = matrix if up_matrix is None else member_start(up_matrix, member, STRIDE[1], True)
    bands = (
        (matrix, other),
        (first_band + thread // 32).to(gl.uint32) * SHAPE.k_tiles,
        thread % 32,
    )
    loaded = _load_weights(bands, 0, 0, SHAPE, CODEC, OTHER)
    first = first_band * SHAPE.k_tiles
    prefetch_headers(matrix, first, BANDS * SHAPE.k_tiles, thread, TILES, CODEC)
    if up_matrix is not None:
        prefetch_headers(other, first, BANDS * SHAPE.k_tiles, thread, TILES, OTHER)
    for number in gl.static_range(0, AHEAD, 2):
        _prefetch_weights(bands, number, SHAPE, CODEC, OTHER)
    tables = spread_codec_tables(codebook, thread, CODEC, OTHER, TABLE_ROOM, True)
    tables = await_table(tables[0]), await_table(tables[1])
    out += 16 * first_band
    for choice in gl.static_range(len(WIDTHS)):
        if WIDTHS[choice] <= SHAPE.jobs and needed == choice:
            _run_rounds(
                x,
                bands,
                tables,
                loaded,
                out,
                job_list,
                weights,
                limit,
                WIDTHS[choice],
                SHAPE,
                CODEC,
                OTHER,
            )
