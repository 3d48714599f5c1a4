"""RMSNorm, and the kernels that write the KV cache: window KV, compressed KV and indexer keys."""

import math
from collections.abc import Callable

from finback.core.config import Config
from finback.ops.cpu import vectors
from finback.ops.cpu.arguments import (
    ByteRows,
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
from finback.ops.cpu.rounding import round_window_entry, to_half, write_key, write_kv_entry
from finback.ops.cpu.values import Pointer, Value, f32
from finback.ops.cpu.vectors import exp, hadamard, rope
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import KVBytes, compressed_kv_bytes, index_key_bytes

_Member = Callable[[Value, Value], Value]  # loads a position's SIMD vector from some column on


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
    _norm_and_rope(k, config, kv[token], gain, cos_sin + token * config.rope_dim, x, width)
    round_window_entry(k, config, x)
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

    def columns(row: Pointer, position: Value, at: Value) -> Value:
        return row[at + (position < stop - ratio).where(0, (groups - 1) * width), k.simd_width]

    def gate(position: Value, at: Value) -> Value:
        own = columns(gates.recall(place, position), position, at)
        return own + columns(ape[position % ratio], position, at)

    def value(position: Value, at: Value) -> Value:
        return columns(values.recall(place, position), position, at)

    with k.when((stop % ratio).equals(0)):
        _softmax_sum(k, (stop - groups * ratio).at_least(0), stop, gate, value, pooled, width)
        _norm_and_rope(k, config, pooled, gain, cos_sin + token * config.rope_dim, pooled, width)
        if keys:
            pooled[0] = hadamard(pooled[0, width])
        size = (index_key_bytes if keys else compressed_kv_bytes)(config, True)
        write = write_key if keys else write_kv_entry
        write(k, config, pooled, *paged.locate(place, place.position // ratio, size))


def pool(
    k: Writer,
    token: Value,
    values: RecentFloats,
    gates: RecentFloats,
    ratio: Count,
    step: Places,
    out: FloatRows,
    *,
    width: int,
) -> None:
    """V4.1's compressor: pools the group that this token ends, or else gives zeros."""
    place = step.place(token)
    stop = place.position + 1

    def member(recent: RecentView) -> _Member:
        return lambda position, at: recent.recall(place, position)[at, k.simd_width]

    with k.when((stop % ratio).equals(0)):
        _softmax_sum(k, stop - ratio, stop, member(gates), member(values), out[token], width)
    with k.when((stop % ratio).differs(0)):
        for at in k.range(0, width, k.simd_width):
            out[token][at] = k.zeros(k.simd_width)


def encode(
    k: Writer,
    token: Value,
    x: FloatRows,
    gain: Floats,
    cos_sin: Floats,
    out: ByteRows,
    *,
    config: Config,
    keys: bool,
) -> None:
    """Makes one token's compressed KV entry or indexer key for V4.1: values, then scales."""
    width = config.index_dim if keys else config.head_dim
    rotated = k.scratch(f32, width)
    _norm_and_rope(k, config, x[token], gain, cos_sin + token * config.rope_dim, rotated, width)
    size = (index_key_bytes if keys else compressed_kv_bytes)(config, True)
    write = write_key if keys else write_kv_entry
    write(k, config, rotated, out[token], out[token] + size.values)


def store_entry(
    k: Writer, token: Value, entries: ByteRows, paged: Paged, step: Places, *, size: KVBytes
) -> None:
    """Copies what `encode` has made into its page, if this token ends a group."""
    place = step.place(token)
    with k.when(place.is_real & ((place.position + 1) % paged.ratio).equals(0)):
        values, exponents = paged.locate(place, place.position // paged.ratio, size)
        values[0] = entries[token][0, size.values]
        exponents[0] = entries[token][size.values, size.exponents]


def store_window_f32(k: Writer, token: Value, recent: RecentFloats, step: Places) -> None:
    _store_window(k, recent, step.place(token))


def store_window_f16(k: Writer, token: Value, recent: RecentHalves, step: Places) -> None:
    _store_window(k, recent, step.place(token))


def _norm_and_rope(
    k: Writer, config: Config, x: Pointer, gain: Pointer, angles: Pointer, out: Pointer, width: int
) -> None:
    vectors.rms_norm(k, x, gain, out, width, config.norm_eps)
    rope(k, out + (width - config.rope_dim), angles, config.rope_dim)


def _softmax_sum(
    k: Writer, first: Value, stop: Value, gate: _Member, value: _Member, out: Pointer, width: int
) -> None:
    """Sums the values at positions `first` to `stop`, by each column's softmax of their gates."""
    for at in k.range(0, width, k.simd_width):
        largest = k.variable(k.constant(-math.inf, f32, k.simd_width))
        mass, total = k.variable(k.zeros(k.simd_width)), k.variable(k.zeros(k.simd_width))
        for position in k.range(first, stop):
            largest.value = largest.value.at_least(gate(position, at))
        for position in k.range(first, stop):
            weight = exp(k, gate(position, at) - largest.value)
            mass.value += weight
            total.value += weight * value(position, at)
        out[at] = total.value / mass.value


def _store_window(k: Writer, recent: RecentView, place: Place) -> None:
    """Copies a token's values into its ring, unless a later token of the span replaces them."""
    with k.when(place.end - place.position <= recent.size):
        fresh, kept = recent.fresh[place.token], recent.kept(place, place.position)
        for at, simd_width in k.sweep(0, recent.ring.stride):
            kept[at] = fresh[at, simd_width]
