"""Engram's kernels: the hashes that choose a token's rows, and the gate that adds their value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import NgramHash, Recent, Step
from finback.ops.reference import engram as reference
from finback.ops.triton.kv_cache import is_live, locate
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

GATE_FLOOR = tl.constexpr(reference.GATE_FLOOR)


@triton.jit(do_not_specialize=["stride"])
def engram_rows_kernel(
    fresh,
    ring,
    token_map,
    multipliers,
    primes,
    offsets,
    places,
    rows,
    stride,
    PAD_CLASS: tl.constexpr,
    VOCAB: tl.constexpr,
    RING: tl.constexpr,
    LONGEST: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Hashes the n-grams that end with one token, of 2 to LONGEST ids, into i32 [T, COLUMNS]."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, length = column < COLUMNS, 2 + column // (COLUMNS // (LONGEST - 1))
    prime, offset = tl.load(primes + column, inside, 1), tl.load(offsets + column, inside, 0)
    await_inputs(PDL)
    last, slot, start = locate(places, token)
    live, hashes = is_live(places, token), tl.zeros((BLOCK,), tl.int64)
    for back in tl.static_range(LONGEST):
        position = last - back
        real = live & (position >= 0)
        number = tl.load(fresh + (token - back) * stride, real & (position >= start), 0.0)
        number += tl.load(ring + slot * RING + position % RING, real & (position < start), 0.0)
        # A step whose inputs were lost runs all the same, on whatever its rings hold.
        known = tl.minimum(tl.maximum(number.to(tl.int32), 0), VOCAB - 1)
        term = tl.load(token_map + known, real, PAD_CLASS) * tl.load(multipliers + back)
        hashes ^= tl.where(back < length, term, 0)
    tl.store(rows + token * COLUMNS + column, hashes % prime + offset, inside)


@triton.jit
def engram_gate_kernel(
    hidden, kv, gain, eps, HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Adds a token's gated value to one of its copies, in place. The grid is (T, copies)."""
    token, copy, copies = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN_SIZE
    gains = tl.load(gain + copy * HIDDEN_SIZE + column, inside, 0.0)
    await_inputs(PDL)
    own = hidden + (token * copies + copy) * HIDDEN_SIZE + column
    keys = kv + token * (copies + 1) * HIDDEN_SIZE + column
    state, key = tl.load(own, inside, 0.0), tl.load(keys + copy * HIDDEN_SIZE, inside, 0.0)
    value = tl.load(keys + copies * HIDDEN_SIZE, inside, 0.0)
    match = tl.sum(state * gains * key) * HIDDEN_SIZE**-0.5
    match *= tl.rsqrt(tl.sum(state * state) / HIDDEN_SIZE + eps)
    match *= tl.rsqrt(tl.sum(key * key) / HIDDEN_SIZE + eps)
    root = tl.sqrt(tl.maximum(tl.abs(match), GATE_FLOOR))
    tl.store(own, state + tl.sigmoid(tl.where(match < 0, -root, root)) * value, inside)


def engram_rows(launch: Launcher, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
    """Implements `V41Ops.engram_rows`."""
    columns = len(ngram_hash.primes)
    rows = launch.empty(len(step.places), columns, dtype=torch.int32)
    launch(
        engram_rows_kernel,
        (len(rows),),
        tokens.fresh,
        tokens.ring,
        ngram_hash.token_map,
        ngram_hash.multipliers,
        ngram_hash.primes,
        ngram_hash.offsets,
        step.places,
        rows,
        tokens.fresh.stride(0),
        PAD_CLASS=ngram_hash.pad_class,
        VOCAB=len(ngram_hash.token_map),
        RING=tokens.ring.shape[1],
        LONGEST=len(ngram_hash.multipliers),
        COLUMNS=columns,
        BLOCK=triton.next_power_of_2(columns),
        num_warps=1,
    )
    return rows


def engram_gate(
    launch: Launcher, config: Config, hidden: Tensor, kv: Tensor, gain: Tensor
) -> Tensor:
    """Implements `V41Ops.engram_gate`, in place."""
    block = triton.next_power_of_2(config.hidden_size)
    launch(
        engram_gate_kernel,
        tuple(hidden.shape[:2]),
        hidden,
        kv,
        gain,
        config.norm_eps,
        HIDDEN_SIZE=config.hidden_size,
        BLOCK=block,
        num_warps=triton.cdiv(block, 512),
    )
    return hidden
