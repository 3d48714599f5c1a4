"""Codecs for Q8_0 and the K-quants: small integers times a step, some with an offset."""

from collections.abc import Mapping

import triton
import triton.language as tl

from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    four_words,
    store_factor,
    store_half,
    twice,
)
from finback.ops.triton.primitives import (
    ONE_PAIR,
    fma_pairs,
    mask_and_set,
    multiply_pairs,
    pick_bytes,
)
from finback.weights.formats import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, Format


@triton.jit
def _small_integers(word, shift: tl.constexpr, bits: tl.constexpr, PTX: tl.constexpr):
    """Converts the bit field at `shift` in each half of a word to an f16 pair.

    The field must end by bit 10. Under an exponent that makes its lowest bit worth 1, only an
    offset is left to remove.
    """
    exponent: tl.constexpr = ((25 - shift) << 10) * 0x10001
    raised = mask_and_set(word, (((1 << bits) - 1) << shift) * 0x10001, exponent, PTX)
    return fma_pairs(raised, ONE_PAIR, exponent | 0x80008000, PTX)


@triton.jit
def _step_and_offset(step, offset, factors, PTX: tl.constexpr):
    """Multiplies a K-quant's integer scale and minimum by `factors`, its (d, dmin).

    Returns two pairs: the step in both halves, and minus the offset in both halves.
    """
    both = multiply_pairs(_small_integers(step | (offset << 16), 0, 6, PTX), factors, PTX)
    return twice(both, 0, PTX), twice(both, 1, PTX) ^ 0x80008000


@triton.jit
def _pack_q8_0(row, unit, body, headers, tile, thread, half):
    block = row + 17 * unit
    store_half(body + 512 + thread, half, tl.load(block))
    for word in tl.static_range(8):
        place = body + 128 * (2 * half + word // 4) + 4 * thread + word % 4
        tl.store(place, file_word(block + 1 + 2 * word) ^ 0x80808080)  # unsigned, from -128


@triton.jit
def _unpack_q8_0(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    scales, pairs = loaded[4], ()
    for number in tl.static_range(4):
        scale, words = twice(scales, number // 2, PTX), loaded[number]
        for i in tl.static_range(8):
            # Under the high byte 0x64, a byte reads as 1024 plus itself. 0xE480 is -1152.
            raised = pick_bytes(words[i // 2], 0x64, 0x4140 + 0x0202 * (i % 2), PTX)
            pairs += (multiply_pairs(fma_pairs(raised, ONE_PAIR, 0xE480E480, PTX), scale, PTX),)
    return pairs


@triton.jit
def _gather_codes(source, shift, bits: tl.constexpr):
    """Gathers a field of each of the next 32 / bits bytes into a word, even ones low."""
    word, mask = tl.zeros(source.shape, tl.uint32), (1 << bits) - 1
    for pair in tl.static_range(16 // bits):
        two = tl.load(source + pair).to(tl.uint32) >> shift
        word |= ((two & mask) | (((two >> 8) & mask) << 16)) << (bits * pair)
    return word


@triton.jit
def _scaled_codes(word, bits: tl.constexpr, step, offset, PTX: tl.constexpr):
    """Dequantises a word from `_gather_codes` into pairs of code * step + offset."""
    pairs = ()
    for shift in tl.static_range(0, 16, bits):
        codes = _small_integers(word >> (shift // 8 * 8), shift % 8, bits, PTX)
        pairs += (fma_pairs(codes, step, offset, PTX),)
    return pairs


@triton.jit
def _joined_codes(
    low, high, LOW: tl.constexpr, HIGH: tl.constexpr, ZERO: tl.constexpr, PTX: tl.constexpr
):
    """Joins a unit's codes from words of their LOW and HIGH bits -> 16 pairs of code - ZERO."""
    pairs = ()
    for pair in tl.static_range(16):
        bottom = low[LOW * pair // 16] >> (LOW * pair % 16 // 8 * 8)
        top = high[HIGH * pair // 16]
        if HIGH * pair % 16 > LOW * pair % 8 + LOW:
            top >>= HIGH * pair % 16 - LOW * pair % 8 - LOW
        else:
            top <<= LOW * pair % 8 + LOW - HIGH * pair % 16
        pairs += (_joined_pair(bottom, top, LOW * pair % 8, LOW, HIGH, ZERO, PTX),)
    return pairs


@triton.jit
def _joined_pair(
    bottom,
    top,
    shift: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    PTX: tl.constexpr,
):
    """Does as `_small_integers`, less ZERO, for a field whose upper bits lie in place in `top`."""
    exponent: tl.constexpr = ((25 - shift) << 10) * 0x10001
    raised = mask_and_set(bottom, (((1 << LOW) - 1) << shift) * 0x10001, exponent, PTX)
    raised = mask_and_set(top, (((1 << HIGH) - 1) << (shift + LOW)) * 0x10001, raised, PTX)
    return fma_pairs(raised, ONE_PAIR, (exponent + (ZERO << shift) * 0x10001) | 0x80008000, PTX)


@triton.jit
def _times_two_steps(codes, scales, ZERO: tl.constexpr, factor, PTX: tl.constexpr):
    """Scales each 16 codes of a unit by `factor` * (their own byte of `scales` - ZERO)."""
    raised = pick_bytes(scales, 0x64, 0x4140, PTX)
    steps = multiply_pairs(fma_pairs(raised, ONE_PAIR, (0xE400 + ZERO) * 0x10001, PTX), factor, PTX)
    pairs = ()
    for sixteen in tl.static_range(2):
        step = twice(steps, sixteen, PTX)
        for pair in tl.static_range(8 * sixteen, 8 * sixteen + 8):
            pairs += (multiply_pairs(codes[pair], step, PTX),)
    return pairs


@triton.jit
def _pack_q2_k(row, unit, body, headers, tile, thread, half):
    block, group = row + 42 * (unit // 8), unit % 8
    store_half(body + 128 + thread, half, tl.load(block + group))
    for word in tl.static_range(2):
        codes = _gather_codes(block + 8 + 16 * (group // 4) + 8 * word, 2 * (group % 4), 2)
        tl.store(body + 4 * thread + 2 * half + word, codes)
    header = headers + 16 * (tile // 2) + 8 * half + thread // 4
    tl.store(header, file_word(block + 40), mask=group == 0)


@triton.jit
def _unpack_q2_k(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, scales, pairs = loaded[0], loaded[1], ()
    for half in tl.static_range(2):
        factors = tl.load(headers + 16 * (tile // 2) + 8 * half + thread // 4)
        for word in tl.static_range(2 * half, 2 * half + 2):
            scale = scales >> (8 * word)
            step, offset = _step_and_offset(scale & 15, (scale >> 4) & 15, factors, PTX)
            pairs += _scaled_codes(words[word], 2, step, offset, PTX)
    return pairs


@triton.jit
def _pack_q3_k(row, unit, body, headers, tile, thread, half):
    """Packs Q3_K. A header has 8 words of factors, then three words of scales for each row."""
    block, group, header = row + 55 * (unit // 8), unit % 8, headers + 56 * (tile // 2)
    for word in tl.static_range(2):
        codes = _gather_codes(block + 16 + 16 * (group // 4) + 8 * word, 2 * (group % 4), 2)
        tl.store(body + 4 * thread + 2 * half + word, codes)
    tl.store(body + 128 + 32 * half + thread, _gather_codes(block, group, 1))
    store_factor(header, thread, half, block + 54, unit)
    for word in tl.static_range(3):
        place = header + 8 + 24 * half + 3 * (thread // 4) + word
        tl.store(place, file_word(block + 48 + 2 * word), mask=group == 0)


@triton.jit
def _unpack_q3_k(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    header, words, pairs = headers + 56 * (tile // 2), loaded[0], ()
    factors, later = tl.load(header + thread // 4), thread % 4 // 2
    shift = (16 * (thread % 2) + 4 * (tile % 2)).to(tl.uint32)
    for half in tl.static_range(2):
        first = header + 8 + 24 * half + 3 * (thread // 4)
        low, high = tl.load(first + later) >> shift, tl.load(first + 2) >> shift
        scales = (low & 0x0F0F) | (((high >> (2 * later).to(tl.uint32)) & 0x0303) << 4)
        top = loaded[1 + half]
        codes = _joined_codes((words[2 * half], words[2 * half + 1]), (top,), 2, 1, 4, PTX)
        pairs += _times_two_steps(codes, scales, 32, twice(factors, half, PTX), PTX)
    return pairs


@triton.jit
def _pack_nibbles_and_header(block, nibbles, group, body, headers, tile, thread, half):
    """Packs what Q4_K and Q5_K have in common: the low four bits of each code, and the header."""
    for word in tl.static_range(4):
        codes = _gather_codes(nibbles + 16 * (group // 2) + 4 * word, 4 * (group % 2), 4)
        tl.store(body + 128 * half + 4 * thread + word, codes)
        header = headers + 64 * (tile // 2) + 32 * half + 4 * (thread // 4) + word
        tl.store(header, file_word(block + 2 * word), mask=group == 0)


@triton.jit
def _unpack_header(headers, tile, thread, half: tl.constexpr, PTX: tl.constexpr):
    """Returns a Q4_K or Q5_K unit's step and offset, as `_step_and_offset` does."""
    header = headers + 64 * (tile // 2) + 32 * half + 4 * (thread // 4)
    factors, steps, offsets, late = four_words(header, "")
    shift = (8 * (thread % 4)).to(tl.uint32)
    steps, offsets, late = steps >> shift, offsets >> shift, late >> shift
    # A block's last four groups keep their top two bits beside the first four's scales.
    step = tl.where(tile % 2 == 0, steps & 63, (late & 15) | ((steps >> 2) & 48))
    offset = tl.where(tile % 2 == 0, offsets & 63, ((late >> 4) & 15) | ((offsets >> 2) & 48))
    return _step_and_offset(step, offset, factors, PTX)


@triton.jit
def _pack_q4_k(row, unit, body, headers, tile, thread, half):
    block = row + 72 * (unit // 8)
    _pack_nibbles_and_header(block, block + 8, unit % 8, body, headers, tile, thread, half)


@triton.jit
def _unpack_q4_k(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    pairs = ()
    for half in tl.static_range(2):
        step, offset = _unpack_header(headers, tile, thread, half, PTX)
        words = loaded[half]
        for word in tl.static_range(4):
            pairs += _scaled_codes(words[word], 4, step, offset, PTX)
    return pairs


@triton.jit
def _pack_q5_k(row, unit, body, headers, tile, thread, half):
    block, group = row + 88 * (unit // 8), unit % 8
    _pack_nibbles_and_header(block, block + 24, group, body, headers, tile, thread, half)
    tl.store(body + 256 + 32 * half + thread, _gather_codes(block + 8, group, 1))


@triton.jit
def _unpack_q5_k(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    pairs = ()
    for half in tl.static_range(2):
        step, offset = _unpack_header(headers, tile, thread, half, PTX)
        top = loaded[2 + half]
        codes = _joined_codes(loaded[half], (top,), 4, 1, 0, PTX)
        for pair in tl.static_range(16):
            pairs += (fma_pairs(codes[pair], step, offset, PTX),)
    return pairs


@triton.jit
def _pack_q6_k(row, unit, body, headers, tile, thread, half):
    block, group = row + 105 * (unit // 8), unit % 8
    nibbles = block + 32 * (group // 4) + 16 * (group % 2)
    for word in tl.static_range(4):
        codes = _gather_codes(nibbles + 4 * word, 4 * (group % 4 // 2), 4)
        tl.store(body + 128 * half + 4 * thread + word, codes)
    for word in tl.static_range(2):
        codes = _gather_codes(block + 64 + 16 * (group // 4) + 8 * word, 2 * (group % 4), 2)
        tl.store(body + 256 + 4 * thread + 2 * half + word, codes)
    store_half(body + 384 + thread, half, tl.load(block + 96 + group) ^ 0x8080)  # from -128
    store_factor(headers + 8 * (tile // 2), thread, half, block + 104, unit)


@triton.jit
def _unpack_q6_k(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    tops, scales, pairs = loaded[2], loaded[3], ()
    factors = tl.load(headers + 8 * (tile // 2) + thread // 4)
    for half in tl.static_range(2):
        top = (tops[2 * half], tops[2 * half + 1])
        codes = _joined_codes(loaded[half], top, 4, 2, 32, PTX)
        pairs += _times_two_steps(codes, scales >> (16 * half), 128, twice(factors, half, PTX), PTX)
    return pairs


CODECS: Mapping[Format, Codec] = {
    Q8_0: Codec(_pack_q8_0, _unpack_q8_0, 544, 544),
    Q2_K: Codec(_pack_q2_k, _unpack_q2_k, 160, 168),
    Q3_K: Codec(_pack_q3_k, _unpack_q3_k, 192, 220),
    Q4_K: Codec(_pack_q4_k, _unpack_q4_k, 256, 288),
    Q5_K: Codec(_pack_q5_k, _unpack_q5_k, 320, 352),
    Q6_K: Codec(_pack_q6_k, _unpack_q6_k, 416, 420),
}
