"""The shapes and sizes of a layer's KV cache. Imports no torch, so that a planner can size it.

Compressed KV and indexer keys are append-only, and live in pages. The window KV and the
compressors' pending tokens live in rings, addressed by position. Nothing has a counter: what is
valid follows from a span's start, so going back a few tokens is only a smaller start.

In V4.1 a layer may attend to an earlier layer's compressed KV. A stage that starts after such a
source keeps a *mirror* of its pages, which is saved and restored under the source's number.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

from finback.core.batch import PAGE_TOKENS
from finback.core.config import V4, AttentionSpec, Config
from finback.core.placement import Capacity
from finback.ops.kv_format import KVBytes, compressed_kv_bytes, index_key_bytes

SPARE_POSITIONS = 16
"""A span may start this many positions before the end of the last one in its slot."""


@dataclass(frozen=True)
class CompressorLayout:
    """The shapes of one compressor's cache: f32 rings of its values and gates, and its pages."""

    ratio: int
    ring: tuple[int, int]  # the positions and columns of each ring
    snapshot: tuple[int, int]  # the last positions and first columns of each that a snapshot has
    page_entries: int
    entry: KVBytes


@dataclass(frozen=True)
class LayerLayout:
    """The shapes of one layer's KV cache, for one slot and one page."""

    window: tuple[int, int]  # the positions and columns of the ring
    window_snapshot: tuple[int, int]  # the part of the ring that a snapshot has
    window_value_bytes: int
    compressed_kv: CompressorLayout | None
    index_keys: CompressorLayout | None
    recent_tokens: int = 0  # the ids before a token that Engram hashes; they have a ring, of f32

    @property
    def token_ring(self) -> tuple[int, int]:
        return (self.recent_tokens + SPARE_POSITIONS if self.recent_tokens else 0), 1

    @property
    def slot_bytes(self) -> int:
        """The size of one sequence's rings."""
        rings = sum(_values_and_gates_bytes(each.ring) for each in self._compressors)
        rings += 4 * math.prod(self.token_ring)
        return math.prod(self.window) * self.window_value_bytes + rings

    @property
    def snapshot_bytes(self) -> int:
        """The size of the part of those rings that resumes a sequence at the end of a page."""
        rings = sum(_values_and_gates_bytes(each.snapshot) for each in self._compressors)
        rings += 4 * self.recent_tokens
        return math.prod(self.window_snapshot) * self.window_value_bytes + rings

    @property
    def page_bytes(self) -> int:
        """The size of one page's compressed KV and indexer keys."""
        return sum(each.page_entries * sum(each.entry) for each in self._compressors)

    @property
    def _compressors(self) -> list[CompressorLayout]:
        return [each for each in (self.compressed_kv, self.index_keys) if each]


def layer_layout(config: Config, layer: int, *, roundings: bool) -> LayerLayout:
    """The layout of one layer's KV cache, which follows from its `LayerSpec`."""
    described = config.layer(layer)
    spec, engram = described.attention, described.engram
    compressed_kv = index_keys = None
    if spec.has_compressor:
        entry = compressed_kv_bytes(config, roundings)
        compressed_kv = _compressor_layout(spec, config.head_dim, entry)
        if spec.ratio == 1:  # no token waits for another
            compressed_kv = _without_rings(compressed_kv)
    if spec.has_compressor and spec.has_indexer:
        entry = index_key_bytes(config, roundings)
        index_keys = _compressor_layout(spec, config.index_dim, entry)
        if config.architecture != V4:  # a key is made from its entry
            index_keys = _without_rings(index_keys)
    return LayerLayout(
        window=(config.window + SPARE_POSITIONS, config.head_dim),
        window_snapshot=(config.window, config.head_dim),
        window_value_bytes=2 if roundings else 4,  # f16 holds the rounded values
        compressed_kv=compressed_kv,
        index_keys=index_keys,
        recent_tokens=len(engram.multipliers) - 1 if engram else 0,
    )


def mirrored_layer(config: Config, layers: range) -> int | None:
    """The layer before these whose compressed KV some of them attend to, if there is one."""
    source = config.layer(layers.start).kv_from if layers else None
    return None if source in layers else source


def layers_by_ratio(config: Config, layers: range) -> list[list[int]]:
    """The layers in groups of one layout, by ascending ratio.

    This is the order of the layers in saved KV, which other processes and releases rely on.
    """
    groups: dict[tuple[AttentionSpec, bool], list[int]] = defaultdict(list)
    for layer in layers:
        spec = config.layer(layer)
        groups[spec.attention, spec.engram is not None].append(layer)
    return [groups[kind] for kind in sorted(groups)]


def grouped_layouts(
    config: Config, layers: range, *, roundings: bool
) -> list[tuple[LayerLayout, list[int]]]:
    """A stage's layers by their layouts, in the order of saved KV. A mirror comes last."""
    groups = [
        (layer_layout(config, group[0], roundings=roundings), group)
        for group in layers_by_ratio(config, layers)
    ]
    if (source := mirrored_layer(config, layers)) is not None:
        whole = layer_layout(config, source, roundings=roundings)
        assert whole.compressed_kv is not None
        pages = _without_rings(whole.compressed_kv), whole.index_keys
        groups.append((LayerLayout((0, 0), (0, 0), whole.window_value_bytes, *pages), [source]))
    return groups


@lru_cache(maxsize=1024)  # a planner asks for the same layers at every size that it tries
def counted_layouts(
    config: Config, layers: range, *, roundings: bool
) -> tuple[tuple[LayerLayout, int], ...]:
    """Each distinct layout among some layers, with the number of layers that have it."""
    groups = grouped_layouts(config, layers, roundings=roundings)
    return tuple((layout, len(group)) for layout, group in groups)


def kv_cache_bytes(
    config: Config, layers: range, capacity: Capacity, *, roundings: bool = True
) -> int:
    """The size of some layers' `KVCache`."""
    return sum(
        count * (capacity.slots * layout.slot_bytes + capacity.pages * layout.page_bytes)
        for layout, count in counted_layouts(config, layers, roundings=roundings)
    )


def _compressor_layout(spec: AttentionSpec, dim: int, entry: KVBytes) -> CompressorLayout:
    groups = spec.groups_per_entry
    return CompressorLayout(
        ratio=spec.ratio,
        ring=(groups * spec.ratio + SPARE_POSITIONS, groups * dim),
        # No token is pending at the end of a page, but with overlap the next entry pools the first
        # half of the last group's columns.
        snapshot=(spec.ratio if spec.overlaps else 0, dim),
        page_entries=PAGE_TOKENS // spec.ratio,
        entry=entry,
    )


def _without_rings(layout: CompressorLayout) -> CompressorLayout:
    return replace(layout, ring=(0, 0), snapshot=(0, 0))


def _values_and_gates_bytes(shape: tuple[int, int]) -> int:
    """The size of two f32 tensors of this shape."""
    return 2 * 4 * math.prod(shape)
