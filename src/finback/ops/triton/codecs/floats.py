"""Codecs for F16, BF16, both FP8 and MXFP4. A value that might overflow f16 becomes NaN.

Infinity would not do, since the SwiGLU's clamp could hide it. MXFP4's values are whole numbers once
doubled, so it decodes as an integer format.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    negate_bytes,
    no_extras,
    store_unit_byte,
    unit_bytes,
)
from finback.ops.triton.primitives import (
    as_words,
    make_pair,
    mask_and_set,
    multiply_pairs,
    pick_bytes,
    twice,
)
from finback.weights.formats import BF16, F16, FP8, FP8_32, MXFP4, Format


@triton.jit
def _within(bits, limit: tl.constexpr):
    """Reinterprets `bits` as f32, or gives NaN if the magnitude exceeds `limit`."""
    fits = tl.abs(bits.to(tl.float32, bitcast=True)) <= limit
    return tl.where(fits, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def _place(body, thread, half, word: tl.constexpr, WORDS: tl.constexpr):
    """Returns the address of one word of a unit whose WORDS words fill whole quads."""
    return body + 128 * (WORDS // 4 * half + word // 4) + 4 * thread + word % 4


@triton.jit
def _pack_f16(row, unit, body, headers, tile, thread, half):
    for word in tl.static_range(16):
        tl.store(_place(body, thread, half, word, 16), file_word(row + 32 * unit + 2 * word))


@triton.jit
def _pack_bf16(row, unit, body, headers, tile, thread, half):
    """Packs BF16 as F16, which is exact down to 2**-17, and within 2**-25 below that."""
    for word in tl.static_range(16):
        two = file_word(row + 32 * unit + 2 * word)
        pair = make_pair(_within(two << 16, 65504.0), _within(two >> 16 << 16, 65504.0))
        tl.store(_place(body, thread, half, word, 16), pair)


@triton.jit
def _decode_f16(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    return loaded[4 * half] + loaded[4 * half + 1] + loaded[4 * half + 2] + loaded[4 * half + 3]


@triton.jit
def _pack_fp8(row, unit, body, headers, tile, thread, half):
    """Packs FP8, with 256 times the scale as a pair. A NaN code makes its block's scale NaN."""
    block = row + 66 * (unit // 4)
    for word in tl.static_range(8):
        codes = file_word(block + 2 + 16 * (unit % 4) + 2 * word)
        tl.store(_place(body, thread, half, word, 8), codes)
    carries = tl.zeros(unit.shape, tl.uint32)
    for other in range(32):
        carries |= (file_word(block + 2 + 2 * other) & 0x7F7F7F7F) + 0x01010101
    bits = tl.where((carries & 0x80808080) == 0, file_word(block), 0x7FC00000)
    scale = 256 * _within(bits, 128.0)
    tl.store(body + 512 + 8 * half + thread // 4, make_pair(scale, scale), mask=unit % 4 == 0)


@triton.jit
def _fp8_extras(body, headers, tile, thread, PTX: tl.constexpr):
    return tl.load(body + 512 + thread // 4), tl.load(body + 520 + thread // 4)


@triton.jit
def _decode_fp8(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    """Decodes FP8. A code's exponent and fraction, moved into an f16, are 1/256 of its value."""
    words, pairs = loaded[2 * half] + loaded[2 * half + 1], ()
    for i in tl.static_range(16):
        codes = pick_bytes(words[i // 2], 0, 0x1404 + 0x2020 * (i % 2), PTX)
        values = mask_and_set(codes >> 1, 0x3F803F80, codes & 0x80008000, PTX)
        pairs += (multiply_pairs(values, extras[half], PTX),)
    return pairs


@triton.jit
def _pack_mxfp4(row, unit, body, headers, tile, thread, half):
    """Packs MXFP4, eight magnitudes a word in order. Value 4h + i's sign is bit 8i + 4h + 3."""
    block = row.to(tl.pointer_type(tl.uint8)) + 17 * unit
    store_unit_byte(body + 256, thread, half, tl.load(block))
    for word in tl.static_range(4):
        codes = tl.zeros(unit.shape, tl.uint32)
        for value in tl.static_range(8):
            code = tl.load(block + 1 + 8 * (word % 2) + value).to(tl.uint32) >> (4 * (word // 2))
            sign = code & ((code & 7) + 7) & 8  # zero loses its sign, for `negate_bytes`
            codes |= ((code & 7) << (4 * value)) | (sign << (8 * (value % 4) + 4 * (value // 4)))
        tl.store(_place(body, thread, half, word, 4), codes)


@triton.jit
def _mxfp4_extras(body, headers, tile, thread, PTX: tl.constexpr):
    return (unit_bytes(body + 256, thread),)


@triton.jit
def _decode_mxfp4(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    codes = ()
    for four in tl.static_range(8):
        word = loaded[half][four // 2]
        selector = (word & 0x77777777) >> (16 * (four % 2))
        doubled = pick_bytes(as_words(0x03020100, word), 0x0C080604, selector, PTX)
        codes += (negate_bytes(doubled, word >> (3 + 4 * (four % 2))),)
    return codes, 0.5 * _within(((extras[0] >> (8 * half)) & 255) << 23, 8192.0), (), (), ()


@triton.jit
def _pack_fp8_32(row, unit, body, headers, tile, thread, half):
    """Packs FP8 with an exponent for each unit. A NaN code makes its unit's exponent NaN."""
    block, carries = row + 66 * (unit // 4), tl.zeros(unit.shape, tl.uint32)
    for word in tl.static_range(8):
        codes = file_word(block + 2 + 16 * (unit % 4) + 2 * word)
        tl.store(_place(body, thread, half, word, 8), codes)
        carries |= (codes & 0x7F7F7F7F) + 0x01010101
    exponent = tl.load(block.to(tl.pointer_type(tl.uint8)) + unit % 4)
    store_unit_byte(body + 512, thread, half, tl.where((carries & 0x80808080) == 0, exponent, 255))


@triton.jit
def _fp8_32_extras(body, headers, tile, thread, PTX: tl.constexpr):
    return (unit_bytes(body + 512, thread),)


@triton.jit
def _decode_fp8_32(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    scale = twice(256 * _within(((extras[0] >> (8 * half)) & 255) << 23, 128.0), PTX)
    return _decode_fp8(loaded, (scale, scale), tile, thread, half, table, PTX)


CODECS: Mapping[Format, Codec] = {
    F16: Codec(_pack_f16, no_extras, _decode_f16, 1024, 1024, integer=False),
    BF16: Codec(_pack_bf16, no_extras, _decode_f16, 1024, 1024, integer=False),
    FP8: Codec(_pack_fp8, _fp8_extras, _decode_fp8, 528, 528, integer=False),
    FP8_32: Codec(_pack_fp8_32, _fp8_32_extras, _decode_fp8_32, 528, 528, integer=False),
    MXFP4: Codec(_pack_mxfp4, _mxfp4_extras, _decode_mxfp4, 272, 272),
}
