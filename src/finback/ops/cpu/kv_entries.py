"""RMSNorm, and the kernels that write the KV cache: window KV, compressed KV and indexer keys."""

import math

from finback.core.config import Config
from finback.ops.cpu import vectors
from finback.ops.cpu.arguments import (
    Count,
    FloatRows,
    Floats,
    Halves,
    Paged,
    Place,
    Places,
    RecentFloats,
    RecentHalves,
    RecentView,
)
from finback.ops.cpu.rounding import read_kv_entry, to_half, write_key, write_kv_entry
from finback.ops.cpu.values import Value, f32, u8
from finback.ops.cpu.vectors import exp, hadamard, rope
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import compressed_kv_bytes, index_key_bytes


def rms_norm(
    k: Writer, token: Value, x: FloatRows, gain: Floats, out: FloatRows, width: Count, *, eps: float
) -> None:
    vectors.rms_norm(k, x[token], gain, out[token], width, eps)


def window_kv(
    k: Writer,
    token: Value,
    kv: FloatRows,
    gain: Floats,
    cos_sin: Floats,
    out: Halves,
    *,
    config: Config,
) -> None:
    """Makes one token's window KV entry: RMSNorm, RoPE and FP8 rounding, held as f16."""
    width, x = config.head_dim, k.scratch(f32, config.head_dim)
    vectors.rms_norm(k, kv[token], gain, x, width, config.norm_eps)
    rope(k, x + (width - config.rope_dim), cos_sin + token * config.rope_dim, config.rope_dim)
    values, exponents = (k.scratch(u8, size) for size in compressed_kv_bytes(config, True))
    write_kv_entry(k, config, x, values, exponents)
    read_kv_entry(k, config, values, exponents, x)
    for at in k.range(0, width, k.simd_width):
        out[token * width + at] = to_half(x[at, k.simd_width])


def compress(
    k: Writer,
    token: Value,
    values: RecentFloats,
    gates: RecentFloats,
    ape: FloatRows,
    groups: Count,
    gain: Floats,
    cos_sin: Floats,
    paged: Paged,
    step: Places,
    *,
    config: Config,
    keys: bool,
) -> None:
    """Pools a group of tokens into a compressed KV entry or indexer key, if this token ends one.

    `groups` is 2 if an entry also pools the group before its own, and otherwise 1.
    """
    width = config.index_dim if keys else config.head_dim
    place, ratio, pooled = step.place(token), paged.ratio, k.scratch(f32, width)
    stop = place.position + 1
    with k.when((stop % ratio).equals(0)):
        first = (stop - groups * ratio).at_least(0)
        for at in k.range(0, width, k.simd_width):
            largest = k.variable(k.constant(-math.inf, f32, k.simd_width))
            mass, total = k.variable(k.zeros(k.simd_width)), k.variable(k.zeros(k.simd_width))
            for summing in (False, True):
                for position in k.range(first, stop):
                    column = at + (position < stop - ratio).where(0, (groups - 1) * width)
                    gate = gates.recall(place, position)[column, k.simd_width]
                    gate += ape[position % ratio][column, k.simd_width]
                    if summing:
                        weight = exp(k, gate - largest.value)
                        mass.value += weight
                        total.value += weight * values.recall(place, position)[column, k.simd_width]
                    else:
                        largest.value = largest.value.at_least(gate)
            pooled[at] = total.value / mass.value
        vectors.rms_norm(k, pooled, gain, pooled, width, config.norm_eps)
        rotated = pooled + (width - config.rope_dim)
        rope(k, rotated, cos_sin + token * config.rope_dim, config.rope_dim)
        if keys:
            pooled[0] = hadamard(pooled[0, width])
        size = (index_key_bytes if keys else compressed_kv_bytes)(config, True)
        write = write_key if keys else write_kv_entry
        write(k, config, pooled, *paged.locate(place, place.position // ratio, size))


def store_window_f32(k: Writer, token: Value, recent: RecentFloats, step: Places) -> None:
    _store_window(k, recent, step.place(token))


def store_window_f16(k: Writer, token: Value, recent: RecentHalves, step: Places) -> None:
    _store_window(k, recent, step.place(token))


def _store_window(k: Writer, recent: RecentView, place: Place) -> None:
    """Copies a token's values into its ring, unless a later token of the span replaces them."""
    with k.when(place.end - place.position <= recent.size):
        fresh, kept = recent.fresh[place.token], recent.kept(place, place.position)
        for at, simd_width in k.sweep(0, recent.ring.stride):
            kept[at] = fresh[at, simd_width]
