"""The model's FP8 and FP4 roundings, to and from the bytes of `ops.kv_format`."""

from typing import Protocol

import torch
from torch import Tensor

from finback.ops.kv_format import (
    FP4_BLOCK,
    FP4_FLOOR,
    FP4_MAX,
    FP8_BLOCK,
    FP8_FLOOR,
    FP8_MAX,
    V41_KV_BLOCK,
    V41_KV_FLOOR,
    V41_WINDOW_BLOCK,
)


class Codec(Protocol):
    """The conversion between f32 KV entries or indexer keys and their bytes in the KV cache."""

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Encodes f32 [..., n], and returns the bytes of its values and of its exponents."""

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor: ...


def rounded(x: Tensor, codec: Codec) -> Tensor:
    """Rounds x to what the KV cache would give back for it."""
    return codec.decode(*codec.encode(x))


class Unrounded:
    """The codec that keeps f32 as it is, for comparison with an exact model."""

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values = x.contiguous().view(torch.uint8)
        return values, values[..., :0]

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor:
        return values.view(torch.float32)


class Fp8Entries:
    """The codec of KV entries: FP8 (e4m3) in blocks, and the RoPE part rounded to bf16."""

    def __init__(self, rope_dim: int) -> None:
        self._rope_dim = rope_dim

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scaled, exponents = _scale_blocks(x, FP8_BLOCK, FP8_FLOOR, FP8_MAX)
        codes = scaled[..., : -self._rope_dim].to(torch.float8_e4m3fn).view(torch.uint8)
        rotated = x[..., -self._rope_dim :].bfloat16().half().view(torch.uint8)
        return torch.cat([codes, rotated], dim=-1), exponents

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor:
        codes, rotated = values[..., : -2 * self._rope_dim], values[..., -2 * self._rope_dim :]
        scaled = codes.view(torch.float8_e4m3fn).float()
        plain = _unscale_blocks(scaled, exponents[..., : codes.shape[-1] // FP8_BLOCK], FP8_BLOCK)
        return torch.cat([plain, rotated.view(torch.float16).float()], dim=-1)


class Fp4Keys:
    """The codec of indexer keys: FP4 (e2m1) in blocks, two values to a byte."""

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scaled, exponents = _scale_blocks(x, FP4_BLOCK, FP4_FLOOR, FP4_MAX)
        return _pack_e2m1(scaled), exponents

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor:
        return _unscale_blocks(_unpack_e2m1(values), exponents, FP4_BLOCK)


class Fp8Window:
    """The codec of V4.1's window KV: FP8 (e4m3) in blocks, the RoPE part too."""

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scaled, exponents = _scale_blocks(x, V41_WINDOW_BLOCK, FP8_FLOOR, FP8_MAX)
        return scaled.to(torch.float8_e4m3fn).view(torch.uint8), exponents

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor:
        scaled = values.view(torch.float8_e4m3fn).float()
        return _unscale_blocks(scaled, exponents, V41_WINDOW_BLOCK)


class Fp4Entries:
    """The codec of V4.1's compressed KV: FP4 (e2m1) in blocks whose scales are FP8 (e4m3).

    A scale is rounded to the nearest, so a block's largest value may need the clamp.
    """

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.unflatten(-1, (-1, V41_KV_BLOCK))
        largest = blocks.abs().amax(-1).clamp(V41_KV_FLOOR, FP4_MAX * FP8_MAX)
        scales = (largest / torch.full_like(largest, FP4_MAX)).to(torch.float8_e4m3fn)
        scaled = (blocks / scales.float()[..., None]).clamp(-FP4_MAX, FP4_MAX)
        return _pack_e2m1(scaled.flatten(-2)), scales.view(torch.uint8)

    def decode(self, values: Tensor, exponents: Tensor) -> Tensor:
        scales = exponents.view(torch.float8_e4m3fn).float()
        return _unpack_e2m1(values) * scales.repeat_interleave(V41_KV_BLOCK, dim=-1)


def _pack_e2m1(scaled: Tensor) -> Tensor:
    """Rounds values within ±6 to e2m1, two to a byte.

    e2m1 steps by 0.5 up to 2, by 1 up to 4, then to 6. An even code is an even mantissa, so
    rounding the code rounds ties to even.
    """
    size = scaled.abs()
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    nibbles = (code.round() + torch.where(scaled < 0, 8, 0)).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def _unpack_e2m1(values: Tensor) -> Tensor:
    nibbles = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    code = (nibbles & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 6, code - 2, code * 2 - 8))
    return torch.where(nibbles < 8, size, -size)


def _scale_blocks(x: Tensor, block: int, floor: float, limit: float) -> tuple[Tensor, Tensor]:
    """Divides each block by the least power of two that fits `limit`, and returns exponents too."""
    blocks = x.unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1).clamp(min=floor)
    # The divisor is a tensor, since on a GPU torch divides by a number through its reciprocal.
    least = largest / torch.full_like(largest, limit)
    # The exponent comes from the bits, since a float log2 can miss at a power of two.
    exponents = ((least.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    scaled = (blocks / _power_of_two(exponents)[..., None]).clamp(-limit, limit)
    return scaled.flatten(-2), exponents


def _unscale_blocks(scaled: Tensor, exponents: Tensor, block: int) -> Tensor:
    return scaled * _power_of_two(exponents).repeat_interleave(block, dim=-1)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)
