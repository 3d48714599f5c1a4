"""Sampling with temperature, top-k, top-p and min-p, by the Gumbel-max trick and without a sort.

Top-k and top-p become one threshold on a logit's *rank* (see `vectors.ordered`), found by
bisection. The noise is the reference's: a hash of the seed, the position and the token id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import SamplingBatch
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs


@triton.jit
def _hash(bits):
    """Mixes a u32 with MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _load_logits(logits, first, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, mask=token < VOCAB, other=float("-inf"))


@triton.jit
def _mass_from(
    threshold, logits, highest, inverse_temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Returns the unnormalised probability and the number of the tokens at or above a rank.

    With an `inverse_temperature` of 0, each token has a mass of 1.
    """
    mass, count = tl.zeros((BLOCK,), tl.float32), 0
    for first in range(0, VOCAB, BLOCK):
        token, values = _load_logits(logits, first, VOCAB, BLOCK)
        kept = (token < VOCAB) & (vectors.ordered(values) >= threshold)
        mass += tl.where(
            kept, tl.exp(tl.where(kept, values - highest, 0.0) * inverse_temperature), 0.0
        )
        count += tl.sum(kept.to(tl.int32))
    return tl.sum(mass), count


@triton.jit
def _threshold_for_mass(
    wanted, logits, highest, inverse_temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Bisects for the rank that keeps the fewest top tokens whose mass reaches `wanted`."""
    low, high = tl.full((), 0, tl.uint32), vectors.ordered(highest) + 1
    enough, too_few, probe = tl.full((), VOCAB, tl.int32), 0, vectors.first_probe(low, high)
    while (high - low > 1) & (enough - too_few > 1):
        mass, count = _mass_from(probe, logits, highest, inverse_temperature, VOCAB, BLOCK)
        if (mass >= wanted) & (mass > 0):
            low, enough = probe, count
        else:
            high, too_few = probe, count
        probe = low + (high - low) // 2
    return low


@triton.jit
def threshold_kernel(
    logits,
    integers,
    floats,
    thresholds,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Stores a row's highest logit and the lowest rank that top-k and top-p keep, in u32 [rows, 2].

    The highest logit is stored as f32 bits, and is infinite if any logit is not finite.
    """
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, top_k = logits + row * VOCAB, tl.load(integers + 4 * row)
    temperature, top_p = tl.load(floats + 4 * row), tl.load(floats + 4 * row + 1)
    highs = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _load_logits(logits, first, VOCAB, BLOCK)
        finite = (tl.abs(values) < float("inf")) | (token >= VOCAB)
        highs = tl.maximum(highs, tl.where(finite, values, float("inf")))
    highest, threshold = tl.max(highs), tl.full((), 0, tl.uint32)
    if (temperature != 0) & (highest < float("inf")):
        if (top_k > 0) & (top_k < VOCAB):
            threshold = _threshold_for_mass(
                top_k.to(tl.float32), logits, highest, 0.0, VOCAB, BLOCK
            )
        if top_p < 1:
            inverse_temperature = 1 / temperature
            mass, _ = _mass_from(threshold, logits, highest, inverse_temperature, VOCAB, BLOCK)
            threshold = _threshold_for_mass(
                top_p * mass, logits, highest, inverse_temperature, VOCAB, BLOCK
            )
    tl.store(thresholds + 2 * row, highest.to(tl.uint32, bitcast=True))
    tl.store(thresholds + 2 * row + 1, threshold)


@triton.jit
def gumbel_max_kernel(
    logits,
    integers,
    floats,
    thresholds,
    bests,
    winners,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Finds the best token in one block of a row, after the filters and the Gumbel noise.

    Its score goes to `bests`, f32 [rows, blocks], and its id to `winners`, i32 [rows, blocks].
    """
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers, floats = integers + 4 * row, floats + 4 * row
    position, temperature = tl.load(integers + 1).to(tl.uint32), tl.load(floats)
    seed_low, seed_high = tl.load(integers + 2).to(tl.uint32), tl.load(integers + 3).to(tl.uint32)
    highest = tl.load(thresholds + 2 * row).to(tl.float32, bitcast=True)
    threshold, min_p = tl.load(thresholds + 2 * row + 1), tl.load(floats + 2)
    token, values = _load_logits(logits + row * VOCAB, part * BLOCK, VOCAB, BLOCK)
    best, winner = 0.0, -1
    if highest < float("inf"):
        scaled = (values - highest) * (1 / tl.where(temperature == 0, 1.0, temperature))
        if temperature != 0:
            first_key = _hash(_hash(seed_low ^ 0x9E3779B9) ^ position)
            second_key = _hash(_hash(first_key ^ seed_high) ^ position)
            bits = _hash(_hash(token.to(tl.uint32) ^ first_key) ^ second_key)
            tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            kept = (vectors.ordered(values) >= threshold) & (tl.exp(scaled) >= min_p)
            scaled = tl.where(kept, scaled - tl.log(-vectors.log1p(-tail)), float("-inf"))
        best = tl.max(scaled)
        winner = tl.min(tl.where(scaled == best, token, VOCAB))
    tl.store(bests + row * tl.num_programs(1) + part, best)
    tl.store(winners + row * tl.num_programs(1) + part, winner)


@triton.jit
def argmax_kernel(
    bests, winners, tokens, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Picks the best of a row's block winners. Ties go to the lowest token id."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    part = row * PARTS + tl.minimum(tl.arange(0, BLOCK), PARTS - 1)
    best, winner = tl.load(bests + part), tl.load(winners + part)
    tl.store(tokens + row, tl.min(tl.where(best == tl.max(best), winner, 2**31 - 1)))


def sample(launch: Launcher, logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Implements `Ops.sample`: f32 [rows, vocab] -> i32 [rows], or -1 for a non-finite row."""
    rows, vocab = logits.shape
    block = 2048
    parts = triton.cdiv(vocab, block)
    thresholds = launch.empty(rows, 2, dtype=torch.uint32)
    bests = launch.empty(rows, parts)
    winners = launch.empty(rows, parts, dtype=torch.int32)
    tokens = launch.empty(rows, dtype=torch.int32)
    operands = (logits, batch.integers, batch.floats, thresholds)
    launch(threshold_kernel, (rows,), *operands, VOCAB=vocab, BLOCK=16384, num_warps=16)
    launch(
        gumbel_max_kernel,
        (rows, parts),
        *operands,
        bests,
        winners,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=8,
    )
    padded = triton.next_power_of_2(parts)
    launch(argmax_kernel, (rows,), bests, winners, tokens, PARTS=parts, BLOCK=padded, num_warps=1)
    return tokens
