"""Kernels that make V4.1's compressed KV entries and indexer keys, which runs of layers share.

They are encoded and stored in separate launches, since a cut between layers carries them encoded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.kv_format import compressed_kv_bytes, index_key_bytes
from finback.ops.operands import PagedKV, Recent, Step
from finback.ops.triton import vectors
from finback.ops.triton.kv_cache import is_live, locate, pool_index
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import store_fp4_entry, store_key


@triton.jit
def _load_group(fresh, stride, ring, places, RATIO: tl.constexpr, RING: tl.constexpr, column):
    """Loads the group that the program's token completes, f32 [RATIO, n], or zeros if none."""
    token = tl.program_id(0).to(tl.int64)
    last, slot, start = locate(places, token)
    back, completes = tl.arange(0, RATIO)[:, None], (last + 1) % RATIO == 0
    position = last - back
    earlier = ring + (slot * RING + position % RING) * column.shape[1] + column
    values = tl.load(fresh + (token - back) * stride + column, completes & (position >= start), 0.0)
    return values + tl.load(earlier, completes & (position < start), 0.0)


@triton.jit
def pool_kernel(
    values,
    value_ring,
    gates,
    gate_ring,
    places,
    out,
    value_stride,
    gate_stride,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sums the values of the group that a token completes, by the softmax of their gates."""
    await_inputs(PDL)
    column = tl.arange(0, WIDTH)[None, :]
    value = _load_group(values, value_stride, value_ring, places, RATIO, RING, column)
    gate = _load_group(gates, gate_stride, gate_ring, places, RATIO, RING, column)
    weight = tl.exp(gate - tl.max(gate, 0, keep_dims=True))
    pooled = tl.sum(weight * value, 0, keep_dims=True) / tl.sum(weight, 0, keep_dims=True)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, pooled)


@triton.jit
def encode_kernel(
    x,
    gain,
    cos_sin,
    out,
    stride,
    eps,
    WIDTH: tl.constexpr,
    BYTES: tl.constexpr,
    ROPE: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Normalises, rotates and quantises one token's entry or key, into u8 [T, BYTES]."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    gains = tl.load(gain + column)
    await_inputs(PDL)
    values = gains * vectors.rms_norm(tl.load(x + token * stride + column), eps, WIDTH)
    values, own = vectors.rotate(values, cos_sin, token, 1, ROPE), out + token * BYTES
    if KEYS:
        store_key(own, own + WIDTH // 2, 0, values)
    else:
        store_fp4_entry(own, own + WIDTH // 2, 0, values)


@triton.jit(do_not_specialize=["table_stride"])
def store_entries_kernel(
    entries,
    values,
    exponents,
    places,
    page_table,
    stride,
    table_stride,
    RATIO: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    VALUES: tl.constexpr,
    EXPONENTS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Copies a token's entry to its page, if it completes one. VALUES and EXPONENTS are bytes."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, slot, _ = locate(places, token)
    if ((position + 1) % RATIO == 0) & is_live(places, token):
        index = pool_index(page_table + slot * table_stride, position // RATIO, True, PAGE_ENTRIES)
        own, value, exponent = (
            entries + token * stride,
            tl.arange(0, VALUES),
            tl.arange(0, EXPONENTS),
        )
        codes, scales = tl.load(own + value), tl.load(own + VALUES + exponent)
        tl.store(values + index * VALUES + value, codes)
        tl.store(exponents + index * EXPONENTS + exponent, scales)


def pool(launch: Launcher, values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
    """Implements `V41Ops.pool`."""
    out = launch.empty(*values.fresh.shape)
    launch(
        pool_kernel,
        (len(out),),
        values.fresh,
        values.ring,
        gates.fresh,
        gates.ring,
        step.places,
        out,
        values.fresh.stride(0),
        gates.fresh.stride(0),
        RATIO=ratio,
        WIDTH=out.shape[1],
        RING=values.ring.shape[1],
    )
    return out


def encode(
    launch: Launcher, config: Config, x: Tensor, gain: Tensor, cos_sin: Tensor, *, keys: bool
) -> Tensor:
    """Implements `V41Ops.encode_kv`, or `V41Ops.encode_keys`."""
    size = sum((index_key_bytes if keys else compressed_kv_bytes)(config, True))
    out = launch.empty(len(x), size, dtype=torch.uint8)
    launch(
        encode_kernel,
        (len(x),),
        x,
        gain,
        cos_sin,
        out,
        x.stride(0),
        config.norm_eps,
        WIDTH=x.shape[1],
        BYTES=size,
        ROPE=config.rope_dim,
        KEYS=keys,
    )
    return out


def store_entries(launch: Launcher, entries: Tensor, paged: PagedKV, step: Step) -> None:
    """Implements `V41Ops.store_entries`."""
    _, page_entries, value_bytes = paged.values.shape
    launch(
        store_entries_kernel,
        (len(entries),),
        entries,
        paged.values,
        paged.exponents,
        step.places,
        step.page_table,
        entries.stride(0),
        step.page_table.stride(0),
        RATIO=paged.ratio,
        PAGE_ENTRIES=page_entries,
        VALUES=value_bytes,
        EXPONENTS=paged.exponents.shape[2],
        num_warps=1,
    )
