"""The KV cache: the tensors that hold it on a device, and its bytes as they are saved.

Each layer keeps its window KV in a ring for each slot, and its compressed KV and indexer keys in a
pool of pages that all sequences share. `kv_layout` gives the shapes. Layers of one layout share
each of their tensors, so that a save or a restore is a few copies however many layers there are.
Nothing is cleared: no op reads a position that its sequence has not written. The exception is a
sequence that skips V4.1's decoder, whose windows there are zeroed.

A layer's saved page is the values and exponents of its compressed KV, then those of its indexer
keys. Its snapshot is the window KV, then the values and gates that each of the two compressors
still needs, then the token ids that Engram does, each with the oldest position first.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.kv_layout import CompressorLayout, LayerLayout, grouped_layouts, mirrored_layer
from finback.ops.operands import PagedKV, Recent, Step

ALIGNMENT = 256  # Each layer's part of a tensor starts at a multiple of this many bytes.


@dataclass(frozen=True)
class CompressorCache:
    """One compressor's part of the KV cache: its recent inputs, and the entries that it made."""

    values: Tensor  # f32 ring [slots, positions, columns]
    gates: Tensor  # f32 ring of the same shape
    paged: PagedKV

    def recents(self, values: Tensor, gates: Tensor) -> tuple[Recent, Recent]:
        """A step's values and gates, each beside the ring of those before."""
        return Recent(values, self.values), Recent(gates, self.gates)


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV cache, for all sequences."""

    window: Tensor  # the window KV: a ring [slots, positions, head_dim]
    compressed_kv: CompressorCache | None
    keys: CompressorCache | None  # the indexer's keys
    tokens: Tensor | None = None  # for Engram, the last ids: an f32 ring [slots, positions, 1]


def show_to_snapshots(recents: Sequence[Recent], step: Step) -> None:
    """Let a step's snapshots copy fresh values that lie too far back for the rings to keep."""
    if step.watch:
        step.watch(recents)


class _Group:
    """The KV cache of layers that have one layout. The first axis of each tensor is the layer."""

    def __init__(
        self, layout: LayerLayout, count: int, capacity: Capacity, device: torch.device
    ) -> None:
        self.layout = layout
        self._count = count
        self._capacity = capacity
        self._device = device

        dtype = {2: torch.float16, 4: torch.float32}[layout.window_value_bytes]
        windows = self._empty(dtype, capacity.slots, *layout.window)
        # Both lists are in the order of the saved bytes. A ring comes with its snapshot's shape.
        self.rings = [(windows, layout.window_snapshot)] if windows.numel() else []
        self.pools: list[Tensor] = []  # u8 [layers, pages, bytes]
        compressed_kv = self._add_compressor(layout.compressed_kv)
        index_keys = self._add_compressor(layout.index_keys)
        tokens: Sequence[Tensor | None] = [None] * count
        if layout.recent_tokens:
            rings = self._empty(torch.float32, capacity.slots, *layout.token_ring)
            self.rings.append((rings, (layout.recent_tokens, 1)))
            tokens = list(rings)
        self.layers = list(map(LayerCache, windows, compressed_kv, index_keys, tokens))

    def _add_compressor(self, layout: CompressorLayout | None) -> Sequence[CompressorCache | None]:
        """Allocate a compressor's rings and pools, and give each layer's view of them."""
        if layout is None:
            return [None] * self._count
        slots, pages = self._capacity.slots, self._capacity.pages
        rings = [self._empty(torch.float32, slots, *layout.ring) for _ in ("values", "gates")]
        pools = [self._empty(torch.uint8, pages, layout.page_entries, n) for n in layout.entry]
        if math.prod(layout.snapshot) > 0:
            self.rings += [(ring, layout.snapshot) for ring in rings]
        self.pools += [pool.flatten(2) for pool in pools if pool.numel()]
        return [
            CompressorCache(values, gates, PagedKV(codes, exponents, layout.ratio))
            for values, gates, codes, exponents in zip(*rings, *pools, strict=True)
        ]

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """An uninitialised tensor [layers, *shape] in which each layer's part is aligned."""
        size, unit = math.prod(shape), ALIGNMENT // dtype.itemsize
        padding = -size % unit
        padded = torch.empty(self._count, size + padding, dtype=dtype, device=self._device)
        return padded[:, :size].view(self._count, *shape)


class KVCache:
    """The KV cache of a range of layers, which can copy its pages and snapshots out and back in.

    They travel in a *piece*: u8 on the device, with the layers in the order of `grouped_layouts`.
    """

    def __init__(
        self,
        config: Config,
        layers: range,
        capacity: Capacity,
        device: torch.device,
        *,
        roundings: bool,
    ) -> None:
        self.roundings = roundings
        self.numbers = layers  # the layers' indices in the model
        self.mirrored = mirrored_layer(config, layers)  # an earlier one, of which it has the pages
        self.layers: dict[int, LayerCache] = {}
        self._groups = []
        for layout, members in grouped_layouts(config, layers, roundings=roundings):
            group = _Group(layout, len(members), capacity, device)
            self._groups.append(group)
            self.layers.update(zip(members, group.layers, strict=True))

    def clear_windows(self, slot: int, layers: range) -> None:
        """Zero a slot's window KV in those of these layers that it has."""
        for layer in layers:
            if layer in self.numbers:
                self.layers[layer].window[slot].zero_()

    def read_pages(self, pages: Tensor, piece: Tensor) -> None:
        """Copy the pool's `pages`, i64 [n], into a piece [n, bytes]."""
        for pool, part in self._page_parts(piece):
            part.copy_(pool[:, pages])

    def write_pages(self, pages: Tensor, piece: Tensor) -> None:
        """Copy a piece [n, bytes] into the pool's `pages`, i64 [n]."""
        for pool, part in self._page_parts(piece):
            pool[:, pages] = part

    def read_snapshot(self, slot: int, position: int, piece: Tensor) -> None:
        """Copy what a slot's rings hold of the positions before `position` into a piece [bytes]."""
        for rings, part in self.snapshot_parts(piece):
            missing = part.shape[1] - position
            if missing > 0:  # The window is longer than the sequence.
                part[:, :missing] = 0
            for held, saved in _runs(rings, slot, position, part):
                saved.copy_(held)

    def write_snapshot(self, slot: int, position: int, piece: Tensor) -> None:
        """Copy a piece [bytes] into a slot's rings, so that it can resume at `position`."""
        for rings, part in self.snapshot_parts(piece):
            for held, saved in _runs(rings, slot, position, part):
                held.copy_(saved)

    def snapshot_rings(self) -> list[tuple[Tensor, tuple[int, int]]]:
        """The rings in the order of `snapshot_parts`, each with its (positions, columns) there."""
        return [each for group in self._groups for each in group.rings]

    def snapshot_parts(self, piece: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of rings, with the view of a piece that holds its snapshot.

        Their shapes are [layers, slots, size, width] and [layers, positions, columns].
        """
        start = 0
        for group in self._groups:
            count, width, first = len(group.layers), group.layout.snapshot_bytes, 0
            block = piece[start : start + count * width].view(count, width)
            for rings, shape in group.rings:
                stop = first + math.prod(shape) * rings.element_size()
                yield rings, block[:, first:stop].view(rings.dtype).view(count, *shape)
                first = stop
            start += count * width

    def _page_parts(self, piece: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pool, with the view [layers, n, bytes] of a piece that holds its pages."""
        start = 0
        for group in self._groups:
            count, width = len(group.layers), group.layout.page_bytes
            if group.pools:
                block = piece[:, start : start + count * width].view(len(piece), count, width)
                sizes = [pool.shape[2] for pool in group.pools]
                parts = block.transpose(0, 1).split_with_sizes(sizes, dim=2)
                yield from zip(group.pools, parts, strict=True)
            start += count * width


def _runs(rings: Tensor, slot: int, end: int, part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of the rings and of a snapshot's part: two pairs where a ring wraps."""
    size = rings.shape[2]
    _, positions, columns = part.shape
    first = end - positions
    position = max(first, 0)
    while position < end:
        in_ring, in_part = position % size, position - first
        count = min(end - position, size - in_ring)
        held = rings[:, slot, in_ring : in_ring + count, :columns]
        yield held, part[:, in_part : in_part + count]
        position += count
