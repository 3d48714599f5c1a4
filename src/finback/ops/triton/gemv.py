"""Products for small steps, whose time goes to reading the weights. `gemm.py` defines the terms.

K is cut into SPLIT_K *splits*, to which its tiles are dealt round-robin. One warp multiplies one
split of one band, tile after tile, and `sum_splits` adds the splits in a fixed tree. `gemv_kernel`
keeps a band's splits in one program. `split_k_kernel` has too many inputs to read them again for
each band, so its programs take one split of several bands. With the same SPLIT_K the two make the
same sums in the same order, and so give a token the same bits where `Target.mmas_agree`.

A warp holds its next DEPTH tiles in registers, still packed. Those of a dense matrix it starts to
load while the previous kernel still runs.
"""

import triton
import triton.language as tl

from finback.ops.triton.gemm import (
    GEMM_K_WIDTH,
    GEMV_K_WIDTH,
    block_of_jobs,
    epilogue,
    fetch_tables,
    matrix_of,
    operand_order,
)
from finback.ops.triton.primitives import await_inputs, opaque, stack
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import load_tiles, unpack_tiles

GEMV_JOBS = tl.constexpr(8)  # in a block of `gemv_kernel`: the columns of one tensor-core MMA


@triton.jit
def _load_weights(matrix, up_matrix, tile, CODEC: tl.constexpr, UP_CODEC: tl.constexpr):
    """Loads a tile of each matrix, marked so that it does not push other data out of the cache."""
    loaded = (load_tiles(matrix, tile, CODEC, "evict_first"),)
    if up_matrix is not None:
        loaded += (load_tiles(up_matrix, tile, UP_CODEC, "evict_first"),)
    return loaded


@triton.jit
def _load_inputs(first, present, JOBS: tl.constexpr):
    """Loads one K tile of a block's inputs as an MMA's right operand, from four runs of 8 a thread.

    In a GEMV each warp has a tile of its own, f16 [warps, 128, 8], in which the runs make a unit.
    Otherwise the warps share one, f16 [128, JOBS], and the runs are a quarter of each of its units.
    Either way a thread puts its values in operand order by itself.
    """
    runs = ()
    for run in tl.static_range(4):
        place = first[:, None] + run * (8 if JOBS == GEMV_JOBS else 32) + tl.arange(0, 8)
        runs += (tl.load(place, mask=present[:, None], other=0.0),)
    if JOBS == GEMV_JOBS:
        units = stack(runs).permute(0, 2, 3, 1).reshape(first.shape[0] // 32, JOBS, 4, 32)
        return operand_order(units, GEMV_K_WIDTH).permute(0, 2, 1)
    else:
        units = stack(runs).reshape(JOBS, 32, 4).permute(0, 2, 1).reshape(1, JOBS, 4, 32)
        return operand_order(units, GEMM_K_WIDTH).reshape(JOBS, 128).T


@triton.jit
def _mma(units, inputs, acc, PTX: tl.constexpr):
    """Adds the product of each warp's tile, f16 [warps, 16, 4, 32], with its inputs to `acc`."""
    if len(acc.shape) == 3:
        return tl.dot(operand_order(units, GEMV_K_WIDTH), inputs, acc)
    else:  # it must be waited for, as in `gemm_kernel`
        values = operand_order(units, GEMM_K_WIDTH).reshape(acc.shape[0], 128)
        return opaque(tl.dot(values, inputs, acc), PTX)


@triton.jit
def _multiply_split(
    first,
    present,
    matrix,
    up_matrix,
    tile,
    tables,
    tiles,
    acc,
    K_TILES: tl.constexpr,
    CODEC: tl.constexpr,
    UP_CODEC: tl.constexpr,
    SPLIT_K: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Awaits the inputs if PDL, and returns each warp's sums for both matrices, shaped like `acc`.

    `tile` is each thread's first tile, and `first` and `present` are for `_load_inputs`. No load
    outlives an iteration of UNROLL tiles: carried round the loop, such loads were much slower.
    """
    COUNT: tl.constexpr = K_TILES // SPLIT_K
    JOBS: tl.constexpr = acc.shape[-1]
    up_acc = acc
    for start in tl.range(0, COUNT, UNROLL, loop_unroll_factor=1):
        queue, inputs = (), ()
        for i in tl.static_range(DEPTH):
            own = tile + (start + i) * SPLIT_K
            queue += (_load_weights(matrix, up_matrix, own, CODEC, UP_CODEC),)
        await_inputs(PDL)  # only the first time does it have anything to wait for
        for i in tl.static_range(UNROLL):
            for later in tl.static_range(len(inputs), min(i + 2, UNROLL)):  # a tile ahead
                inputs += (_load_inputs(first + 128 * SPLIT_K * (start + later), present, JOBS),)
            own = tile + (start + i) * SPLIT_K
            units = unpack_tiles(queue[i][0], matrix, own, tables[0], tiles, CODEC, PTX)
            if up_matrix is not None:
                acc = _mma(units, inputs[i], acc, PTX)
                units = unpack_tiles(queue[i][1], up_matrix, own, tables[1], tiles, UP_CODEC, PTX)
            if i + DEPTH < UNROLL:
                queue += (_load_weights(matrix, up_matrix, own + DEPTH * SPLIT_K, CODEC, UP_CODEC),)
            if up_matrix is None:
                acc = _mma(units, inputs[i], acc, PTX)
            else:
                up_acc = _mma(units, inputs[i], up_acc, PTX)
    return acc, up_acc


@triton.jit
def sum_splits(sums):
    """Adds f32 [rows, jobs, splits] -> [rows, jobs], neighbours first.

    The order of `tl.sum` would depend on how the values lie in threads.
    """
    rows: tl.constexpr = sums.shape[0]
    jobs: tl.constexpr = sums.shape[1]
    if sums.shape[2] == 1:
        return sums.reshape(rows, jobs)
    else:
        even, odd = sums.reshape(rows, jobs, sums.shape[2] // 2, 2).split()
        return sum_splits(even + odd)


@triton.jit(do_not_specialize=["tokens"])
def gemv_kernel(
    x,
    matrix,
    up_matrix,
    codebook,
    out,
    members,
    job_lists,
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
    SPLIT_K: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMV for blocks of up to 8 jobs, with a warp for each split. The grid is (blocks, bands)."""
    tl.static_assert(WARPS == SPLIT_K)
    K_TILES: tl.constexpr = INPUTS // 128
    block, band, tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(outputs, 16) * K_TILES
    table, up_table = fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    if members is not None:
        await_inputs(PDL)
    member, job = block_of_jobs(block, members, job_lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    tables = await_table(table), await_table(up_table)
    if members is not None:
        if member < 0:
            return
    matrix = matrix_of(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = matrix_of(up_matrix, member, tiles, UP_CODEC, STRIDE)
    split, thread = tl.arange(0, 32 * WARPS) // 32, tl.arange(0, 32 * WARPS) % 32
    _, thread_job = block_of_jobs(block, members, job_lists, tokens, GROUPS, thread // 4, JOBS)
    acc, up_acc = _multiply_split(
        x + (thread_job // JOBS_PER_INPUT).to(tl.int64) * INPUTS + 128 * split + 32 * (thread % 4),
        thread_job >= 0,
        matrix,
        up_matrix,
        band * K_TILES + split,
        tables,
        tiles,
        tl.zeros((WARPS, 16, JOBS), tl.float32),
        K_TILES,
        CODEC,
        UP_CODEC,
        SPLIT_K,
        DEPTH,
        UNROLL,
        PTX,
        PDL and members is None,
    )
    row, acc = 16 * band + tl.arange(0, 16), sum_splits(acc.permute(1, 2, 0))
    if up_matrix is None:
        epilogue(out, acc, None, limit, weights, job, row, outputs)
    else:
        up_acc = sum_splits(up_acc.permute(1, 2, 0))
        epilogue(out, acc, up_acc, limit, weights, job, row, outputs)


@triton.jit
def store_split(out, acc, up_acc, limit, weights, job, row, outputs, split, SPLIT_K: tl.constexpr):
    """Does as `epilogue` if there is one split, and else stores for `split_k_reduce_kernel`."""
    tl.static_assert(weights is None or SPLIT_K == 1)
    if up_acc is None:
        partial = tl.where(job < 0, -1, job * SPLIT_K + split)
        epilogue(out, acc, None, limit, weights, partial, row, outputs)
    elif SPLIT_K == 1:
        epilogue(out, acc, up_acc, limit, weights, job, row, outputs)
    else:
        partial = tl.where(job < 0, -1, 2 * (job * SPLIT_K + split))
        epilogue(out, acc, None, limit, None, partial, row, outputs)
        epilogue(out + outputs, up_acc, None, limit, None, partial, row, outputs)


@triton.jit(do_not_specialize=["tokens"])
def split_k_kernel(
    x,
    matrix,
    up_matrix,
    codebook,
    out,
    members,
    job_lists,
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
    SPLIT_K: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Dense GEMM for blocks of JOBS jobs. The grid is (blocks * SPLIT_K, cdiv(bands, WARPS)).

    With SPLIT_K > 1, `out` takes f32 partial sums, which `split_k_reduce_kernel` adds up.
    """
    tl.static_assert(members is None and weights is None and JOBS_PER_INPUT == 1)
    K_TILES: tl.constexpr = INPUTS // 128
    block, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    first_band, bands = tl.program_id(1) * WARPS, tl.cdiv(outputs, 16)
    tiles = bands * K_TILES
    table, up_table = fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    member, job = block_of_jobs(block, None, None, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    matrix = matrix_of(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = matrix_of(up_matrix, member, tiles, UP_CODEC, STRIDE)
    # Surplus warps repeat the last band, and their results are not stored.
    band = tl.minimum(first_band + tl.arange(0, 32 * WARPS) // 32, bands - 1)
    thread = tl.arange(0, 4 * JOBS)
    _, thread_job = block_of_jobs(block, None, None, tokens, GROUPS, thread // 4, JOBS)
    acc, up_acc = _multiply_split(
        x + thread_job.to(tl.int64) * INPUTS + 128 * split + 8 * (thread % 4),
        thread_job >= 0,
        matrix,
        up_matrix,
        band * K_TILES + split,
        (await_table(table), await_table(up_table)),
        tiles,
        tl.zeros((16 * WARPS, JOBS), tl.float32),
        K_TILES,
        CODEC,
        UP_CODEC,
        SPLIT_K,
        DEPTH,
        UNROLL,
        PTX,
        PDL,
    )
    row = 16 * first_band + tl.arange(0, 16 * WARPS)
    if up_matrix is None:
        store_split(out, acc, None, limit, None, job, row, outputs, split, SPLIT_K)
    else:
        store_split(out, acc, up_acc, limit, None, job, row, outputs, split, SPLIT_K)


@triton.jit
def split_k_reduce_kernel(
    partials, out, limit, outputs, SPLIT_K: tl.constexpr, MATRICES: tl.constexpr, PDL: tl.constexpr
):
    """Adds split-K partial sums, and applies the SwiGLU if MATRICES is 2.

    Takes f32 [jobs, SPLIT_K, MATRICES, outputs], and writes f16 or f32 [jobs, outputs].
    """
    await_inputs(PDL)
    job = tl.program_id(0) + tl.zeros((1,), tl.int32)
    partials += tl.program_id(0).to(tl.int64) * SPLIT_K * MATRICES * outputs
    row, accs = 512 * tl.program_id(1) + tl.arange(0, 512), ()
    for matrix in tl.static_range(MATRICES):
        splits = ()
        for split in tl.static_range(SPLIT_K):
            first = partials + (split * MATRICES + matrix) * outputs
            splits += (tl.load(first + row, mask=row < outputs, other=0.0),)
        accs += (sum_splits(stack(splits).reshape(512, 1, SPLIT_K)),)
    if MATRICES == 1:
        epilogue(out, accs[0], None, limit, None, job, row, outputs)
    else:
        epilogue(out, accs[0], accs[1], limit, None, job, row, outputs)
