"""Codecs for Q8_0, IQ4_NL and the K-quants: small integers times a step, some with an offset."""

import struct
from collections.abc import Mapping

import triton
import triton.language as tl

from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    four_words,
    half_of,
    load_factors,
    no_extras,
    store_factor,
    store_half,
)
from finback.ops.triton.primitives import as_words, mask_and_set, pick_bytes, upper_half
from finback.weights.formats import (
    IQ4_NL,
    IQ4_NL_VALUES,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
    Format,
)

_IQ4_NL_WORDS = tl.constexpr(struct.unpack("<4I", struct.pack("16b", *IQ4_NL_VALUES)))


@triton.jit
def _pack_q8_0(row, unit, body, headers, tile, thread, half):
    block = row + 17 * unit
    store_half(body + 512 + thread, half, tl.load(block))
    for word in tl.static_range(8):
        place = body + 128 * (2 * half + word // 4) + 4 * thread + word % 4
        tl.store(place, file_word(block + 1 + 2 * word) ^ 0x80808080)  # unsigned, from -128


@triton.jit
def _decode_q8_0(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    words, codes = loaded[2 * half] + loaded[2 * half + 1], ()
    for four in tl.static_range(8):
        codes += (words[four] ^ 0x80808080,)  # the conversion to f16 cancels this
    return codes, half_of(loaded[4], half), (), (), ()


@triton.jit
def _gather_codes(source, shift, bits: tl.constexpr):
    """Gathers a field of each of the next 32 / bits bytes. Code 4f + b is field f of byte b."""
    word, mask = tl.zeros(source.shape, tl.uint32), ((1 << bits) - 1) * 0x01010101
    for field in tl.static_range(8 // bits):
        word |= ((file_word(source + 2 * field) >> shift) & mask) << (bits * field)
    return word


@triton.jit
def _four_codes(words, four: tl.constexpr, BITS: tl.constexpr, UP: tl.constexpr):
    """Returns a unit's codes from 4 * `four` on, from `_gather_codes`, shifted left by UP."""
    word, shift = words[four * BITS // 8], four * BITS % 8
    MASK: tl.constexpr = (((1 << BITS) - 1) << UP) * 0x01010101
    return ((word >> shift) << UP) & MASK


@triton.jit
def _joined_codes(low, high, LOW: tl.constexpr, HIGH: tl.constexpr, ZERO: tl.constexpr):
    """Joins a unit's codes from words of their LOW and HIGH bits, and subtracts ZERO."""
    codes = ()
    for four in tl.static_range(8):
        joined = _four_codes(low, four, LOW, 0) | _four_codes(high, four, HIGH, LOW)
        if ZERO > 0:  # counting from -128 keeps the bytes from borrowing from each other
            joined = (joined + (128 - ZERO) * 0x01010101) ^ 0x80808080
        codes += (joined,)
    return codes


@triton.jit
def _two_scales(word, ZERO: tl.constexpr):
    """Returns a word's two low bytes, less ZERO."""
    return (word & 255).to(tl.int32) - ZERO, ((word >> 8) & 255).to(tl.int32) - ZERO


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
def _q2_k_extras(body, headers, tile, thread, PTX: tl.constexpr):
    header = headers + 16 * (tile // 2) + thread // 4
    return tl.load(header), tl.load(header + 8)


@triton.jit
def _decode_q2_k(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    words, codes, scales = (loaded[0][2 * half], loaded[0][2 * half + 1]), (), ()
    for four in tl.static_range(8):
        codes += (_four_codes(words, four, 2, 0),)
    for byte in tl.static_range(2 * half, 2 * half + 2):
        scales += (pick_bytes(loaded[1] & 0x0F0F0F0F, 0, 0x4440 + byte, PTX).to(tl.int32),)
    minima = ((loaded[1] >> (16 * half + 4)) & 0x0F0F, half_of(extras[half] ^ 0x80000000, 1))
    return codes, half_of(extras[half], 0), scales, minima, ()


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
def _q3_k_extras(body, headers, tile, thread, PTX: tl.constexpr):
    """Loads the factors, and for each half the words with its scales' low and high bits."""
    header = headers + 56 * (tile // 2)
    extras = (tl.load(header + thread // 4),)
    for half in tl.static_range(2):
        first = header + 8 + 24 * half + 3 * (thread // 4)
        extras += (tl.load(first + thread % 4 // 2), tl.load(first + 2))
    return extras


@triton.jit
def _decode_q3_k(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    shift = (16 * (thread % 2) + 4 * (tile % 2)).to(tl.uint32)
    low, high = extras[1 + 2 * half] >> shift, extras[2 + 2 * half] >> shift
    scales = (low & 0x0F0F) | (((high >> (thread & 2).to(tl.uint32)) & 0x0303) << 4)
    words = (loaded[0][2 * half], loaded[0][2 * half + 1])
    codes = _joined_codes(words, (loaded[1 + half],), 2, 1, 4)
    return codes, half_of(extras[0], half), _two_scales(scales, 32), (), ()


@triton.jit
def _pack_nibbles_and_header(block, nibbles, group, body, headers, tile, thread, half):
    """Packs what Q4_K and Q5_K have in common: the low four bits of each code, and the header."""
    for word in tl.static_range(4):
        codes = _gather_codes(nibbles + 16 * (group // 2) + 4 * word, 4 * (group % 2), 4)
        tl.store(body + 128 * half + 4 * thread + word, codes)
        header = headers + 64 * (tile // 2) + 32 * half + 4 * (thread // 4) + word
        tl.store(header, file_word(block + 2 * word), mask=group == 0)


@triton.jit
def _load_headers(body, headers, tile, thread, PTX: tl.constexpr):
    """Loads the extras of Q4_K and Q5_K."""
    header = headers + 64 * (tile // 2) + 4 * (thread // 4)
    return four_words(header, "", PTX), four_words(header + 32, "", PTX)


@triton.jit
def _with_header(codes, header, tile, thread):
    """Returns a Q4_K or Q5_K unit, from its codes and its row's header."""
    factors, scales, minima, late = header
    shift = (8 * (thread % 4)).to(tl.uint32)
    scales, minima, late = scales >> shift, minima >> shift, late >> shift
    # A block's last four groups keep their top two bits beside the first four's scales.
    scale = tl.where(tile % 2 == 0, scales & 63, (late & 15) | ((scales >> 2) & 48))
    minimum = tl.where(tile % 2 == 0, minima & 63, ((late >> 4) & 15) | ((minima >> 2) & 48))
    factor = half_of(factors, 0) * scale.to(tl.float32)
    return codes, factor, (), (minimum * 0x101, half_of(factors ^ 0x80000000, 1)), ()


@triton.jit
def _pack_q4_k(row, unit, body, headers, tile, thread, half):
    block = row + 72 * (unit // 8)
    _pack_nibbles_and_header(block, block + 8, unit % 8, body, headers, tile, thread, half)


@triton.jit
def _decode_q4_k(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    codes = ()
    for four in tl.static_range(8):
        codes += (_four_codes(loaded[half], four, 4, 0),)
    return _with_header(codes, extras[half], tile, thread)


@triton.jit
def _pack_q5_k(row, unit, body, headers, tile, thread, half):
    block, group = row + 88 * (unit // 8), unit % 8
    _pack_nibbles_and_header(block, block + 24, group, body, headers, tile, thread, half)
    tl.store(body + 256 + 32 * half + thread, _gather_codes(block + 8, group, 1))


@triton.jit
def _decode_q5_k(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    codes = _joined_codes(loaded[half], (loaded[2 + half],), 4, 1, 0)
    return _with_header(codes, extras[half], tile, thread)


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
def _decode_q6_k(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    top = (loaded[2][2 * half], loaded[2][2 * half + 1])
    codes = _joined_codes(loaded[half], top, 4, 2, 32)
    return codes, half_of(extras[0], half), _two_scales(loaded[3] >> (16 * half), 128), (), ()


@triton.jit
def _pack_iq4_nl(row, unit, body, headers, tile, thread, half):
    """Packs IQ4_NL, eight nibbles a word in order."""
    block = row + 9 * unit
    store_half(body + 256 + thread, half, tl.load(block))
    for word in tl.static_range(4):
        nibbles = tl.zeros(unit.shape, tl.uint32)
        for pair in tl.static_range(4):
            two = tl.load(block + 1 + 4 * (word % 2) + pair).to(tl.uint32) >> (4 * (word // 2))
            nibbles |= ((two & 0x0F) | ((two >> 4) & 0xF0)) << (8 * pair)
        tl.store(body + 128 * half + 4 * thread + word, nibbles)


@triton.jit
def _decode_iq4_nl(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    """Decodes IQ4_NL. Three bits pick from each half of its 16 values, and the top one a half."""
    codes = ()
    for word in tl.static_range(4):
        nibbles = loaded[half][word]
        within, halves = (
            nibbles & 0x77777777,
            mask_and_set(nibbles >> 1, 0x44444444, 0x32103210, PTX),
        )
        for _ in tl.static_range(2):
            low = pick_bytes(as_words(_IQ4_NL_WORDS[0], nibbles), _IQ4_NL_WORDS[1], within, PTX)
            high = pick_bytes(as_words(_IQ4_NL_WORDS[2], nibbles), _IQ4_NL_WORDS[3], within, PTX)
            codes += (pick_bytes(low, high, halves, PTX),)
            within, halves = upper_half(within, PTX), upper_half(halves, PTX)
    return codes, half_of(loaded[2], half), (), (), ()


CODECS: Mapping[Format, Codec] = {
    Q8_0: Codec(_pack_q8_0, no_extras, _decode_q8_0, 544, 544),
    Q2_K: Codec(_pack_q2_k, _q2_k_extras, _decode_q2_k, 160, 168, signed=False),
    Q3_K: Codec(_pack_q3_k, _q3_k_extras, _decode_q3_k, 192, 220),
    Q4_K: Codec(_pack_q4_k, _load_headers, _decode_q4_k, 256, 288, signed=False),
    Q5_K: Codec(_pack_q5_k, _load_headers, _decode_q5_k, 320, 352, signed=False),
    Q6_K: Codec(_pack_q6_k, load_factors, _decode_q6_k, 416, 420),
    IQ4_NL: Codec(_pack_iq4_nl, no_extras, _decode_iq4_nl, 288, 288),
}
