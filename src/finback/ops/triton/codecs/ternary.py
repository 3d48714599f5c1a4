"""IQ1_S and IQ1_M, whose codes name points of a grid of -1, 0 and 1, shifted by an eighth.

Eight times a value is a whole number. The codebook holds selectors that pick it from three, and a
negative shift moves a selector on to three others.
"""

from collections.abc import Mapping

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from finback.ops.triton.codecs import grids
from finback.ops.triton.codecs.parts import (
    Codec,
    file_word,
    four_words,
    half_of,
    load_factors,
    store_factor,
    store_half,
)
from finback.ops.triton.primitives import mask_and_set, pick_bytes, upper_half
from finback.ops.triton.tables import look_up, skip_entries
from finback.weights.formats import IQ1_M, IQ1_S, Format, ternary_grid

_TABLE = (grids.TABLE_WORDS, 1024)  # its start in the codebook, and its words


def table() -> NDArray[np.uint32]:
    """Builds the lookup table, in which word i has a nibble for each value of points i, 1024 + i.

    With a word for each point, its copies would not fit in shared memory beside another format's.
    """
    first, second = (ternary_grid() + 1).astype(np.uint32).reshape(2, -1, 8)
    nibbles = (first | second << 2) << 4 * np.arange(8, dtype=np.uint32)
    return np.asarray(nibbles.sum(1), np.uint32)


@triton.jit
def _octet(table, thread, points, page, negative, octet: tl.constexpr, PTX: tl.constexpr):
    """Returns two words of codes, for the grid point whose index has its low byte in `points`.

    The index goes on in the three low bits of `page`. `negative` is 1 for a shift down, or else 0.
    """
    both = look_up(skip_entries(table, (page & 3) << 8), points, octet)
    eight = mask_and_set(both >> ((page >> 1) & 2), 0x33333333, negative * 0x44444444, PTX)
    # These are -7, 1 and 9, and then -9, -1 and 7. The top byte is as in `grids._iq2_codes`.
    raised, lowered = 0x000901F9 | (thread.to(tl.uint32) << 24), 0x0007FFF7
    return (
        pick_bytes(raised, lowered, eight, PTX),
        pick_bytes(raised, lowered, upper_half(eight, PTX), PTX),
    )


@triton.jit
def _odd(bits):
    """Returns the scale that a word's three low bits stand for."""
    return (2 * (bits & 7) + 1).to(tl.int32)


@triton.jit
def _pack_points(points, pages, group, body, thread, half):
    """Packs a unit's word of low index bytes, and its 16 bits of pages."""
    tl.store(body + 32 * half + thread, file_word(points + 2 * group))
    store_half(body + 64 + thread, half, tl.load(pages + group))


@triton.jit
def _pack_iq1_s(row, unit, body, headers, tile, thread, half):
    block = row + 25 * (unit // 8)
    _pack_points(block + 1, block + 17, unit % 8, body, thread, half)
    store_factor(headers + 8 * (tile // 2), thread, half, block, unit)


@triton.jit
def _decode_iq1_s(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    """Decodes IQ1_S. Above its four pages, a unit has its scale and the sign of its shift."""
    pages, codes = loaded[2] >> (16 * half), ()
    for octet in tl.static_range(4):
        page = pages >> (3 * octet)
        codes += _octet(table, thread, loaded[half], page, (pages >> 15) & 1, octet, PTX)
    factor = half_of(extras[0], half) * 0.125 * _odd(pages >> 12).to(tl.float32)
    return codes, factor, (), (), ()


@triton.jit
def _pack_iq1_m(row, unit, body, headers, tile, thread, half):
    """Packs IQ1_M. A row's header has a word for each tile: 8 scales, then a byte of the factor."""
    block = row + 28 * (unit // 8)
    _pack_points(block, block + 16, unit % 8, body, thread, half)
    stored = file_word(block + 24 + 2 * (tile % 2))  # twice 4 scales and a nibble of the factor
    word = (stored & 0xF0000FFF) | ((stored >> 4) & 0x00FFF000) | ((stored << 12) & 0x0F000000)
    header = headers + 32 * (tile // 2) + 4 * (thread // 4) + 2 * half + tile % 2
    tl.store(header, word, mask=unit % 4 == 0)


@triton.jit
def _iq1_m_extras(body, headers, tile, thread, PTX: tl.constexpr):
    return four_words(headers + 32 * (tile // 2) + 4 * (thread // 4), "", PTX)


@triton.jit
def _decode_iq1_m(loaded, extras, tile, thread, half: tl.constexpr, table, PTX: tl.constexpr):
    """Decodes IQ1_M. Above its page, each octet has the sign of its shift."""
    codes = ()
    for octet in tl.static_range(4):
        page = loaded[2] >> (16 * half + 4 * octet)
        codes += _octet(table, thread, loaded[half], page, (page >> 3) & 1, octet, PTX)
    even, odd = extras[2 * half], extras[2 * half + 1]
    scales = tl.where(tile % 2 == 0, even, odd) >> (6 * (thread % 4)).to(tl.uint32)
    factor = half_of(pick_bytes(even, odd, 0x73, PTX), 0) * 0.125
    return codes, factor, (_odd(scales), _odd(scales >> 3)), (), ()


CODECS: Mapping[Format, Codec] = {
    IQ1_S: Codec(_pack_iq1_s, load_factors, _decode_iq1_s, 96, 100, *_TABLE),
    IQ1_M: Codec(_pack_iq1_m, _iq1_m_extras, _decode_iq1_m, 96, 112, *_TABLE),
}
