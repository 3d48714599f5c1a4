"""The IQ2 and IQ3 formats, whose codes name points of a grid of 8 or 4 magnitudes.

A grid has at most eight different magnitudes. They fit two words as bytes, and the codebook holds
selectors that pick from those. A unit's 32 signs are spelled out in one word, with those of
octet j at bit j of each nibble, so that a shift and a mask apply several at once.
"""

from collections.abc import Mapping

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    half_of,
    load_factors,
    negate_bytes,
    store_factor,
    store_half,
    store_unit_byte,
    unit_bytes,
)
from finback.ops.triton.primitives import as_words, mask_and_set, pick_bytes, upper_half
from finback.ops.triton.tables import look_up, skip_entries
from finback.weights.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, Format, grid

# The nibble that holds the sign of each value of an octet.
_IQ2_SIGNS = tl.constexpr((0, 1, 2, 3, 4, 5, 6, 7))  # beside its selector
_IQ3_SIGNS = tl.constexpr((0, 2, 4, 6, 1, 3, 5, 7))  # in its byte, four values at a time
_IQ3_XXS_MAGNITUDES = tl.constexpr((0x1C140C04, 0x3E342C24))
_IQ3_S_MAGNITUDES = tl.constexpr((0x07050301, 0x0F0D0B09))


def tables() -> NDArray[np.uint32]:
    """Builds these formats' lookup tables, which open the codebook: a word for each grid point.

    The word has a nibble for each of the point's values: the level of its magnitude in the grid.
    """
    words = np.zeros(TABLE_WORDS, np.uint32)
    for format, codec in CODECS.items():
        points = grid(format)
        levels = np.searchsorted(np.unique(points), points)
        nibbles = levels << 4 * np.arange(points.shape[1])
        words[codec.table_start :][: codec.table_words] = nibbles.sum(1)
    return words


@triton.jit
def _spread_signs(stored, NIBBLES: tl.constexpr):
    """Rearranges a unit's 32 signs from a byte for each octet into the packed order."""
    signs = tl.zeros(stored.shape, tl.uint32)
    for octet in tl.static_range(4):
        for value in tl.static_range(8):
            signs |= ((stored >> (8 * octet + value)) & 1) << (4 * NIBBLES[value] + octet)
    return signs


@triton.jit
def _sign_ring(stored, NIBBLES: tl.constexpr):
    """Packs a unit's signs from seven bits for each octet, with the nibble above them.

    An octet's signs have even parity, so they are the differences round a ring of eight bits. That
    leaves the ring's first nibble free.
    """
    signs = tl.zeros(stored.shape, tl.uint32)
    for octet in tl.static_range(4):
        for value in tl.static_range(7):
            sign = (stored >> (7 * octet + value)) & 1
            signs ^= (sign << (4 * NIBBLES[value] + octet)) | (sign << (28 + octet))
    ring = (signs >> 4 << 4) | (stored >> 28)
    ring ^= ring << 4
    ring ^= ring << 8
    return ring ^ (ring << 16)


@triton.jit
def _signs_and_nibble(ring):
    """Returns the 32 signs from `_sign_ring`, and a word whose low nibble is the other."""
    return ring ^ ((ring << 4) | (ring >> 28)), ring


@triton.jit
def _odd(nibble):
    """Returns the scale that a nibble stands for."""
    return (2 * (nibble & 15) + 1).to(tl.int32)


@triton.jit
def _odd_fraction(nibble, DIVISOR: tl.constexpr, PTX: tl.constexpr):
    """Returns `_odd(nibble)` / DIVISOR as f32, without the slow conversion of an integer."""
    raised = mask_and_set(nibble, 15, 0x4B000000, PTX).to(
        tl.float32, bitcast=True
    )  # 2**23 + nibble
    return tl.fma(raised, 2 / DIVISOR, (1 - 2**24) / DIVISOR)


@triton.jit
def _levels(table, points, pages, point: tl.constexpr, BITS: tl.constexpr):
    """Looks up one of a unit's grid points, whose index has its low byte in `points`.

    `pages` has the BITS bits of each point's index above that byte.
    """
    if BITS > 0:
        table = skip_entries(table, ((pages >> (BITS * point)) & ((1 << BITS) - 1)) << 8)
    return look_up(table, points[point // 4], point % 4)


@triton.jit
def _iq2_codes(table, thread, points, pages, signs, BITS: tl.constexpr, PTX: tl.constexpr):
    """Returns an IQ2 unit's codes and its palette."""
    # These are 8, 25 and 43. No level picks the top byte, but unless that differs between threads,
    # ptxas keeps the word in a uniform register and copies it for every use.
    magnitudes, selectors, codes = 0x002B1908 | (thread.to(tl.uint32) << 24), (), ()
    for octet in tl.static_range(4):
        moved = signs << (2 - octet) if octet < 3 else signs >> 1
        eight = mask_and_set(moved, 0x44444444, _levels(table, (points,), pages, octet, BITS), PTX)
        selectors += (eight, upper_half(eight, PTX))
    for four in tl.static_range(8):
        codes += (pick_bytes(magnitudes, 0x00D5E7F8, selectors[four], PTX),)
    return codes, (magnitudes, selectors)


@triton.jit
def _iq3_codes(
    table, points, pages, signs, MAGNITUDES: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr
):
    """Returns an IQ3 unit's codes. MAGNITUDES is the grid's eight, as the bytes of two words."""
    smaller, codes = as_words(MAGNITUDES[0], signs), ()
    for four in tl.static_range(8):
        levels = _levels(table, points, pages, four, BITS)
        magnitudes = pick_bytes(smaller, MAGNITUDES[1], levels, PTX)
        codes += (negate_bytes(magnitudes, signs >> (4 * (four % 2) + four // 2)),)
    return codes


@triton.jit
def _store_two(body, thread, half, first, second):
    """Stores a unit's two words in a tile's first quad."""
    tl.store(body + 4 * thread + 2 * half, first)
    tl.store(body + 4 * thread + 2 * half + 1, second)


@triton.jit
def _file_byte(halves, index):
    return tl.load(halves.to(tl.pointer_type(tl.uint8)) + index).to(tl.uint32)


@triton.jit
def _pack_iq2_xxs(row, unit, body, headers, tile, thread, half):
    """Packs IQ2_XXS. A unit's 4-bit scale is in the ring of its signs."""
    block, group = row + 33 * (unit // 8), unit % 8
    signs = _sign_ring(file_word(block + 3 + 4 * group), _IQ2_SIGNS)
    _store_two(body, thread, half, file_word(block + 1 + 4 * group), signs)
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _decode_iq2_xxs(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    signs, scale = _signs_and_nibble(loaded[0][2 * half + 1])
    codes, palette = _iq2_codes(table, thread, loaded[0][2 * half], 0, signs, 0, PTX)
    return codes, half_of(extras[0], half) * _odd_fraction(scale, 8, PTX), (), (), palette


@triton.jit
def _pack_iq2_xs(row, unit, body, headers, tile, thread, half):
    """Packs IQ2_XS. The ninth bits of the grid indices are in the ring of the signs."""
    block, group = row + 37 * (unit // 8), unit % 8
    points, stored = tl.zeros(unit.shape, tl.uint32), tl.zeros(unit.shape, tl.uint32)
    for octet in tl.static_range(4):
        code = tl.load(block + 1 + 4 * group + octet).to(tl.uint32)
        points |= (code & 255) << (8 * octet)
        stored |= ((code >> 9) << (7 * octet)) | ((code & 256) << (20 + octet))
    _store_two(body, thread, half, points, _sign_ring(stored, _IQ2_SIGNS))
    store_unit_byte(body + 128, thread, half, _file_byte(block + 33, group))
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _iq2_xs_extras(body, headers, tile, thread, PTX: tl.constexpr):
    return load_factors(body, headers, tile, thread, PTX)[0], unit_bytes(body + 128, thread)


@triton.jit
def _decode_iq2_xs(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    signs, pages = _signs_and_nibble(loaded[0][2 * half + 1])
    codes, palette = _iq2_codes(table, thread, loaded[0][2 * half], pages, signs, 1, PTX)
    scales = extras[1] >> (8 * half)
    return codes, half_of(extras[0], half) * 0.125, (_odd(scales), _odd(scales >> 4)), (), palette


@triton.jit
def _pack_iq2_s(row, unit, body, headers, tile, thread, half):
    block, group = row + 41 * (unit // 8), unit % 8
    signs = _spread_signs(file_word(block + 17 + 2 * group), _IQ2_SIGNS)
    _store_two(body, thread, half, file_word(block + 1 + 2 * group), signs)
    pages, scales = _file_byte(block + 33, group), _file_byte(block + 37, group)
    store_half(body + 128 + thread, half, (pages | (scales << 8)).to(tl.uint16))
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _decode_iq2_s(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    words, pages = loaded[0], loaded[1] >> (16 * half)
    codes, palette = _iq2_codes(table, thread, words[2 * half], pages, words[2 * half + 1], 2, PTX)
    return (
        codes,
        half_of(extras[0], half) * 0.125,
        (_odd(pages >> 8), _odd(pages >> 12)),
        (),
        palette,
    )


@triton.jit
def _pack_iq3_xxs(row, unit, body, headers, tile, thread, half):
    """Packs IQ3_XXS. A unit's 4-bit scale is in the ring of its signs."""
    block, group = row + 49 * (unit // 8), unit % 8
    _store_two(
        body, thread, half, file_word(block + 1 + 4 * group), file_word(block + 3 + 4 * group)
    )
    tl.store(
        body + 128 + 32 * half + thread,
        _sign_ring(file_word(block + 33 + 2 * group), _IQ3_SIGNS),
    )
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _decode_iq3_xxs(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    signs, scale = _signs_and_nibble(loaded[1 + half])
    points = (loaded[0][2 * half], loaded[0][2 * half + 1])
    codes = _iq3_codes(table, points, 0, signs, _IQ3_XXS_MAGNITUDES, 0, PTX)
    return codes, half_of(extras[0], half) * _odd_fraction(scale, 4, PTX), (), (), ()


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
def _iq3_s_extras(body, headers, tile, thread, PTX: tl.constexpr):
    """Loads the factors, the ninth bits of the grid indices, and each half's scales."""
    header = headers + 24 * (tile // 2) + thread // 4
    pages = unit_bytes(body + 192, thread)
    return tl.load(header), pages, tl.load(header + 8), tl.load(header + 16)


@triton.jit
def _decode_iq3_s(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    points, pages = (loaded[0][2 * half], loaded[0][2 * half + 1]), extras[1] >> (8 * half)
    codes = _iq3_codes(table, points, pages, loaded[1 + half], _IQ3_S_MAGNITUDES, 1, PTX)
    scale = (extras[2 + half] >> (16 * (tile % 2) + 4 * (thread % 4)).to(tl.uint32)) & 15
    return codes, half_of(extras[0], half) * _odd_fraction(scale, 1, PTX), (), (), ()


CODECS: Mapping[Format, Codec] = {
    IQ2_XXS: Codec(_pack_iq2_xxs, load_factors, _decode_iq2_xxs, 128, 132, 0, 256),
    IQ2_XS: Codec(_pack_iq2_xs, _iq2_xs_extras, _decode_iq2_xs, 144, 148, 256, 512),
    IQ2_S: Codec(_pack_iq2_s, load_factors, _decode_iq2_s, 160, 164, 768, 1024),
    IQ3_XXS: Codec(_pack_iq3_xxs, load_factors, _decode_iq3_xxs, 192, 196, 1792, 256),
    IQ3_S: Codec(_pack_iq3_s, _iq3_s_extras, _decode_iq3_s, 208, 220, 2048, 512),
}
TABLE_WORDS = sum(codec.table_words for codec in CODECS.values())
