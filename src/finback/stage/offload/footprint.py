"""The GPU memory that expert offload saves, and what it takes in return. Imports no torch."""

from finback.core.config import Config
from finback.weights.checkpoint import Checkpoint

STAGING_AREAS = 2  # one fills with a layer's cold experts while the layer before uses the other
BYTES_MAPPED = 512  # of pinned host memory, by each byte of a GPU's page tables


def hot_experts(config: Config, layers: range, cold_experts: int) -> list[int]:
    """How many experts each layer keeps on the device. Earlier layers give up the remainder."""
    each, extra = divmod(cold_experts, len(layers) or 1)
    return [config.experts - each - (index < extra) for index in range(len(layers))]


def staging_areas(checkpoint: Checkpoint, layers: range, cold_experts: int) -> tuple[int, int]:
    """How many staging areas all the layers share, and the bytes of each."""
    return _staging(_cold_by_layer(checkpoint, layers, cold_experts))


def saved_bytes(checkpoint: Checkpoint, layers: range, cold_experts: int) -> int:
    """The GPU bytes that offload frees: the cold experts, less staging areas and page tables."""
    cold = _cold_by_layer(checkpoint, layers, cold_experts)
    areas, area = _staging(cold)
    tables = checkpoint.config.experts * sum(size for _, size in cold) // BYTES_MAPPED
    return sum(count * size for count, size in cold) - areas * area - tables


def _cold_by_layer(checkpoint: Checkpoint, layers: range, total: int) -> list[tuple[int, int]]:
    """The number of cold experts and the bytes of one, for each layer that has any."""
    config = checkpoint.config
    return [
        (config.experts - hot, checkpoint.expert_bytes(layer))
        for layer, hot in zip(layers, hot_experts(config, layers, total), strict=True)
        if hot < config.experts
    ]


def _staging(cold: list[tuple[int, int]]) -> tuple[int, int]:
    # A layer's expert slots are evenly spaced, so among other sizes they may start late in an area.
    spare = 1 if len({size for _, size in cold}) > 1 else 0
    area = max(((count + spare) * size for count, size in cold), default=0)
    return min(STAGING_AREAS, len(cold)), area
