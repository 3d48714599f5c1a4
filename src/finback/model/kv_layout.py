"""The shapes of a layer's state. Imports no torch, so that a planner can size it.

Compressed rows and indexer keys are append-only, and live in pages. The window and the
compressors' pending tokens live in rings, addressed by position. Nothing has a counter: what is
valid follows from a span's start, so going back a few tokens is only a smaller start.
"""

import math
from dataclasses import dataclass

from finback.core.batch import PAGE_TOKENS
from finback.core.config import INDEXED_RATIO, Config
from finback.core.placement import Capacity
from finback.ops.kv_format import KVBytes, compressed_kv_bytes, index_key_bytes

SPARE_POSITIONS = 16
"""A span may start this many positions before the end of the last one in its slot."""


@dataclass(frozen=True)
class CompressorLayout:
    """One compressor: an f32 ring each for its values and gates, and its rows in a page."""

    ratio: int
    ring: tuple[int, int]
    carried: tuple[int, int]  # the last rows and first columns of each ring that a snapshot needs
    page_rows: int
    row: KVBytes


@dataclass(frozen=True)
class LayerLayout:
    window: tuple[int, int]
    carried: tuple[int, int]  # of the window, in a snapshot
    window_value_bytes: int
    rows: CompressorLayout | None
    keys: CompressorLayout | None

    @property
    def slot_bytes(self) -> int:
        tails = sum(2 * 4 * part.ring[0] * part.ring[1] for part in self._poolings)
        return self.window[0] * self.window[1] * self.window_value_bytes + tails

    @property
    def snapshot_bytes(self) -> int:
        tails = sum(2 * 4 * math.prod(part.carried) for part in self._poolings)
        return math.prod(self.carried) * self.window_value_bytes + tails

    @property
    def page_bytes(self) -> int:
        return sum(part.page_rows * sum(part.row) for part in self._poolings)

    @property
    def _poolings(self) -> list[CompressorLayout]:
        return [part for part in (self.rows, self.keys) if part]


def layer_layout(config: Config, layer: int, *, roundings: bool) -> LayerLayout:
    ratio = config.ratios[layer]
    indexed = ratio == INDEXED_RATIO
    groups = 2 if indexed else 1  # an indexed layer also pools the group before

    def pooling(width: int, row: KVBytes) -> CompressorLayout:
        ring = (groups * ratio + SPARE_POSITIONS, groups * width)
        # At the end of a page no token is pending, and the next row takes half of the last group.
        carried = ((groups - 1) * ratio, width)
        return CompressorLayout(ratio, ring, carried, PAGE_TOKENS // ratio, row)

    return LayerLayout(
        window=(config.window + SPARE_POSITIONS, config.head_dim),
        carried=(config.window, config.head_dim),
        window_value_bytes=2 if roundings else 4,  # f16 holds the rounded values
        rows=pooling(config.head_dim, compressed_kv_bytes(config, roundings)) if ratio else None,
        keys=pooling(config.index_dim, index_key_bytes(config, roundings)) if indexed else None,
    )


def layers_by_ratio(config: Config, layers: range) -> list[list[int]]:
    """Groups of layers that have the same layout."""
    ratios = sorted({config.ratios[layer] for layer in layers})
    return [[layer for layer in layers if config.ratios[layer] == ratio] for ratio in ratios]


def counted_layouts(
    config: Config, layers: range, *, roundings: bool
) -> list[tuple[LayerLayout, int]]:
    """Each distinct layout among some layers, with the number of layers that have it."""
    groups = layers_by_ratio(config, layers)
    return [(layer_layout(config, group[0], roundings=roundings), len(group)) for group in groups]


def kv_cache_bytes(
    config: Config, layers: range, capacity: Capacity, *, roundings: bool = True
) -> int:
    """The size of some layers' `KVCache`."""
    return sum(
        count * (capacity.slots * layout.slot_bytes + capacity.pages * layout.page_bytes)
        for layout, count in counted_layouts(config, layers, roundings=roundings)
    )
