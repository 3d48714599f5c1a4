"""Decoding of ggml's block formats, and products with matrices that stay packed."""

import numpy as np
import torch
from torch import Tensor

from finback.ops.operands import Matrix
from finback.weights.formats import F16, F32, IQ2_XXS, Q2_K, Q4_K, Q8_0, Format, iq2_xxs_grid

SLAB_VALUES = 1 << 22  # weights decoded at a time, which bounds the memory of a product


class Decoder:
    """Owns the lookup table that decoding needs on a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._signed_grid = torch.from_numpy(_signed_iq2_grid()).to(device)
        self._decoders = {
            F32: lambda blocks: blocks.view(torch.float32),
            F16: lambda blocks: blocks.view(torch.float16).float(),
            Q8_0: self._q8_0,
            Q2_K: self._q2_k,
            Q4_K: self._q4_k,
            IQ2_XXS: self._iq2_xxs,
        }

    def decode(self, format: Format, rows: Tensor) -> Tensor:
        """u8 [n, bytes of a row] -> f32 [n, values of a row]."""
        values: Tensor = self._decoders[format](rows.reshape(-1, format.block_bytes))
        return values.reshape(len(rows), -1)

    def lookup(self, table: Matrix, indices: Tensor) -> Tensor:
        rows = table.data.view(table.shape[1], -1)
        return self.decode(table.format, rows.index_select(0, indices))

    def multiply(self, x: Tensor, matrix: Matrix, index: int) -> Tensor:
        """f32 [T, in] times the transpose of a matrix's `index`th member -> f32 [T, out]."""
        _, outputs, inputs = matrix.shape
        slabs = matrix.data[index].view(outputs, -1).split(max(1, SLAB_VALUES // inputs))
        return torch.cat([x @ self.decode(matrix.format, slab).T for slab in slabs], dim=1)

    def _q8_0(self, blocks: Tensor) -> Tensor:
        return blocks[:, 2:].view(torch.int8).float().mul_(_half(blocks, 0))

    def _q2_k(self, blocks: Tensor) -> Tensor:
        scales = blocks[:, :16]
        codes = self._fields(blocks[:, 16:80].reshape(-1, 2, 1, 32), bits=2)
        step, offset = _half(blocks, 80) * (scales & 15), _half(blocks, 82) * (scales >> 4)
        return codes.reshape(-1, 16, 16).mul_(step[..., None]).sub_(offset[..., None])

    def _q4_k(self, blocks: Tensor) -> Tensor:
        low_steps, low_offsets, high = blocks[:, 4:16].split(4, dim=1)
        steps = torch.cat([low_steps & 63, (high & 15) + 16 * (low_steps >> 6)], dim=1)
        offsets = torch.cat([low_offsets & 63, (high >> 4) + 16 * (low_offsets >> 6)], dim=1)
        codes = self._fields(blocks[:, 16:].reshape(-1, 4, 1, 32), bits=4)
        step, offset = _half(blocks, 0) * steps, _half(blocks, 2) * offsets
        return codes.reshape(-1, 8, 32).mul_(step[..., None]).sub_(offset[..., None])

    def _iq2_xxs(self, blocks: Tensor) -> Tensor:
        groups = blocks[:, 2:].reshape(-1, 8, 8)
        points, word = groups[..., :4].int(), groups[..., 4:].contiguous().view(torch.int32)
        signs = (word >> torch.arange(0, 28, 7, dtype=torch.int32, device=self._device)) & 127
        values = self._signed_grid.index_select(0, (points * 128 + signs).flatten())
        scales = 0.25 * _half(blocks, 0)[..., None] * (0.5 + ((word >> 28) & 15))
        return values.view(-1, 8, 32).mul_(scales)

    def _fields(self, packed: Tensor, bits: int) -> Tensor:
        """u8 [..., 1, 32] -> f32 [..., 8 / bits, 32], lowest bits first."""
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=self._device)
        return ((packed >> shifts[:, None]) & ((1 << bits) - 1)).float()


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _signed_iq2_grid() -> np.ndarray:
    """f32 [256 * 128, 8]: each grid point under each 7 sign bits; the eighth is their parity."""
    negative = (np.arange(128)[:, None] >> np.arange(7)) & 1
    negative = np.concatenate([negative, negative.sum(1, keepdims=True) % 2], axis=1)
    signed: np.ndarray = iq2_xxs_grid()[:, None, :] * (1 - 2 * negative)
    return signed.reshape(-1, 8).astype(np.float32)
