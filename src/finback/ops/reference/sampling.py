"""Sampling by the Gumbel-max trick, with noise hashed from the seed, position and token.

Each filter keeps the logits at or above a threshold, so tokens that tie stay or go together.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor

from finback.ops.operands import SamplingBatch

WORD = 0xFFFFFFFF
Words = TypeVar("Words", int, Tensor)


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Samples a token from each row of f32 [rows, vocab]; -1 if the row is not finite."""
    tokens = []
    for row, integers, floats in zip(
        logits, batch.integers.tolist(), batch.floats.tolist(), strict=True
    ):
        top_k, *key = integers
        temperature, top_p, min_p, _ = floats
        if not row.isfinite().all():
            tokens.append(-1)
        elif temperature == 0:
            tokens.append(int(row.argmax()))
        else:
            scaled = _filtered((row - row.max()) / temperature, top_k, top_p, min_p)
            tokens.append(int((scaled + _gumbel_noise(key, len(row), row.device)).argmax()))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _filtered(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Applies top-k, top-p and min-p to logits whose largest is 0. The rest become -inf."""
    kept = scaled.sort(descending=True).values
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept[top_k - 1]]
    if top_p < 1:
        mass = kept.exp().cumsum(0)
        kept = kept[: int((mass < top_p * mass[-1]).sum()) + 1]
    return scaled.masked_fill((scaled < kept[-1]) | (scaled.exp() < min_p), -math.inf)


def _gumbel_noise(key: list[int], count: int, device: torch.device) -> Tensor:
    """Gumbel noise for each token id, as a pure function of `key`: the position and the seed."""
    position, seed_low, seed_high = (word & WORD for word in key)
    first = _scramble(_scramble(seed_low ^ 0x9E3779B9) ^ position)
    second = _scramble(_scramble(first ^ seed_high) ^ position)
    bits = _scramble(_scramble(torch.arange(count, device=device) ^ first) ^ second)
    # Small values decide the winner, and f32 resolves those finely: go through 1 - u.
    tail = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-tail))


def _scramble(bits: Words) -> Words:
    """MurmurHash3's 32-bit finaliser."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & WORD
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & WORD
    return bits ^ (bits >> 16)
