"""RoPE: the cosines and sines of a step's tokens, computed once for all layers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config


@dataclass(frozen=True)
class CosSin:
    """RoPE's cosines and sines for one kind of layer, each f32 [T, rope_dim / 2, 2]."""

    token: Tensor  # at each token's position
    group: Tensor  # at the first position of the group that the token would complete


class Rope:
    """RoPE's frequencies on a device, for each ratio among `layers` (by default, all)."""

    def __init__(self, config: Config, device: torch.device, layers: range | None = None) -> None:
        if layers is None:
            layers = range(config.layers)
        self._ratios = sorted({config.layer(index).attention.ratio for index in layers})
        tables = [frequencies(config, compressed=ratio > 0) for ratio in self._ratios]
        # These say how far before a token lie the two positions of a `CosSin`.
        lags = [[0, max(ratio - 1, 0)] for ratio in self._ratios]
        self._frequencies = torch.stack(tables).to(device)[:, None, None, :]
        self._lags = torch.tensor(lags, dtype=torch.float32, device=device)[:, :, None, None]

    def cos_sin(self, positions: Tensor) -> dict[int, CosSin]:
        """The cosines and sines at `positions`, i32 [T], by a layer's compression ratio."""
        angles = (positions[:, None] - self._lags) * self._frequencies
        both = torch.stack([angles.cos(), angles.sin()], dim=-1)
        return {ratio: CosSin(*pair) for ratio, pair in zip(self._ratios, both, strict=True)}


def frequencies(config: Config, *, compressed: bool) -> Tensor:
    """RoPE's frequencies, as f32 [rope_dim / 2].

    They are made on the CPU, so that every device has the same bits. Layers that compress use YaRN
    at every position, with no magnitude factor.
    """
    pairs = torch.arange(config.rope_dim // 2, dtype=torch.float32, device="cpu")
    base = config.compress_rope_base if compressed else config.rope_base
    plain: Tensor = 1 / base ** (2 * pairs / config.rope_dim)
    if not compressed:
        return plain

    def pair_that_makes(rotations: float) -> float:
        wavelength = config.yarn_context / (2 * math.pi * rotations)
        return config.rope_dim * math.log(wavelength) / (2 * math.log(base))

    low = max(math.floor(pair_that_makes(config.yarn_beta_fast)), 0)
    high = min(math.ceil(pair_that_makes(config.yarn_beta_slow)), config.rope_dim - 1)
    ramp = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    return plain / config.yarn_factor * ramp + plain * (1 - ramp)
