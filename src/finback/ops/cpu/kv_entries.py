"""Norms, and the making and keeping of window rows, compressed rows and indexer keys."""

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
from finback.ops.cpu.rounding import read_row, to_half, write_key, write_row
from finback.ops.cpu.values import Value, f32, u8
from finback.ops.cpu.vectors import exp, hadamard, rotate
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import compressed_kv_bytes, index_key_bytes


def rms_norm(
    k: Writer, row: Value, x: FloatRows, gain: Floats, out: FloatRows, width: Count, *, eps: float
) -> None:
    vectors.rms_norm(k, x[row], gain, out[row], width, eps)


def window_kv(
    k: Writer,
    row: Value,
    kv: FloatRows,
    gain: Floats,
    cos_sin: Floats,
    out: Halves,
    *,
    config: Config,
) -> None:
    width, x = config.head_dim, k.scratch(f32, config.head_dim)
    vectors.rms_norm(k, kv[row], gain, x, width, config.norm_eps)
    rotate(k, x + (width - config.rope_dim), cos_sin + row * config.rope_dim, config.rope_dim)
    values, exponents = (k.scratch(u8, size) for size in compressed_kv_bytes(config, True))
    write_row(k, config, x, values, exponents)
    read_row(k, config, values, exponents, x)
    for at in k.range(0, width, k.lanes):
        out[row * width + at] = to_half(x[at, k.lanes])


def compress(
    k: Writer,
    row: Value,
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
    """`groups` is 2 if a row also pools the group before its own, and otherwise 1."""
    width = config.index_dim if keys else config.head_dim
    place, ratio, pooled = step.place(row), paged.ratio, k.scratch(f32, width)
    stop = place.position + 1
    with k.when((stop % ratio).equals(0)):
        first = (stop - groups * ratio).at_least(0)
        for at in k.range(0, width, k.lanes):
            largest = k.variable(k.constant(-math.inf, f32, k.lanes))
            mass, total = k.variable(k.zeros(k.lanes)), k.variable(k.zeros(k.lanes))
            for summing in (False, True):
                for position in k.range(first, stop):
                    column = at + (position < stop - ratio).where(0, (groups - 1) * width)
                    gate = gates.recall(place, position)[column, k.lanes]
                    gate += ape[position % ratio][column, k.lanes]
                    if summing:
                        weight = exp(k, gate - largest.value)
                        mass.value += weight
                        total.value += weight * values.recall(place, position)[column, k.lanes]
                    else:
                        largest.value = largest.value.at_least(gate)
            pooled[at] = total.value / mass.value
        vectors.rms_norm(k, pooled, gain, pooled, width, config.norm_eps)
        rotated = pooled + (width - config.rope_dim)
        rotate(k, rotated, cos_sin + row * config.rope_dim, config.rope_dim)
        if keys:
            pooled[0] = hadamard(pooled[0, width])
        size = (index_key_bytes if keys else compressed_kv_bytes)(config, True)
        write = write_key if keys else write_row
        write(k, config, pooled, *paged.locate(place, place.position // ratio, size))


def remember_floats(k: Writer, row: Value, recent: RecentFloats, step: Places) -> None:
    _remember(k, recent, step.place(row))


def remember_halves(k: Writer, row: Value, recent: RecentHalves, step: Places) -> None:
    _remember(k, recent, step.place(row))


def _remember(k: Writer, recent: RecentView, place: Place) -> None:
    with k.when(place.end - place.position <= recent.size):
        fresh, kept = recent.fresh[place.row], recent.kept(place, place.position)
        for at, lanes in k.sweep(0, recent.ring.stride):
            kept[at] = fresh[at, lanes]
