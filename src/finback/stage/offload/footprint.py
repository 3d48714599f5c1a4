"""The GPU memory that expert offload saves, and what it takes in return. Imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from finback.core.config import Config
from finback.weights.checkpoint import Checkpoint

STAGING_AREAS = 2  # one fills with a layer's cold experts while the layer before uses the other
BYTES_MAPPED = 512  # of pinned host memory, by each byte of a GPU's page tables


class _OffloadedLayer(NamedTuple):
    """A layer that has cold experts."""

    experts: int
    cold: int
    expert_bytes: int  # of one


def spread_evenly(total: int, limits: Sequence[int]) -> list[int]:
    """Divide `total` into parts as equal as their `limits` allow. Earlier ones take the rest."""
    remaining, growing = total, len(limits)
    for limit in sorted(limits):
        if limit * growing > remaining:
            break
        remaining, growing = remaining - limit, growing - 1
    if not growing:
        return list(limits)
    level, extra = divmod(remaining, growing)
    parts = [min(limit, level) for limit in limits]
    with_room = [index for index, limit in enumerate(limits) if limit > level]
    for index in with_room[:extra]:
        parts[index] += 1
    return parts


def spare_experts(config: Config, layers: range) -> list[int]:
    """How many experts each layer can offload while as many as one token uses stay hot."""
    return [experts - config.experts_used for experts in config.expert_counts(layers)]


def hot_experts(config: Config, layers: range, cold_experts: int) -> list[int]:
    """How many experts each layer keeps on the device. Earlier layers give up the remainder.

    All give up equally many, but none goes below one token's experts while another has more.
    """
    spare = spread_evenly(cold_experts, spare_experts(config, layers))
    beyond = spread_evenly(cold_experts - sum(spare), [config.experts_used] * len(layers))
    return [
        experts - first - second
        for experts, first, second in zip(config.expert_counts(layers), spare, beyond, strict=True)
    ]


def staging_areas(checkpoint: Checkpoint, layers: range, cold_experts: int) -> tuple[int, int]:
    """How many staging areas all the layers share, and the bytes of each."""
    return _staging(_cold_by_layer(checkpoint, layers, cold_experts))


def saved_bytes(checkpoint: Checkpoint, layers: range, cold_experts: int) -> int:
    """The GPU bytes that offload frees: the cold experts, less staging areas and page tables."""
    cold = _cold_by_layer(checkpoint, layers, cold_experts)
    areas, area = _staging(cold)
    tables = sum(each.experts * each.expert_bytes for each in cold) // BYTES_MAPPED
    return sum(each.cold * each.expert_bytes for each in cold) - areas * area - tables


def _cold_by_layer(checkpoint: Checkpoint, layers: range, total: int) -> list[_OffloadedLayer]:
    config = checkpoint.config
    counts, hot_counts = config.expert_counts(layers), hot_experts(config, layers, total)
    return [
        _OffloadedLayer(experts, experts - hot, checkpoint.expert_bytes(layer))
        for layer, experts, hot in zip(layers, counts, hot_counts, strict=True)
        if hot < experts
    ]


def _staging(cold: list[_OffloadedLayer]) -> tuple[int, int]:
    # A layer's expert slots are evenly spaced, so among other sizes they may start late in an area.
    spare = 1 if len({each.expert_bytes for each in cold}) > 1 else 0
    area = max(((each.cold + spare) * each.expert_bytes for each in cold), default=0)
    return min(STAGING_AREAS, len(cold)), area
