"""Products of inputs with packed matrices: one kernel for few rows, and one for many.

Both unpack weights in registers into the left operand of a tensor-core product, with tokens along
the right one. Both serve plain, grouped and routed matrices alike, by working on *jobs*: a job
is one input row times one member of the matrix, and gives one output row. A program takes a block
of jobs that share a member.
"""

import triton
import triton.language as tl

from finback.ops.triton.primitives import await_inputs, opaque, prefetch, stack
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import fetch_codec_table, load_tiles, unpack_tiles

FEW_RUN = tl.constexpr(4)
MANY_RUN = tl.constexpr(2)


@triton.jit
def _block_of_jobs(block, members, lists, tokens, GROUPS: tl.constexpr, column, JOBS: tl.constexpr):
    """A block's member, or -1 if the block is unused; the jobs in `column`, or -1 for none."""
    if members is None:  # every token, for every group
        token = block // GROUPS * JOBS + column
        return block % GROUPS, tl.where(token < tokens, token * GROUPS + block % GROUPS, -1)
    elif lists is None:  # one routed job a block
        return tl.load(members + block), tl.where(column == 0, block, -1)
    else:
        return tl.load(members + block), tl.load(lists + block * JOBS + column)


@triton.jit
def _member_start(matrix, member, tiles, CODEC: tl.constexpr, STRIDE: tl.constexpr):
    """Members are STRIDE words apart, or adjacent if it is None."""
    if STRIDE is None:
        return matrix + member.to(tl.int64) * tiles * CODEC.words
    else:
        return matrix + member.to(tl.int64) * STRIDE


@triton.jit
def _store(out, total, up_total, limit, weights, job, row, outputs):
    """Takes sums [rows, jobs]. A second matrix makes this the first half of a SwiGLU."""
    if up_total is not None:
        gate = tl.minimum(total, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up_total, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        total = gate * tl.sigmoid(gate) * up
    if weights is not None:
        total *= tl.load(weights + job, mask=job >= 0, other=0.0)[None, :]
    place = out + job.to(tl.int64)[None, :] * outputs + row[:, None]
    tl.store(place, total, mask=(job >= 0)[None, :] & (row < outputs)[:, None])


@triton.jit
def _operand_order(units, RUN: tl.constexpr):
    """[warps, n, t, 32] -> [warps, n, 128], with lanes taking turns of RUN values.

    Any order gives the same product if both operands have it. With the run length that Triton
    lays an operand out by, no value has to leave its thread.
    """
    warps: tl.constexpr = units.shape[0]
    count: tl.constexpr = units.shape[1]
    if RUN == 4:  # an instruction takes its two pairs from two runs
        units = units.reshape(warps, count, 4, 4, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    else:
        units = units.reshape(warps, count, 4, 32 // RUN, RUN).permute(0, 1, 3, 2, 4)
    return units.reshape(warps, count, 128)


@triton.jit
def _tables(codebook, CODEC: tl.constexpr, UP_CODEC: tl.constexpr, PTX: tl.constexpr):
    table = fetch_codec_table(codebook, CODEC, PTX)
    if UP_CODEC is None:
        return table, table
    else:
        SAME: tl.constexpr = CODEC.table_words > 0 and UP_CODEC.table_start == CODEC.table_start
        return table, table if SAME else fetch_codec_table(codebook, UP_CODEC, PTX)


@triton.jit
def _eight_inputs(first, present):
    """From the first of each thread's 32 values -> f16 [warps, 128, 8], in operand order."""
    quarters = ()
    for start in tl.static_range(0, 32, 8):
        place = first[:, None] + start + tl.arange(0, 8)
        quarters += (tl.load(place, mask=present[:, None], other=0.0),)
    units = stack(quarters).permute(0, 2, 3, 1).reshape(first.shape[0] // 32, 8, 4, 32)
    return _operand_order(units, FEW_RUN).permute(0, 2, 1)


@triton.jit
def _load_turn(matrix, tile, CODEC: tl.constexpr, WARPS: tl.constexpr, DEPTH: tl.constexpr):
    """A warp's next DEPTH tiles. They are read once, and must not push others out of the cache."""
    turn = ()
    if matrix is not None:
        for i in tl.static_range(DEPTH):
            turn += (load_tiles(matrix, tile + i * WARPS, CODEC, "evict_first"),)
    return turn


@triton.jit
def _prefetch_band(
    matrix, member, band, tiles, ACROSS: tl.constexpr, CODEC: tl.constexpr, STRIDE: tl.constexpr
):
    """For a down product, while gate and up still run: the routing was complete before those."""
    member = tl.load(member, volatile=True)
    if member >= 0:
        first = _member_start(matrix, member, tiles, CODEC, STRIDE)
        prefetch(first + band * ACROSS * CODEC.body_words, 4 * ACROSS * CODEC.body_words)


@triton.jit(do_not_specialize=["tokens"])
def gemv_kernel(
    x,
    matrix,
    up_matrix,
    codebook,
    out,
    members,
    lists,
    weights,
    tokens,
    limit,
    outputs,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    JOBS_PER_INPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    CODEC: tl.constexpr,
    UP_CODEC: tl.constexpr,
    JOBS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    AHEAD: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program makes 16 outputs for 8 jobs. Its warps share out the inputs, then add up.

    In each turn a warp takes DEPTH tiles. With AHEAD, which a routed matrix cannot have, it loads
    them a turn early, and its first while the kernel before still runs.
    """
    ACROSS: tl.constexpr = INPUTS // 128
    tiles = tl.cdiv(outputs, 16) * ACROSS
    block, band = tl.program_id(0), tl.program_id(1)
    table, up_table = _tables(codebook, CODEC, UP_CODEC, PTX)
    if not AHEAD:
        if PDL and weights is not None:
            _prefetch_band(matrix, members + block, band, tiles, ACROSS, CODEC, STRIDE)
        await_inputs(PDL)
    member, job = _block_of_jobs(block, members, lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    table, up_table = await_table(table), await_table(up_table)
    if members is not None:
        if member < 0:
            return
    matrix = _member_start(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = _member_start(up_matrix, member, tiles, UP_CODEC, STRIDE)

    warp, lane = tl.arange(0, 32 * WARPS) // 32, tl.arange(0, 32 * WARPS) % 32
    if AHEAD:
        coming = _load_turn(matrix, band * ACROSS + warp, CODEC, WARPS, DEPTH)
        up_coming = _load_turn(up_matrix, band * ACROSS + warp, UP_CODEC, WARPS, DEPTH)
        await_inputs(PDL)
    _, lane_job = _block_of_jobs(block, members, lists, tokens, GROUPS, lane // 4, JOBS)
    first = x + (lane_job // JOBS_PER_INPUT).to(tl.int64) * INPUTS + 32 * (lane % 4)
    total = tl.zeros((WARPS, 16, JOBS), tl.float32)
    up_total = tl.zeros((WARPS, 16, JOBS), tl.float32)
    for start in tl.range(0, ACROSS, DEPTH * WARPS, loop_unroll_factor=1):
        tile = band * ACROSS + start + warp
        if AHEAD:
            turn, up_turn = coming, up_coming
            if start + DEPTH * WARPS < ACROSS:
                coming = _load_turn(matrix, tile + DEPTH * WARPS, CODEC, WARPS, DEPTH)
                up_coming = _load_turn(up_matrix, tile + DEPTH * WARPS, UP_CODEC, WARPS, DEPTH)
        else:
            turn = _load_turn(matrix, tile, CODEC, WARPS, DEPTH)
            up_turn = _load_turn(up_matrix, tile, UP_CODEC, WARPS, DEPTH)
        for i in tl.static_range(DEPTH):
            inputs = _eight_inputs(first + 128 * (start + i * WARPS + warp), lane_job >= 0)
            units = unpack_tiles(turn[i], matrix, tile, table, tiles, CODEC, PTX)
            total = tl.dot(_operand_order(units, FEW_RUN), inputs, total)
            if up_matrix is not None:
                units = unpack_tiles(up_turn[i], up_matrix, tile, up_table, tiles, UP_CODEC, PTX)
                up_total = tl.dot(_operand_order(units, FEW_RUN), inputs, up_total)
            tile += WARPS
    row = 16 * band + tl.arange(0, 16)
    if up_matrix is None:
        _store(out, tl.sum(total, 0), None, limit, weights, job, row, outputs)
    else:
        total, up_total = tl.sum(tl.join(total, up_total), 0).split()
        _store(out, total, up_total, limit, weights, job, row, outputs)


@triton.jit
def _rows_of_warps(matrix, tile, table, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """From each thread's tile -> f16 [16 * warps, 128], in operand order."""
    units = unpack_tiles(
        load_tiles(matrix, tile, CODEC, ""), matrix, tile, table, tiles, CODEC, PTX
    )
    return _operand_order(units, MANY_RUN).reshape(tile.shape[0] // 2, 128)


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
    x,
    matrix,
    up_matrix,
    codebook,
    out,
    members,
    lists,
    weights,
    tokens,
    limit,
    outputs,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    JOBS_PER_INPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    CODEC: tl.constexpr,
    UP_CODEC: tl.constexpr,
    JOBS: tl.constexpr,
    WARPS: tl.constexpr,
    SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each warp makes 16 outputs for all of a block's jobs. `x` is in operand order.

    With SPLITS, that many programs share out the inputs, and `sum_kernel` adds up.
    """
    ACROSS: tl.constexpr = INPUTS // 128
    bands = tl.cdiv(outputs, 16)
    tiles, per_block = bands * ACROSS, tl.cdiv(bands, WARPS)
    table, up_table = _tables(codebook, CODEC, UP_CODEC, PTX)
    await_inputs(PDL)
    block, first_band = tl.program_id(0) // per_block, tl.program_id(0) % per_block * WARPS
    member, job = _block_of_jobs(block, members, lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    table, up_table = await_table(table), await_table(up_table)
    if member < 0:
        return
    matrix = _member_start(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = _member_start(up_matrix, member, tiles, UP_CODEC, STRIDE)
    # Surplus warps and columns repeat real work, and their results are not stored.
    band = tl.minimum(first_band + tl.arange(0, 32 * WARPS) // 32, bands - 1)
    source = (tl.maximum(job, 0) // JOBS_PER_INPUT).to(tl.int64)
    first = x + source[:, None] * INPUTS + tl.arange(0, 128)[None, :]
    total = tl.zeros((16 * WARPS, JOBS), tl.float32)
    up_total = tl.zeros((16 * WARPS, JOBS), tl.float32)
    for turn in range(ACROSS // SPLITS):
        across = tl.program_id(1) * (ACROSS // SPLITS) + turn
        inputs, tile = tl.load(first + 128 * across).T, band * ACROSS + across
        total = tl.dot(_rows_of_warps(matrix, tile, table, tiles, CODEC, PTX), inputs, total)
        if up_matrix is not None:
            values = _rows_of_warps(up_matrix, tile, up_table, tiles, UP_CODEC, PTX)
            up_total = tl.dot(values, inputs, up_total)
        # Touching the sums waits for the products. On Hopper, Triton 3.6 otherwise unpacks the
        # next weights into registers that a product in flight has yet to read.
        total = opaque(total, PTX)
        if up_matrix is not None:
            up_total = opaque(up_total, PTX)
    row = 16 * first_band + tl.arange(0, 16 * WARPS)
    if SPLITS > 1:
        MATRICES: tl.constexpr = 1 if up_matrix is None else 2
        share = tl.where(job < 0, -1, (job * SPLITS + tl.program_id(1)) * MATRICES)
        _store(out, total, None, limit, None, share, row, outputs)
        if up_matrix is not None:
            _store(out + outputs, up_total, None, limit, None, share, row, outputs)
    elif up_matrix is None:
        _store(out, total, None, limit, weights, job, row, outputs)
    else:
        _store(out, total, up_total, limit, weights, job, row, outputs)


@triton.jit
def sum_kernel(
    shares, out, limit, outputs, SPLITS: tl.constexpr, MATRICES: tl.constexpr, PDL: tl.constexpr
):
    """Finishes a product from f32 [jobs, SPLITS, MATRICES, outputs]."""
    await_inputs(PDL)
    job = tl.program_id(0) + tl.zeros((1,), tl.int32)
    shares += tl.program_id(0).to(tl.int64) * SPLITS * MATRICES * outputs
    row, totals = 512 * tl.program_id(1) + tl.arange(0, 512), ()
    for matrix in tl.static_range(MATRICES):
        total = tl.zeros((512, 1), tl.float32)
        for split in tl.static_range(SPLITS):
            first = shares + (split * MATRICES + matrix) * outputs
            total += tl.load(first + row, mask=row < outputs, other=0.0)[:, None]
        totals += (total,)
    if MATRICES == 1:
        _store(out, totals[0], None, limit, None, job, row, outputs)
    else:
        _store(out, totals[0], totals[1], limit, None, job, row, outputs)


@triton.jit(do_not_specialize=["runs"])
def operand_order_kernel(x, out, runs, RUNS: tl.constexpr, PDL: tl.constexpr):
    """Reorders each run of 128 inputs, so that `gemm_kernel` can load them as they lie."""
    await_inputs(PDL)
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = 128 * run + tl.arange(0, 128)[None, :]
    values = _operand_order(tl.load(x + place, mask=run < runs).reshape(1, RUNS, 4, 32), MANY_RUN)
    tl.store(out + place, values.reshape(RUNS, 128), mask=run < runs)
