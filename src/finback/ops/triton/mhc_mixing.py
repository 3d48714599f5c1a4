"""mHC's post weights and comb matrix, which say how a sub-layer's output is to be mixed in.

Nothing needs them until the sub-layer has ended, so in a CUDA graph they are computed beside it.
`hc_mixes_kernel` is a split-K GEMM of the hidden states with `HyperConnection.fn`, and
`hc_sinkhorn_kernel` finishes it. In V4.1 they also find the next sub-layer's pre weights.
"""

import triton
import triton.language as tl

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import HyperConnection, Residual
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs, prefetch, reciprocal, stack

MIXES = tl.constexpr(20)  # the rows of `fn` after the four for the pre weights
SUMS = tl.constexpr(32)  # floats for each token and split: the mixes, and last the sum of squares
WARPS = 4
SINKHORN_TOKENS = 4  # for each warp
MAX_SHORT_TOKENS = 1024  # smaller steps need many splits of K to fill the GPU
TOKEN_THRESHOLDS = (BATCH_INVARIANT_TOKENS, MAX_SHORT_TOKENS)


@triton.jit
def _load_units(first, count, ROWS: tl.constexpr, INPUTS: tl.constexpr, VECTOR: tl.constexpr):
    """Loads 8 adjacent values for each thread from every eighth of ROWS rows -> [threads, n, 8].

    `first` points into each thread's first row, which four threads share. Rows from `count` on give
    zeros. A load takes VECTOR values.
    """
    threads: tl.constexpr = first.shape[0]
    row, runs = tl.arange(0, threads)[:, None] % 32 // 4, ()
    for skip in tl.static_range(0, ROWS, 8):
        for start in tl.static_range(0, 8, VECTOR):
            place = first[:, None] + skip * INPUTS + start + tl.arange(0, VECTOR)
            runs += (tl.load(place, row + skip < count, 0.0),)
    units = stack(runs).reshape(threads, VECTOR, ROWS // VECTOR).permute(0, 2, 1)
    return units.reshape(threads, ROWS // 8, 8)


@triton.jit
def _operand(units, K_WIDTH: tl.constexpr):
    """Arranges units as an MMA operand lies in registers: -> f32 [warps, rows, 32].

    The four threads of a row alternate in runs of K_WIDTH values. Any order of K gives the same dot
    product if both operands have it, and in this one no value has to leave its thread.
    """
    warps: tl.constexpr = units.shape[0] // 32
    tiles: tl.constexpr = units.shape[1]
    units = units.to(tl.float32).reshape(warps, 8, 4, tiles, 8 // K_WIDTH, K_WIDTH)
    return units.permute(0, 3, 1, 4, 2, 5).reshape(warps, 8 * tiles, 32)


@triton.jit
def _split_tf32(x):
    """Splits f32 into the bits that a tf32 product keeps, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _multiply(weights, values, acc, PTX: tl.constexpr):
    """Adds the product of two sets of units to `acc`, to about the precision of f32."""
    # This is the kWidth that Triton chooses. Any other would cost shuffles.
    K_WIDTH: tl.constexpr = 64 // weights.dtype.primitive_bitwidth
    left, right = _operand(weights, K_WIDTH), _operand(values, K_WIDTH).permute(0, 2, 1)
    if not PTX:
        return tl.dot(left, right, acc, "ieee")
    elif weights.dtype == tl.float32:
        return tl.dot(left, right, acc, "tf32x3")
    else:  # f16 is exact in tf32
        high, low = _split_tf32(right)
        return tl.dot(left, high, tl.dot(left, low, acc, "tf32"), "tf32")


@triton.jit(do_not_specialize=["tokens"])
def hc_mixes_kernel(
    hidden,
    fn,
    sums,
    tokens,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PRE: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Multiplies `hidden`, f32 [T, INPUTS], into partial `sums`, f32 [T, SPLIT_K, SUMS].

    The warps split K further. In each iteration a warp takes DEPTH runs of 32 columns. PRE is 4 if
    the sums start with those of the pre weights, and otherwise 0.
    """
    VECTOR: tl.constexpr = 128 // fn.dtype.element_ty.primitive_bitwidth
    # The last tokens come first, since beside the sub-layer they may be in L2 still.
    first = (tl.num_programs(1) - 1 - tl.program_id(1)).to(tl.int64) * TOKENS
    split, thread = tl.program_id(0), tl.arange(0, 32 * WARPS)
    column = split * (INPUTS // SPLIT_K) + thread // 32 * 32 + thread % 4 * 8
    own = thread % 32 // 4 * INPUTS + column
    if PDL:
        if tl.program_id(1) == 0:
            share: tl.constexpr = (PRE + MIXES) * INPUTS // SPLIT_K
            prefetch(fn + (4 - PRE) * INPUTS + split * share, 16 * share // VECTOR)
    hidden, fn = hidden + first * INPUTS + own, fn + (4 - PRE) * INPUTS + own
    count = (tokens - first).to(tl.int32)
    await_inputs(PDL)
    mixes = tl.zeros((WARPS, SUMS, TOKENS), tl.float32)
    squares = tl.zeros((32 * WARPS, TOKENS // 8), tl.float32)
    for start in range(0, INPUTS // SPLIT_K, 32 * WARPS * DEPTH):
        weights, values = (), ()
        for run in tl.static_range(0, 32 * WARPS * DEPTH, 32 * WARPS):
            weights += (_load_units(fn + start + run, PRE + MIXES, SUMS, INPUTS, VECTOR),)
            values += (_load_units(hidden + start + run, count, TOKENS, INPUTS, 4),)
        tl.debug_barrier()  # or ptxas issues the loads in several batches, and waits for each
        for i in tl.static_range(DEPTH):
            mixes = _multiply(weights[i], values[i], mixes, PTX)
            squares += tl.sum(values[i] * values[i], 2)
    squares = tl.sum(squares.reshape(WARPS, 8, 4, TOKENS // 8), 2).permute(0, 2, 1)
    mix, token = tl.arange(0, SUMS)[:, None], first + tl.arange(0, TOKENS)[None, :]
    mixes = tl.where(mix[None] == SUMS - 1, squares.reshape(WARPS, 1, TOKENS), mixes)
    tl.store(sums + (token * SPLIT_K + split) * SUMS + mix, tl.sum(mixes, 0), token < tokens)


@triton.jit
def _column(values, index: tl.constexpr):
    """Returns column `index` of [tokens, SUMS], as [tokens, 1]."""
    return tl.sum(tl.where(tl.arange(0, SUMS) == index, values, 0.0), 1)[:, None]


@triton.jit
def _rescale(matrix, factors, divisors, eps, ALONG: tl.constexpr, PTX: tl.constexpr):
    """Runs half a Sinkhorn round on the 16 cells of a matrix: on rows if ALONG is 1, columns if 4.

    The matrix stays as it is, and only its rows' and columns' factors change. Takes the other
    axis's factors and this axis's divisors, and returns this axis's factors and divisors.
    """
    inverses, sums = (), ()
    for line in tl.static_range(4):
        total = eps * divisors[line]
        for i in tl.static_range(4):
            total = tl.fma(matrix[line * (5 - ALONG) + i * ALONG], factors[i], total)
        inverses += (reciprocal(total, PTX),)
        sums += (total,)
    return inverses, sums


@triton.jit
def _sinkhorn(logits, eps, ROUNDS: tl.constexpr, PTX: tl.constexpr):
    """Makes a tuple of 4 x 4 logits doubly stochastic, by a softmax and Sinkhorn rounds.

    A thread holds a whole matrix, since 39 successive reductions across threads would be slow.
    """
    matrix, one = (), tl.full(logits[0].shape, 1.0, tl.float32)
    for source in tl.static_range(4):
        row, weights = logits[4 * source : 4 * source + 4], ()
        highest = tl.maximum(tl.maximum(row[0], row[1]), tl.maximum(row[2], row[3]))
        for i in tl.static_range(4):
            weights += (tl.exp(row[i] - highest),)
        for i in tl.static_range(4):
            matrix += (weights[i] / (weights[0] + weights[1] + weights[2] + weights[3]) + eps,)
    rows, row_sums = (one, one, one, one), (one, one, one, one)
    columns, column_sums = _rescale(matrix, rows, rows, eps, 4, PTX)
    for _ in range(ROUNDS - 1):
        rows, row_sums = _rescale(matrix, columns, row_sums, eps, 1, PTX)
        columns, column_sums = _rescale(matrix, rows, column_sums, eps, 4, PTX)
    cells = ()
    for cell in tl.static_range(16):
        cells += (rows[cell // 4] * matrix[cell] * columns[cell % 4],)
    return cells


@triton.jit(do_not_specialize=["tokens"])
def hc_sinkhorn_kernel(
    sums,
    base,
    scale,
    mixing,
    pre,
    tokens,
    norm_eps,
    hc_eps,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ROUNDS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Finishes the mixes from their partial sums, and stores `mixing`, f32 [T, 5, 4].

    With `pre`, f32 [T, 4], the sums start with the four that make it.
    """
    PRE: tl.constexpr = 0 if pre is None else 4
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    mix = tl.arange(0, SUMS)[None, :]
    bases = tl.load(base + (4 - PRE) + mix, mix < PRE + MIXES, 0.0)
    scales = tl.where(mix < PRE + 4, tl.load(scale + 1), tl.load(scale + 2))
    if pre is not None:
        scales = tl.where(mix < PRE, tl.load(scale), scales)
    await_inputs(PDL)
    totals = tl.zeros((TOKENS, SUMS), tl.float32)
    for split in tl.static_range(SPLIT_K):
        totals += tl.load(sums + (token * SPLIT_K + split) * SUMS + mix, token < tokens, 0.0)
    inverse = tl.rsqrt(_column(totals, SUMS - 1) / INPUTS + norm_eps)
    mixes, logits = tl.fma(scales, totals * inverse, bases), ()
    for cell in tl.static_range(16):
        logits += (_column(mixes, PRE + 4 + cell),)
    cells, found = _sinkhorn(logits, hc_eps, ROUNDS, PTX), 2 * tl.sigmoid(mixes)
    for cell in tl.static_range(16):
        found = tl.where(mix == PRE + 4 + cell, cells[cell], found)
    if pre is not None:
        tl.store(pre + token * PRE + mix, found / 2 + hc_eps, (token < tokens) & (mix < PRE))
        mix = tl.where(mix < PRE, MIXES, mix - PRE)
    tl.store(mixing + token * MIXES + mix, found, (token < tokens) & (mix < MIXES))


def hc_mixing(
    launch: Launcher, config: Config, residual: Residual, hc: HyperConnection
) -> Residual:
    """Implements `Ops.hc_mixing`: returns the residual with its mixing, and any new `pre`."""
    hidden, tokens, inputs = residual.hidden, len(residual.hidden), hc.fn.shape[1]
    if tokens <= BATCH_INVARIANT_TOKENS:
        block, depth, splits = 8, 4, 32
    else:
        block, depth, splits = 16, 2, 16 if tokens <= MAX_SHORT_TOKENS else 4
    iterations = inputs // (32 * WARPS * depth)
    splits = max(count for count in range(1, splits + 1) if iterations % count == 0)
    sums, mixing = launch.empty(tokens, splits, SUMS.value), launch.empty(tokens, 5, 4)
    pre = None if residual.pre is None else launch.empty(tokens, 4)
    launch(
        hc_mixes_kernel,
        (splits, triton.cdiv(tokens, block)),
        hidden,
        hc.fn,
        sums,
        tokens,
        INPUTS=inputs,
        TOKENS=block,
        WARPS=WARPS,
        DEPTH=1 if launch.target.rdna else depth,  # more runs would spill there
        SPLIT_K=splits,
        PRE=0 if pre is None else 4,
        PTX=launch.target.ptx,
        num_warps=WARPS,
        num_stages=1,
        **launch.registers(128),
    )
    launch(
        hc_sinkhorn_kernel,
        (triton.cdiv(tokens, SINKHORN_TOKENS),),
        sums,
        hc.base,
        hc.scale,
        mixing,
        pre,
        tokens,
        config.norm_eps,
        config.hc_eps,
        INPUTS=inputs,
        TOKENS=SINKHORN_TOKENS,
        SPLIT_K=splits,
        ROUNDS=config.sinkhorn_rounds,
        PTX=launch.target.ptx,
        num_warps=1,
        **launch.registers(168),
    )
    return Residual(hidden, mixing, pre=pre)
