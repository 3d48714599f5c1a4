"""AMD's GEMV, a plain sum that stands in for `gemv_kernel`. That and `gemm.py` define the terms.

AMD's MMA instructions take 16 jobs, and their operands would have to cross shared memory. Here a
thread multiplies the units that it has decoded by their own inputs, and no value leaves it until K
is done. So a single token pays for one job only.

A thread adds a job's products in the order of K, and `sum_splits` adds the threads and the splits
in a fixed tree. Neither depends on the size of the block, which gives batch invariance.
"""

import triton
import triton.language as tl

from finback.ops.triton.codecs.parts import four_words
from finback.ops.triton.gemm import block_of_jobs, epilogue, fetch_tables, matrix_of
from finback.ops.triton.gemv import sum_splits
from finback.ops.triton.primitives import await_inputs, high_half, low_half, stack
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import decode_tiles, dequantize, load_whole_tiles


@triton.jit
def _widen(pairs):
    """Converts a tuple of f16 pairs to one of f32. The compiler folds that into each FMA."""
    values = ()
    for i in tl.static_range(len(pairs)):
        values += (low_half(pairs[i]).to(tl.float32), high_half(pairs[i]).to(tl.float32))
    return values


@triton.jit
def _load_rows(matrix, tile, table, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Returns each thread's units of a tile's upper and lower row, each as a tuple of 32 f32."""
    thread = tl.arange(0, tile.shape[0]) % 32
    whole = load_whole_tiles(matrix, tile, 0, thread, tiles, CODEC, PTX)
    upper, lower = decode_tiles(whole, tile, thread, table, CODEC, PTX)
    return _widen(dequantize(upper, CODEC, PTX)), _widen(dequantize(lower, CODEC, PTX))


@triton.jit
def _add_products(rows, first, acc, PTX: tl.constexpr):
    """Adds to each row's sum its dot product with the unit of inputs at `first`, a u32 pointer."""
    inputs, sums = (), ()
    for run in tl.static_range(0, 16, 4):
        inputs += _widen(four_words(first + run, "", PTX))
    for row in tl.static_range(len(rows)):
        total = acc[row]
        for i in tl.static_range(32):
            total = tl.fma(rows[row][i], inputs[i], total)
        sums += (total,)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def gemv_amd_kernel(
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
    """GEMV for blocks of JOBS jobs, with 32 threads for each split. The grid is (blocks, bands)."""
    tl.static_assert(WARPS <= SPLIT_K)
    K_TILES: tl.constexpr = INPUTS // 128
    MATRICES: tl.constexpr = 1 if up_matrix is None else 2
    block, band, tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(outputs, 16) * K_TILES
    table, up_table = fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    await_inputs(PDL)
    member, job = block_of_jobs(block, members, job_lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    table, up_table = await_table(table), await_table(up_table)
    if member < 0:
        return
    matrix = matrix_of(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = matrix_of(up_matrix, member, tiles, UP_CODEC, STRIDE)
    split, thread = tl.arange(0, 32 * SPLIT_K) // 32, tl.arange(0, 32 * SPLIT_K) % 32
    vectors, acc = (), ()
    for i in tl.static_range(JOBS):
        _, own = block_of_jobs(block, members, job_lists, tokens, GROUPS, i, JOBS)
        # Surplus columns repeat real work, and their results are not stored.
        source = (tl.maximum(own, 0) // JOBS_PER_INPUT).to(tl.int64)
        vectors += (x.to(tl.pointer_type(tl.uint32)) + source * (INPUTS // 2),)
        for _ in tl.static_range(2 * MATRICES):
            acc += (tl.zeros(thread.shape, tl.float32),)
    for start in range(0, K_TILES, SPLIT_K):
        tile, updated = band * K_TILES + start + split, ()
        rows = _load_rows(matrix, tile, table, tiles, CODEC, PTX)
        if up_matrix is not None:
            rows += _load_rows(up_matrix, tile, up_table, tiles, UP_CODEC, PTX)
        word = 64 * (start + split) + 16 * (thread % 4)
        for i in tl.static_range(JOBS):
            updated += _add_products(rows, vectors[i] + word, acc[len(updated) :], PTX)
        acc = updated
    # The axes are split, g, t, job, matrix and half.
    parts = stack(acc).reshape(SPLIT_K, 8, 4, JOBS, MATRICES, 2).permute(5, 1, 3, 4, 0, 2)
    sums = sum_splits(parts.reshape(16, JOBS * MATRICES, 4 * SPLIT_K))
    row = 16 * band + tl.arange(0, 16)
    if up_matrix is None:
        epilogue(out, sums, None, limit, weights, job, row, outputs)
    else:
        gate, up = sums.reshape(16, JOBS, 2).split()
        epilogue(out, gate, up, limit, weights, job, row, outputs)
