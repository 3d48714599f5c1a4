"""The MoE router's kernel, which chooses a token's experts, and the sampling kernel."""

import math

from finback.core.config import Config
from finback.ops.cpu.arguments import Count, FloatRows, Floats, Integers
from finback.ops.cpu.values import Pointer, Value, f32, i32, u32
from finback.ops.cpu.vectors import (
    exp,
    first_highest,
    highest_ordinal,
    log,
    log1p,
    ordinal,
    simd_width_for,
)
from finback.ops.cpu.writer import Writer


def route(
    k: Writer,
    token: Value,
    logits: FloatRows,
    hashed: Count,
    bias: Floats,
    table: Integers,
    token_ids: Integers,
    experts: Integers,
    weights: Floats,
    *,
    config: Config,
    count: int,
) -> None:
    """Chooses and weighs one token's experts: from `table` if `hashed`, else by score + `bias`.

    The layer has `count` experts.
    """
    used, simd_width = config.experts_used, simd_width_for(k, count)
    scores, ordinals, chosen = k.scratch(f32, count), k.scratch(u32, count), experts + token * used
    for at in k.range(0, count, simd_width):
        x = logits[token][at, simd_width]
        scores[at] = k.sqrt(x.at_least(0) + log1p(k, exp(k, -abs(x))))
    with k.when(hashed > 0):
        chosen[0] = table[k.index(token_ids[token]) * used, used]
    with k.when(hashed.equals(0)):
        for at in k.range(0, count, simd_width):
            ordinals[at] = ordinal(scores[at, simd_width] + bias[at, simd_width]).at_least(1)
        for choice in k.range(0, used):
            chosen[choice] = first_highest(
                k, count, simd_width, lambda at: ordinals[at, simd_width]
            )
            ordinals[chosen[choice]] = k.constant(0, u32)
    # The tiny term only matters when every chosen score has underflowed.
    total = k.variable(k.constant(1e-20))
    for choice in k.range(0, used):
        total.value += scores[chosen[choice]]
    for choice in k.range(0, used):
        weights[token * used + choice] = config.route_scale * scores[chosen[choice]] / total.value


def sample(
    k: Writer,
    row: Value,
    logits: FloatRows,
    integers: Integers,
    floats: Floats,
    scratch: Floats,
    token_ids: Integers,
    *,
    vocab: int,
) -> None:
    """Samples a token from one row of logits, as `ops.reference.sampling` does.

    Each filter's threshold is found by bisection, with no sort. `scratch` is f32 [rows, 2, vocab].
    """
    x, simd_width = logits[row], simd_width_for(k, vocab)
    temperature, top_p, min_p = (floats[4 * row + field] for field in range(3))
    worst = k.variable(k.zeros(simd_width, i32))
    for at in k.range(0, vocab, simd_width):
        worst.value = worst.value.at_least(abs(x[at, simd_width]).view(i32))
    is_finite = worst.value.max() < 0x7F800000
    best = first_highest(k, vocab, simd_width, lambda at: ordinal(x[at, simd_width]))
    token_ids[row] = is_finite.where(best, -1)

    with k.when(is_finite & (temperature > 0)):
        scaled, weights = scratch + 2 * row * vocab, scratch + (2 * row + 1) * vocab
        for at in k.range(0, vocab, simd_width):
            scaled[at] = (x[at, simd_width] - x[best]) / temperature
            weights[at] = exp(k, scaled[at, simd_width])
        least = _threshold(k, scaled, weights, vocab, integers[4 * row], top_p)
        position, low, high = (integers.view(u32)[4 * row + field] for field in (1, 2, 3))
        first = _scramble(_scramble(low ^ 0x9E3779B9) ^ position)
        second = _scramble(_scramble(first ^ high) ^ position)

        def perturbed(at: Value) -> Value:
            ids = at.to(u32).spread(simd_width) + range(simd_width)
            bits = _scramble(_scramble(ids ^ first) ^ second)
            tail = ((bits.to(f32) + 0.5) * 2.0**-32).at_most(1 - 2.0**-24)
            noisy = scaled[at, simd_width] - log(k, -log1p(k, -tail))
            is_kept = (ordinal(scaled[at, simd_width]) >= least) & (
                weights[at, simd_width] >= min_p
            )
            return ordinal(is_kept.where(noisy, -math.inf))

        token_ids[row] = first_highest(k, vocab, simd_width, perturbed)


def _threshold(
    k: Writer, scaled: Pointer, weights: Pointer, vocab: int, top_k: Value, top_p: Value
) -> Value:
    """The lowest ordinal of a logit that top-k, and then top-p, keep."""
    simd_width, least = simd_width_for(k, vocab), k.variable(k.constant(0, u32))

    def total_from(threshold: Value, *, weighted: bool) -> Value:
        total = k.variable(k.zeros(simd_width))
        for at in k.range(0, vocab, simd_width):
            amounts = weights[at, simd_width] if weighted else k.constant(1)
            total.value += (ordinal(scaled[at, simd_width]) >= threshold).where(amounts, 0)
        return total.value.sum()

    with k.when((top_k > 0) & (top_k < vocab)):
        least.value = highest_ordinal(k, lambda t: total_from(t, weighted=False) >= top_k.to(f32))
    with k.when(top_p < 1):
        wanted = top_p * total_from(least.value, weighted=True)
        found = highest_ordinal(k, lambda t: total_from(t, weighted=True) >= wanted)
        least.value = found.at_most(ordinal(k.constant(0)))  # the best token always stays
    return least.value


def _scramble(bits: Value) -> Value:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
