"""AMD's GEMM, which stands in for `gemm_kernel` and `split_k_kernel`. `gemm.py` defines the terms.

The tiles do not follow AMD's MMA operands, so both operands cross shared memory, and the inputs
need no reordering first. On RDNA 3 a thread holds whole rows of an operand, and those of a whole
tile would spill. So a tile is multiplied in *parts*, each of which has some columns of every unit.
"""

import triton
import triton.language as tl

from finback.ops.triton.gemm import block_of_jobs, fetch_tables, matrix_of
from finback.ops.triton.gemv import store_split
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.tables import await_table
from finback.ops.triton.tiles import load_tiles, unpack_tiles


@triton.jit
def _cut(units, PARTS: tl.constexpr):
    """Cuts f16 [rows, 4 units, n] into a tuple of PARTS operands, each [rows, 4 * n / PARTS]."""
    rows: tl.constexpr = units.shape[0]
    if PARTS == 1:
        return (units.reshape(rows, 4 * units.shape[2]),)
    else:
        first, last = units.reshape(rows, 4, 2, units.shape[2] // 2).permute(0, 1, 3, 2).split()
        return _cut(first, PARTS // 2) + _cut(last, PARTS // 2)


@triton.jit
def _load_parts(
    matrix, tile, table, tiles, CODEC: tl.constexpr, PARTS: tl.constexpr, PTX: tl.constexpr
):
    """Loads and dequantises one tile for each 32 of `tile`, and cuts them into parts."""
    loaded = load_tiles(matrix, tile, CODEC, "")
    units = unpack_tiles(loaded, matrix, tile, table, tiles, CODEC, PTX)
    return _cut(units.reshape(tile.shape[0] // 2, 4, 32), PARTS)


@triton.jit(do_not_specialize=["tokens"])
def gemm_amd_kernel(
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
    PARTS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMM for blocks of JOBS jobs. The grid is (blocks * cdiv(bands, WARPS), SPLIT_K).

    With SPLIT_K > 1, `out` takes f32 partial sums, which `split_k_reduce_kernel` adds up.
    """
    K_TILES: tl.constexpr = INPUTS // 128
    RUN: tl.constexpr = 32 // PARTS
    bands, split = tl.cdiv(outputs, 16), tl.program_id(1)
    tiles, programs_per_block = bands * K_TILES, tl.cdiv(bands, WARPS)
    block = tl.program_id(0) // programs_per_block
    first_band = tl.program_id(0) % programs_per_block * WARPS
    table, up_table = fetch_tables(codebook, CODEC, UP_CODEC, PTX)
    await_inputs(PDL)
    member, job = block_of_jobs(block, members, job_lists, tokens, GROUPS, tl.arange(0, JOBS), JOBS)
    table, up_table = await_table(table), await_table(up_table)
    if member < 0:
        return
    matrix = matrix_of(matrix, member, tiles, CODEC, STRIDE)
    if up_matrix is not None:
        up_matrix = matrix_of(up_matrix, member, tiles, UP_CODEC, STRIDE)
    # Surplus warps and columns repeat real work, and their results are not stored.
    band = tl.minimum(first_band + tl.arange(0, 32 * WARPS) // 32, bands - 1)
    source, column = (tl.maximum(job, 0) // JOBS_PER_INPUT).to(tl.int64), tl.arange(0, 4 * RUN)
    first = x + source[:, None] * INPUTS + (column // RUN * 32 + column % RUN)[None, :]
    acc = tl.zeros((16 * WARPS, JOBS), tl.float32)
    up_acc = tl.zeros((16 * WARPS, JOBS), tl.float32)
    for k_tile in range(split, K_TILES, SPLIT_K):
        tile = band * K_TILES + k_tile
        parts = _load_parts(matrix, tile, table, tiles, CODEC, PARTS, PTX)
        if up_matrix is not None:
            up_parts = _load_parts(up_matrix, tile, up_table, tiles, UP_CODEC, PARTS, PTX)
        for part in tl.static_range(PARTS):
            inputs = tl.load(first + (128 * k_tile + RUN * part)).T
            acc = tl.dot(parts[part], inputs, acc)
            if up_matrix is not None:
                up_acc = tl.dot(up_parts[part], inputs, up_acc)
    row = 16 * first_band + tl.arange(0, 16 * WARPS)
    if up_matrix is None:
        store_split(out, acc, None, limit, weights, job, row, outputs, split, SPLIT_K)
    else:
        store_split(out, acc, up_acc, limit, weights, job, row, outputs, split, SPLIT_K)
