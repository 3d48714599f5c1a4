"""The rotary angles of a step's rows. They are computed once and serve every layer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config


@dataclass(frozen=True)
class CosSin:
    """Cosines and sines, each f32 [T, rope_dim / 2, 2]."""

    token: Tensor  # at each row's position
    group: Tensor  # at the first position of the group that the row would complete


class Rope:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._ratios = sorted(set(config.ratios))
        tables = [frequencies(config, compressed=ratio > 0) for ratio in self._ratios]
        lags = [[0, max(ratio - 1, 0)] for ratio in self._ratios]
        self._frequencies = torch.stack(tables).to(device)[:, None, None, :]
        self._lags = torch.tensor(lags, dtype=torch.float32, device=device)[:, :, None, None]

    def cos_sin(self, positions: Tensor) -> dict[int, CosSin]:
        """i32 [T] -> the turns of the layers of each compression ratio."""
        angles = (positions[:, None] - self._lags) * self._frequencies
        both = torch.stack([angles.cos(), angles.sin()], dim=-1)
        return {ratio: CosSin(*pair) for ratio, pair in zip(self._ratios, both, strict=True)}


def frequencies(config: Config, *, compressed: bool) -> Tensor:
    """f32 [rope_dim / 2], made on the CPU so that every device has the same bits.

    Layers that compress use YaRN at every position, with no magnitude factor.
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
