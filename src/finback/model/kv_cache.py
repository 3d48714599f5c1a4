"""The tensors that hold every running sequence's state, and its bytes as they are saved.

Layers of one compression ratio share each of their tensors, so that a save or a restore is a few
copies however many layers there are. Nothing is cleared: no op uses a place that its sequence has
not written.

A layer's saved page is its rows' values and exponents, then its keys'. Its snapshot is the window,
then the carried values and gates of its rows and of its keys, each with the oldest position first.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.config import Config
from finback.core.placement import Capacity
from finback.model.kv_layout import CompressorLayout, LayerLayout, layer_layout, layers_by_ratio
from finback.ops.operands import PagedKV

ALIGNMENT = 256  # of each layer's part of a tensor, in bytes


@dataclass(frozen=True)
class CompressorCache:
    values: Tensor  # f32 ring
    gates: Tensor  # f32 ring
    paged: PagedKV


@dataclass(frozen=True)
class LayerCache:
    window: Tensor  # ring
    rows: CompressorCache | None
    keys: CompressorCache | None


class _Group:
    """Layers of one ratio. The first axis of each tensor is the layer."""

    def __init__(
        self, layout: LayerLayout, count: int, capacity: Capacity, device: torch.device
    ) -> None:
        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            size, unit = math.prod(shape), ALIGNMENT // dtype.itemsize
            padded = torch.empty(count, size + -size % unit, dtype=dtype, device=device)
            return padded[:, :size].view(count, *shape)

        def pooling(part: CompressorLayout | None) -> Sequence[CompressorCache | None]:
            if part is None:
                return [None] * count
            tails = [empty(torch.float32, capacity.slots, *part.ring) for _ in range(2)]
            pools = [empty(torch.uint8, capacity.pages, part.page_rows, n) for n in part.row]
            self.rings += [(tail, part.carried) for tail in tails if part.carried[0]]
            self.pools += [pool.flatten(2) for pool in pools if pool.numel()]
            return [
                CompressorCache(values, gates, PagedKV(codes, exponents, part.ratio))
                for values, gates, codes, exponents in zip(*tails, *pools, strict=True)
            ]

        dtype = {2: torch.float16, 4: torch.float32}[layout.window_value_bytes]
        windows = empty(dtype, capacity.slots, *layout.window)
        self.layout = layout
        self.rings = [(windows, layout.carried)]  # and the rows and columns that a snapshot has
        self.pools: list[Tensor] = []  # u8 [layers, pages, bytes]
        self.layers = list(map(LayerCache, windows, pooling(layout.rows), pooling(layout.keys)))


class KVCache:
    """A *piece* is u8 on the device, with the layers' bytes in the order of `layers_by_ratio`."""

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
        self.numbers = layers
        self.layers: dict[int, LayerCache] = {}
        self._groups = []
        for members in layers_by_ratio(config, layers):
            layout = layer_layout(config, members[0], roundings=roundings)
            self._groups.append(_Group(layout, len(members), capacity, device))
            self.layers.update(zip(members, self._groups[-1].layers, strict=True))

    def read_pages(self, pages: Tensor, piece: Tensor) -> None:
        """The pool's pages i64 [n] -> piece [n, bytes]."""
        for pool, part in self._page_parts(piece):
            part.copy_(pool[:, pages])

    def write_pages(self, pages: Tensor, piece: Tensor) -> None:
        for pool, part in self._page_parts(piece):
            pool[:, pages] = part

    def read_snapshot(self, slot: int, position: int, piece: Tensor) -> None:
        """What the slot's rings hold for the positions before `position` -> piece [bytes]."""
        for rings, part in self.snapshot_parts(piece):
            if (missing := part.shape[1] - position) > 0:  # a window longer than the sequence
                part[:, :missing] = 0
            for held, saved in _runs(rings, slot, position, part):
                saved.copy_(held)

    def write_snapshot(self, slot: int, position: int, piece: Tensor) -> None:
        for rings, part in self.snapshot_parts(piece):
            for held, saved in _runs(rings, slot, position, part):
                held.copy_(saved)

    def snapshot_parts(self, piece: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Rings [layers, slots, size, width], and their view [layers, rows, columns] of a piece."""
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
        """Pools, and their view [layers, n, bytes] of a piece."""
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
    size, (_, rows, columns) = rings.shape[2], part.shape
    position = max(end - rows, 0)
    while position < end:
        place, row = position % size, position - (end - rows)
        count = min(end - position, size - place)
        yield rings[:, slot, place : place + count, :columns], part[:, row : row + count]
        position += count
