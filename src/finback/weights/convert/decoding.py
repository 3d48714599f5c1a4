"""ggml types that have no kernel: decoded by the `gguf` package, and stored again in one that has.

Nothing is quantised anew. A large tensor keeps its own integer codes wherever a format can hold
them, and the only rounding is ever to f16, which the GPU's kernels apply to every weight anyway.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finback.weights.formats import F16, F32, Q8_0, Format
from finback.weights.tensors import Bytes, Extent

MAX_F32_VALUES = 1 << 24  # of a tensor that is simply decoded

Floats = NDArray[np.float32]


def _half(blocks: Bytes, offset: int) -> Floats:
    return blocks[:, offset:][:, :2].view("<f2").astype(np.float32)


def _fields(words: NDArray[np.unsignedinteger], bits: int, count: int) -> NDArray[np.int8]:
    """Unpack the lowest `count` fields of `bits` bits from each word, lowest first."""
    shifts = bits * np.arange(count, dtype=np.uint8)
    return (words[..., None] >> shifts & (1 << bits) - 1).astype(np.int8).reshape(len(words), -1)


_Scales = tuple[Floats, NDArray[np.int8]]  # each block's scale, and each of its groups' multiplier


def _whole_block(blocks: Bytes, offset: int = 0) -> _Scales:
    return _half(blocks, offset), np.ones((len(blocks), 1), np.int8)


def _iq4_xs(blocks: Bytes) -> _Scales:
    high, low = _fields(blocks[:, 2:4], 2, 4), _fields(blocks[:, 4:8], 4, 2)
    return _half(blocks, 0), (high << 4 | low) - np.int8(32)


# The scales of the types whose values are a scale, times a multiplier, times an int8 code.
_AS_Q8_0: Mapping[str, Callable[[Bytes], _Scales]] = {
    **dict.fromkeys(("Q4_0", "Q5_0"), _whole_block),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), lambda blocks: _whole_block(blocks, -2)),
    "IQ4_XS": _iq4_xs,  # whose scale times a multiplier is rounded to f16
}


def decoded_format(stored: Format, values: int) -> Format:
    """Choose the format for a tensor of `values` values whose stored type has no kernel.

    Large tensors must stay packed if they can, or no machine would hold them.
    """
    if values <= MAX_F32_VALUES:
        return F32
    return Q8_0 if stored.name in _AS_Q8_0 else F16


@dataclass(frozen=True, slots=True)
class Decoded:
    """A `Conversion` from a ggml type that has no kernel to one that has."""

    blocks: Extent
    stored: Format
    format: Format  # its `decoded_format`

    @property
    def unit_bytes(self) -> int:
        return self.format.nbytes((self.stored.block_values,))

    def inputs(self, units: range) -> list[Extent]:
        return [self.blocks.units(units, self.stored.block_bytes)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        from gguf import GGMLQuantizationType, quants

        (data,) = inputs  # decoded as one row, since the package takes only 16 rows at a time
        with np.errstate(all="ignore"):  # a NaN passes through, to be reported where it is used
            values = quants.dequantize(data, GGMLQuantizationType[self.stored.name])
            if self.format in (F32, F16):
                out.view(f"<f{self.format.block_bytes}")[:] = values.reshape(len(units), -1)
                return
            scale, multipliers = _AS_Q8_0[self.stored.name](data.reshape(len(units), -1))
            steps = (scale * multipliers)[..., None]
            steps[steps == 0] = 1
            codes = np.rint(values.reshape(*multipliers.shape, -1) / steps).astype(np.int8)
            _pack_q8_0(out, scale, multipliers, codes)


def _pack_q8_0(
    out: Bytes, scale: Floats, multipliers: NDArray[np.int8], codes: NDArray[np.int8]
) -> None:
    blocks = out.reshape(*multipliers.shape, -1, Q8_0.block_bytes)
    blocks[..., :2] = (scale * multipliers).astype("<f2")[..., None, None].view(np.uint8)
    blocks[..., 2:] = codes.view(np.uint8).reshape(*blocks.shape[:-1], -1)


@functools.cache
def decodable(type_id: int) -> Format | None:
    """Return the `Format` of a ggml type if the installed `gguf` package can decode it."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants  # slow to import

    try:
        kind = GGMLQuantizationType(type_id)
        values, size = GGML_QUANT_SIZES[kind]
        quants.dequantize(np.zeros(size, np.uint8), kind)
    except (ValueError, KeyError, NotImplementedError):
        return None
    return Format(kind.name, type_id, values, size)
