"""Engram's kernels: the hashes that choose a token's rows, and the gate that adds their value."""

import math

from finback.core.config import Config
from finback.ops.cpu.arguments import (
    Count,
    FloatRows,
    Floats,
    Integers,
    Longs,
    Places,
    RecentFloats,
)
from finback.ops.cpu.values import Value, i32
from finback.ops.cpu.vectors import inverse_rms, nearest, sigmoid, simd_width_for
from finback.ops.cpu.writer import Writer


def hash_ngrams(
    k: Writer,
    token: Value,
    ids: RecentFloats,
    token_map: Longs,
    vocab: Count,
    pad_class: Count,
    multipliers: Longs,
    longest: Count,
    primes: Longs,
    offsets: Longs,
    columns: Count,
    step: Places,
    rows: Integers,
) -> None:
    """Finds the row that one token reads in each column, from n-grams of 2 to `longest` tokens."""
    place, hashed, share = step.place(token), k.variable(k.index(0)), columns // (longest - 1)
    for back in k.range(0, longest):
        position, its_class = place.position - back, k.variable(pad_class)
        with k.when(place.is_real & (position >= 0)):
            # A step whose inputs were lost runs all the same, on whatever its rings hold.
            token_id = k.index(nearest(ids.recall(place, position)[0]))
            its_class.value = token_map[token_id.at_least(0).at_most(vocab - 1)]
        hashed.value ^= its_class.value * multipliers[back]
        for column in k.range((back - 1).at_least(0) * share, back * share):
            row = hashed.value % primes[column] + offsets[column]
            rows[token * columns + column] = row.to(i32)


def add_gated(
    k: Writer,
    item: Value,
    hidden: Floats,
    kv: FloatRows,
    gain: FloatRows,
    *,
    config: Config,
    floor: float,
) -> None:
    """Adds a token's value to one copy of its hidden state, as far as its key matches that."""
    token, copy, width = item // config.hc_mult, item % config.hc_mult, config.hidden_size
    x, key, value = (
        hidden + item * width,
        kv[token] + copy * width,
        kv[token] + config.hc_mult * width,
    )
    x_factor, key_factor = (inverse_rms(k, each, width, config.norm_eps) for each in (x, key))
    simd_width = simd_width_for(k, width)
    products = k.variable(k.zeros(simd_width))
    for at in k.range(0, width, simd_width):
        weighed = x[at, simd_width] * x_factor * gain[copy][at, simd_width]
        products.value = k.fma(weighed, key[at, simd_width] * key_factor, products.value)
    match = products.value.sum() / math.sqrt(width)
    root = k.sqrt(abs(match).at_least(floor))
    gate = sigmoid(k, (match < 0).where(-root, root))
    for at in k.range(0, width, simd_width):
        x[at] = k.fma(value[at, simd_width], gate, x[at, simd_width])
