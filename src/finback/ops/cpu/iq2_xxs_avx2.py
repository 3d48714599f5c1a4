"""IQ2_XXS's dot products on AVX2, in half the vector instructions of the general way.

It is most of a q2 file, and is bound by decoding. Here a register holds one *place* of all of a
block's 32 codebook points. So each sign is the top bit of a byte, and each 32-bit lane is a unit,
whose sum needs no shuffle. The activations are stored in that order too.
"""

from dataclasses import dataclass

import numpy as np

from finback.ops.cpu.activations import Quantized
from finback.ops.cpu.instructions import dot_bytes, from_half, look_up
from finback.ops.cpu.values import Pointer, Value, concatenate, f32, i8, i32, u8, u16, u32, u64
from finback.ops.cpu.writer import Writer
from finback.weights.formats import IQ2_XXS, grid

_PLACES_IN_I16 = 3  # the products of so many fit


@dataclass(frozen=True)
class Block:
    """A decoded block. A weight is its unit's `factor * scale`, times a magnitude with a sign."""

    magnitudes: list[Value]  # u8 [32] for each place
    signs: list[Value]  # likewise: negative or positive as i8, and never 0
    factor: Value
    scales: Value

    @classmethod
    def decode(cls, k: Writer, block: Pointer) -> "Block":
        words = (block + 2).view(u32)[0, 16][1::2]
        factor = from_half(k, block.view(u16)[0].spread(8)) / 8
        scales = (words >> 27 | 1).view(i32).to(f32)
        return cls(_magnitudes(k, block), _signs(words), factor, scales)

    def values(self, k: Writer, x: Quantized, index: Value) -> Value:
        """Each unit's dot product with the codes of the input's `index`th block."""
        codes = x.by_place[index * 256, 256].split(32)
        pairs = [
            (magnitudes, k.call("llvm.x86.avx2.psign.b", i8, 32, code, signs))
            for magnitudes, signs, code in zip(self.magnitudes, self.signs, codes, strict=True)
        ]
        dots = k.zeros(8, i32)
        for first in range(0, 8, _PLACES_IN_I16):
            dots = dot_bytes(k, dots, pairs[first : first + _PLACES_IN_I16])
        return self.factor * (dots.to(f32) * self.scales)


def _magnitudes(k: Writer, block: Pointer) -> list[Value]:
    """Looks up each point's two-bit levels with scalar loads, and turns them into magnitudes.

    There is a table for each of a unit's four points. It has the point's first four levels in that
    byte of the low word, and the others in that byte of the high word.
    """
    magnitudes, levels = np.unique(grid(IQ2_XXS), return_inverse=True)
    shifts = np.array([0, 2, 4, 6, 32, 34, 36, 38], np.uint64)
    packed = (levels.reshape(256, 8).astype(np.uint64) << shifts).sum(1, dtype=np.uint64)
    tables = k.table(b"".join((packed << np.uint64(8 * n)).tobytes() for n in range(4)), u64)
    units = []
    for unit in range(8):
        a, b, c, d = ((tables + 256 * n)[block[2 + 8 * unit + n]] for n in range(4))
        units.append(a | b | c | d)
    # In this order, no word crosses between the halves of a register.
    words = concatenate([concatenate(units[at : at + 2]) for at in (0, 4, 2, 6)]).view(u32)
    lows = (0, 2, 8, 10, 4, 6, 12, 14)
    by_level = [*map(int, magnitudes), 0]
    return [
        look_up(k, [by_level[nibble >> shift & 3] for nibble in range(16)], nibbles.view(u8))
        for plane in (words[lows], words[(low + 1 for low in lows)])
        for nibbles in (plane & 0x0F0F0F0F, plane >> 4 & 0x0F0F0F0F)
        for shift in (0, 2)
    ]


def _signs(words: Value) -> list[Value]:
    """Moves each point's seven signs to the top of a byte, above a 1, and shifts them out."""
    pairs = words.view(u16).shuffle((words << 2).view(u16), [n + n % 2 * 16 for n in range(16)])
    shifted = ((pairs << 1) & 0x00FF | (pairs << 2) & 0xFF00 | 0x0101).view(i8)
    signs, parity = [shifted], shifted
    for _ in range(6):
        shifted += shifted
        signs.insert(0, shifted)
        parity ^= shifted
    return [*signs, parity]
