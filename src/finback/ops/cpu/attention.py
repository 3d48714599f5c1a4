"""The attention kernel: flash attention for one token and a block of its heads.

All heads read the same KV entries, and each SIMD lane is a head, so the softmax needs no horizontal
sum. Entries come in tiles, in an order that depends only on the token's position: the window KV,
oldest first, and then the compressed KV.
"""

import math
from functools import partial

from finback.core.config import V4, Config
from finback.ops.cpu.arguments import (
    Count,
    FloatRows,
    Floats,
    Integers,
    Paged,
    Places,
    RecentHalves,
)
from finback.ops.cpu.instructions import from_half
from finback.ops.cpu.rounding import read_kv_entry
from finback.ops.cpu.target import Target
from finback.ops.cpu.values import Pointer, Value, concatenate, f32
from finback.ops.cpu.vectors import add_outer_products, exp, transpose
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import compressed_kv_bytes

TILE_KEYS = 32


def head_block(heads: int, target: Target) -> int:
    """How many heads are computed together: one or two SIMD registers' worth."""
    return target.simd_width * (2 if heads > target.simd_width else 1)


def dot_keys(k: Writer, queries: Pointer, heads: int, keys: list[Pointer], dim: int) -> list[Value]:
    """Scores keys against queries [dim, heads], and returns a vector of heads for each key."""
    sums = [k.zeros(heads)] * len(keys)
    return add_outer_products(
        k, sums, dim, lambda at: queries[at * heads, heads], lambda at: [key[at] for key in keys]
    )


def attend(
    k: Writer,
    item: Value,
    queries: FloatRows,
    sinks: Floats,
    cos_sin: Floats,
    window: RecentHalves,
    paged: Paged,
    chosen: Integers,
    listed: Count,
    causal: Count,
    step: Places,
    out: FloatRows,
    *,
    config: Config,
) -> None:
    """Attends from one token's block of heads to its window and its compressed KV entries.

    `chosen` lists `listed` entries for each token. If `listed` is 0, a token attends to all that
    are visible.
    """
    dim, heads = config.head_dim, head_block(config.heads, k.target)
    unroll = k.target.registers // 4  # as many sums as stay in registers
    blocks = math.ceil(config.heads / heads)
    token, first_head = item // blocks, item % blocks * heads
    place, angles = step.place(token), cos_sin + token * config.rope_dim

    def head(index: Value | int) -> Value:
        """The head in a SIMD lane. Those past the last head repeat it."""
        return (first_head + index).at_most(config.heads - 1)

    query, mixed = k.scratch(f32, dim * heads), k.scratch(f32, dim * heads)
    for half in k.range(0, heads, k.simd_width):
        sources = [
            queries[token] + head(half + simd_lane) * dim for simd_lane in range(k.simd_width)
        ]
        for at in k.range(0, dim, k.simd_width):
            for offset, column in enumerate(
                transpose([each[at, k.simd_width] for each in sources])
            ):
                query[(at + offset) * heads + half] = column
    for at in k.range(0, dim * heads, heads):
        mixed[at] = k.zeros(heads)
    factor = _score_factor(k, config, query, heads)
    _rope(k, config, query, heads, angles, 1)

    oldest = (causal > 0).where(place.position + 1, place.start) - config.window
    oldest = oldest.at_least(0)
    recent = (causal > 0).where(place.position + 1, place.end) - oldest
    visible = paged.visible(place)
    count = recent + (listed > 0).where(visible.at_most(listed), visible)

    stride = dim + 16  # not a power of two, which would crowd a column into one cache set
    keys, weights = k.scratch(f32, TILE_KEYS * stride), k.scratch(f32, TILE_KEYS * heads)
    # The sink counts in the softmax's denominator, but has no value.
    largest = k.variable(concatenate([sinks[head(simd_lane)] for simd_lane in range(heads)]))
    mass = k.variable(k.constant(1, f32, heads))
    for start in k.range(0, count, TILE_KEYS):
        size = (count - start).at_most(TILE_KEYS)
        for index in k.range(0, size):
            key, number = keys + index * stride, k.variable(start + index - recent)
            with k.when(number.value < 0):
                halves = window.recall(place, oldest + start + index)
                for at in k.range(0, dim, 64):
                    key[at] = from_half(k, halves[at, 64])
            with k.when(number.value >= 0):
                with k.when(listed > 0):
                    number.value = k.index(chosen[token * listed + number.value])
                stored = paged.locate(place, number.value, compressed_kv_bytes(config, True))
                read_kv_entry(k, config, *stored, key)

        before = largest.value
        for first in k.range(0, size, unroll):
            some = [keys + (first + n).at_most(size - 1) * stride for n in range(unroll)]
            for offset, dots in enumerate(dot_keys(k, query, heads, some, dim)):
                weights[(first + offset) * heads] = dots * factor
                largest.value = largest.value.at_least(dots * factor)
        rescale = exp(k, before - largest.value)
        mass.value *= rescale
        for at in k.range(0, size * heads, heads):
            weights[at] = exp(k, weights[at, heads] - largest.value)
            mass.value += weights[at, heads]
        for first in k.range(0, dim, unroll):
            sums = [mixed[(first + n) * heads, heads] * rescale for n in range(unroll)]
            values_of = partial(_neighbours, keys + first, stride, unroll)
            sums = add_outer_products(
                k, sums, size, lambda at: weights[at * heads, heads], values_of
            )
            for offset, total in enumerate(sums):
                mixed[(first + offset) * heads] = total

    _rope(k, config, mixed, heads, angles, -1)
    weights[0] = 1 / mass.value
    for half in k.range(0, heads, k.simd_width):
        targets = [out[token] + head(half + simd_lane) * dim for simd_lane in range(k.simd_width)]
        for at in k.range(0, dim, k.simd_width):
            columns = [mixed[(at + n) * heads + half, k.simd_width] for n in range(k.simd_width)]
            values = transpose([column * weights[half, k.simd_width] for column in columns])
            for target, value in zip(targets, values, strict=True):
                target[at] = value


def _score_factor(k: Writer, config: Config, query: Pointer, heads: int) -> Value:
    """What each head's dot products are multiplied by. In V4 it includes the query's RMSNorm."""
    dim = config.head_dim
    if config.architecture != V4:
        return k.constant(1 / math.sqrt(dim))
    squares = k.variable(k.zeros(heads))
    for at in k.range(0, dim * heads, heads):
        squares.value = k.fma(query[at, heads], query[at, heads], squares.value)
    return 1 / (k.sqrt(squares.value / dim + config.norm_eps) * math.sqrt(dim))


def _neighbours(first: Pointer, stride: int, count: int, key: Value) -> list[Value]:
    """Loads `count` adjacent values of one key in a tile."""
    return [(first + key * stride)[offset] for offset in range(count)]


def _rope(
    k: Writer, config: Config, x: Pointer, heads: int, angles: Pointer, direction: int
) -> None:
    """Applies RoPE in place to x [head_dim, heads]. A `direction` of -1 undoes it."""
    for pair in k.range(0, config.rope_dim, 2):
        at = x + (pair + (config.head_dim - config.rope_dim)) * heads
        a, b, cos, sin = at[0, heads], at[heads, heads], angles[pair], angles[pair + 1] * direction
        at[0], at[heads] = a * cos - b * sin, a * sin + b * cos
