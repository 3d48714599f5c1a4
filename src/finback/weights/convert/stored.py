"""Conversions of DeepSeek's FP4 and FP8, and of BF16 and I64, to formats that kernels read.

All are exact. Each works on whole arrays, so numpy releases the GIL.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from finback.weights.formats import BF16, F32, FP8, FP8_32, FP8_ROW, MXFP4, MXFP8, Format
from finback.weights.tensors import Bytes, Extent, Source

FP8_TILE = 128  # the rows, and the columns, that share a scale
FINE_TILE = 32  # the same in V4.1

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_MXFP4_BLOCK = np.dtype([("scale", "u1"), ("codes", "V16")])


@dataclass(frozen=True, slots=True)
class Fp4Blocks:
    """A `Conversion` from DeepSeek's FP4 to MXFP4.

    A byte of the first holds two neighbouring values, and a byte of the second values i and i + 16.
    """

    codes: Extent
    scales: Extent
    unit_bytes: ClassVar[int] = MXFP4.block_bytes

    def inputs(self, units: range) -> list[Extent]:
        return [self.codes.units(units, 16), self.scales.units(units, 1)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        codes, scales = inputs
        first, second = codes.view(np.uint64).reshape(-1, 2).T.copy()  # each has half of a block
        # Trade the first's odd values for the second's even ones, which gives alternate bytes.
        traded = first >> np.uint64(4)
        traded ^= second
        traded &= _LOW_NIBBLES
        second ^= traded
        traded <<= np.uint64(4)
        first ^= traded
        pairs = second.view(np.uint8).astype("<u2")
        pairs <<= 8
        pairs |= first.view(np.uint8)
        blocks = out.view(_MXFP4_BLOCK)[:, 0]
        blocks["scale"], blocks["codes"] = scales, pairs.view("V16")


@dataclass(frozen=True, slots=True)
class Fp8Rows:
    """A `Conversion` from DeepSeek's FP8 to finback's, which repeats a tile's scale in each row."""

    codes: Extent
    scales: Extent
    tiles: int  # in a row
    scale_bytes: int  # 1 for a power of two's exponent, 4 for f32

    @property
    def unit_bytes(self) -> int:
        return self.tiles * FP8.block_bytes

    def inputs(self, units: range) -> list[Extent]:
        bands = range(units.start // FP8_TILE, (units.stop - 1) // FP8_TILE + 1)
        return [
            self.codes.units(units, self.tiles * FP8_TILE),
            self.scales.units(bands, self.tiles * self.scale_bytes),
        ]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        codes, stored = inputs
        scales = stored.view("<u4") if self.scale_bytes == 4 else _exponents_as_f32(stored)
        bands = np.arange(units.start, units.stop) // FP8_TILE - units.start // FP8_TILE
        blocks = out.view("<u4").reshape(len(units), self.tiles, -1)
        blocks[..., 0] = scales.reshape(-1, self.tiles)[bands]
        blocks[..., 1:] = codes.view("<u4").reshape(len(units), self.tiles, -1)


@dataclass(frozen=True, slots=True)
class FineFp8Rows:
    """A `Conversion` from V4.1's FP8 to FP8_32, which repeats a tile's exponent in each row."""

    codes: Extent
    exponents: Extent
    columns: int

    @property
    def unit_bytes(self) -> int:
        return FP8_32.nbytes((self.columns,))

    def inputs(self, units: range) -> list[Extent]:
        bands = range(units.start // FINE_TILE, (units.stop - 1) // FINE_TILE + 1)
        return [
            self.codes.units(units, self.columns),
            self.exponents.units(bands, self.columns // FINE_TILE),
        ]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        codes, exponents = (each.view("<u4") for each in inputs)
        bands = np.arange(units.start, units.stop) // FINE_TILE - units.start // FINE_TILE
        blocks = out.view("<u4").reshape(len(units), self.columns // FP8_32.block_values, -1)
        blocks[..., 0] = exponents.reshape(-1, blocks.shape[1])[bands]
        blocks[..., 1:] = codes.reshape(*blocks.shape[:2], -1)


@dataclass(frozen=True, slots=True)
class JoinedRows:
    """A `Conversion` from an Engram table's codes and exponents, which lie apart, to FP8_ROW."""

    codes: Extent
    exponents: Extent
    unit_bytes: ClassVar[int] = FP8_ROW.block_bytes

    def inputs(self, units: range) -> list[Extent]:
        return [self.codes.units(units, 256), self.exponents.units(units, 8)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        out[:, :256], out[:, 256:] = (each.reshape(len(units), -1) for each in inputs)


@dataclass(frozen=True, slots=True)
class Mxfp8Rows:
    """A `Conversion` from an Engram table in MXFP8 to FP8_ROW."""

    blocks: Extent
    unit_bytes: ClassVar[int] = FP8_ROW.block_bytes

    def inputs(self, units: range) -> list[Extent]:
        return [self.blocks.units(units, self.unit_bytes)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        blocks = inputs[0].reshape(len(units), -1, MXFP8.block_bytes)
        out[:, :256], out[:, 256:] = blocks[..., 1:].reshape(len(units), -1), blocks[..., 0]


def _exponents_as_f32(exponents: Bytes) -> NDArray[np.uint32]:
    """Return the f32 bits of 2^(e - 127) for each E8M0 exponent e.

    One more bit makes the result for 0 a subnormal, and that for 255 a NaN.
    """
    bits: NDArray[np.uint32] = exponents.astype("<u4") << 23
    bits[(exponents == 0) | (exponents == 255)] |= 1 << 22
    return bits


@dataclass(frozen=True, slots=True)
class Widened:
    """A `Conversion` from BF16 to F32."""

    values: Extent
    unit_bytes: ClassVar[int] = 4

    def inputs(self, units: range) -> list[Extent]:
        return [self.values.units(units, 2)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        out[:] = _widened(inputs[0]).reshape(out.shape)


@dataclass(frozen=True, slots=True)
class Multiplied:
    """A `Conversion` from two tensors to their product in F32, which is exact if they hold bf16."""

    first: Extent
    second: Extent
    stored: Format  # F32 or BF16
    unit_bytes: ClassVar[int] = 4

    def inputs(self, units: range) -> list[Extent]:
        return [each.units(units, self.stored.block_bytes) for each in (self.first, self.second)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        first, second = map(_widened, inputs) if self.stored == BF16 else inputs
        out.view("<f4")[:, 0] = first.view("<f4") * second.view("<f4")


def _widened(bf16: Bytes) -> Bytes:
    bits: NDArray[np.uint32] = bf16.view("<u2").astype("<u4") << 16
    return bits.view(np.uint8)


def as_stored(fmt: Format, shape: tuple[int, ...], extent: Extent) -> tuple[Format, Source]:
    """Return a tensor's format and source unchanged, unless it is a BF16 vector.

    No kernel takes those, so they are widened to F32.
    """
    return (F32, Widened(extent)) if fmt == BF16 and len(shape) == 1 else (fmt, extent)


@dataclass(frozen=True, slots=True)
class Narrowed:
    """A `Conversion` from I64 to I32. It clips, so an expert id that is out of range stays so."""

    values: Extent
    unit_bytes: ClassVar[int] = 4

    def inputs(self, units: range) -> list[Extent]:
        return [self.values.units(units, 8)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        out.view("<i4")[:, 0] = inputs[0].view("<i8").clip(-(2**31), 2**31 - 1)
