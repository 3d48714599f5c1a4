"""Draws a token from each row of logits, with the reference's noise and without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import Draws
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
    """The weight of the tokens that rank `least` or more. With no cooling, their number."""
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _block(logits, first, VOCAB, BLOCK)
        kept = (token < VOCAB) & (vectors.ordered(values) >= least)
        mass += tl.where(kept, tl.exp(tl.where(kept, values - highest, 0.0) * cooling), 0.0)
    return tl.sum(mass)


@triton.jit
def _highest_cut(wanted, logits, highest, cooling, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest rank from which tokens weigh `wanted`, found bit by bit."""
    least, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        mass = _mass_from(least | bit, logits, highest, cooling, VOCAB, BLOCK)
        least = tl.where((mass >= wanted) & (mass > 0), least | bit, least)
        bit >>= 1
    return least


@triton.jit
def sample_kernel(
    logits, integers, floats, tokens, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, integers, floats = logits + row * VOCAB, integers + 4 * row, floats + 4 * row
    top_k, position = tl.load(integers), tl.load(integers + 1).to(tl.uint32)
    seed_low, seed_high = tl.load(integers + 2).to(tl.uint32), tl.load(integers + 3).to(tl.uint32)
    temperature, top_p, min_p = tl.load(floats), tl.load(floats + 1), tl.load(floats + 2)

    highs = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _block(logits, first, VOCAB, BLOCK)
        sound = (tl.abs(values) < float("inf")) | (token >= VOCAB)
        highs = tl.maximum(highs, tl.where(sound, values, float("inf")))
    highest = tl.max(highs)
    if highest == float("inf"):
        tl.store(tokens + row, -1)
        return

    greedy = temperature == 0
    cooling, least = 1 / tl.where(greedy, 1.0, temperature), tl.full((), 0, tl.uint32)
    if (top_k > 0) & (top_k < VOCAB) & ~greedy:
        least = _highest_cut(top_k.to(tl.float32), logits, highest, 0.0, VOCAB, BLOCK)
    if (top_p < 1) & ~greedy:
        wanted = top_p * _mass_from(least, logits, highest, cooling, VOCAB, BLOCK)
        least = _highest_cut(wanted, logits, highest, cooling, VOCAB, BLOCK)

    first_key = _scramble(_scramble(seed_low ^ 0x9E3779B9) ^ position)
    second_key = _scramble(_scramble(first_key ^ seed_high) ^ position)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    winner = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _block(logits, first, VOCAB, BLOCK)
        scaled = (values - highest) * cooling
        if not greedy:
            bits = _scramble(_scramble(token.to(tl.uint32) ^ first_key) ^ second_key)
            tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            kept = (vectors.ordered(values) >= least) & (tl.exp(scaled) >= min_p)
            scaled = tl.where(kept, scaled - tl.log(-vectors.log1p(-tail)), float("-inf"))
        winner = tl.where(scaled > best, token, winner)
        best = tl.maximum(best, scaled)
    tl.store(tokens + row, tl.min(tl.where(best == tl.max(best), winner, VOCAB)))


def sample(launch: Launcher, logits: Tensor, draws: Draws) -> Tensor:
    tokens = launch.empty(len(logits), dtype=torch.int32)
    launch(
        sample_kernel,
        (len(logits),),
        logits,
        draws.integers,
        draws.floats,
        tokens,
        VOCAB=logits.shape[1],
        BLOCK=8192,
        num_warps=16,
    )
    return tokens
