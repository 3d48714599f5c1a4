"""The I-quants, whose codes name points of a grid of 8 or 4 magnitudes.

A grid has at most eight different magnitudes. So a thread scales those, and the codebook holds
selectors that pick from their bytes. A unit's 32 signs are spelled out in one word, with those of
octet j at bit j of each nibble, so that a shift and a mask apply several at once.
"""

from collections.abc import Mapping

import numpy as np
import torch
import triton
import triton.language as tl

from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    store_factor,
    store_half,
    store_unit_byte,
    twice,
    unit_bytes,
)
from finback.ops.triton.primitives import (
    ONE_PAIR,
    fma_pairs,
    mask_and_set,
    multiply_pairs,
    pick_bytes,
    upper_half,
)
from finback.ops.triton.tables import look_up
from finback.weights.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Format, grid

# The nibble that holds the sign of each value of an octet.
_IQ2_SIGNS = tl.constexpr((0, 1, 2, 3, 4, 5, 6, 7))  # beside its selector
_IQ3_SIGNS = tl.constexpr((0, 2, 4, 6, 1, 3, 5, 7))  # in its byte, four values at a time


def codebook(device: torch.device) -> torch.Tensor:
    """Builds the lookup tables of all I-quants, as one u32 tensor with a word for each grid point.

    The word has a nibble for each of the point's values: the rank of its magnitude in the grid.
    """
    words = np.zeros(sum(codec.table_words for codec in CODECS.values()), np.int32)
    for format, codec in CODECS.items():
        points = grid(format)
        ranks = np.searchsorted(np.unique(points), points)
        nibbles = ranks << 4 * np.arange(points.shape[1])
        words[codec.table_start :][: codec.table_words] = nibbles.sum(1)
    return torch.from_numpy(words).to(device).view(torch.uint32)


@triton.jit
def _spread_signs(stored, NIBBLES: tl.constexpr):
    """Rearranges a unit's 32 signs from a byte for each octet into the packed order."""
    signs = tl.zeros(stored.shape, tl.uint32)
    for octet in tl.static_range(4):
        for value in tl.static_range(8):
            signs |= ((stored >> (8 * octet + value)) & 1) << (4 * NIBBLES[value] + octet)
    return signs


@triton.jit
def _spread_even_signs(stored, NIBBLES: tl.constexpr):
    """Rearranges a unit's signs from seven bits for each octet, and keeps the nibble above them.

    An octet's signs have even parity, which leaves room for the nibble: its bit j flips the last
    sign of octet j.
    """
    signs = stored >> 28 << 28
    for octet in tl.static_range(4):
        for value in tl.static_range(7):
            sign = (stored >> (7 * octet + value)) & 1
            signs ^= (sign << (4 * NIBBLES[value] + octet)) | (sign << (28 + octet))
    return signs


@triton.jit
def _signs_and_nibble(signs):
    """Separates the 32 signs and the nibble that `_spread_even_signs` joined."""
    parity = signs ^ (signs << 16)  # leftwards, which the multipliers can do
    parity ^= parity << 8
    parity ^= parity << 4
    return signs ^ (parity & 0xF0000000), parity >> 28


@triton.jit
def _step(scale, factor, PTX: tl.constexpr):
    """Returns a pair with the quantisation step, (2 * scale + 1) * factor, in both halves."""
    odd = fma_pairs(scale * 0x20002 + 0x64016401, ONE_PAIR, 0xE400E400, PTX)
    return multiply_pairs(odd, factor, PTX)


@triton.jit
def _two_pairs(low_bytes, high_bytes, PTX: tl.constexpr):
    """Interleaves four low bytes and four high bytes into two f16 pairs."""
    first = pick_bytes(low_bytes, high_bytes, 0x5140, PTX)
    return first, pick_bytes(low_bytes, high_bytes, 0x7362, PTX)


@triton.jit
def _page(table, pages, point: tl.constexpr, BITS: tl.constexpr):
    """Returns the address of the 256 table entries that hold a grid point.

    `pages` has the BITS bits of each point's index above its low byte.
    """
    if BITS == 0:
        return table
    else:
        return table + ((pages << (10 - BITS * point)) & (((1 << BITS) - 1) << 10))


@triton.jit
def _iq2_sixteen(
    table, points, pages, signs, step, first: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr
):
    """Dequantises two IQ2 octets, from octet `first` on, into 8 pairs.

    With only three magnitudes, a selector has room for the sign.
    """
    larger, pairs = multiply_pairs(step, 0x45604240, PTX), ()  # 25 / 8 and 43 / 8
    low_bytes = pick_bytes(step, larger, 0x0640, PTX)
    high_bytes = pick_bytes(step, larger, 0x0751, PTX)
    for octet in tl.static_range(first, first + 2):
        ranks = look_up(_page(table, pages, octet, BITS), points, octet)
        moved = signs << (2 - octet) if octet < 3 else signs >> 1
        selectors = mask_and_set(moved, 0x44444444, ranks, PTX)
        for four in tl.static_range(2):
            selector = upper_half(selectors, PTX) if four else selectors
            low = pick_bytes(low_bytes, low_bytes, selector, PTX)
            high = pick_bytes(high_bytes, high_bytes ^ 0x80808080, selector, PTX)
            pairs += _two_pairs(low, high, PTX)
    return pairs


@triton.jit
def _iq2_unit(table, points, pages, signs, scales, factor, BITS: tl.constexpr, PTX: tl.constexpr):
    """Dequantises an IQ2 unit with a scale for each 16 values, in the low nibbles of `scales`."""
    pairs = ()
    for sixteen in tl.static_range(2):
        step = _step((scales >> (4 * sixteen)) & 15, factor, PTX)
        pairs += _iq2_sixteen(table, points, pages, signs, step, 2 * sixteen, BITS, PTX)
    return pairs


@triton.jit
def _iq3_unit(
    table, points, pages, signs, step, LAST: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr
):
    """Dequantises an IQ3 unit. Its magnitudes are 1, 3, 5, 7, 9, 11 and the pair LAST, in steps."""
    a, b = multiply_pairs(step, 0x42003C00, PTX), multiply_pairs(step, 0x47004500, PTX)
    c, d = multiply_pairs(step, 0x49804880, PTX), multiply_pairs(step, LAST, PTX)
    low_bytes = pick_bytes(a, b, 0x6420, PTX), pick_bytes(c, d, 0x6420, PTX)
    high_bytes = pick_bytes(a, b, 0x7531, PTX), pick_bytes(c, d, 0x7531, PTX)
    pairs = ()
    for four in tl.static_range(8):
        selector = look_up(_page(table, pages, four, BITS), points[four // 4], four % 4)
        low = pick_bytes(low_bytes[0], low_bytes[1], selector, PTX)
        high = pick_bytes(high_bytes[0], high_bytes[1], selector, PTX)
        high ^= (signs << (7 - 4 * (four % 2) - four // 2)) & 0x80808080
        pairs += _two_pairs(low, high, PTX)
    return pairs


@triton.jit
def _store_two(body, thread, half, first, second):
    """Stores a unit's two words in a tile's first piece."""
    tl.store(body + 4 * thread + 2 * half, first)
    tl.store(body + 4 * thread + 2 * half + 1, second)


@triton.jit
def _file_byte(halves, index):
    return tl.load(halves.to(tl.pointer_type(tl.uint8)) + index).to(tl.uint32)


@triton.jit
def _pack_iq2_xxs(row, unit, body, headers, tile, thread, half):
    """Packs IQ2_XXS. A unit's 4-bit scale is hidden in the parity of its signs."""
    block, group = row + 33 * (unit // 8), unit % 8
    signs = _spread_even_signs(file_word(block + 3 + 4 * group), _IQ2_SIGNS)
    _store_two(body, thread, half, file_word(block + 1 + 4 * group), signs)
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _unpack_iq2_xxs(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, pairs = loaded[0], ()
    factors = tl.load(headers + 8 * (tile // 2) + thread // 4)
    for half in tl.static_range(2):
        signs, scale = _signs_and_nibble(words[2 * half + 1])
        step = _step(scale, twice(factors, half, PTX), PTX)
        for first in tl.static_range(0, 4, 2):
            pairs += _iq2_sixteen(table, words[2 * half], 0, signs, step, first, 0, PTX)
    return pairs


@triton.jit
def _pack_iq2_xs(row, unit, body, headers, tile, thread, half):
    """Packs IQ2_XS. The ninth bits of the grid indices are hidden in the parity of the signs."""
    block, group = row + 37 * (unit // 8), unit % 8
    points, stored = tl.zeros(unit.shape, tl.uint32), tl.zeros(unit.shape, tl.uint32)
    for octet in tl.static_range(4):
        code = tl.load(block + 1 + 4 * group + octet).to(tl.uint32)
        points |= (code & 255) << (8 * octet)
        stored |= ((code >> 9) << (7 * octet)) | ((code & 256) << (20 + octet))
    _store_two(body, thread, half, points, _spread_even_signs(stored, _IQ2_SIGNS))
    store_unit_byte(body + 128, thread, half, _file_byte(block + 33, group))
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _unpack_iq2_xs(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, scales, pairs = loaded[0], unit_bytes(body + 128, thread), ()
    factors = tl.load(headers + 8 * (tile // 2) + thread // 4)
    for half in tl.static_range(2):
        signs, pages = _signs_and_nibble(words[2 * half + 1])
        points, factor = words[2 * half], twice(factors, half, PTX)
        pairs += _iq2_unit(table, points, pages, signs, scales >> (8 * half), factor, 1, PTX)
    return pairs


@triton.jit
def _pack_iq2_s(row, unit, body, headers, tile, thread, half):
    block, group = row + 41 * (unit // 8), unit % 8
    signs = _spread_signs(file_word(block + 17 + 2 * group), _IQ2_SIGNS)
    _store_two(body, thread, half, file_word(block + 1 + 2 * group), signs)
    pages, scales = _file_byte(block + 33, group), _file_byte(block + 37, group)
    store_half(body + 128 + thread, half, (pages | (scales << 8)).to(tl.uint16))
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _unpack_iq2_s(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, extras, pairs = loaded[0], loaded[1], ()
    factors = tl.load(headers + 8 * (tile // 2) + thread // 4)
    for half in tl.static_range(2):
        points, signs, pages = words[2 * half], words[2 * half + 1], extras >> (16 * half)
        factor = twice(factors, half, PTX)
        pairs += _iq2_unit(table, points, pages, signs, pages >> 8, factor, 2, PTX)
    return pairs


@triton.jit
def _pack_iq3_xxs(row, unit, body, headers, tile, thread, half):
    """Packs IQ3_XXS. A unit's 4-bit scale is hidden in the parity of its signs."""
    block, group = row + 49 * (unit // 8), unit % 8
    _store_two(
        body, thread, half, file_word(block + 1 + 4 * group), file_word(block + 3 + 4 * group)
    )
    tl.store(
        body + 128 + 32 * half + thread,
        _spread_even_signs(file_word(block + 33 + 2 * group), _IQ3_SIGNS),
    )
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _unpack_iq3_xxs(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, pairs = loaded[0], ()
    factors = tl.load(headers + 8 * (tile // 2) + thread // 4)
    for half in tl.static_range(2):
        signs, scale = _signs_and_nibble(loaded[1 + half])
        points = (words[2 * half], words[2 * half + 1])
        step = _step(scale, twice(factors, half, PTX), PTX)
        pairs += _iq3_unit(table, points, 0, signs, step, 0x4BC04A80, 0, PTX)  # 13 and 15.5
    return pairs


@triton.jit
def _pack_iq3_s(row, unit, body, headers, tile, thread, half):
    """Packs IQ3_S. A header has 8 words of factors, then one word of scales for each row."""
    block, group, header = row + 55 * (unit // 8), unit % 8, headers + 24 * (tile // 2)
    _store_two(
        body, thread, half, file_word(block + 1 + 4 * group), file_word(block + 3 + 4 * group)
    )
    tl.store(
        body + 128 + 32 * half + thread,
        _spread_signs(file_word(block + 37 + 2 * group), _IQ3_SIGNS),
    )
    store_unit_byte(body + 192, thread, half, _file_byte(block + 33, group))
    store_factor(header, thread, half, block, unit)
    tl.store(header + 8 + 8 * half + thread // 4, file_word(block + 53), mask=group == 0)


@triton.jit
def _unpack_iq3_s(loaded, body, headers, tile, thread, table, PTX: tl.constexpr):
    words, both_pages, pairs = loaded[0], unit_bytes(body + 192, thread), ()
    header = headers + 24 * (tile // 2) + thread // 4
    factors, shift = tl.load(header), (16 * (tile % 2) + 4 * (thread % 4)).to(tl.uint32)
    for half in tl.static_range(2):
        points, pages = (words[2 * half], words[2 * half + 1]), both_pages >> (8 * half)
        signs, scales = loaded[1 + half], tl.load(header + 8 + 8 * half)
        step = _step((scales >> shift) & 15, twice(factors, half, PTX), PTX)
        pairs += _iq3_unit(table, points, pages, signs, step, 0x4B804A80, 1, PTX)  # 13 and 15
    return pairs


CODECS: Mapping[Format, Codec] = {
    IQ2_XXS: Codec(_pack_iq2_xxs, _unpack_iq2_xxs, 128, 132, 0, 256),
    IQ2_XS: Codec(_pack_iq2_xs, _unpack_iq2_xs, 144, 148, 256, 512),
    IQ2_S: Codec(_pack_iq2_s, _unpack_iq2_s, 160, 164, 768, 1024),
    IQ3_XXS: Codec(_pack_iq3_xxs, _unpack_iq3_xxs, 192, 196, 1792, 256),
    IQ3_S: Codec(_pack_iq3_s, _unpack_iq3_s, 208, 220, 2048, 512),
}
