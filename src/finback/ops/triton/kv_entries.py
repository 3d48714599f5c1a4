"""Kernels that make what attention reads: query latents, KV entries and indexer keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import V41, Config
from finback.ops.operands import Compressor, PagedKV, Recent, Step
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs, prefetch
from finback.ops.triton.rounding import round_fp8_window, round_kv_entry, store_key, store_kv_entry


@triton.jit
def rms_norm_kernel(
    x,
    gain,
    cos_sin,
    out,
    stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE: tl.constexpr,
    ALL_FP8: tl.constexpr,
    PDL: tl.constexpr,
):
    """RMS-normalises one token. With `cos_sin`, RoPE and rounding then make a window KV entry."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + column, mask=column < WIDTH, other=0.0)
    await_inputs(PDL)
    values = tl.load(x + token * stride + column, mask=column < WIDTH, other=0.0)
    values = gains * vectors.rms_norm(values, eps, WIDTH)
    if cos_sin is not None:
        values = vectors.rotate(values, cos_sin, token, 1, ROPE)
        values, _, _ = round_fp8_window(values) if ALL_FP8 else round_kv_entry(values, ROPE)
    tl.store(out + token * WIDTH + column, values, mask=column < WIDTH)


@triton.jit
def _load_recent(fresh, ring, is_fresh, is_earlier):
    """Loads each value from this step's tokens or from the ring, or gives 0 if from neither."""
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
    COLUMNS: tl.constexpr,
    RING: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Pools the group that a token completes, if any, into a compressed KV entry or indexer key.

    For each channel, an online softmax of the gates weighs the group's tokens, ROWS at once. Where
    groups overlap, COLUMNS is twice WIDTH and the previous group's tokens take part too. The result
    is normalised, rotated, rounded and stored in the paged pool.

    Its time is that of dependent loads, so it makes most of them before `await_inputs`. Those of
    what a step writes go past the L1 cache.
    """
    POOLED_TOKENS: tl.constexpr = RATIO * COLUMNS // WIDTH
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    last = tl.load(places + 4 * token, volatile=True)
    slot = tl.load(places + 4 * token + 1, volatile=True).to(tl.int64)
    start = tl.load(places + 4 * token + 2, volatile=True)
    if (last + 1) % RATIO != 0:
        await_inputs(PDL)  # or the next kernel could overtake the previous one
        return
    entry = last // RATIO
    page = tl.load(page_table + slot * table_stride + entry // PAGE_ENTRIES, volatile=True)
    gains = tl.load(gain + column)
    cos, sin = vectors.load_rotation(cos_sin, token, WIDTH, ROPE, ".cg")
    if signs is not None:
        signs = vectors.load_signs(signs, WIDTH)
    if PDL:
        prefetch(ape, 4 * RATIO * COLUMNS)
        if start > last + 1 - POOLED_TOKENS:
            prefetch(value_ring + slot * RING * COLUMNS, 4 * RING * COLUMNS)
            prefetch(gate_ring + slot * RING * COLUMNS, 4 * RING * COLUMNS)
    await_inputs(PDL)
    running_max = tl.full((1, WIDTH), -1e30, tl.float32)
    total = tl.zeros((1, WIDTH), tl.float32)
    pooled = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, POOLED_TOKENS, ROWS):
        offset = first + tl.arange(0, ROWS)[:, None]
        position, source_column = (
            last + 1 - POOLED_TOKENS + offset,
            offset // RATIO * WIDTH + column,
        )
        is_fresh, is_earlier = position >= start, (position >= 0) & (position < start)
        step_token, earlier = (
            token + position - last,
            (slot * RING + position % RING) * COLUMNS + source_column,
        )
        value = _load_recent(
            values + step_token * value_stride + source_column,
            value_ring + earlier,
            is_fresh,
            is_earlier,
        )
        gate = _load_recent(
            gates + step_token * gate_stride + source_column,
            gate_ring + earlier,
            is_fresh,
            is_earlier,
        )
        gate += tl.load(ape + offset % RATIO * COLUMNS + source_column)
        gate = tl.where(position >= 0, gate, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(gate, 0, keep_dims=True))
        weight, decay = tl.exp(gate - new_max), tl.exp(running_max - new_max)
        total = total * decay + tl.sum(weight, 0, keep_dims=True)
        pooled = pooled * decay + tl.sum(weight * value, 0, keep_dims=True)
        running_max = new_max
    pooled = vectors.apply_rotation(gains * vectors.rms_norm(pooled / total, eps, WIDTH), cos, sin)
    place = page.to(tl.int64) * PAGE_ENTRIES + entry % PAGE_ENTRIES
    if signs is not None:
        store_key(pool, exponents, place, vectors.hadamard(pooled, signs))
    else:
        store_kv_entry(pool, exponents, place, pooled, ROPE)


def rms_norm(
    launch: Launcher, config: Config, x: Tensor, gain: Tensor, cos_sin: Tensor | None
) -> Tensor:
    """Maps f32 [T, n] to f16 [T, n]: `Ops.rms_norm`, or with `cos_sin`, `Ops.window_kv`."""
    out = launch.empty(*x.shape, dtype=torch.float16)
    launch(
        rms_norm_kernel,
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
        ALL_FP8=config.architecture == V41,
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
    """Implements `Ops.compress_kv`, or with the Hadamard matrix `signs`, `Ops.compress_keys`."""
    pooled_tokens = compressor.ratio * (2 if compressor.overlaps else 1)
    # Each iteration waits for its loads, so a long group takes many rows and warps at once.
    rows = math.gcd(pooled_tokens, 32 if launch.target.hopper_kernels else 8)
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
        COLUMNS=values.ring.shape[2],
        RING=values.ring.shape[1],
        PAGE_ENTRIES=paged.values.shape[1],
        ROWS=rows,
        ROPE=config.rope_dim,
        num_warps=max(rows // 2, 4),
        num_stages=1,
        **launch.registers(128 if rows > 8 else 168),
    )
