"""Products of inputs with packed matrices: one kernel for few rows, and one for many.

Both unpack weights in registers into the left operand of a tensor-core product, with tokens along
the right one. Both serve plain, grouped and routed matrices alike, by working on *jobs*: a job
is one input row times one member of the matrix, and gives one output row. A program takes a block
of jobs that share a member.
"""

import triton
import triton.language as tl

from finback.ops.triton.primitives import await_inputs, opaque, split_pair, stack
from finback.ops.triton.tiles import unpack_tiles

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
    units = units.reshape(warps, count, 4, 32 // RUN, RUN).permute(0, 1, 3, 2, 4)
    return units.reshape(warps, count, 128)


@triton.jit
def _weights(
    matrix,
    tile,
    codebook,
    tiles,
    CODEC: tl.constexpr,
    RUN: tl.constexpr,
    PTX: tl.constexpr,
):
    """From each thread's tile -> f16 [warps, 16, 128], in operand order."""
    values = split_pair(unpack_tiles(matrix, tile, codebook, tiles, CODEC, PTX), PTX)
    units = values.permute(0, 3, 1, 2, 4, 5).reshape(values.shape[0], 16, 4, 32)
    return _operand_order(units, RUN)


@triton.jit
def _eight_inputs(first, present):
    """From the first of each thread's 32 values -> f16 [warps, 128, 8], in operand order."""
    quarters = ()
    for start in tl.static_range(0, 32, 8):
        place = first[:, None] + start + tl.arange(0, 8)
        quarters += (tl.load(place, mask=present[:, None], other=0.0),)
    units = stack(quarters).permute(0, 2, 3, 1).reshape(first.shape[0] // 32, 8, 4, 32)
    return _operand_order(units, FEW_RUN).permute(0, 2, 1)


@triton.jit(do_not_specialize=["tokens"])
def few_rows_kernel(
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
    CODEC: tl.constexpr,
    UP_CODEC: tl.constexpr,
    JOBS: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program makes 16 outputs for 8 jobs. Its warps share out the inputs, then add up."""
    ACROSS: tl.constexpr = INPUTS // 128
    tiles = tl.cdiv(outputs, 16) * ACROSS
    block, band = tl.program_id(0), tl.program_id(1)
    await_inputs(PDL)
    member, job = _block_of_jobs(block, members, lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    if member < 0:
        return
    matrix += member.to(tl.int64) * tiles * CODEC.words
    if up_matrix is not None:
        up_matrix += member.to(tl.int64) * tiles * UP_CODEC.words

    warp, lane = tl.arange(0, 32 * WARPS) // 32, tl.arange(0, 32 * WARPS) % 32
    _, lane_job = _block_of_jobs(block, members, lists, tokens, GROUPS, lane // 4, JOBS)
    first = x + (lane_job // JOBS_PER_INPUT).to(tl.int64) * INPUTS + 32 * (lane % 4)
    total = tl.zeros((WARPS, 16, JOBS), tl.float32)
    up_total = tl.zeros((WARPS, 16, JOBS), tl.float32)
    for start in tl.range(0, ACROSS, WARPS, loop_unroll_factor=2):
        inputs = _eight_inputs(first + 128 * (start + warp), lane_job >= 0)
        tile = band * ACROSS + start + warp
        total = tl.dot(_weights(matrix, tile, codebook, tiles, CODEC, FEW_RUN, PTX), inputs, total)
        if up_matrix is not None:
            up = _weights(up_matrix, tile, codebook, tiles, UP_CODEC, FEW_RUN, PTX)
            up_total = tl.dot(up, inputs, up_total)
    row = 16 * band + tl.arange(0, 16)
    if up_matrix is None:
        _store(out, tl.sum(total, 0), None, limit, weights, job, row, outputs)
    else:
        total, up_total = tl.sum(tl.join(total, up_total), 0).split()
        _store(out, total, up_total, limit, weights, job, row, outputs)


@triton.jit(do_not_specialize=["tokens"])
def many_rows_kernel(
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
    CODEC: tl.constexpr,
    UP_CODEC: tl.constexpr,
    JOBS: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each warp makes 16 outputs for all of a block's jobs. `x` is in operand order."""
    ACROSS: tl.constexpr = INPUTS // 128
    bands = tl.cdiv(outputs, 16)
    tiles, per_block = bands * ACROSS, tl.cdiv(bands, WARPS)
    await_inputs(PDL)
    block, first_band = tl.program_id(0) // per_block, tl.program_id(0) % per_block * WARPS
    member, job = _block_of_jobs(block, members, lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    if member < 0:
        return
    matrix += member.to(tl.int64) * tiles * CODEC.words
    if up_matrix is not None:
        up_matrix += member.to(tl.int64) * tiles * UP_CODEC.words
    # Surplus warps and columns repeat real work, and their results are not stored.
    band = tl.minimum(first_band + tl.arange(0, 32 * WARPS) // 32, bands - 1)
    source = (tl.maximum(job, 0) // JOBS_PER_INPUT).to(tl.int64)
    first = x + source[:, None] * INPUTS + tl.arange(0, 128)[None, :]
    total = tl.zeros((16 * WARPS, JOBS), tl.float32)
    up_total = tl.zeros((16 * WARPS, JOBS), tl.float32)
    for across in range(ACROSS):
        inputs, tile = tl.load(first + 128 * across).T, band * ACROSS + across
        values = _weights(matrix, tile, codebook, tiles, CODEC, MANY_RUN, PTX)
        total = tl.dot(values.reshape(16 * WARPS, 128), inputs, total)
        if up_matrix is not None:
            values = _weights(up_matrix, tile, codebook, tiles, UP_CODEC, MANY_RUN, PTX)
            up_total = tl.dot(values.reshape(16 * WARPS, 128), inputs, up_total)
        # Touching the sums waits for the products. On Hopper, Triton 3.6 otherwise unpacks the
        # next weights into registers that a product in flight has yet to read.
        total = opaque(total, PTX)
        if up_matrix is not None:
            up_total = opaque(up_total, PTX)
    row = 16 * first_band + tl.arange(0, 16 * WARPS)
    if up_matrix is None:
        _store(out, total, None, limit, weights, job, row, outputs)
    else:
        _store(out, total, up_total, limit, weights, job, row, outputs)


@triton.jit(do_not_specialize=["runs"])
def operand_order_kernel(x, out, runs, RUNS: tl.constexpr, PDL: tl.constexpr):
    """Reorders each run of 128 inputs, so that `many_rows_kernel` can load them as they lie."""
    await_inputs(PDL)
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = 128 * run + tl.arange(0, 128)[None, :]
    values = _operand_order(tl.load(x + place, mask=run < runs).reshape(1, RUNS, 4, 32), MANY_RUN)
    tl.store(out + place, values.reshape(RUNS, 128), mask=run < runs)
