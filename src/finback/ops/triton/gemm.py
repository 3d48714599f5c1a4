"""GEMM and GEMV kernels for quantised weights: dense, grouped and MoE, with optional split-K.

`gemv_kernel` serves decode, with up to 8 tokens for each matrix, and `gemm_kernel` larger batches.
`matrices.py` chooses between them, and `tuning.py` holds their launch settings. Both dequantise
weights in registers into the left operand of a tensor-core MMA, with tokens along the right one.
Activations are f16 and accumulators f32.

A `Matrix` is a stack of *members* of shape [N, K]: one for a plain linear layer, one for each group
of a grouped one, or one for each expert. A *job* is one input vector times one member, and gives
one output vector. A program takes a *block* of jobs that use the same member. A *band* is 16 rows
of a member, which is one row of the tiles that `tiles.py` describes.

Both kernels take these arguments:

- `x`: f16 [jobs / JOBS_PER_INPUT, K], where K is `INPUTS`. Job j reads vector j // JOBS_PER_INPUT.
- `matrix`, `CODEC`: the packed weights as u32, and their format.
- `up_matrix`, `UP_CODEC`, `limit`: None, or the up projection and clamp of a fused SwiGLU, whose
  gate projection is then `matrix`.
- `codebook`: the I-quants' lookup tables, as u32.
- `out`: f16 or f32 [jobs, N], where N is `outputs`.
- `members`: i32 [blocks], each block's member or -1. If None, each of `tokens` tokens uses each of
  `GROUPS` members.
- `job_lists`: i32 [blocks, JOBS], each block's jobs, padded with -1. If None while `members` is
  given, block b holds just job b.
- `weights`: None, or f32 [jobs], the routing weights that scale the outputs.
"""

import triton
import triton.language as tl

from finback.ops.triton.primitives import await_inputs, opaque, prefetch, stack
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import fetch_codec_table, load_tiles, unpack_tiles

# Triton's kWidth in each kernel: how many adjacent values along K a thread holds of an operand.
GEMV_K_WIDTH = tl.constexpr(4)
GEMM_K_WIDTH = tl.constexpr(2)


@triton.jit
def _block_of_jobs(
    block, members, job_lists, tokens, GROUPS: tl.constexpr, column, JOBS: tl.constexpr
):
    """Returns a block's member (-1 if it is unused) and its jobs at `column` (-1 if none)."""
    if members is None:  # a dense matrix: every token, for every group
        token = block // GROUPS * JOBS + column
        return block % GROUPS, tl.where(token < tokens, token * GROUPS + block % GROUPS, -1)
    elif job_lists is None:  # one routed job a block
        return tl.load(members + block), tl.where(column == 0, block, -1)
    else:
        return tl.load(members + block), tl.load(job_lists + block * JOBS + column)


@triton.jit
def _member_start(matrix, member, tiles, CODEC: tl.constexpr, STRIDE: tl.constexpr):
    """Returns a member's first word. Members are STRIDE words apart, or adjacent if it is None."""
    if STRIDE is None:
        return matrix + member.to(tl.int64) * tiles * CODEC.words
    else:
        return matrix + member.to(tl.int64) * STRIDE


@triton.jit
def _epilogue(out, acc, up_acc, limit, weights, job, row, outputs):
    """Stores accumulators f32 [rows, jobs], after the SwiGLU and the routing weights, if any."""
    if up_acc is not None:
        gate = tl.minimum(acc, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up_acc, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        acc = gate * tl.sigmoid(gate) * up
    if weights is not None:
        acc *= tl.load(weights + job, mask=job >= 0, other=0.0)[None, :]
    place = out + job.to(tl.int64)[None, :] * outputs + row[:, None]
    tl.store(place, acc, mask=(job >= 0)[None, :] & (row < outputs)[:, None])


@triton.jit
def _operand_order(units, K_WIDTH: tl.constexpr):
    """Permutes K as an MMA operand lies in registers: [warps, n, 4, 32] -> [warps, n, 128].

    The four threads of a row alternate in runs of K_WIDTH values. Any order of K gives the same dot
    product if both operands have it, and in this one no value has to leave its thread.
    """
    warps: tl.constexpr = units.shape[0]
    count: tl.constexpr = units.shape[1]
    if K_WIDTH == 4:  # an MMA instruction takes its two pairs from two runs
        units = units.reshape(warps, count, 4, 4, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    else:
        units = units.reshape(warps, count, 4, 32 // K_WIDTH, K_WIDTH).permute(0, 1, 3, 2, 4)
    return units.reshape(warps, count, 128)


@triton.jit
def _fetch_tables(codebook, CODEC: tl.constexpr, UP_CODEC: tl.constexpr, PTX: tl.constexpr):
    """Starts to fetch both matrices' lookup tables, once only if they use the same one."""
    table = fetch_codec_table(codebook, CODEC, PTX)
    if UP_CODEC is None:
        return table, table
    else:
        SAME: tl.constexpr = CODEC.table_words > 0 and UP_CODEC.table_start == CODEC.table_start
        return table, table if SAME else fetch_codec_table(codebook, UP_CODEC, PTX)


@triton.jit
def _load_gemv_inputs(first, present):
    """Loads one K tile of 8 jobs' inputs for each warp -> f16 [warps, 128, 8], in operand order.

    `first` points to each thread's 32 values, and `present` is false where its job is padding.
    """
    quarters = ()
    for start in tl.static_range(0, 32, 8):
        place = first[:, None] + start + tl.arange(0, 8)
        quarters += (tl.load(place, mask=present[:, None], other=0.0),)
    units = stack(quarters).permute(0, 2, 3, 1).reshape(first.shape[0] // 32, 8, 4, 32)
    return _operand_order(units, GEMV_K_WIDTH).permute(0, 2, 1)


@triton.jit
def _load_iteration(matrix, tile, CODEC: tl.constexpr, WARPS: tl.constexpr, DEPTH: tl.constexpr):
    """Loads a warp's DEPTH weight tiles for one iteration of the K loop, still packed.

    They are read once, so they are marked not to push other data out of the cache.
    """
    loaded = ()
    if matrix is not None:
        for i in tl.static_range(DEPTH):
            loaded += (load_tiles(matrix, tile + i * WARPS, CODEC, "evict_first"),)
    return loaded


@triton.jit
def _prefetch_band(
    matrix, member, band, tiles, K_TILES: tl.constexpr, CODEC: tl.constexpr, STRIDE: tl.constexpr
):
    """Prefetches one band of an expert's down projection into L2, while gate and up still run.

    Reading `member` before `await_inputs` is safe: the routing was complete before those started.
    """
    member = tl.load(member, volatile=True)
    if member >= 0:
        first = _member_start(matrix, member, tiles, CODEC, STRIDE)
        prefetch(first + band * K_TILES * CODEC.body_words, 4 * K_TILES * CODEC.body_words)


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
    DEPTH: tl.constexpr,
    LOAD_AHEAD: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMV for a block of up to 8 jobs. The grid is (blocks, bands).

    A program computes 16 outputs for each job. Its warps split K between them, and their partial
    sums are added at the end. In each iteration a warp takes DEPTH tiles. With LOAD_AHEAD, which a
    routed matrix cannot have, it loads them one iteration early, and loads its first ones while the
    previous kernel still runs.
    """
    K_TILES: tl.constexpr = INPUTS // 128
    tiles = tl.cdiv(outputs, 16) * K_TILES
    block, band = tl.program_id(0), tl.program_id(1)
    table, up_table = _fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    if not LOAD_AHEAD:
        if PDL and weights is not None:
            _prefetch_band(matrix, members + block, band, tiles, K_TILES, CODEC, STRIDE)
        await_inputs(PDL)
    member, job = _block_of_jobs(
        block, members, job_lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS
    )
    table, up_table = await_table(table), await_table(up_table)
    if members is not None:
        if member < 0:
            return
    matrix = _member_start(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = _member_start(up_matrix, member, tiles, UP_CODEC, STRIDE)

    warp, thread = tl.arange(0, 32 * WARPS) // 32, tl.arange(0, 32 * WARPS) % 32
    if LOAD_AHEAD:
        next_loaded = _load_iteration(matrix, band * K_TILES + warp, CODEC, WARPS, DEPTH)
        up_next_loaded = _load_iteration(up_matrix, band * K_TILES + warp, UP_CODEC, WARPS, DEPTH)
        await_inputs(PDL)
    _, thread_job = _block_of_jobs(block, members, job_lists, tokens, GROUPS, thread // 4, JOBS)
    first = x + (thread_job // JOBS_PER_INPUT).to(tl.int64) * INPUTS + 32 * (thread % 4)
    acc = tl.zeros((WARPS, 16, JOBS), tl.float32)
    up_acc = tl.zeros((WARPS, 16, JOBS), tl.float32)
    for start in tl.range(0, K_TILES, DEPTH * WARPS, loop_unroll_factor=1):
        tile = band * K_TILES + start + warp
        if LOAD_AHEAD:
            loaded, up_loaded = next_loaded, up_next_loaded
            if start + DEPTH * WARPS < K_TILES:
                next_loaded = _load_iteration(matrix, tile + DEPTH * WARPS, CODEC, WARPS, DEPTH)
                up_next_loaded = _load_iteration(
                    up_matrix, tile + DEPTH * WARPS, UP_CODEC, WARPS, DEPTH
                )
        else:
            loaded = _load_iteration(matrix, tile, CODEC, WARPS, DEPTH)
            up_loaded = _load_iteration(up_matrix, tile, UP_CODEC, WARPS, DEPTH)
        for i in tl.static_range(DEPTH):
            inputs = _load_gemv_inputs(first + 128 * (start + i * WARPS + warp), thread_job >= 0)
            units = unpack_tiles(loaded[i], matrix, tile, table, tiles, CODEC, PTX)
            acc = tl.dot(_operand_order(units, GEMV_K_WIDTH), inputs, acc)
            if up_matrix is not None:
                units = unpack_tiles(up_loaded[i], up_matrix, tile, up_table, tiles, UP_CODEC, PTX)
                up_acc = tl.dot(_operand_order(units, GEMV_K_WIDTH), inputs, up_acc)
            tile += WARPS
    row = 16 * band + tl.arange(0, 16)
    if up_matrix is None:
        _epilogue(out, tl.sum(acc, 0), None, limit, weights, job, row, outputs)
    else:
        acc, up_acc = tl.sum(tl.join(acc, up_acc), 0).split()
        _epilogue(out, acc, up_acc, limit, weights, job, row, outputs)


@triton.jit
def _load_gemm_weights(matrix, tile, table, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Loads and dequantises one tile for each warp -> f16 [16 * warps, 128], in operand order."""
    units = unpack_tiles(
        load_tiles(matrix, tile, CODEC, ""), matrix, tile, table, tiles, CODEC, PTX
    )
    return _operand_order(units, GEMM_K_WIDTH).reshape(tile.shape[0] // 2, 128)


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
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
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMM for blocks of JOBS jobs. The grid is (blocks * cdiv(bands, WARPS), SPLIT_K).

    Each warp computes 16 outputs for all of a block's jobs. `x` must have been through
    `operand_order_kernel`. With SPLIT_K > 1, `out` takes f32 partial sums, which
    `split_k_reduce_kernel` adds up.
    """
    K_TILES: tl.constexpr = INPUTS // 128
    bands = tl.cdiv(outputs, 16)
    tiles, programs_per_block = bands * K_TILES, tl.cdiv(bands, WARPS)
    table, up_table = _fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    await_inputs(PDL)
    block, first_band = (
        tl.program_id(0) // programs_per_block,
        tl.program_id(0) % programs_per_block * WARPS,
    )
    member, job = _block_of_jobs(
        block, members, job_lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS
    )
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
    acc = tl.zeros((16 * WARPS, JOBS), tl.float32)
    up_acc = tl.zeros((16 * WARPS, JOBS), tl.float32)
    for iteration in range(K_TILES // SPLIT_K):
        k_tile = tl.program_id(1) * (K_TILES // SPLIT_K) + iteration
        inputs, tile = tl.load(first + 128 * k_tile).T, band * K_TILES + k_tile
        acc = tl.dot(_load_gemm_weights(matrix, tile, table, tiles, CODEC, PTX), inputs, acc)
        if up_matrix is not None:
            values = _load_gemm_weights(up_matrix, tile, up_table, tiles, UP_CODEC, PTX)
            up_acc = tl.dot(values, inputs, up_acc)
        # Touching the accumulators waits for the MMAs. On Hopper, Triton 3.6 otherwise unpacks the
        # next weights into registers that an MMA in flight has yet to read.
        acc = opaque(acc, PTX)
        if up_matrix is not None:
            up_acc = opaque(up_acc, PTX)
    row = 16 * first_band + tl.arange(0, 16 * WARPS)
    if SPLIT_K > 1:
        MATRICES: tl.constexpr = 1 if up_matrix is None else 2
        partial = tl.where(job < 0, -1, (job * SPLIT_K + tl.program_id(1)) * MATRICES)
        _epilogue(out, acc, None, limit, None, partial, row, outputs)
        if up_matrix is not None:
            _epilogue(out + outputs, up_acc, None, limit, None, partial, row, outputs)
    elif up_matrix is None:
        _epilogue(out, acc, None, limit, weights, job, row, outputs)
    else:
        _epilogue(out, acc, up_acc, limit, weights, job, row, outputs)


@triton.jit
def split_k_reduce_kernel(
    partials, out, limit, outputs, SPLIT_K: tl.constexpr, MATRICES: tl.constexpr, PDL: tl.constexpr
):
    """Adds split-K partial sums in a fixed order, and applies the SwiGLU if MATRICES is 2.

    Takes f32 [jobs, SPLIT_K, MATRICES, outputs], and writes f16 or f32 [jobs, outputs].
    """
    await_inputs(PDL)
    job = tl.program_id(0) + tl.zeros((1,), tl.int32)
    partials += tl.program_id(0).to(tl.int64) * SPLIT_K * MATRICES * outputs
    row, accs = 512 * tl.program_id(1) + tl.arange(0, 512), ()
    for matrix in tl.static_range(MATRICES):
        acc = tl.zeros((512, 1), tl.float32)
        for split in tl.static_range(SPLIT_K):
            first = partials + (split * MATRICES + matrix) * outputs
            acc += tl.load(first + row, mask=row < outputs, other=0.0)[:, None]
        accs += (acc,)
    if MATRICES == 1:
        _epilogue(out, accs[0], None, limit, None, job, row, outputs)
    else:
        _epilogue(out, accs[0], accs[1], limit, None, job, row, outputs)


@triton.jit(do_not_specialize=["runs"])
def operand_order_kernel(x, out, runs, RUNS: tl.constexpr, PDL: tl.constexpr):
    """Permutes each run of 128 f16 inputs, so that `gemm_kernel` loads them without a shuffle."""
    await_inputs(PDL)
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = 128 * run + tl.arange(0, 128)[None, :]
    values = _operand_order(
        tl.load(x + place, mask=run < runs).reshape(1, RUNS, 4, 32), GEMM_K_WIDTH
    )
    tl.store(out + place, values.reshape(RUNS, 128), mask=run < runs)
