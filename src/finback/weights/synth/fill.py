"""A synthetic tensor's bytes.

Randomness is raw PCG64 output, and all arithmetic on it is exactly rounded by IEEE 754, so the
bytes do not depend on the platform or on numpy's version.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from finback.weights import formats
from finback.weights.formats import (
    BF16,
    FP8,
    FP8_32,
    FP8_ROW,
    I32,
    IQ1_M,
    IQ4_NL,
    MXFP4,
    Q8_0,
    Format,
)
from finback.weights.synth.recipes import Recipe
from finback.weights.tensors import Bytes

_CHUNK_BLOCKS = 1 << 20  # bounds working memory, and has no effect on the bytes


@dataclass(frozen=True)
class _Scaling:
    """Where a packed format's f16 scales lie, and how large its values are at a scale of 1.

    Any random bytes are a valid block once those scales are set.
    """

    rms: float  # of the values in a random block whose scale is 1
    fields: tuple[tuple[int, float], ...]  # (byte offset, multiple of the scale)


# A second field multiplies the sub-blocks' minima; the mean code there centres the values.
_SCALINGS: Mapping[Format, _Scaling] = {
    formats.Q8_0: _Scaling(73.5, ((0, 1.0),)),
    formats.Q2_K: _Scaling(13.9, ((80, 1.0), (82, 1.5))),
    formats.Q3_K: _Scaling(43.3, ((108, 1.0),)),
    formats.Q4_K: _Scaling(258.0, ((0, 1.0), (2, 7.5))),
    formats.Q5_K: _Scaling(527.0, ((0, 1.0), (2, 15.5))),
    formats.Q6_K: _Scaling(1366.0, ((208, 1.0),)),
    formats.IQ1_S: _Scaling(7.25, ((0, 1.0),)),
    formats.IQ1_M: _Scaling(7.25, ((48, 1.0),)),
    formats.IQ2_XXS: _Scaling(54.0, ((0, 1.0),)),
    formats.IQ2_XS: _Scaling(56.0, ((0, 1.0),)),
    formats.IQ2_S: _Scaling(56.0, ((0, 1.0),)),
    formats.IQ3_XXS: _Scaling(150.0, ((0, 1.0),)),
    formats.IQ3_S: _Scaling(144.0, ((0, 1.0),)),
    formats.IQ4_NL: _Scaling(67.4, ((0, 1.0),)),
}
_E2M1_RMS = 2.93
_E4M3_RMS = 100.0


def fill(out: Bytes, recipe: Recipe, experts: int, seed: int) -> None:
    """Fill `out` with a tensor's seeded random bytes.

    Each tensor has a generator of its own, so tensors may be filled in any order.
    """
    digest = hashlib.sha256(f"{seed}/{recipe.name}".encode()).digest()
    bits = np.random.PCG64(int.from_bytes(digest[:16], "little"))
    if recipe.format == I32:
        _fill_routes(out, recipe, bits, experts)
    elif len(recipe.shape) == 3:
        _fill_experts(out, recipe, bits)
    else:
        blocks = out.reshape(-1, recipe.format.block_bytes)
        for first in range(0, len(blocks), _CHUNK_BLOCKS):
            chunk = blocks[first : first + _CHUNK_BLOCKS]
            chunk[:] = _random_blocks(recipe, bits, len(chunk))
    if recipe.as_bf16:
        out.view("<u2")[::2] = 0
    if recipe.skew:
        _spread(out.view("<f4"), recipe.skew)


def _spread(values: NDArray[np.float32], std: float) -> None:
    """Replace values by evenly spaced quantiles of a normal distribution, keeping their order."""
    normal, count = NormalDist(0.0, std), len(values)
    quantiles = [normal.inv_cdf((rank + 0.5) / count) for rank in range(count)]
    values[np.argsort(values, kind="stable")] = quantiles


def _fill_routes(out: Bytes, recipe: Recipe, bits: np.random.PCG64, experts: int) -> None:
    """Fill a hash layer's routing table.

    An odd stride modulo a power of two makes each token's experts distinct.
    """
    vocab, used = recipe.shape
    start, stride = _random_bytes(bits, 4 * vocab).view("<u2").astype(np.int64).reshape(2, -1, 1)
    table = (start + (stride | 1) * np.arange(used)) % experts
    out[:] = table.astype("<i4").view(np.uint8).ravel()


def _fill_experts(out: Bytes, recipe: Recipe, bits: np.random.PCG64) -> None:
    """Fill a layer's experts as distinct views of one pool of blocks, at memory speed."""
    matrices = out.reshape(recipe.shape[0], -1, recipe.format.block_bytes)
    experts, count, _ = matrices.shape
    starts = max(count, experts)  # a small matrix may have fewer blocks than there are experts
    pool, step = _random_blocks(recipe, bits, starts + count), starts // experts
    for expert, sampled in enumerate(bits.random_raw(experts).tolist()):
        first = expert * step + sampled % step
        matrices[expert] = pool[first : first + count]


def _random_blocks(recipe: Recipe, bits: np.random.PCG64, count: int) -> Bytes:
    """The tensor's next blocks, as [count, block_bytes]."""
    fmt = recipe.format
    if fmt == MXFP4:
        return _random_mxfp4_blocks(recipe.std, bits, count)
    if fmt == FP8:
        return _random_fp8_blocks(recipe.std, bits, count)
    if fmt == FP8_32:
        return _random_fp8_32_blocks(recipe.std, bits, count)
    if fmt == FP8_ROW:
        return _random_engram_rows(bits, count)
    scaling = _SCALINGS.get(fmt)
    if scaling is None:
        values = _unit(_random_bytes(bits, 2 * count).view("<u2")) * recipe.std + recipe.mean
        if fmt == BF16:  # the upper half of an f32
            return values.astype("<f4").view(np.uint8).reshape(count, -1)[:, 2:]
        return values.astype(f"<f{fmt.block_bytes}").view(np.uint8).reshape(count, -1)
    blocks = _random_bytes(bits, count * fmt.block_bytes).reshape(count, -1)
    jitter = 1.0 + 0.15 * _unit(blocks.view("<u2")[:, scaling.fields[0][0] // 2])
    if fmt == IQ4_NL:  # its values are not centred, and a quantiser gives scales of either sign
        jitter *= 1.0 - 2 * (blocks[:, 0] & 1)
    if fmt == Q8_0:
        blocks[blocks == 0x80] = 0  # quantisers never emit -128
    for offset, multiple in scaling.fields:
        scales = (jitter * (multiple * recipe.std / scaling.rms)).astype("<f2")
        if fmt == IQ1_M:  # in the top nibbles of four words
            nibbles = scales.view("<u2")[:, None] >> np.arange(0, 16, 4, dtype="<u2")
            words = blocks[:, offset:].view("<u2")
            words[:] = words & 0x0FFF | nibbles << 12
        else:
            blocks.view("<f2")[:, offset // 2] = scales
    return blocks


def _random_mxfp4_blocks(std: float, bits: np.random.PCG64, count: int) -> Bytes:
    blocks = _random_bytes(bits, count * MXFP4.block_bytes).reshape(count, -1)
    _set_exponents(blocks[:, 0], std / _E2M1_RMS)
    return blocks


def _set_exponents(random: Bytes, rms: float) -> None:
    """Turn random bytes into e8m0 scales: the two nearest, in the proportion that gives `rms`."""
    fraction, exponent = math.frexp(rms)
    larger = random < 256 * (4 * fraction * fraction - 1) / 3
    random[:] = np.where(larger, 127 + exponent, 126 + exponent)


def _random_fp8_blocks(std: float, bits: np.random.PCG64, count: int) -> Bytes:
    blocks = _random_bytes(bits, count * FP8.block_bytes).reshape(count, -1)
    blocks[blocks & 0x7F == 0x7F] = 0  # these would be NaN
    jitter = 1.0 + 0.15 * _unit(blocks.view("<u2")[:, 0])
    blocks.view("<f4")[:, 0] = jitter * (std / _E4M3_RMS)
    return blocks


def _random_fp8_32_blocks(std: float, bits: np.random.PCG64, count: int) -> Bytes:
    blocks = _random_bytes(bits, count * FP8_32.block_bytes).reshape(count, -1)
    exponents, codes = np.split(blocks, [4], axis=1)
    codes[codes & 0x7F == 0x7F] = 0  # these would be NaN
    _set_exponents(exponents, std / _E4M3_RMS)
    return blocks


def _random_engram_rows(bits: np.random.PCG64, count: int) -> Bytes:
    """Return random rows of an Engram table, whose values have an RMS near 1."""
    rows = _random_bytes(bits, count * FP8_ROW.block_bytes).reshape(count, -1)
    codes, exponents = np.split(rows, [FP8_ROW.block_values], axis=1)
    codes[codes & 0x7F == 0x7F] = 0  # these would be NaN
    exponents[:] = 119 + exponents % 3
    return rows


def _random_bytes(bits: np.random.PCG64, count: int) -> Bytes:
    return bits.random_raw(-(-count // 8)).astype("<u8", copy=False).view(np.uint8)[:count]


def _unit(words: NDArray[np.uint16]) -> NDArray[np.float64]:
    """Map random 16-bit words to uniform values of mean 0 and variance 1."""
    return (words.astype(np.float64) - 32767.5) * (math.sqrt(12.0) / 65536)
