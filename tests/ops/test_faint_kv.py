"""Compressed KV entries read back as the model defines them, down to the faintest block."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from finback.ops.kv_format import FP8_BLOCK
from finback.ops.triton import rounding
from finback.ops.triton.primitives import make_pair
from support.twins import INTERPRETED, Twins


@triton.jit
def _read_first_bands(values, exponents, out, FP8: tl.constexpr, PTX: tl.constexpr):
    entry = tl.arange(0, 32)
    band = rounding.load_kv_entries(values, exponents, entry, 2, FP8, PTX)[0]
    tl.store(out + entry[:, None] * 64 + tl.arange(0, 64), band)


def convert_fp8_pair(word, half):
    """Stands in for the instruction, since the interpreter runs no inline assembly."""
    codes, halves = torch.from_numpy(word.handle.data.view(np.int32)) >> 16 * int(half), []
    for byte in (codes, codes >> 8):
        halves.append(word.to(tl.float32))
        halves[-1].handle.data = byte.byte().view(torch.float8_e4m3fn).float().numpy()
    return make_pair(*halves)


@pytest.mark.parametrize("has_fp8", [False, True])
@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=INTERPRETED), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_blocks_of_every_size_read_back(kind, has_fp8, monkeypatch):
    twins = Twins(kind)
    target = twins.kernels.launch.target
    if kind == "cpu":
        monkeypatch.setattr(rounding, "convert_fp8_pair", convert_fp8_pair)
    elif has_fp8 and not target.fp8:
        pytest.skip("this GPU does not convert FP8")
    sizes = 2.0 ** (torch.arange(32, device=twins.device)[:, None] - 20)
    stored = twins.kv_codec.encode(sizes * twins.normal(32, 2 * FP8_BLOCK))
    expected = twins.kv_codec.decode(*stored)[:, :FP8_BLOCK].half()
    found = torch.empty_like(expected)
    _read_first_bands[(1,)](*stored, found, has_fp8, target.ptx)
    assert expected.any(1).all()
    assert torch.equal(found, expected)
