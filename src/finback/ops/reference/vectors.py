"""Transforms along the last dimension that several ops share."""

import math

import torch
from torch import Tensor


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension, without its gain."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rope(x: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """Applies RoPE to the last `rope_dim` values of x [T, ..., n], in adjacent pairs.

    `cos_sin` is [T, rope_dim / 2, 2].
    """
    pairs = cos_sin.shape[1]
    cos, sin = cos_sin.view(len(x), *[1] * (x.dim() - 2), pairs, 2).unbind(-1)
    if inverse:
        sin = -sin
    a, b = x[..., -2 * pairs :].unflatten(-1, (pairs, 2)).unbind(-1)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
    return torch.cat([x[..., : -2 * pairs], rotated], dim=-1)


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform. It spreads outliers and keeps dot products."""
    size = x.shape[-1]
    for _ in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (size // 2, 2)).unbind(-1)
        x = torch.cat([a + b, a - b], dim=-1)
    return x / math.sqrt(size)
