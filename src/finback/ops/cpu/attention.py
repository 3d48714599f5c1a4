"""Attention for one row and a block of its heads.

Heads lie along the lanes, so that the softmax needs no sum across lanes. Keys come in tiles in an
order that depends only on the row's position: its window, oldest first, then compressed rows.
"""

import math
from functools import partial

from finback.core.config import Config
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
from finback.ops.cpu.rounding import read_row
from finback.ops.cpu.target import Target
from finback.ops.cpu.values import Pointer, Value, concatenate, f32
from finback.ops.cpu.vectors import add_outer_products, exp, transpose
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import compressed_kv_bytes

TILE_KEYS = 32


def head_block(heads: int, target: Target) -> int:
    return target.lanes * (2 if heads > target.lanes else 1)


def dot_keys(k: Writer, queries: Pointer, heads: int, keys: list[Pointer], dim: int) -> list[Value]:
    """Queries are [dim, heads]. Gives a vector of the heads' scores for each key."""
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
    """`chosen` has `listed` entries for each row; with none, a row sees all compressed rows."""
    dim, heads, together = (
        config.head_dim,
        head_block(config.heads, k.target),
        k.target.registers // 4,
    )
    blocks = -(-config.heads // heads)
    row, first_head = item // blocks, item % blocks * heads
    place, turn = step.place(row), cos_sin + row * config.rope_dim

    def head(index: Value | int) -> Value:
        """Lanes past the last head repeat it."""
        return (first_head + index).at_most(config.heads - 1)

    query, mixed = k.scratch(f32, dim * heads), k.scratch(f32, dim * heads)
    for half in k.range(0, heads, k.lanes):
        sources = [queries[row] + head(half + lane) * dim for lane in range(k.lanes)]
        for at in k.range(0, dim, k.lanes):
            for offset, column in enumerate(transpose([each[at, k.lanes] for each in sources])):
                query[(at + offset) * heads + half] = column
    squares = k.variable(k.zeros(heads))
    for at in k.range(0, dim * heads, heads):
        squares.value = k.fma(query[at, heads], query[at, heads], squares.value)
        mixed[at] = k.zeros(heads)
    factor = 1 / (k.sqrt(squares.value / dim + config.norm_eps) * math.sqrt(dim))
    _rotate(k, config, query, heads, turn, 1)

    oldest = (causal > 0).where(place.position + 1, place.start) - config.window
    oldest = oldest.at_least(0)
    recent = (causal > 0).where(place.position + 1, place.end) - oldest
    visible = paged.visible(place)
    count = recent + (listed > 0).where(visible.at_most(listed), visible)

    stride = dim + 16  # not a power of two, which would crowd a column into one cache set
    keys, weights = k.scratch(f32, TILE_KEYS * stride), k.scratch(f32, TILE_KEYS * heads)
    # The sink takes a share of the softmax and has no value.
    largest = k.variable(concatenate([sinks[head(lane)] for lane in range(heads)]))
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
                    number.value = k.index(chosen[row * listed + number.value])
                stored = paged.locate(place, number.value, compressed_kv_bytes(config, True))
                read_row(k, config, *stored, key)

        before = largest.value
        for first in k.range(0, size, together):
            some = [keys + (first + n).at_most(size - 1) * stride for n in range(together)]
            for offset, dots in enumerate(dot_keys(k, query, heads, some, dim)):
                weights[(first + offset) * heads] = dots * factor
                largest.value = largest.value.at_least(dots * factor)
        fade = exp(k, before - largest.value)
        mass.value *= fade
        for at in k.range(0, size * heads, heads):
            weights[at] = exp(k, weights[at, heads] - largest.value)
            mass.value += weights[at, heads]
        for first in k.range(0, dim, together):
            sums = [mixed[(first + n) * heads, heads] * fade for n in range(together)]
            values_of = partial(_neighbours, keys + first, stride, together)
            sums = add_outer_products(
                k, sums, size, lambda at: weights[at * heads, heads], values_of
            )
            for offset, total in enumerate(sums):
                mixed[(first + offset) * heads] = total

    _rotate(k, config, mixed, heads, turn, -1)
    weights[0] = 1 / mass.value
    for half in k.range(0, heads, k.lanes):
        targets = [out[row] + head(half + lane) * dim for lane in range(k.lanes)]
        for at in k.range(0, dim, k.lanes):
            columns = [mixed[(at + n) * heads + half, k.lanes] for n in range(k.lanes)]
            values = transpose([column * weights[half, k.lanes] for column in columns])
            for target, value in zip(targets, values, strict=True):
                target[at] = value


def _neighbours(first: Pointer, stride: int, count: int, row: Value) -> list[Value]:
    return [(first + row * stride)[offset] for offset in range(count)]


def _rotate(k: Writer, config: Config, x: Pointer, heads: int, turn: Pointer, sense: int) -> None:
    for pair in k.range(0, config.rope_dim, 2):
        at = x + (pair + (config.head_dim - config.rope_dim)) * heads
        a, b, cos, sin = at[0, heads], at[heads, heads], turn[pair], turn[pair + 1] * sense
        at[0], at[heads] = a * cos - b * sin, a * sin + b * cos
