"""Draws a token from each row of logits, with the reference's noise and without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import SamplingBatch
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs


@triton.jit
def _scramble(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _block(logits, first, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, mask=token < VOCAB, other=float("-inf"))


@triton.jit
def _mass_from(least, logits, highest, cooling, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The weight and number of the tokens that rank `least` or more. Uncooled, each weighs 1."""
    mass, count = tl.zeros((BLOCK,), tl.float32), 0
    for first in range(0, VOCAB, BLOCK):
        token, values = _block(logits, first, VOCAB, BLOCK)
        kept = (token < VOCAB) & (vectors.ordered(values) >= least)
        mass += tl.where(kept, tl.exp(tl.where(kept, values - highest, 0.0) * cooling), 0.0)
        count += tl.sum(kept.to(tl.int32))
    return tl.sum(mass), count


@triton.jit
def _highest_cut(wanted, logits, highest, cooling, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """By bisection, a rank that keeps the fewest best tokens that weigh `wanted`."""
    low, high = tl.full((), 0, tl.uint32), vectors.ordered(highest) + 1
    enough, too_few, probe = tl.full((), VOCAB, tl.int32), 0, vectors.first_probe(low, high)
    while (high - low > 1) & (enough - too_few > 1):
        mass, count = _mass_from(probe, logits, highest, cooling, VOCAB, BLOCK)
        if (mass >= wanted) & (mass > 0):
            low, enough = probe, count
        else:
            high, too_few = probe, count
        probe = low + (high - low) // 2
    return low


@triton.jit
def limits_kernel(
    logits, integers, floats, limits, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """A row's highest logit, infinite if any is unsound, and the least rank that may be drawn."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, top_k = logits + row * VOCAB, tl.load(integers + 4 * row)
    temperature, top_p = tl.load(floats + 4 * row), tl.load(floats + 4 * row + 1)
    highs = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _block(logits, first, VOCAB, BLOCK)
        sound = (tl.abs(values) < float("inf")) | (token >= VOCAB)
        highs = tl.maximum(highs, tl.where(sound, values, float("inf")))
    highest, least = tl.max(highs), tl.full((), 0, tl.uint32)
    if (temperature != 0) & (highest < float("inf")):
        if (top_k > 0) & (top_k < VOCAB):
            least = _highest_cut(top_k.to(tl.float32), logits, highest, 0.0, VOCAB, BLOCK)
        if top_p < 1:
            cooling = 1 / temperature
            mass, _ = _mass_from(least, logits, highest, cooling, VOCAB, BLOCK)
            least = _highest_cut(top_p * mass, logits, highest, cooling, VOCAB, BLOCK)
    tl.store(limits + 2 * row, highest.to(tl.uint32, bitcast=True))
    tl.store(limits + 2 * row + 1, least)


@triton.jit
def race_kernel(
    logits,
    integers,
    floats,
    limits,
    bests,
    winners,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """The best token of one block of a row, with the noise added."""
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers, floats = integers + 4 * row, floats + 4 * row
    position, temperature = tl.load(integers + 1).to(tl.uint32), tl.load(floats)
    seed_low, seed_high = tl.load(integers + 2).to(tl.uint32), tl.load(integers + 3).to(tl.uint32)
    highest = tl.load(limits + 2 * row).to(tl.float32, bitcast=True)
    least, min_p = tl.load(limits + 2 * row + 1), tl.load(floats + 2)
    token, values = _block(logits + row * VOCAB, part * BLOCK, VOCAB, BLOCK)
    best, winner = 0.0, -1
    if highest < float("inf"):
        scaled = (values - highest) * (1 / tl.where(temperature == 0, 1.0, temperature))
        if temperature != 0:
            first_key = _scramble(_scramble(seed_low ^ 0x9E3779B9) ^ position)
            second_key = _scramble(_scramble(first_key ^ seed_high) ^ position)
            bits = _scramble(_scramble(token.to(tl.uint32) ^ first_key) ^ second_key)
            tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            kept = (vectors.ordered(values) >= least) & (tl.exp(scaled) >= min_p)
            scaled = tl.where(kept, scaled - tl.log(-vectors.log1p(-tail)), float("-inf"))
        best = tl.max(scaled)
        winner = tl.min(tl.where(scaled == best, token, VOCAB))
    tl.store(bests + row * tl.num_programs(1) + part, best)
    tl.store(winners + row * tl.num_programs(1) + part, winner)


@triton.jit
def finish_kernel(
    bests, winners, tokens, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    part = row * PARTS + tl.minimum(tl.arange(0, BLOCK), PARTS - 1)
    best, winner = tl.load(bests + part), tl.load(winners + part)
    tl.store(tokens + row, tl.min(tl.where(best == tl.max(best), winner, 2**31 - 1)))


def sample(launch: Launcher, logits: Tensor, draws: SamplingBatch) -> Tensor:
    (rows, vocab), block = logits.shape, 2048
    parts = triton.cdiv(vocab, block)
    given = (logits, draws.integers, draws.floats, launch.empty(rows, 2, dtype=torch.uint32))
    found = (launch.empty(rows, parts), launch.empty(rows, parts, dtype=torch.int32))
    tokens = launch.empty(rows, dtype=torch.int32)
    launch(limits_kernel, (rows,), *given, VOCAB=vocab, BLOCK=16384, num_warps=16)
    launch(race_kernel, (rows, parts), *given, *found, VOCAB=vocab, BLOCK=block, num_warps=8)
    whole = triton.next_power_of_2(parts)
    launch(finish_kernel, (rows,), *found, tokens, PARTS=parts, BLOCK=whole, num_warps=1)
    return tokens
