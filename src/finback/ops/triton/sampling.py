"""Sampling with temperature, top-k, top-p and min-p, by the Gumbel-max trick and without a sort.

A token's *score* is its scaled logit plus the reference's noise, which is a hash of the seed, the
position and the token id. The sample is the best-scoring token that the filters keep.

Top-k and top-p keep the logits above some threshold, but finding it would take many passes. If the
best token falls below it, so do all with a lower logit. So only a short chain of *records* can win:
the best token, then the best among those with a higher logit, and so on up to the highest logit.
One pass, spread over the GPU, sums the mass and the number of the tokens above each record, and
the first record that passes both tests is the sample. Only top-k and top-p together need a search,
for the mass of the top k.

All sums have a fixed order within one row of logits, so a sample does not depend on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import SamplingBatch
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

PART_TOKENS = 2048  # that one program reads
# Whatever the logits, a chain averages under 1 + ln(vocab) records, which is 13 for Flash. The
# chance of one longer than this is below 1e-20, and such a chain is cut short.
MAX_RECORDS = 64
# The highest logit is always kept, and the noise is at least -2.82, so no lower score can win.
MIN_SCORE = tl.constexpr(-3.0)
MAX_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _hash(bits):
    """Mixes a u32 with MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(token, integers):
    position = tl.load(integers + 1).to(tl.uint32)
    seed_low, seed_high = tl.load(integers + 2).to(tl.uint32), tl.load(integers + 3).to(tl.uint32)
    first_key = _hash(_hash(seed_low ^ 0x9E3779B9) ^ position)
    second_key = _hash(_hash(first_key ^ seed_high) ^ position)
    bits = _hash(_hash(token.to(tl.uint32) ^ first_key) ^ second_key)
    tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(-vectors.log1p(-tail))


@triton.jit
def _contender(score, token):
    """Packs a score and a token into a positive i64, larger for a better score or else a lower id.

    So 0 can stand for no token.
    """
    return (vectors.ordered(score).to(tl.int64) << 31) | (token ^ MAX_TOKEN).to(tl.int64)


@triton.jit
def _token_of(contender):
    return (contender & MAX_TOKEN).to(tl.int32) ^ MAX_TOKEN


@triton.jit
def _load_logits(logits, first, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(logits + token, mask=token < VOCAB, other=float("-inf"))


@triton.jit
def _highest_logit(highs, row, PARTS: tl.constexpr, PADDED: tl.constexpr):
    return tl.max(tl.load(highs + row * PARTS + tl.minimum(tl.arange(0, PADDED), PARTS - 1)))


@triton.jit
def _filters(integers, floats, VOCAB: tl.constexpr):
    """Returns whether top-k, and whether top-p, can change a row's sample."""
    top_k, is_random = tl.load(integers), tl.load(floats) != 0
    return is_random & (top_k > 0) & (top_k < VOCAB), is_random & (tl.load(floats + 1) < 1)


@triton.jit
def _masses(values, counted, highest, temperature):
    """Returns each token's unnormalised probability where it is `counted`, and 0 elsewhere."""
    scaled = tl.where(counted, values - highest, 0.0) * (1 / temperature)
    return tl.where(counted, tl.exp(scaled), 0.0)


@triton.jit
def _top_k_mass(logits, top_k, highest, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the mass that top-k keeps, by bisecting for its ordinal (see `vectors.ordered`)."""
    low, high = tl.full((), 0, tl.uint32), vectors.ordered(highest) + 1
    kept, probe = tl.full((), VOCAB, tl.int32), vectors.first_probe(low, high)
    while (high - low > 1) & (kept > top_k):
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCAB, BLOCK):
            token, values = _load_logits(logits, first, VOCAB, BLOCK)
            counts += ((token < VOCAB) & (vectors.ordered(values) >= probe)).to(tl.int32)
        count = tl.sum(counts)
        if count >= top_k:
            low, kept = probe, count
        else:
            high = probe
        probe = low + (high - low) // 2
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token, values = _load_logits(logits, first, VOCAB, BLOCK)
        counted = (token < VOCAB) & (vectors.ordered(values) >= low)
        mass += _masses(values, counted, highest, temperature)
    return tl.sum(mass)


@triton.jit
def highest_logit_kernel(
    logits, highs, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Stores each part's highest logit in f32 [rows, parts], or infinity if one is not finite."""
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, values = _load_logits(logits + row * VOCAB, part * BLOCK, VOCAB, BLOCK)
    finite = (tl.abs(values) < float("inf")) | (token >= VOCAB)
    highest = tl.max(tl.where(finite, values, float("inf")))
    tl.store(highs + row * tl.num_programs(1) + part, highest)


@triton.jit
def gumbel_records_kernel(
    logits,
    integers,
    floats,
    highs,
    part_records,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    RECORDS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Stores each part's own chain of records, as contenders in i64 [rows, parts, RECORDS].

    Without top-k and top-p only the first is needed. A row that is not finite has none.
    """
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits, integers, floats = logits + row * VOCAB, integers + 4 * row, floats + 4 * row
    temperature, min_p = tl.load(floats), tl.load(floats + 2)
    has_top_k, has_top_p = _filters(integers, floats, VOCAB)
    token, values = _load_logits(logits, part * BLOCK, VOCAB, BLOCK)
    highest = _highest_logit(highs, row, PARTS, PADDED)
    index, chain = tl.arange(0, RECORDS), tl.zeros((RECORDS,), tl.int64)
    if highest < float("inf"):
        scores = (values - highest) * (1 / tl.where(temperature == 0, 1.0, temperature))
        if temperature != 0:
            noisy = scores + _gumbel_noise(token, integers)
            scores = tl.where(tl.exp(scores) >= min_p, noisy, float("-inf"))
        contenders = tl.where(scores > MIN_SCORE, _contender(scores, token), 0)
        record = tl.max(contenders)
        chain = tl.where(index == 0, record, chain)
        if has_top_k | has_top_p:
            found = 1
            while (record > 0) & (found < RECORDS):
                logit = tl.load(logits + _token_of(record))
                record = tl.max(tl.where(values > logit, contenders, 0))
                chain = tl.where(index == found, record, chain)
                found += 1
    tl.store(part_records + (row * PARTS + part) * RECORDS + index, chain)


@triton.jit
def weigh_records_kernel(
    logits,
    integers,
    floats,
    highs,
    part_records,
    records,
    masses_above,
    counts_above,
    totals,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    RECORDS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Merges the parts' chains into i64 `records` [rows, RECORDS], for a row with top-k or top-p.

    Each program repeats the merge, which saves a launch. It stores the mass and the number of its
    own tokens above each record, [rows, parts, RECORDS], and their whole mass in `totals`.
    """
    await_inputs(PDL)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits, integers, floats = logits + row * VOCAB, integers + 4 * row, floats + 4 * row
    has_top_k, has_top_p = _filters(integers, floats, VOCAB)
    if has_top_k | has_top_p:
        highest = _highest_logit(highs, row, PARTS, PADDED)
        if highest < float("inf"):
            token, values = _load_logits(logits, part * BLOCK, VOCAB, BLOCK)
            masses = _masses(values, token < VOCAB, highest, tl.load(floats))
            every = tl.arange(0, PADDED * RECORDS)
            contenders = tl.load(
                part_records + row * PARTS * RECORDS + every, mask=every < PARTS * RECORDS, other=0
            )
            present = contenders > 0
            their_logits = tl.load(
                logits + tl.where(present, _token_of(contenders), 0), mask=present, other=0.0
            )

            index, chain = tl.arange(0, RECORDS), tl.zeros((RECORDS,), tl.int64)
            mass, count = tl.zeros((RECORDS,), tl.float32), tl.zeros((RECORDS,), tl.int32)
            record, found = tl.max(contenders), 0
            while (record > 0) & (found < RECORDS):
                logit = tl.load(logits + _token_of(record))
                above, here = values > logit, index == found
                chain = tl.where(here, record, chain)
                mass = tl.where(here, tl.sum(tl.where(above, masses, 0.0)), mass)
                count = tl.where(here, tl.sum(above.to(tl.int32)), count)
                record = tl.max(tl.where(their_logits > logit, contenders, 0))
                found += 1

            own = row * PARTS + part
            tl.store(masses_above + own * RECORDS + index, mass)
            tl.store(counts_above + own * RECORDS + index, count)
            tl.store(totals + own, tl.sum(masses))
            if part == 0:
                tl.store(records + row * RECORDS + index, chain)


@triton.jit
def choose_token_kernel(
    logits,
    integers,
    floats,
    highs,
    part_records,
    records,
    masses_above,
    counts_above,
    totals,
    tokens,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    RECORDS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Stores the token of a row's best record that top-k and top-p keep, or -1 if it has none."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits, integers, floats = logits + row * VOCAB, integers + 4 * row, floats + 4 * row
    has_top_k, has_top_p = _filters(integers, floats, VOCAB)
    own, real = row * PARTS + tl.arange(0, PADDED), tl.arange(0, PADDED) < PARTS
    best = tl.max(tl.load(part_records + own * RECORDS, mask=real, other=0))
    if (has_top_k | has_top_p) & (best > 0):
        top_k, top_p = tl.load(integers), tl.load(floats + 1)
        index = tl.arange(0, RECORDS)
        sums = own[:, None] * RECORDS + index[None, :]
        mass = tl.sum(tl.load(masses_above + sums, mask=real[:, None], other=0.0), 0)
        count = tl.sum(tl.load(counts_above + sums, mask=real[:, None], other=0), 0)
        total = tl.sum(tl.load(totals + own, mask=real, other=0.0))
        if has_top_k & has_top_p:
            highest = _highest_logit(highs, row, PARTS, PADDED)
            total = _top_k_mass(logits, top_k, highest, tl.load(floats), VOCAB, BLOCK)
        max_count = tl.where(has_top_k, top_k, VOCAB)
        max_mass = tl.where(has_top_p, top_p * total, float("inf"))
        chain = tl.load(records + row * RECORDS + index)
        # The last record has the highest logit, which even a top-p of 0 keeps.
        last = tl.min(tl.where(chain > 0, chain, best))
        best = tl.max(tl.where((count < max_count) & (mass < max_mass), chain, 0))
        best = tl.maximum(best, last)
    tl.store(tokens + row, tl.where(best > 0, _token_of(best), -1))


def sample(launch: Launcher, logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Implements `Ops.sample`: f32 [rows, vocab] -> i32 [rows], or -1 for a non-finite row."""
    rows, vocab = logits.shape
    parts = triton.cdiv(vocab, PART_TOKENS)
    highs = launch.empty(rows, parts)
    part_records = launch.empty(rows, parts, MAX_RECORDS, dtype=torch.int64)
    records = launch.empty(rows, MAX_RECORDS, dtype=torch.int64)
    masses_above = launch.empty(rows, parts, MAX_RECORDS)
    counts_above = launch.empty(rows, parts, MAX_RECORDS, dtype=torch.int32)
    totals = launch.empty(rows, parts)
    tokens = launch.empty(rows, dtype=torch.int32)

    scored = (logits, batch.integers, batch.floats, highs, part_records)
    weighed = (*scored, records, masses_above, counts_above, totals)
    by_part = {"VOCAB": vocab, "BLOCK": PART_TOKENS, "num_warps": 8}
    by_row = {"VOCAB": vocab, "BLOCK": 16384, "num_warps": 16}
    chains = {"PARTS": parts, "PADDED": triton.next_power_of_2(parts), "RECORDS": MAX_RECORDS}
    launch(highest_logit_kernel, (rows, parts), logits, highs, **by_part)
    launch(gumbel_records_kernel, (rows, parts), *scored, **by_part, **chains)
    launch(weigh_records_kernel, (rows, parts), *weighed, **by_part, **chains)
    launch(choose_token_kernel, (rows,), *weighed, tokens, **by_row, **chains)
    return tokens
