"""Dequantisation of every weight format, and GEMM with matrices that stay quantised.

The byte offsets follow ggml's `block_*` structs.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from finback.ops.operands import Matrix
from finback.weights import formats
from finback.weights.formats import GRID_FORMATS, IQ2_XXS, Format, grid, ternary_grid

SLAB_VALUES = 1 << 22  # weights decoded at a time, which bounds the memory of a GEMM

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Decoder:
    """The dequantiser for one device. It owns its lookup tables, so a CUDA graph can capture it."""

    def __init__(self, device: torch.device) -> None:
        def table(values: ArrayLike) -> Tensor:
            return torch.from_numpy(np.array(values, dtype=np.float32)).to(device)

        self._device = device
        signs = 1 - 2 * ((np.arange(256)[:, None] >> np.arange(8)) & 1)
        even_signs = np.column_stack([signs[:128, :7], signs[:128, :7].prod(1)])
        self._signs, self._even_signs = table(signs), table(even_signs)
        self._grids = {format: table(grid(format)) for format in GRID_FORMATS}
        self._signed_grid = table((grid(IQ2_XXS)[:, None] * even_signs).reshape(-1, 8))
        self._shifted_grid = table([*ternary_grid() + 0.125, *ternary_grid() - 0.125])
        self._iq4_values = table(formats.IQ4_NL_VALUES)
        self._e2m1 = table([*_E2M1, *np.negative(_E2M1)])
        self._e8m0 = table([*np.ldexp(1.0, np.arange(-127, 128)), np.nan])
        self._decoders = {
            formats.F32: lambda blocks: blocks.view(torch.float32),
            formats.F16: lambda blocks: blocks.view(torch.float16).float(),
            formats.BF16: lambda blocks: blocks.view(torch.bfloat16).float(),
            formats.FP8: self._fp8,
            formats.FP8_32: self._fp8_32,
            formats.FP8_ROW: self._fp8_row,
            formats.MXFP4: self._mxfp4,
            formats.Q8_0: self._q8_0,
            formats.Q2_K: self._q2_k,
            formats.Q3_K: self._q3_k,
            formats.Q4_K: self._q4_k,
            formats.Q5_K: self._q5_k,
            formats.Q6_K: self._q6_k,
            formats.IQ1_S: self._iq1_s,
            formats.IQ1_M: self._iq1_m,
            formats.IQ2_XXS: self._iq2_xxs,
            formats.IQ2_XS: self._iq2_xs,
            formats.IQ2_S: self._iq2_s,
            formats.IQ3_XXS: self._iq3_xxs,
            formats.IQ3_S: self._iq3_s,
            formats.IQ4_NL: self._iq4_nl,
        }

    def decode(self, format: Format, rows: Tensor) -> Tensor:
        """Dequantises u8 [n, bytes of a row] to f32 [n, values of a row]."""
        values: Tensor = self._decoders[format](rows.reshape(-1, format.block_bytes))
        return values.reshape(len(rows), -1)

    def lookup(self, table: Matrix, indices: Tensor) -> Tensor:
        """Dequantises the rows of an embedding table that `indices` names."""
        rows = table.data.view(table.shape[1], -1)
        return self.decode(table.format, rows.index_select(0, indices))

    def multiply(self, x: Tensor, matrix: Matrix, index: int) -> Tensor:
        """Multiplies f32 [T, in] by the `index`th matrix of a stack, to give f32 [T, out]."""
        _, outputs, inputs = matrix.shape
        slabs = matrix.data[index].view(outputs, -1).split(max(1, SLAB_VALUES // inputs))
        return torch.cat([x @ self.decode(matrix.format, slab).T for slab in slabs], dim=1)

    def _fp8(self, blocks: Tensor) -> Tensor:
        codes = blocks[:, 4:].view(torch.float8_e4m3fn)
        return codes.float().mul_(blocks[:, :4].view(torch.float32))

    def _fp8_32(self, blocks: Tensor) -> Tensor:
        codes = blocks[:, 4:].view(torch.float8_e4m3fn).float().view(-1, 32)
        return codes.mul_(_gather(self._e8m0, blocks[:, :4])[:, None])

    def _fp8_row(self, blocks: Tensor) -> Tensor:
        codes = blocks[:, :256].view(torch.float8_e4m3fn).float().view(len(blocks), 8, 32)
        return codes.mul_(self._e8m0[blocks[:, 256:, None].long()])

    def _mxfp4(self, blocks: Tensor) -> Tensor:
        """Decodes MXFP4. The scale 255 is NaN, as in the MX standard; ggml reads it as a number."""
        values = _gather(self._e2m1, self._fields(blocks[:, None, 1:], bits=4))
        return values.view(-1, 32).mul_(_gather(self._e8m0, blocks[:, 0])[:, None])

    def _q8_0(self, blocks: Tensor) -> Tensor:
        return blocks[:, 2:].view(torch.int8).float().mul_(_half(blocks, 0))

    def _q2_k(self, blocks: Tensor) -> Tensor:
        scales = blocks[:, :16]
        codes = self._fields(blocks[:, 16:80].reshape(-1, 2, 1, 32), bits=2).float()
        step, offset = _half(blocks, 80) * (scales & 15), _half(blocks, 82) * (scales >> 4)
        return codes.reshape(-1, 16, 16).mul_(step[..., None]).sub_(offset[..., None])

    def _q3_k(self, blocks: Tensor) -> Tensor:
        low = self._fields(blocks[:, 32:96].reshape(-1, 2, 1, 32), bits=2).reshape(-1, 16, 16)
        high = self._fields(blocks[:, None, :32], bits=1).reshape(-1, 16, 16)
        scales = self._fields(blocks[:, None, 96:104], bits=4).flatten(1)
        scales += 16 * self._fields(blocks[:, None, 104:108], bits=2).flatten(1)
        step = _half(blocks, 108) * (scales.float() - 32)
        return (low + 4 * high).float().sub_(4).mul_(step[..., None])

    def _q4_k(self, blocks: Tensor) -> Tensor:
        codes = self._fields(blocks[:, 16:].reshape(-1, 4, 1, 32), bits=4)
        return _in_eight_groups(blocks, codes)

    def _q5_k(self, blocks: Tensor) -> Tensor:
        low = self._fields(blocks[:, 48:].reshape(-1, 4, 1, 32), bits=4).reshape(-1, 8, 32)
        return _in_eight_groups(blocks, low + 16 * self._fields(blocks[:, None, 16:48], bits=1))

    def _q6_k(self, blocks: Tensor) -> Tensor:
        low = self._fields(blocks[:, :128].reshape(-1, 2, 1, 64), bits=4).reshape(-1, 16, 16)
        high = self._fields(blocks[:, 128:192].reshape(-1, 2, 1, 32), bits=2).reshape(-1, 16, 16)
        step = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
        return (low + 16 * high).float().sub_(32).mul_(step[..., None])

    def _iq1_s(self, blocks: Tensor) -> Tensor:
        words = blocks[:, 34:].view(torch.int16).int()[..., None]
        pages = self._triples(words) + 8 * (words < 0)  # the top bit is the sign of the shift
        values = _gather(self._shifted_grid, blocks[:, 2:34] + 256 * pages.flatten(1))
        return _times_odd(values, _half(blocks, 0), (words >> 12) & 7)

    def _iq1_m(self, blocks: Tensor) -> Tensor:
        """Decodes IQ1_M, whose f16 factor is spread over the top nibbles of its words of scales."""
        pages = self._fields(blocks[:, 32:48, None, None], bits=4).flatten(1).int()
        values = _gather(self._shifted_grid, blocks[:, :32] + 256 * pages)
        factors = _half(blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0, 0)
        words = blocks[:, 48:].view(torch.int16).int()[..., None]
        return _times_odd(values, factors, self._triples(words))

    def _iq2_xxs(self, blocks: Tensor) -> Tensor:
        """Decodes IQ2_XXS, the commonest format, from a table of every point under every sign."""
        groups = blocks[:, 2:].reshape(-1, 8, 8)
        signs, scales = self._signs_and_scales(groups[..., 4:])
        values = _gather(self._signed_grid, groups[..., :4].int() * 128 + signs)
        return _times_odd(values, _half(blocks, 0) / 8, scales)

    def _iq2_xs(self, blocks: Tensor) -> Tensor:
        codes = blocks[:, 2:66].view(torch.int16)
        values = _gather(self._grids[formats.IQ2_XS], codes & 511)
        values *= _gather(self._even_signs, (codes >> 9) & 127)
        return _times_odd(
            values, _half(blocks, 0) / 8, self._fields(blocks[:, 66:, None, None], bits=4)
        )

    def _iq2_s(self, blocks: Tensor) -> Tensor:
        high = self._fields(blocks[:, 66:74, None, None], bits=2).flatten(1).int()
        values = _gather(self._grids[formats.IQ2_S], blocks[:, 2:34] + 256 * high)
        values *= _gather(self._signs, blocks[:, 34:66])
        return _times_odd(
            values, _half(blocks, 0) / 8, self._fields(blocks[:, 74:, None, None], bits=4)
        )

    def _iq3_xxs(self, blocks: Tensor) -> Tensor:
        signs, scales = self._signs_and_scales(blocks[:, 66:].reshape(-1, 8, 4))
        values = _gather(self._grids[formats.IQ3_XXS], blocks[:, 2:66]).view(-1, 8)
        return _times_odd(
            values.mul_(_gather(self._even_signs, signs)), _half(blocks, 0) / 4, scales
        )

    def _iq3_s(self, blocks: Tensor) -> Tensor:
        high = self._fields(blocks[:, 66:74, None, None], bits=1).flatten(1).int()
        values = _gather(self._grids[formats.IQ3_S], blocks[:, 2:66] + 256 * high).view(-1, 8)
        values *= _gather(self._signs, blocks[:, 74:106])
        return _times_odd(
            values, _half(blocks, 0), self._fields(blocks[:, 106:, None, None], bits=4)
        )

    def _iq4_nl(self, blocks: Tensor) -> Tensor:
        values = _gather(self._iq4_values, self._fields(blocks[:, None, 2:], bits=4))
        return values.view(-1, 32).mul_(_half(blocks, 0))

    def _triples(self, words: Tensor) -> Tensor:
        """Unpacks i32 [..., 1] into its four lowest fields of three bits."""
        return (words >> torch.arange(0, 12, 3, dtype=torch.int32, device=self._device)) & 7

    def _signs_and_scales(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Unpacks u8 [..., 4] into four fields of seven signs, and the scale above them."""
        word = packed.contiguous().view(torch.int32)
        shifts = torch.arange(0, 28, 7, dtype=torch.int32, device=self._device)
        return (word >> shifts) & 127, (word >> 28) & 15

    def _fields(self, packed: Tensor, bits: int) -> Tensor:
        """Unpacks u8 [..., 1, n] into bit fields, u8 [..., 8 / bits, n], lowest first."""
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=self._device)
        return (packed >> shifts[:, None]) & ((1 << bits) - 1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _gather(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten().int())


def _in_eight_groups(blocks: Tensor, codes: Tensor) -> Tensor:
    """Applies the six-bit steps and offsets with which Q4_K's and Q5_K's blocks begin."""
    low_steps, low_offsets, high = blocks[:, 4:16].split(4, dim=1)
    steps = torch.cat([low_steps & 63, (high & 15) + 16 * (low_steps >> 6)], dim=1)
    offsets = torch.cat([low_offsets & 63, (high >> 4) + 16 * (low_offsets >> 6)], dim=1)
    step, offset = _half(blocks, 0) * steps, _half(blocks, 2) * offsets
    return codes.float().reshape(-1, 8, 32).mul_(step[..., None]).sub_(offset[..., None])


def _times_odd(values: Tensor, factors: Tensor, scales: Tensor) -> Tensor:
    """Multiplies each group of a block by 2 * its scale + 1, and by the block's factor."""
    steps = factors * (2 * scales.flatten(1) + 1)
    return values.view(*steps.shape, -1).mul_(steps[..., None])
