"""Hyper-connections. The streams reach an RMS near 1,000, so they are f32 throughout."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import HyperConnection, Residual
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs, opaque, prefetch, reciprocal
from finback.ops.triton.vectors import rms_norm

STREAMS = 4
SPREAD_ROWS = 256  # steps of no more rows fill the GPU only if their columns are spread over it
ROW_EDGES = (BATCH_INVARIANT_TOKENS, SPREAD_ROWS)
SUMS = tl.constexpr(32)  # for each token and split: its mixes, and last its sum of squares


@triton.jit(do_not_specialize=["tokens", "first_parts", "second_parts"])
def update_kernel(
    hidden,
    mixing,
    first,
    second,
    fn,
    sums,
    tokens,
    first_parts,
    second_parts,
    WIDTH: tl.constexpr,
    MIXES: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Mixes the last outputs into the streams, and takes a share of the next `fn`'s products.

    With no parts the streams stay as they are. That is decided at run time, so that the first
    layer of a stage runs the very code, and gets the very bits, that it would in mid-stage.
    """
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    split, mix = tl.program_id(1), tl.arange(0, SUMS)
    if PDL and MIXES > 0:
        if tl.program_id(0) == 0:
            share: tl.constexpr = MIXES * 4 * WIDTH // SPLITS
            prefetch(fn + split * share, share * fn.dtype.element_ty.primitive_bitwidth // 8)
    await_inputs(PDL)
    live = token < tokens
    changes = live & (first_parts > 0)
    factors = ()
    for i in tl.static_range(20):
        identity = 1.0 if i // 4 - 1 == i % 4 else 0.0
        factors += (tl.load(mixing + token * 20 + i, mask=changes, other=identity),)

    mixes = tl.zeros((SUMS, COLUMNS) if TOKENS == 1 else (TOKENS, SUMS), tl.float32)
    squares = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(0, WIDTH // SPLITS, COLUMNS):
        column = split * (WIDTH // SPLITS) + start + tl.arange(0, COLUMNS)[None, :]
        output = tl.load(second + token * WIDTH + column, mask=live & (second_parts > 0), other=0.0)
        for part in tl.static_range(MAX_PARTS):
            place = first + (token * first_parts + part) * WIDTH + column
            output += tl.load(place, mask=live & (part < first_parts), other=0.0)
        old, own = (), hidden + token * 4 * WIDTH + column
        for source in tl.static_range(4):
            old += (tl.load(own + source * WIDTH, mask=live, other=0.0),)
        if MIXES > 0:
            fns = ()
            for stream in tl.static_range(4):
                place = fn + (mix[:, None] * 4 + stream) * WIDTH + column
                fns += (tl.load(place, mask=mix[:, None] < MIXES, other=0.0),)
        tl.debug_barrier()  # several threads may read a value that one is about to overwrite
        for stream in tl.static_range(4):
            new = factors[stream] * output
            for source in tl.static_range(4):
                new = tl.fma(factors[4 + 4 * source + stream], old[source], new)
            tl.store(own + stream * WIDTH, new, mask=changes)
            if MIXES > 0:
                weights = fns[stream].to(tl.float32)
                new = opaque(new, PTX)  # or it is computed again in the product's layout
                if TOKENS == 1:
                    mixes += weights * new
                else:
                    mixes = tl.dot(new, weights.T, mixes, "tf32x3" if PTX else "ieee")
                squares += new * new
    if MIXES > 0:
        if TOKENS == 1:
            mixes = tl.sum(mixes, 1)[None, :]
        mixes = tl.where(mix == SUMS - 1, tl.sum(squares, 1)[:, None], mixes)
        tl.store(sums + (token * SPLITS + split) * SUMS + mix, mixes, mask=live)


@triton.jit
def _entry(values, index: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0.0))


@triton.jit
def _rescale(matrix, factors, divisors, eps, ALONG: tl.constexpr, PTX: tl.constexpr):
    """Half a Sinkhorn round on 16 scalars, of which those ALONG apart are to sum to one.

    The matrix stays as it is, and only its rows' and columns' factors change. Takes the other
    side's factors and this side's divisors; gives this side's factors and divisors.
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
def _store_sinkhorn(out, mixes, eps, ROUNDS: tl.constexpr, PTX: tl.constexpr):
    """In scalars, since 39 sums in a row across threads would outlast the rest of the kernel."""
    matrix, one = (), tl.full((), 1.0, tl.float32)
    for source in tl.static_range(4):
        logits, weights = (), ()
        for i in tl.static_range(4):
            logits += (_entry(mixes, 8 + 4 * source + i),)
        highest = tl.maximum(tl.maximum(logits[0], logits[1]), tl.maximum(logits[2], logits[3]))
        for i in tl.static_range(4):
            weights += (tl.exp(logits[i] - highest),)
        for i in tl.static_range(4):
            matrix += (weights[i] / (weights[0] + weights[1] + weights[2] + weights[3]) + eps,)
    rows, row_sums = (one, one, one, one), (one, one, one, one)
    columns, column_sums = _rescale(matrix, rows, rows, eps, 4, PTX)
    for _ in range(ROUNDS - 1):
        rows, row_sums = _rescale(matrix, columns, row_sums, eps, 1, PTX)
        columns, column_sums = _rescale(matrix, rows, column_sums, eps, 4, PTX)
    for cell in tl.static_range(16):
        tl.store(out + cell, rows[cell // 4] * matrix[cell] * columns[cell % 4])


# Loaded one by one, a sum lands in the lane of its number, which is where `_entry` wants it.
@triton.jit(do_not_specialize_on_alignment=["sums"])
def collapse_kernel(
    hidden,
    sums,
    base,
    scale,
    gain,
    x,
    mixing,
    norm_eps,
    hc_eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROUNDS: tl.constexpr,
    MIXES: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """A token's first program makes the sub-layer's input; its second, the way back."""
    token, mix = tl.program_id(0).to(tl.int64), tl.arange(0, SUMS)
    column, values = tl.arange(0, BLOCK)[None, :], ()
    wanted = (column < WIDTH) & (tl.program_id(1) == 0)
    gains = tl.load(gain + column, mask=wanted, other=0.0)
    bases = tl.load(base + mix, mask=mix < MIXES, other=0.0)
    scales = tl.load(scale + tl.minimum(mix // 4, 2), mask=mix < MIXES, other=0.0)
    await_inputs(PDL)
    shares = tl.load(sums + (token * SPLITS + tl.arange(0, SPLITS)[:, None]) * SUMS + mix)
    for stream in tl.static_range(4):
        values += (tl.load(hidden + (token * 4 + stream) * WIDTH + column, wanted, 0.0),)
    totals = tl.sum(shares, 0)
    mixes = scales * (totals * tl.rsqrt(_entry(totals, SUMS - 1) / (4 * WIDTH) + norm_eps)) + bases
    gates = tl.sigmoid(mixes)
    if tl.program_id(1) == 0:
        mixed = tl.zeros((1, BLOCK), tl.float32)
        for stream in tl.static_range(4):
            mixed += (_entry(gates, stream) + hc_eps) * values[stream]
        mixed = gains * rms_norm(mixed, norm_eps, WIDTH)
        tl.store(x + token * WIDTH + column, mixed, mask=column < WIDTH)
    elif mixing is not None:
        for stream in tl.static_range(4):
            tl.store(mixing + token * 20 + stream, 2 * _entry(gates, 4 + stream))
        _store_sinkhorn(mixing + token * 20 + 4, mixes, hc_eps, ROUNDS, PTX)


def hc_post(launch: Launcher, config: Config, residual: Residual) -> Tensor:
    if residual.mixing is not None:
        _update(launch, config, residual, None)
    return residual.hidden


def hc_pre(
    launch: Launcher, config: Config, residual: Residual, hc: HyperConnection
) -> tuple[Tensor, Residual]:
    hidden, tokens = residual.hidden, len(residual.hidden)
    sums = _update(launch, config, residual, hc.fn)
    x = launch.empty(tokens, config.hidden_size, dtype=torch.float16)
    mixing = launch.empty(tokens, 1 + STREAMS, STREAMS) if len(hc.base) > STREAMS else None
    # Every warp repeats the Sinkhorn rounds, which are the longest part of a small step's kernel.
    warps = 4 if tokens <= BATCH_INVARIANT_TOKENS and config.hidden_size <= 4096 else 8
    launch(
        collapse_kernel,
        (tokens, 1 if mixing is None else 2),
        hidden,
        sums,
        hc.base,
        hc.scale,
        hc.gain,
        x,
        mixing,
        config.norm_eps,
        config.hc_eps,
        WIDTH=config.hidden_size,
        BLOCK=triton.next_power_of_2(config.hidden_size),
        SPLITS=sums.shape[1],
        ROUNDS=config.sinkhorn_rounds,
        MIXES=len(hc.base),
        PTX=launch.target.ptx,
        num_warps=warps,
        **launch.registers(min(1024 // warps, 255)),
    )
    return x, Residual(hidden, mixing)


def _update(launch: Launcher, config: Config, residual: Residual, fn: Tensor | None) -> Tensor:
    hidden, tokens, columns = residual.hidden, len(residual.hidden), 64
    # The streams stand in for a missing operand, of which no part is read.
    first, second = (*residual.outputs, hidden, hidden)[:2]
    parts = [output.shape[1] for output in residual.outputs] + [0, 0]
    max_splits = math.gcd(config.hidden_size // columns, 64)
    splits = max_splits if tokens <= SPREAD_ROWS else min(max_splits, 8)
    together = 1 if tokens <= BATCH_INVARIANT_TOKENS else 16
    sums = launch.empty(tokens, splits, SUMS.value)
    launch(
        update_kernel,
        (triton.cdiv(tokens, together), splits),
        hidden,
        hidden if residual.mixing is None else residual.mixing,
        first,
        second,
        fn,
        sums,
        tokens,
        *parts[:2],
        WIDTH=config.hidden_size,
        MIXES=0 if fn is None else len(fn),
        MAX_PARTS=config.experts_used,
        TOKENS=together,
        COLUMNS=columns,
        SPLITS=splits,
        PTX=launch.target.ptx,
        num_stages=1,
        **launch.registers(168),
    )
    return sums
