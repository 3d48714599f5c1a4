"""Makes what attention reads: query latents, window rows, compressed rows and indexer keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import Compressor, PagedKV, Recent, Step
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import round_row, store_key, store_row
from finback.ops.triton.state import locate, paged_place


@triton.jit
def normalize_kernel(
    x,
    gain,
    cos_sin,
    out,
    stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
):
    """With `cos_sin`, goes on to make a window row."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + column, mask=column < WIDTH, other=0.0)
    await_inputs(PDL)
    values = tl.load(x + row * stride + column, mask=column < WIDTH, other=0.0)
    values = gains * vectors.rms_norm(values, eps, WIDTH)
    if cos_sin is not None:
        values, _, _ = round_row(vectors.rotate(values, cos_sin, row, 1, ROPE), ROPE)
    tl.store(out + row * WIDTH + column, values, mask=column < WIDTH)


@triton.jit
def _recall(fresh, ring, is_fresh, is_earlier):
    return tl.load(fresh, mask=is_fresh, other=0.0) + tl.load(ring, mask=is_earlier, other=0.0)


@triton.jit(do_not_specialize=["table_stride"])
def compress_kernel(
    values,
    value_ring,
    gates,
    gate_ring,
    ape,
    gain,
    cos_sin,
    signs,
    pool,
    exponents,
    places,
    page_table,
    table_stride,
    value_stride,
    gate_stride,
    eps,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    RING: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A softmax over a group's members for each channel, taken 8 members at a time."""
    MEMBERS: tl.constexpr = RATIO * LANES // WIDTH
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    last, slot, start = locate(places, row)
    if (last + 1) % RATIO != 0:
        return
    column = tl.arange(0, WIDTH)[None, :]
    highest = tl.full((1, WIDTH), -1e30, tl.float32)
    total = tl.zeros((1, WIDTH), tl.float32)
    pooled = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, MEMBERS, 8):
        member = first + tl.arange(0, 8)[:, None]
        position, lane = last + 1 - MEMBERS + member, member // RATIO * WIDTH + column
        is_fresh, is_earlier = position >= start, (position >= 0) & (position < start)
        step_row, earlier = row + position - last, (slot * RING + position % RING) * LANES + lane
        value = _recall(
            values + step_row * value_stride + lane, value_ring + earlier, is_fresh, is_earlier
        )
        gate = _recall(
            gates + step_row * gate_stride + lane, gate_ring + earlier, is_fresh, is_earlier
        )
        gate += tl.load(ape + member % RATIO * LANES + lane)
        gate = tl.where(position >= 0, gate, float("-inf"))
        higher = tl.maximum(highest, tl.max(gate, 0, keep_dims=True))
        weight, decay = tl.exp(gate - higher), tl.exp(highest - higher)
        total = total * decay + tl.sum(weight, 0, keep_dims=True)
        pooled = pooled * decay + tl.sum(weight * value, 0, keep_dims=True)
        highest = higher
    pooled = tl.load(gain + column) * vectors.rms_norm(pooled / total, eps, WIDTH)
    pooled = vectors.rotate(pooled, cos_sin, row, 1, ROPE)
    place = paged_place(page_table + slot * table_stride, last // RATIO, True, PAGE_ROWS)
    if signs is not None:
        store_key(
            pool, exponents, place, vectors.hadamard(pooled, vectors.load_signs(signs, WIDTH))
        )
    else:
        store_row(pool, exponents, place, pooled, ROPE)


def rms_norm(
    launch: Launcher, config: Config, x: Tensor, gain: Tensor, cos_sin: Tensor | None
) -> Tensor:
    out = launch.empty(*x.shape, dtype=torch.float16)
    launch(
        normalize_kernel,
        (len(x),),
        x,
        gain,
        cos_sin,
        out,
        x.stride(0),
        config.norm_eps,
        WIDTH=x.shape[1],
        BLOCK=triton.next_power_of_2(x.shape[1]),
        ROPE=config.rope_dim,
    )
    return out


def compress(
    launch: Launcher,
    config: Config,
    values: Recent,
    gates: Recent,
    compressor: Compressor,
    cos_sin: Tensor,
    paged: PagedKV,
    step: Step,
    signs: Tensor | None,
) -> None:
    """With the Hadamard matrix `signs`, makes indexer keys instead of compressed rows."""
    launch(
        compress_kernel,
        (len(step.places),),
        values.fresh,
        values.ring,
        gates.fresh,
        gates.ring,
        compressor.ape,
        compressor.gain,
        cos_sin,
        signs,
        paged.values,
        paged.exponents,
        step.places,
        step.page_table,
        step.page_table.stride(0),
        values.fresh.stride(0),
        gates.fresh.stride(0),
        config.norm_eps,
        RATIO=compressor.ratio,
        WIDTH=len(compressor.gain),
        LANES=values.ring.shape[2],
        RING=values.ring.shape[1],
        PAGE_ROWS=paged.values.shape[1],
        ROPE=config.rope_dim,
        num_stages=1,
    )
