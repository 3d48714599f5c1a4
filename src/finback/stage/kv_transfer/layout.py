"""Saved KV cache as the bounded pieces in which it crosses to a device or a worker.

A piece is a snapshot or some pages, with the bytes of all of a stage's layers side by side.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from finback.core.batch import PAGE_TOKENS, Span
from finback.core.config import Config
from finback.core.saved_kv import ByLayer, Bytes, PageContents, Restore, SavedKV
from finback.model.kv_layout import grouped_layouts
from finback.stage.kv_transfer.footprint import piece_bytes


class Columns:
    """Where each layer lies along the last axis of a piece."""

    def __init__(self, widths: Mapping[int, int]) -> None:
        self.widths = widths
        self.total = sum(widths.values())
        stops = zip(widths, accumulate(widths.values()), strict=True)
        self._places = {layer: slice(stop - widths[layer], stop) for layer, stop in stops}

    def split(self, piece: Bytes) -> ByLayer:
        return {layer: piece[..., place] for layer, place in self._places.items()}

    def pack(self, layers: ByLayer, piece: Bytes) -> None:
        for layer, place in self._places.items():
            piece[..., place] = layers[layer]

    def unpack(self, piece: Bytes, layers: ByLayer) -> None:
        for layer, place in self._places.items():
            layers[layer][...] = piece[..., place]

    def rows(self, layers: ByLayer, rows: slice) -> ByLayer:
        return {layer: layers[layer][rows] for layer in self.widths}

    def blank(self, *rows: int) -> ByLayer:
        """Zeroed arrays, whose memory is touched now so that filling them later is quick."""
        return {layer: np.full((*rows, n), 0, np.uint8) for layer, n in self.widths.items()}

    def check(self, layers: ByLayer, what: str, *rows: int) -> None:
        for layer, width in self.widths.items():
            array, shape = layers.get(layer), (*rows, width)
            if array is None or array.dtype != np.uint8 or array.shape != shape:
                raise ValueError(f"{what} must have bytes of shape {list(shape)} for layer {layer}")


class SavedLayout:
    """The sizes of some layers' saved pages and snapshots, and how they are cut into pieces."""

    def __init__(self, config: Config, layers: range, *, roundings: bool) -> None:
        groups = grouped_layouts(config, layers, roundings=roundings)
        layouts = {layer: layout for layout, group in groups for layer in group}
        # A mirror has its source's pages, and no snapshot.
        own = {layer: each for layer, each in layouts.items() if layer in layers}
        self.pages = Columns({layer: each.page_bytes for layer, each in layouts.items()})
        self.snapshot = Columns({layer: each.snapshot_bytes for layer, each in own.items()})
        self.piece_bytes = piece_bytes(config, layers, roundings=roundings)
        self._piece_pages = self.piece_bytes // max(self.pages.total, 1)

    def blank(self, stretch: tuple[int, int]) -> SavedKV:
        start, end = stretch
        return SavedKV(self.pages.blank((end - start) // PAGE_TOKENS), self.snapshot.blank())

    def page_pieces(self, count: int) -> Iterator[slice]:
        """Cut `count` pages into pieces. Layers that have only a window have none to move."""
        if self.pages.total:
            for first in range(0, count, self._piece_pages):
                yield slice(first, min(first + self._piece_pages, count))

    def regroup(self, contents: Sequence[PageContents]) -> Iterator[list[PageContents]]:
        """Cut a restore's pages into lists, each of as many as a piece holds."""
        parts, room = [], self._piece_pages
        for whole in contents if self.pages.total else ():
            first = 0
            while first < len(whole.pages):
                rows = slice(first, min(first + room, len(whole.pages)))
                parts.append(PageContents(whole.pages[rows], self.pages.rows(whole.layers, rows)))
                first, room = rows.stop, room - (rows.stop - rows.start)
                if not room:
                    yield parts
                    parts, room = [], self._piece_pages
        if parts:
            yield parts

    def pack_pages(self, parts: Sequence[PageContents], piece: Bytes) -> None:
        for part, stop in zip(parts, accumulate(len(part.pages) for part in parts), strict=True):
            self.pages.pack(part.layers, piece[stop - len(part.pages) : stop])

    def pack_restore(self, restore: Restore) -> Iterator[tuple[list[int], Bytes]]:
        """Yield a restore's pieces, flat, each with its pages. The snapshot's has none."""
        for parts in self.regroup(restore.contents):
            pages = [page for part in parts for page in part.pages]
            piece = np.empty((len(pages), self.pages.total), np.uint8)
            self.pack_pages(parts, piece)
            yield pages, piece.ravel()
        if restore.snapshot is not None:
            snapshot = np.empty(self.snapshot.total, np.uint8)
            self.snapshot.pack(restore.snapshot, snapshot)
            yield [], snapshot

    def piece_shape(self, pages: Sequence[int]) -> tuple[int, ...]:
        """The shape of the piece of a restore that holds these pages, or with none the snapshot."""
        return (len(pages), self.pages.total) if pages else (self.snapshot.total,)

    def unpack_restore(self, pages: Sequence[int], piece: Bytes) -> Restore:
        """Turn one of the pieces that `pack_restore` yields into a restore of its own."""
        piece = piece.reshape(self.piece_shape(pages))
        if pages:
            return Restore([PageContents(pages, self.pages.split(piece))])
        return Restore(snapshot=self.snapshot.split(piece))

    def check(self, span: Span, pool_pages: int) -> None:
        """Raise `ValueError` if a span's saves or its restore do not fit these layers."""
        whose = f"slot {span.slot}'s"
        for start, end in span.saves:
            aligned = start % PAGE_TOKENS == end % PAGE_TOKENS == 0
            if not (aligned and 0 <= start <= end and span.start < end <= span.end):
                raise ValueError(f"{whose} span cannot save positions {start} to {end}")
        if span.restore is None:
            return
        pages = [page for part in span.restore.contents for page in part.pages]
        if len(set(pages)) < len(pages) or not all(0 <= page < pool_pages for page in pages):
            raise ValueError(f"{whose} restore names a page twice, or one outside the pool")
        for part in span.restore.contents:
            self.pages.check(part.layers, f"{whose} restored pages", len(part.pages))
        if span.restore.snapshot is not None:
            if span.start % PAGE_TOKENS:
                raise ValueError(f"{whose} span starts at {span.start}, where no snapshot is taken")
            self.snapshot.check(span.restore.snapshot, f"{whose} snapshot")
